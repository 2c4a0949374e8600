"""Will a model behave here as it did in training?"""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from kobento.engine.errors import RequestError
from kobento.engine.inputs.prompts import ChatPrompter
from kobento.engine.inputs.templates import QUESTION
from kobento.engine.jobs import Ended
from kobento.engine.models.findings import Finding as Finding
from kobento.engine.models.model import Model
from kobento.engine.models.template_findings import template_findings
from kobento.engine.requests import Delta, Request
from kobento.engine.specs import ModelSpec
from kobento.runners import parity
from kobento.runners.base import RunnerOptions
from kobento.runners.checkpoint import Checkpoint
from kobento.runners.hf.loading import load_hf_model
from kobento.runners.juliagpt import head_bias

SAMPLE_TOKENS = 32
FLOAT16_MAX = 65504
USUAL_PADDING = 1024  # embeddings are often rounded up to a handy size


@dataclass
class Checkup:
    facts: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(finding.status != "problem" for finding in self.findings)


def examine(folder: Path, options: RunnerOptions) -> Checkup:
    """Raises ModelError if the model can't load at all."""
    model = Model(Checkpoint(folder, options), ModelSpec("model", str(folder)))
    facts = {
        "architecture": model.checkpoint.model_type,
        "parameters": model.selected.parameters,
        "context": model.inputs.context,
    }
    facts |= {"runner": model.selected.runner.name, "runner_reason": model.selected.reason}
    facts |= {"device": model.selected.runner.device, "dtype": model.facts()["dtype"]}
    facts |= {"weights_mb": round(model.checkpoint.weight_bytes() / 2**20, 1), "kv_mb_per_full_context": _kv_mb(model)}
    findings = [Finding("weights", "ok", "None is missing."), _vocabulary(model)]
    if isinstance(model.inputs.prompter, ChatPrompter):
        findings += template_findings(model, model.inputs.prompter, folder)
    try:
        findings += _numbers(model, folder, options)
        facts |= _sample(model)
    except RequestError as error:
        findings.append(Finding("sample", "problem", str(error)))
    return Checkup(facts, findings)


def _kv_mb(model: Model) -> float | None:
    """None where the model keeps a cache of its own."""
    kv_bytes_per_token = model.selected.runner.kv_bytes_per_token
    return None if kv_bytes_per_token is None else round(kv_bytes_per_token * model.inputs.context / 2**20, 1)


def _vocabulary(model: Model) -> Finding:
    tokens = len(model.inputs.tokenizer)
    rows = model.checkpoint.vocab_size
    sizes = f"The tokenizer has {tokens:,} tokens and the embedding has {rows:,} rows"
    if tokens > rows:
        return Finding("vocabulary", "problem", f"{sizes}. Were tokens added without `resize_token_embeddings`?")
    if rows - tokens > min(USUAL_PADDING, rows // 10):
        return Finding("vocabulary", "problem", f"{sizes}. Is this the tokenizer that it was trained with?")
    return Finding(
        "vocabulary", "ok", f"{sizes}{'; the rest are padding, and never sampled' if rows > tokens else ''}."
    )


def _numbers(model: Model, folder: Path, options: RunnerOptions) -> list[Finding]:
    runner = model.selected.runner
    dtype = model.selected.precision
    tokens = model.inputs.prepare(Request(QUESTION)).unfinished[0].sequence.tokens[-parity.PROBE_TOKENS * 2 :]
    hf_model = load_hf_model(folder, torch.float32, options.trust_remote_code)
    peaks = [0.0]

    def record_peak(_module: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point() and output.numel():
            peaks.append(float(output.abs().max()))

    for module in hf_model.modules():
        module.register_forward_hook(record_peak)
    expected = parity.hf_logits(hf_model, tokens, widen=False) + head_bias(folder)
    error = parity.relative_error(parity.runner_logits(runner, tokens), expected)
    tolerance = parity.TOLERANCES[dtype]
    difference = (
        f"They differ from plain transformers in float32 by {error:.1e} of the largest (allowed: {tolerance:g})."
    )
    return [
        Finding("logits", "ok" if error <= tolerance else "problem", difference),
        _float16(max(peaks), "float16" in (*model.checkpoint.stored_dtypes, dtype)),
    ]


def _float16(peak: float, in_use: bool) -> Finding:
    if peak <= FLOAT16_MAX:
        return Finding("float16", "ok", f"Activations reach {peak:,.0f} on the sample, within float16's range.")
    message = f"Activations reach {peak:,.0f} and would overflow float16. Train and serve in bfloat16 or float32."
    return Finding("float16", "problem" if in_use else "warning", message)


def _sample(model: Model) -> dict[str, Any]:
    job = model.inputs.prepare(Request(QUESTION, options={"temperature": 0, "max_tokens": SAMPLE_TOKENS}))
    model.core.add(job)
    text = ""
    times = []
    while model.core.busy:
        model.core.step()
        for _, event in model.core.take_events():
            if isinstance(event, Delta):
                text += event.text
                times.append(time.perf_counter())
            elif isinstance(event, Ended) and event.error:
                raise event.error
    speed = round((len(times) - 1) / (times[-1] - times[0]), 1) if times[1:] else None
    return {"prompt": QUESTION[0]["content"], "sample": text, "tokens_per_second": speed}
