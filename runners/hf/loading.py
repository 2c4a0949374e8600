"""Loads a folder into its transformers class, in the right precision."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers import logging as transformers_logging

from kobento.errors import ModelError
from kobento.runners.base import RunnerOptions
from kobento.runners.cpu.families import why_not_fused
from kobento.runners.juliagpt import is_juliagpt

UNSTATED_CONTEXT = 8192  # for recurrent and ALiBi models, whose configs give no limit
_LOADING = threading.RLock()

# Multimodal checkpoints whose language model loads alone, once its tensors have their text-only names.
_TEXT_MODELS = ("gemma3_text", "gemma4_text")
_TEXT_NAMES = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would draw a bar for mapping a file, and print a table where Kobento gives one sentence.

    It also changes global state while it builds a model, so loads take turns.
    """
    with _LOADING:
        verbosity = transformers_logging.get_verbosity()
        hook = transformers_logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
        transformers_logging.set_verbosity_error()
        try:
            yield
        finally:
            transformers_logging.set_tqdm_hook(hook)
            transformers_logging.set_verbosity(verbosity)


def read_config(folder: Path, trust_remote_code: bool = False) -> Any:
    try:
        with _quietly():
            return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise _explain("config.json", error) from error


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    try:
        with _quietly():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise _explain("tokenizer", error) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"{type(tokenizer).__name__} can't stream text. Kobento needs a model with a tokenizer.json.")
    return tokenizer


def _explain(part: str, error: Exception) -> ModelError:
    if "trust_remote_code" in str(error):
        return ModelError(
            "This model runs Python code of its own. If you trust it, pass --trust-remote-code, "
            "or set `trust_remote_code: true` for it in models.yaml."
        )
    if "Unrecognized configuration class" in str(error):
        return ModelError("This is no causal language model, so it can't generate text. Kobento serves only those.")
    return ModelError(f"transformers can't load the model's {part}: {' '.join(str(error).split())[:300]}")


def context_of(config: Any) -> int:
    text = config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return int(stated) if stated and stated > 0 else UNSTATED_CONTEXT


def default_device(options: RunnerOptions) -> str:
    return "cuda" if options.use_gpu and torch.cuda.is_available() else "cpu"


def choose_dtype(config: Any, weights: str, device: str) -> torch.dtype:
    """`auto` never loses precision on a CPU, and on a GPU it prefers bfloat16, which can't overflow.

    int8 weights are made from those that `auto` would load.
    """
    if weights == "float16" and device == "cpu":
        raise ModelError("float16 weights are for GPUs. On a CPU, use bfloat16 or float32.")
    if weights == "float16" and config.model_type.startswith("gemma"):
        raise ModelError("Gemma's activations overflow in float16. Use bfloat16 or float32.")
    if weights not in ("auto", "int8"):
        dtype: torch.dtype = getattr(torch, weights)
        return dtype
    if is_juliagpt(config):
        return torch.float32
    if device == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if torch.bfloat16 in (config.dtype, config.get_text_config().dtype) else torch.float32


def weight_bytes(folder: Path, options: RunnerOptions) -> int:
    """What the weights will take once loaded, from the config alone. Gemma 4's per-layer table stays on disk."""
    config = read_config(folder, options.trust_remote_code)
    text = config.get_text_config()
    try:
        with _quietly(), torch.device("meta"):
            shell = AutoModelForCausalLM.from_config(
                text if text.model_type in _TEXT_MODELS else config, trust_remote_code=options.trust_remote_code
            )
    except Exception as error:
        raise _explain("config.json", error) from error
    count = sum(weight.numel() for name, weight in shell.named_parameters() if "embed_tokens_per_layer" not in name)
    quantised = options.weights == "int8" and default_device(options) == "cpu" and not why_not_fused(shell)
    return count * (1 if quantised else choose_dtype(config, options.weights, default_device(options)).itemsize)


def load_hf_model(folder: Path, dtype: torch.dtype, trust_remote_code: bool = False) -> Any:
    """The model on the CPU. Tensors that need no conversion stay memory-mapped."""
    return _from_pretrained(folder, trust_remote_code, dtype=dtype)[0]


def inspect_hf_model(folder: Path, trust_remote_code: bool = False) -> tuple[Any, list[str]]:
    """The model without its weights' values, and the names of the stored tensors that it doesn't use."""
    return _from_pretrained(folder, trust_remote_code, device_map="meta")


def _from_pretrained(folder: Path, trust_remote_code: bool, **options: Any) -> tuple[Any, list[str]]:
    config = read_config(folder, trust_remote_code)
    text = config.get_text_config()
    if text_only := text is not config and text.model_type in _TEXT_MODELS:
        config = text
        options["key_mapping"] = _TEXT_NAMES
    if getattr(text, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default, SDPA, leaves the cap out
    options["use_kernels"] = False  # by default, transformers may fetch and run kernels from the Hub
    options |= {"weights_only": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        with _quietly():
            model, report = AutoModelForCausalLM.from_pretrained(
                folder, config=config, trust_remote_code=trust_remote_code, **options
            )
    except Exception as error:
        raise _explain("weights", error) from error
    _refuse_incomplete(sorted(report["missing_keys"]), sorted(report["mismatched_keys"]))
    return model.eval().requires_grad_(False), [] if text_only else sorted(report["unexpected_keys"])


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
