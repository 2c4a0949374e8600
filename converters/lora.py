"""This module merges a PEFT adapter onto its base model."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file

from kobento.converters.adapter_purposes import head_settings
from kobento.errors import ModelError
from kobento.runners.hf.loading import AsTrained, context_of, is_renamed, load_hf_model
from kobento.runners.hf.tokenizer import load_tokenizer, quietly
from kobento.runners.loading.checkpoint import read_checkpoint
from kobento.runners.pooling.kinds import Output
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from kobento.runners.vision.towers import TOWERS
from kobento.runners.weights.names import adapter_name, is_for_tower, moved_to, text_body_in

MERGE_TOLERANCE = 1e-3

Tensors = dict[str, torch.Tensor]


def merge_adapter(
    adapter: Path,
    base_folder: Path,
    base_tokenizer: Path | None,
    folder: Path,
    trust_remote_code: bool,
    output: Output = "logits",
) -> None:
    """Merges the adapter onto its base, and saves the model in `folder`, which has the tokenizer already.

    `output` is what the model was trained to give. The result is checked against peft's own unmerged forward pass.
    """

    def tokens_in(tokenizer: Path | None) -> int:
        return len(load_tokenizer(tokenizer, trust_remote_code)) if tokenizer else 0

    config = PeftConfig.from_pretrained(str(adapter))
    if config.is_prompt_learning:
        raise ModelError(f"{adapter} is a learned prompt, which can't be merged into weights. Train a LoRA instead.")
    stored = _saved_tensors(adapter)
    settings = head_settings(adapter, base_folder) if output == "labels" else {}
    can_see = output == "logits" and _can_see(base_folder)
    as_trained = AsTrained(output, settings, {adapter_name(key) or key for key in stored}, with_tower=can_see)
    try:
        base = load_hf_model(base_folder, torch.float32, trust_remote_code, as_trained=as_trained)
    except ModelError as error:
        raise ModelError(f"The adapter's base can't be used. {error} Name another with --base.") from error
    saved = _used_part(config, stored, base, can_see)
    _fit_vocabulary(base, saved, tokens_in(folder), lambda: tokens_in(base_tokenizer))
    try:
        model = PeftModel(base, config)
        set_peft_model_state_dict(model, saved)
    except (RuntimeError, ValueError, KeyError) as error:
        reason = " ".join(str(error).split())[:300]
        raise ModelError(f"The adapter doesn't fit its base ({reason}). Name the right one with --base.") from error
    _refuse_partial(model, saved)

    tokens = parity.probe_tokens(len(base.get_input_embeddings().weight), context_of(base.config))
    expected = hf_logits(model.eval(), tokens, widen=False)
    merged = _merge_untied(model)
    error_size = parity.relative_error(hf_logits(merged, tokens, widen=False), expected)
    if not error_size <= MERGE_TOLERANCE:
        raise ModelError(f"Merging this adapter changes its logits by {error_size:.1e}, so it can't be served merged.")
    with quietly():
        merged.save_pretrained(folder, save_original_format=not is_renamed(base_folder))


def _can_see(base_folder: Path) -> bool:
    """Whether the base has a tower that Kobento serves, and that the merged model must therefore keep."""
    checkpoint = read_checkpoint(base_folder)
    return checkpoint.model_type in TOWERS and bool(checkpoint.image_processor)


def _saved_tensors(adapter: Path) -> Tensors:
    """Reads the adapter's tensors. peft's own loader would map the file, which training may write again."""
    file = adapter / "adapter_model.safetensors"
    if file.exists():
        return load_file(file, backend="pread")
    return torch.load(adapter / "adapter_model.bin", map_location="cpu", weights_only=True)


def _used_part(config: Any, stored: Tensors, base: Any, with_tower: bool) -> Tensors:
    """Returns the tensors that bear on text or, `with_tower`, on pictures too, by peft's keys for this base.

    `config` is changed to name this base's modules too.
    """
    body = text_body_in(name for name, _ in base.named_parameters())
    # Gemma 4's last layers take their keys and values from earlier ones, but once had projections of their own.
    sharing = [name for name, module in base.named_modules() if getattr(module, "is_kv_shared_layer", False)]
    unused_projections = tuple(f"{name}.{part}_proj." for name in sharing for part in ("k", "v"))
    renamed: Tensors = {}
    for key, tensor in stored.items():
        if name := adapter_name(key, with_tower):
            renamed[moved_to(body, name)] = tensor
    if not renamed:
        raise ModelError("The adapter has no weights for the text model, or for a tower that Kobento serves.")
    trained_body = text_body_in(stored)
    if body != "model." or trained_body != "model.":
        _retarget(config, base, body, trained_body, with_tower=any(map(is_for_tower, renamed)))
    return {
        name if name.startswith("base_model.") else f"base_model.model.{name}": tensor
        for name, tensor in renamed.items()
        if not name.startswith(unused_projections)
    }


def _retarget(config: Any, base: Any, body: str, trained_body: str, with_tower: bool) -> None:
    """Rewrites `config` to name the base's modules.

    The config's names and patterns are of the class that was trained, so they are matched against that class's names.
    """

    def moved(name: str, to: str = body) -> str | None:
        """Returns the name in a class whose text model is at `to`, or None if it plays no part in an answer."""
        text = adapter_name(f"{name}.", with_tower)
        return text and moved_to(to, text).removesuffix(".")

    def trained_names(named: Iterable[tuple[str, Any]]) -> dict[str, str]:
        """Maps the base's names to those that the class that was trained has for the same things."""
        names = {}
        for name, _ in named:
            if old := moved(name, trained_body):
                names[name] = old
        return names

    modules = trained_names(base.named_modules())
    parameters = trained_names(base.named_parameters())
    if config.target_modules and config.target_modules != "all-linear":
        config.target_modules = {name for name, old in modules.items() if check_target_module_exists(config, old)}
        config.exclude_modules = None
        config.layers_to_transform = None
        config.layers_pattern = None
    for setting in ("rank_pattern", "alpha_pattern"):
        if values := getattr(config, setting, None):
            keys = {name: get_pattern_key(values, old) for name, old in (modules | parameters).items()}
            setattr(config, setting, {re.escape(name): values[key] for name, key in keys.items() if key in values})
    for setting in ("modules_to_save", "target_parameters"):
        if names := getattr(config, setting, None):
            setattr(config, setting, list(filter(None, map(moved, names))))
    indices = getattr(config, "trainable_token_indices", None)
    if isinstance(indices, dict):
        moved_indices = {}
        for name, ids in indices.items():
            if new_name := moved(name):
                moved_indices[new_name] = ids
        config.trainable_token_indices = moved_indices


