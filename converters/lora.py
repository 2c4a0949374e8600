"""Merges a PEFT adapter onto its base model."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file

from kobento.errors import ModelError
from kobento.runners.hf.loading import context_of, is_renamed, load_hf_model
from kobento.runners.hf.tokenizer import load_tokenizer
from kobento.runners.selection import parity
from kobento.runners.weights.names import adapter_name, moved_to, text_body_in

MERGE_TOLERANCE = 1e-3

Tensors = dict[str, torch.Tensor]


def merge_adapter(
    adapter: Path, base_folder: Path, base_tokenizer: Path | None, folder: Path, trust_remote_code: bool
) -> None:
    """`folder` has the tokenizer already. The result is checked against peft's own unmerged forward pass."""

    def tokens_in(tokenizer: Path | None) -> int:
        return len(load_tokenizer(tokenizer, trust_remote_code)) if tokenizer else 0

    config = PeftConfig.from_pretrained(str(adapter))
    if config.is_prompt_learning:
        raise ModelError(f"{adapter} is a learned prompt, which can't be merged into weights. Train a LoRA instead.")
    try:
        base = load_hf_model(base_folder, torch.float32, trust_remote_code)
    except ModelError as error:
        raise ModelError(f"The adapter's base can't be used. {error} Name another with --base.") from error
    saved = _text_part(config, _saved_tensors(adapter), base)
    _fit_vocabulary(base, saved, tokens_in(folder), lambda: tokens_in(base_tokenizer))
    try:
        model = PeftModel(base, config)
        set_peft_model_state_dict(model, saved)
    except (RuntimeError, ValueError, KeyError) as error:
        reason = " ".join(str(error).split())[:300]
        raise ModelError(f"The adapter doesn't fit its base ({reason}). Name the right one with --base.") from error
    _refuse_partial(model, saved)

    tokens = parity.probe_tokens(len(base.get_input_embeddings().weight), context_of(base.config))
    expected = parity.hf_logits(model.eval(), tokens, widen=False)
    merged = _merge_untied(model)
    error_size = parity.relative_error(parity.hf_logits(merged, tokens, widen=False), expected)
    if not error_size <= MERGE_TOLERANCE:
        raise ModelError(f"Merging this adapter changes its logits by {error_size:.1e}, so it can't be served merged.")
    merged.save_pretrained(folder, save_original_format=not is_renamed(base_folder))


def _saved_tensors(adapter: Path) -> Tensors:
    """peft's own loader would map the file, which training may write again."""
    if (file := adapter / "adapter_model.safetensors").exists():
        return load_file(file, backend="pread")
    return torch.load(adapter / "adapter_model.bin", map_location="cpu", weights_only=True)


def _text_part(config: Any, stored: Tensors, base: Any) -> Tensors:
    """The tensors that bear on text, by peft's keys for this base. `config` is changed to name its modules too."""
    body = text_body_in(name for name, _ in base.named_parameters())
    # Gemma 4's last layers take their keys and values from earlier ones, but once had projections of their own.
    sharing = [name for name, module in base.named_modules() if getattr(module, "is_kv_shared_layer", False)]
    idle = tuple(f"{name}.{part}_proj." for name in sharing for part in "kv")
    named = {moved_to(body, name): tensor for key, tensor in stored.items() if (name := adapter_name(key))}
    if not named:
        raise ModelError("The adapter has no weights for the text model, which is all that Kobento serves.")
    if {body, trained_body := text_body_in(stored)} != {"model."}:
        _retarget(config, base, body, trained_body)
    return {
        name if name.startswith("base_model.") else f"base_model.model.{name}": tensor
        for name, tensor in named.items()
        if not name.startswith(idle)
    }


def _retarget(config: Any, base: Any, body: str, trained_body: str) -> None:
    """The config's names and patterns are of the class that was trained, so they are matched against its names."""

    def moved(name: str, to: str = body) -> str | None:
        text = adapter_name(f"{name}.")
        return text and moved_to(to, text).removesuffix(".")

    modules = {name: old for name, _ in base.named_modules() if (old := moved(name, trained_body))}
    parameters = {name: old for name, _ in base.named_parameters() if (old := moved(name, trained_body))}
    if config.target_modules and config.target_modules != "all-linear":
        config.target_modules = {name for name, old in modules.items() if check_target_module_exists(config, old)}
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    for setting in ("rank_pattern", "alpha_pattern"):
        if values := getattr(config, setting, None):
            keys = {name: get_pattern_key(values, old) for name, old in (modules | parameters).items()}
            setattr(config, setting, {re.escape(name): values[key] for name, key in keys.items() if key in values})
    for setting in ("modules_to_save", "target_parameters"):
        if names := getattr(config, setting, None):
            setattr(config, setting, list(filter(None, map(moved, names))))
    if isinstance(indices := getattr(config, "trainable_token_indices", None), dict):
        config.trainable_token_indices = {new: ids for name, ids in indices.items() if (new := moved(name))}


def _fit_vocabulary(base: Any, saved: Tensors, tokenizer_size: int, base_tokenizer_size: Callable[[], int]) -> None:
    """An adapter that added tokens has saved whole embeddings, which tell the size that they had in training.

    A base's own tokenizer may have tokens that its embedding lacks, as Gemma 3's has. Those weren't added.
    """
    ends = {"input": base.get_input_embeddings(), "output": base.get_output_embeddings()}
    sizes = {
        end: len(tensor)
        for name, module in base.named_modules()
        for end in ends
        if module is ends[end]
        for key, tensor in saved.items()
        if key.endswith((f"{name}.weight", f"{name}.base_layer.weight"))
    }
    before = len(ends["input"].weight)
    if not sizes and (tokenizer_size <= before or tokenizer_size <= base_tokenizer_size()):
        return
    size = max(sizes.values(), default=tokenizer_size)
    tied = ends["input"].weight is ends["output"].weight
    if size > before and not (len(sizes) == 2 or (tied and "input" in sizes)):
        raise ModelError(
            f"The adapter's vocabulary has {size} tokens and its base has {before}, but the new tokens' embeddings "
            "are missing from it. Save it with `save_embedding_layers=True`."
        )
    if size != before:
        base.resize_token_embeddings(size, mean_resizing=False)


def _refuse_partial(model: Any, saved: Tensors) -> None:
    """peft loads what matches, and leaves the rest as it was initialised."""
    if missing := sorted(get_peft_model_state_dict(model, save_embedding_layers=False).keys() - saved.keys()):
        raise ModelError(f"The adapter is missing the weights {missing[0]}. Check --base, or save it again.")
    known = get_peft_model_state_dict(model, save_embedding_layers=True).keys() | model.state_dict().keys()
    if strays := sorted(saved.keys() - known):
        raise ModelError(f"The adapter's {strays[0]} has no place in its base. Name the right one with --base.")


def _merge_untied(model: Any) -> Any:
    """An update to the head must not reach an embedding that shares its weights, nor the other way round."""
    head = model.get_output_embeddings()
    head = head.get_base_layer() if hasattr(head, "get_base_layer") else head
    if isinstance(head, torch.nn.Linear):
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = False
    merged = model.merge_and_unload()
    embedding = merged.get_input_embeddings()
    head = merged.get_output_embeddings()
    merged.config.tie_word_embeddings = torch.equal(embedding.weight, head.weight)
    if merged.config.tie_word_embeddings:
        head.weight = embedding.weight
    return merged
