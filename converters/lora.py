"""Merges a PEFT adapter onto its base model."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, load_peft_weights

from kobento.errors import ModelError
from kobento.runners import parity
from kobento.runners.hf.loading import context_of, load_hf_model
from kobento.runners.tokenizer import load_tokenizer

MERGE_TOLERANCE = 1e-3


def merge_adapter(adapter: Path, base_folder: Path, folder: Path, trust_remote_code: bool) -> None:
    """`folder` has the tokenizer already. The result is checked against peft's own unmerged forward pass."""
    config = PeftConfig.from_pretrained(str(adapter))
    if config.is_prompt_learning:
        raise ModelError(f"{adapter} is a learned prompt, which can't be merged into weights. Train a LoRA instead.")
    base = load_hf_model(base_folder, torch.float32, trust_remote_code)
    saved = load_peft_weights(str(adapter), device="cpu")
    _fit_vocabulary(base, saved, len(load_tokenizer(folder, trust_remote_code)))
    try:
        model = PeftModel.from_pretrained(base, str(adapter))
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
    merged.save_pretrained(folder)


def _fit_vocabulary(base: Any, saved: dict[str, torch.Tensor], tokenizer_size: int) -> None:
    """An adapter that added tokens has saved whole embeddings, which tell the size that they had in training."""
    ends = {"input": base.get_input_embeddings(), "output": base.get_output_embeddings()}
    sizes = {
        end: len(tensor)
        for name, module in base.named_modules()
        for end in ends
        if module is ends[end]
        for key, tensor in saved.items()
        if key.endswith((f"{name}.weight", f"{name}.base_layer.weight"))
    }
    size = max(sizes.values(), default=tokenizer_size)
    before = len(ends["input"].weight)
    tied = ends["input"].weight is ends["output"].weight
    if size > before and not (len(sizes) == 2 or (tied and "input" in sizes)):
        raise ModelError(
            f"The adapter's vocabulary has {size} tokens and its base has {before}, but the new tokens' embeddings "
            "are missing from it. Save it with `save_embedding_layers=True`."
        )
    if sizes and size != before:
        base.resize_token_embeddings(size, mean_resizing=False)


def _refuse_partial(model: Any, saved: dict[str, torch.Tensor]) -> None:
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
    merged = model.merge_and_unload()
    embedding = merged.get_input_embeddings()
    head = merged.get_output_embeddings()
    merged.config.tie_word_embeddings = torch.equal(embedding.weight, head.weight)
    if merged.config.tie_word_embeddings:
        head.weight = embedding.weight
    return merged
