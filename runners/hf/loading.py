"""Loads a folder into its transformers class."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kobento.errors import ModelError
from kobento.runners.tokenizer import loading
from kobento.runners.weights.names import TEXT_MODELS, TEXT_NAMES

UNSTATED_CONTEXT = 8192  # for recurrent and ALiBi models, whose configs give no limit


def read_config(folder: Path, trust_remote_code: bool = False) -> Any:
    with loading("config.json"):
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def context_of(config: Any) -> int:
    text = config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return int(stated) if stated and stated > 0 else UNSTATED_CONTEXT


def count_parameters(folder: Path, trust_remote_code: bool = False) -> int:
    """Of those that a load reads, from the config alone."""
    config = read_config(folder, trust_remote_code)
    with loading("config.json"), torch.device("meta"):
        shell = AutoModelForCausalLM.from_config(
            config.get_text_config() if config.model_type in TEXT_MODELS else config,
            trust_remote_code=trust_remote_code,
        )
    return sum(weight.numel() for name, weight in shell.named_parameters() if "embed_tokens_per_layer" not in name)


def load_hf_model(folder: Path, dtype: str | torch.dtype, trust_remote_code: bool = False) -> Any:
    """The model on the CPU. Tensors that need no conversion stay memory-mapped."""
    return _from_pretrained(folder, trust_remote_code, dtype=dtype)[0]


def inspect_hf_model(folder: Path, trust_remote_code: bool = False) -> tuple[Any, list[str]]:
    """The model without its weights' values, and the names of the stored tensors that it doesn't use."""
    return _from_pretrained(folder, trust_remote_code, device_map="meta")


def _from_pretrained(folder: Path, trust_remote_code: bool, **options: Any) -> tuple[Any, list[str]]:
    config = read_config(folder, trust_remote_code)
    text = config.get_text_config()
    if text_only := config.model_type in TEXT_MODELS:
        config = text
        options["key_mapping"] = TEXT_NAMES
    if getattr(text, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default, SDPA, leaves the cap out
    options["use_kernels"] = False  # by default, transformers may fetch and run kernels from the Hub
    options |= {"weights_only": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with loading("weights"):
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code, **options
        )
    _refuse_incomplete(sorted(report["missing_keys"]), sorted(report["mismatched_keys"]))
    return model.eval().requires_grad_(False), [] if text_only else sorted(report["unexpected_keys"])


def use_threads(threads: int) -> None:
    torch.set_num_threads(threads)


def use_attention(hf_model: Any, name: str) -> None:
    """Does nothing to a model whose attention can't be replaced."""
    with loading("attention"):
        hf_model.set_attn_implementation(name)


def rope_boundary(config: Any) -> int | None:
    """The length past which LongRoPE takes other frequencies."""
    settings = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return settings["original_max_position_embeddings"] if settings.get("rope_type") == "longrope" else None


def _refuse_incomplete(missing: list[str], mismatched: list[tuple[str, Any, Any]]) -> None:
    """transformers would fill these with random numbers."""
    if missing:
        more = f" and {len(missing) - 3} more" if missing[3:] else ""
        raise ModelError(f"The checkpoint is missing the weights {', '.join(missing[:3])}{more}. Save it again, whole.")
    if mismatched:
        name, stored, expected = mismatched[0]
        raise ModelError(
            f"The weight {name} has the shape {tuple(stored)}, but config.json implies {tuple(expected)}. "
            "Use the config that was saved with these weights."
        )