def _fit_vocabulary(base: Any, saved: Tensors, tokenizer_size: int, base_tokenizer_size: Callable[[], int]) -> None:
    """Resizes the base's embeddings to the size that they had in training.

    An adapter that added tokens has saved whole embeddings, which tell that size.

    A base's own tokenizer may have tokens that its embedding lacks, as Gemma 3's has. Those weren't added.
    """
    ends = {"input": base.get_input_embeddings(), "output": base.get_output_embeddings()}
    sizes = _saved_sizes(base, saved, ends)
    before = len(ends["input"].weight)
    if not sizes and (tokenizer_size <= before or tokenizer_size <= base_tokenizer_size()):
        return
    size = max(sizes.values(), default=tokenizer_size)
    has_own_head = ends["output"] is not None and ends["input"].weight is not ends["output"].weight
    has_new_embeddings = "input" in sizes and (not has_own_head or "output" in sizes)
    if size > before and not has_new_embeddings:
        raise ModelError(
            f"The adapter's vocabulary has {size} tokens and its base has {before}, but the new tokens' embeddings "
            "are missing from it. Save it with `save_embedding_layers=True`."
        )
    if size != before:
        base.resize_token_embeddings(size, mean_resizing=False)


def _saved_sizes(base: Any, saved: Tensors, ends: dict[str, Any]) -> dict[str, int]:
    """Returns the number of rows of each of the base's embeddings, `ends`, that the adapter has saved whole."""
    sizes = {}
    for name, module in base.named_modules():
        for end, embedding in ends.items():
            if module is not embedding:
                continue
            for key, tensor in saved.items():
                if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")):
                    sizes[end] = len(tensor)
    return sizes


def _refuse_partial(model: Any, saved: Tensors) -> None:
    """Raises ModelError if the adapter lacks a tensor that the model needs, or has one that the model lacks.

    peft itself loads what matches, and leaves the rest as it was initialised.
    """
    if missing := sorted(get_peft_model_state_dict(model, save_embedding_layers=False).keys() - saved.keys()):
        raise ModelError(f"The adapter is missing the weights {missing[0]}. Check --base, or save it again.")
    known = get_peft_model_state_dict(model, save_embedding_layers=True).keys() | model.state_dict().keys()
    if unknown := sorted(saved.keys() - known):
        raise ModelError(f"The adapter's {unknown[0]} has no place in its base. Name the right one with --base.")


def _merge_untied(model: Any) -> Any:
    """Returns the merged model, whose head is tied to its embedding only if the two come out equal.

    An update to the head must not reach an embedding that shares its weights, nor the other way round.
    """
    head = model.get_output_embeddings()
    if head is None:  # it gives hidden states or scores
        return model.merge_and_unload()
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
