"""Compares a runner with the logits that reference.py has from transformers. It needs no torch for that."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kobento.runners.base import (
    AttachedAdapter,
    Chunk,
    Logits,
    Runner,
    UnsuitableRunner,
    blocks_for,
    is_past_rope_boundary,
)
from kobento.runners.models.config import Attention, Experts, GatedDelta, Layer, ModelConfig
from kobento.runners.models.storage import AS_STORED

PROBE_TOKENS = 40  # which reach into a third block
DECODED_TOKENS = 3  # this many of the probe's last tokens are fed one at a time
SHORT_LIMIT = 8  # the tokens that a window or a RoPE boundary is cut to

# The largest `relative_error` allowed. 16-bit and 8-bit runners round their inputs and their keys and values, not only
# their weights.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05, "float16": 0.05, "int8": 0.15, "int4": 0.5, AS_STORED: 0.15}


@dataclass(frozen=True)
class ContextLimits:
    """A model's sliding window and LongRoPE boundary, as transformers has them.

    A prompt that crossed the real ones would take minutes, and its few hidden tokens would change the logits by less
    than rounding does. So the check runs once more with both cut to SHORT_LIMIT, on either side.
    """

    window: int | None
    boundary: int | None

    def cut(self, config: ModelConfig) -> ModelConfig:
        """Returns the config with these limits cut to SHORT_LIMIT.

        A window or boundary that differs from transformers' stays as it is, so the check fails.
        """

        def cut_layer(layer: Layer) -> Layer:
            mixer = layer.mixer
            if not isinstance(mixer, Attention):
                return layer
            # In a window that looks both ways, transformers doesn't count the token's own place.
            own_place = 1 if mixer.bidirectional else 0
            if self.window and mixer.window == self.window + own_place:
                mixer = replace(mixer, window=SHORT_LIMIT + own_place)
            if self.boundary and mixer.rope and mixer.rope.boundary == self.boundary:
                mixer = replace(mixer, rope=replace(mixer.rope, boundary=SHORT_LIMIT))
            return replace(layer, mixer=mixer)

        return replace(config, layers=tuple(map(cut_layer, config.layers)))


Build = Callable[[ContextLimits | None], Runner]  # builds a runner, with any limits that it is given cut short


@dataclass(frozen=True)
class Reference:
    """A reference has what transformers gives for some tokens."""

    limits: ContextLimits | None  # the model's real limits, if they were cut short for this reference
    tokens: list[int]
    logits: Logits  # of the last few tokens
    rounded: "Logits | None"  # the same in 16-bit arithmetic, if `logits` are float32's with 16-bit weights


def checked(
    build: Build,
    expected: Iterable[Reference],
    precision: str,
    described: ModelConfig | None,
    in_float32: Callable[[], tuple[Reference, Build]] | None = None,
) -> Runner:
    """Builds a runner for each reference and compares the two. Returns the one whose context limits are whole.

    That one's reference must come last. Raises UnsuitableRunner if a runner is too far from its reference.

    With its window cut short, a model may be so unsteady that any rounding throws it. That comparison is only about
    the window, so if it fails, it is tried again with the reference and the runner that `in_float32` gives.
    """

    def compare(reference: Reference, build: Build = build, precision: str = precision) -> Runner:
        measure = measure_for(precision, described)
        runner = build(reference.limits)
        logits = runner_logits(runner, reference.tokens, len(reference.logits))
        error = measure(logits, reference.logits)
        tolerance = TOLERANCES[precision]
        if reference.rounded is not None and precision != "float32":
            # Allow for what rounding does to transformers itself.
            tolerance *= max(1, 2 * measure(reference.rounded, reference.logits) / TOLERANCES["bfloat16"])
        if not error <= tolerance:  # written so that a NaN fails
            where = " past a window or a RoPE boundary" if reference.limits else ""
            raise UnsuitableRunner(f"its logits differ from transformers' by {error:.1e}{where}")
        return runner

    for reference in expected:
        if reference.limits is None:
            break
        try:
            compare(reference)
        except UnsuitableRunner:
            if not in_float32:
                raise
            float32_reference, float32_build = in_float32()
            compare(float32_reference, float32_build, "float32")
    return compare(reference)


def measure_for(precision: str, described: ModelConfig | None) -> Callable[[Logits, Logits], float]:
    """Returns the measure of error that suits the model: the median token's where one token may be far off."""
    abrupt = described and precision != "float32" and any(map(_is_abrupt, described.layers))
    return median_error if abrupt or precision == "int4" else relative_error


def _is_abrupt(layer: Layer) -> bool:
    """Whether rounding in the layer can move one token a long way.

    It may tip a close choice of experts, or a norm may magnify a faint recall from a delta rule's state. An encoder
    with no norm on its sums, such as ModernBERT, gives a few tokens huge values, and rounding may tip which those are.
    """
    is_unnormed_encoder = (
        isinstance(layer.mixer, Attention) and layer.mixer.bidirectional and layer.residual != "post_norm"
    )
    return isinstance(layer.mlp, Experts) or isinstance(layer.mixer, GatedDelta) or is_unnormed_encoder


def probe_tokens(vocab_size: int, context: int) -> list[int]:
    return random.Random(0).choices(range(vocab_size), k=min(PROBE_TOKENS, context))


def on_host(logits: Any) -> Logits:
    """Returns a copy of a runner's logits as a numpy array."""
    return np.array(logits if isinstance(logits, np.ndarray) else logits.cpu().numpy())


def runner_logits(
    runner: Runner,
    tokens: list[int],
    last: int = DECODED_TOKENS + 1,
    adapter: AttachedAdapter | None = None,
    stride: int = 1,
) -> Logits:
    """Returns the rows that `reference.hf_logits` does, from an idle runner.

    It runs a prefill, and then `stride` tokens at a time.
    """
    blocks = list(range(blocks_for(len(tokens))))
    if runner.limits.bidirectional:
        return on_host(runner.forward([Chunk(sequence_id=-1, tokens=tokens, start=0, blocks=blocks, outputs=last)]))
    state = range(runner.block_count - runner.state_blocks, runner.block_count)
    prefill = max(1, len(tokens) - last + 1)
    starts = [*range(0, prefill, runner.limits.tokens), *range(prefill, len(tokens), stride)]
    is_past = is_past_rope_boundary(len(tokens), runner.rope_boundary)
    width = adapter.vocab_size if adapter else None
    rows: list[Logits] = []
    try:
        for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True):
            if start >= prefill:
                outputs = stop - start
            elif stop == prefill:  # only the prefill's last token has logits
                outputs = 1
            else:
                outputs = 0
            chunk = Chunk(
                sequence_id=-1,
                tokens=tokens[start:stop],
                start=start,
                blocks=blocks,
                outputs=outputs,
                past_rope_boundary=is_past,
                adapter=adapter,
                state=state,
            )
            rows += list(on_host(runner.forward([chunk]))[:, :width])
    finally:
        runner.release(-1)
    return np.array(rows)


def median_error(logits: Logits, reference: Logits) -> float:
    """Returns the median of the tokens' relative errors."""
    return float(np.median([relative_error(*rows) for rows in zip(logits, reference, strict=True)]))


def relative_error(logits: Logits, reference: Logits) -> float:
    """Returns the largest difference, as a share of the largest logit (or of 1). It is NaN if either has a NaN."""
    return float(np.abs(logits - reference).max() / max(1, np.abs(reference).max()))
