"""This module measures what quantising costs a model, and what it saves."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from kobento.check.findings import Finding, Quantising
from kobento.check.losses import tokenised
from kobento.check.samples import sample
from kobento.check.training_data import Example
from kobento.engine.inputs.chat.templates import QUESTION
from kobento.engine.models.model import Model, load_model
from kobento.engine.requests import Request
from kobento.engine.specs import ModelSpec
from kobento.machine import usable_megabytes
from kobento.runners.adapter import Adapter
from kobento.runners.base import AdapterFolders, Logits, RunnerOptions
from kobento.runners.loading.plan import QUANTISED, LoadPlan, plan_load
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from kobento.runners.selection.streamed import hf_model_of

WINDOW = 256  # tokens that are scored together
MOST_WINDOWS = 16
_SPEED_RUNS = 3
BUILT_IN_TEXT = Path(__file__).with_name("mixed_text.txt")


def cost_of_quantising(
    model: Model,
    spec: ModelSpec,
    whole: LoadPlan,
    examples: list[Example],
    without: RunnerOptions,
    adapter: AdapterFolders | None,
) -> Quantising | Finding:
    """Returns what quantising costs and saves, or a warning if the model is not quantised after all.

    `whole` is the model with any adapter merged in. In float32 it is the reference, and is read a slab at a time.
    Size and speed are compared with what a server with the options `without` would run, which for an `adapter` that
    shares its base is that base, and not the merged copy.
    """
    if model.selected.precision not in QUANTISED:
        why = " ".join(whole.notes) or "Only the fused runner on a CPU quantises."
        return Finding("quantising", "warning", f"It is served in {model.facts()['dtype']}. {why}")
    reference = hf_model_of(whole, streamed=True, dtype="float32")
    divergences = []
    agreements = []
    for tokens in islice(_windows(model, examples), MOST_WINDOWS):
        expected = hf_logits(reference, tokens, last=len(tokens), widen=False)
        actual = parity.runner_logits(
            model.selected.runner, tokens, last=len(tokens), adapter=model.inputs.adapter, stride=64
        )
        divergences += kl_divergences(expected, actual)
        agreements += list(expected.argmax(-1) == actual.argmax(-1))
    unquantised = plan_load(model.plan.path, without)
    unquantised_speed = None
    if (unquantised.weight_bytes() + model.plan.weight_bytes()) / 2**20 < usable_megabytes() / 2:
        on_top = Adapter(adapter, unquantised) if adapter else None
        unquantised_speed = _speed(load_model(unquantised, spec, on_top))
    return Quantising(
        tokens=len(divergences),
        kl_divergence=round(float(np.mean(divergences)), 5),
        top_token_agreement=round(float(np.mean(agreements)), 4),
        precision=model.selected.precision,
        unquantised_precision=unquantised.precision,
        weights_mb=round(model.plan.weight_bytes() / 2**20, 1),
        unquantised_weights_mb=round(unquantised.weight_bytes() / 2**20, 1),
        tokens_per_second=_speed(model),
        unquantised_tokens_per_second=unquantised_speed,
    )


def kl_divergences(reference: Logits, logits: Logits) -> list[float]:
    """Returns the KL divergence of each row from the reference's, in nats."""
    divergences = []
    for pair in zip(reference, logits, strict=True):
        expected, actual = torch.tensor(np.array(pair)).double().log_softmax(-1)
        divergences.append(float((expected.exp() * (expected - actual)).sum()))
    return divergences


def _windows(model: Model, examples: list[Example]) -> Iterator[list[int]]:
    """Returns the runs of tokens to score: the start of each example, or else the built-in text in pieces."""
    length = min(WINDOW, model.inputs.context)
    if examples:
        return filter(None, (tokenised(example, model.inputs)[0][:length] for example in examples))
    tokenizer = model.inputs.tokenizer
    start = tokenizer.encode("")[:1]  # without its first token, a Gemma predicts nothing well
    ids = tokenizer.encode(BUILT_IN_TEXT.read_text(encoding="utf-8"), add_special_tokens=False)
    step = length - len(start)
    return (start + ids[first : first + step] for first in range(0, len(ids), step))


def _speed(model: Model) -> float | None:
    """Returns the tokens per second of the best of a few runs, since the first also warms the caches."""
    speeds = (sample(model, Request(QUESTION)).tokens_per_second for _ in range(_SPEED_RUNS))
    return max(filter(None, speeds), default=None)
