"""Computes the logits with which parity.py compares a runner, by transformers' own forward pass."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from kobento.errors import ModelError
from kobento.runners.base import Logits, RunnerOptions, UnsuitableRunner
from kobento.runners.hf.loading import load_hf_model, rope_boundary, use_attention, use_threads
from kobento.runners.hf.tokenizer import load_tokenizer, public_class_name
from kobento.runners.hf.whole import rows_of
from kobento.runners.hf.widening import Widening, fastest_arithmetic
from kobento.runners.loading.plan import LoadPlan, plan_load
from kobento.runners.models.config import ModelConfig
from kobento.runners.selection.findings import Findings
from kobento.runners.selection.parity import DECODED_TOKENS, SHORT_LIMIT, ContextLimits, Reference, probe_tokens
from kobento.runners.selection.streamed import hf_model_of
from kobento.runners.weights.floats import DTYPES
from kobento.runners.weights.source import FLOATS

LARGEST_COPY = 128 << 20  # bytes of a decoder's weights that transformers' own loader may hold in memory

# The settings that don't change a forward pass's logits.
_FOR_TRAINING_OR_GENERATING = r".*drop.*|init.*|.*_token_id|use_cache|pretraining_tp|output_.*|.*_loss_coef"


def examine(path: Path, dtype: str, trust_remote_code: bool, threads: int) -> Findings:
    """Returns the findings on a described model whose weights are to be used in `dtype`.

    It is for a child process, since it maps the model's files, and dies if one of them is cut short.
    """
    use_threads(threads)
    plan = plan_load(path, RunnerOptions(trust_remote_code=trust_remote_code, use_gpu=False))
    plan = dataclasses.replace(plan, dtype=dtype)
    tokenizer_class = _tokenizer_class(plan)
    try:
        assert plan.description
        hf_model = _with_weights_on_disk(plan)
        expected = list(references(hf_model, plan.context, plan.description.config))
        return Findings(tokenizer_class, expected, _settings_of_the_family(hf_model.config))
    except UnsuitableRunner as reason:
        return Findings(tokenizer_class, references=[], settings=frozenset(), objection=str(reason))


def _tokenizer_class(plan: LoadPlan) -> str | None:
    if not plan.checkpoint.gguf:
        with contextlib.suppress(ModelError):  # the parent meets the same error, if it needs this tokenizer
            return public_class_name(load_tokenizer(plan.path, plan.options.trust_remote_code))
    return None


def _with_weights_on_disk(plan: LoadPlan) -> Any:
    """Returns the transformers model, in little memory.

    transformers' own loader is preferred, because it shares nothing with our reading of the files. It maps a tensor
    that it can use as it is stored, and copies one that has another type, or is one expert's part of a stack.
    """
    assert plan.description
    dtype = DTYPES[plan.dtype]
    copied_values = 0
    for weight in plan.description.tensors.values():
        stored = plan.description.weights.tensors[weight.name]
        if FLOATS.get(stored.dtype) is not dtype or re.search("experts|moe", weight.name):
            copied_values += math.prod(weight.shape)
    is_large = copied_values * dtype.itemsize > LARGEST_COPY
    if plan.checkpoint.gguf or (is_large and not plan.checkpoint.pipeline):
        return hf_model_of(plan, streamed=True)
    return load_hf_model(plan.path, plan.dtype, plan.options.trust_remote_code, mapped=True)


def references(hf_model: Any, context: int, described: ModelConfig | None) -> Generator[Reference]:
    """Yields a reference with the context limits cut short, if the model has any, and then one with them whole.

    The model stays cut until the second is asked for. A runner that compiles the description has arithmetic that is
    mostly float32, so then the reference's is too.
    """

    def reference(limits: ContextLimits | None) -> Reference:
        tokens = probe_tokens(hf_model.config.get_text_config().vocab_size, context)
        use_attention(hf_model, "eager")
        last = len(tokens) if described and described.is_encoder else DECODED_TOKENS + 1
        logits = hf_logits(hf_model, tokens, last, widen=False)
        if described and hf_model.dtype != torch.float32:
            return Reference(limits, tokens, hf_logits(hf_model, tokens, last), rounded=logits)
        return Reference(limits, tokens, logits, rounded=None)

    with _cut_short(hf_model.config, context) as limits:
        if limits:
            yield reference(limits)
    yield reference(None)


@contextlib.contextmanager
def _cut_short(config: Any, context: int) -> Iterator[ContextLimits | None]:
    """Cuts the window and RoPE boundary of a transformers config short, and yields their real values, or None.

    transformers reads both settings at each forward pass. Those that no sequence can cross are left alone.
    """

    def worth_cutting(limit: int | None) -> int | None:
        return limit if limit and SHORT_LIMIT < limit < context else None

    limits = ContextLimits(
        window=worth_cutting(getattr(config, "sliding_window", None)), boundary=worth_cutting(rope_boundary(config))
    )

    def set_to(window: int | None, boundary: int | None) -> None:
        if limits.window:
            config.sliding_window = window
        if limits.boundary:
            config.rope_parameters["original_max_position_embeddings"] = boundary
            config.original_max_position_embeddings = boundary  # Phi's own place for it, which comes first

    set_to(SHORT_LIMIT, SHORT_LIMIT)
    try:
        yield limits if limits.window or limits.boundary else None
    finally:
        set_to(limits.window, limits.boundary)


def _settings_of_the_family(hf_config: Any) -> frozenset[str]:
    """Returns the keys that can change the logits of this class. Any other, such as a training tool's, is ignored."""
    own = {field.name for field in dataclasses.fields(hf_config)} | hf_config.attribute_map.keys()
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return frozenset(key for key in own - common if not re.fullmatch(_FOR_TRAINING_OR_GENERATING, key))


@torch.inference_mode()
def hf_logits(hf_model: Any, tokens: list[int], last: int = DECODED_TOKENS + 1, *, widen: bool = True) -> Logits:
    """Returns transformers' logits for the last tokens, as [last, vocabulary].

    With `widen`, the arithmetic is float32 whatever the weights are stored in.
    """
    with Widening(from_the_start=True) if widen else fastest_arithmetic(hf_model, len(tokens)):
        output = hf_model(torch.tensor([tokens], device=hf_model.device), use_cache=False)
    logits: Logits = rows_of(output)[-last:].float().cpu().numpy()
    return logits
