"""This module runs the checks that tell whether a model will behave here as it did in training."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kobento.check.findings import Checkup, Finding
from kobento.check.losses import loss_of
from kobento.check.quantising import cost_of_quantising
from kobento.check.samples import sample, side_by_side
from kobento.check.template_findings import template_findings
from kobento.check.training_data import Example
from kobento.check.vectors import examine_vectors
from kobento.engine.errors import RequestError
from kobento.engine.inputs.chat.prompts import ChatPrompter
from kobento.engine.inputs.chat.templates import QUESTION
from kobento.engine.models.model import Model, load_model
from kobento.engine.requests import Request
from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError
from kobento.runners.adapter import Adapter
from kobento.runners.base import BLOCK_SIZE, AdapterFolders, Logits, RunnerOptions, UnsuitableRunner
from kobento.runners.hf.loading import load_hf_model
from kobento.runners.loading.plan import QUANTISED, LoadPlan, plan_load
from kobento.runners.selection import parity
from kobento.runners.selection.reference import hf_logits
from kobento.runners.selection.streamed import hf_model_of

FLOAT16_MAX = 65504
USUAL_PADDING = 1024  # embeddings are often rounded up to a handy size


def examine(
    path: Path, spec: ModelSpec, options: RunnerOptions, adapter: AdapterFolders | None, examples: list[Example]
) -> Checkup:
    """Loads a model and returns its checkup. Raises ModelError if it can't load.

    `path` is a whole model, with any adapter merged in, or a GGUF base. The spec's `weights` come before the options'.
    """
    whole = plan_load(path, replace(options, weights=spec.weights or options.weights))
    unquantised = replace(options, weights="auto") if options.weights in QUANTISED else options
    findings = [Finding("weights", "ok", "None is missing.")]
    if adapter:
        base, model, sharing = _with_base(adapter, whole, spec)
        models = {"base": base, "fine_tune": model}
        findings.append(sharing)
    else:
        model = load_model(whole, spec)
        models = {"model": model}
    compared = base if adapter and whole.checkpoint.gguf else model  # the model whose weights `whole` has
    findings.append(_vocabulary(compared, whole.vocab_size))
    checkup = Checkup(_facts(model), findings)
    try:
        if whole.checkpoint.pipeline:
            examine_vectors(model, checkup, examples, unquantised)
            return checkup
        if isinstance(model.inputs.prompter, ChatPrompter):
            checkup.findings += template_findings(model, model.inputs.prompter)
        checkup.findings += _numbers(compared, whole)
        text, speed = sample(model, Request(QUESTION))
        checkup.facts |= {"prompt": QUESTION[0]["content"], "sample": text, "tokens_per_second": speed}
    except RequestError as error:
        checkup.findings.append(Finding("sample", "problem", str(error)))
        return checkup
    checkup.answers = side_by_side(models, examples) if adapter else []
    if examples:
        # The base's loss is where the training log starts, so it gets the fine-tune's tokens if it has them all.
        for name, scored in models.items():
            inputs = model.inputs if scored.inputs.vocab_size >= model.inputs.vocab_size else scored.inputs
            checkup.losses[name] = loss_of(scored, examples, inputs)
    if whole.options.weights in QUANTISED:
        shared = adapter if compared.processor.adapter else None
        cost = cost_of_quantising(compared, spec, whole, examples, unquantised, shared)
        if isinstance(cost, Finding):
            checkup.findings.append(cost)
        else:
            checkup.quantising = cost
    return checkup


def _with_base(folders: AdapterFolders, merged: LoadPlan, spec: ModelSpec) -> tuple[Model, Model, Finding]:
    """Returns the base, the fine-tune as a server would have it, and a finding on whether they share weights."""
    base = load_model(plan_load(folders.base, merged.options), spec)
    try:
        adapter = Adapter(folders, base.plan)
        model = load_model(base.plan, spec, adapter, [base.base])
    except UnsuitableRunner as reason:
        if merged.checkpoint.gguf:
            raise ModelError(f"It can't share its base, as {reason}, and can't be merged into a GGUF file.") from reason
        message = f"It can't share its base, as {reason}. It is served merged into a copy of that."
        return base, load_model(merged, spec), Finding("adapter", "warning", message)
    message = f"It shares its base's weights, and adds at most {adapter.weight_bytes() / 2**20:.1f} MB."
    return base, model, Finding("adapter", "ok", message)


def _facts(model: Model) -> dict[str, Any]:
    facts = {
        "kind": model.kind,
        "architecture": model.plan.checkpoint.model_type,
        "parameters": model.selected.parameters,
        "context": model.processor.context,
        "runner": model.selected.runner.name,
        "runner_reason": model.selected.reason,
        "device": model.selected.runner.device,
        "dtype": model.facts()["dtype"],
        "weights_mb": round(model.plan.weight_bytes() / 2**20, 1),
    }
    if not model.plan.checkpoint.pipeline:
        facts["kv_mb_per_full_context"] = _kv_mb(model)
    return facts


def _kv_mb(model: Model) -> float | None:
    """Returns the megabytes of KV cache that a full context takes, or None if the model keeps a cache of its own."""
    runner = model.selected.runner
    positions = model.inputs.context + runner.state_blocks * BLOCK_SIZE
    return None if runner.kv_bytes_per_token is None else round(runner.kv_bytes_per_token * positions / 2**20, 1)


def _vocabulary(model: Model, rows: int) -> Finding:
    """Returns a finding on whether the tokenizer fits an embedding of so many rows."""
    tokens = len(model.processor.tokenizer)
    sizes = f"The tokenizer has {tokens:,} tokens and the embedding has {rows:,} rows"
    if tokens > rows:
        first = model.processor.tokenizer.convert_ids_to_tokens(rows)
        message = (
            f"{sizes}, so a prompt with {first} or a later token is refused. Some models ship like that. If you added "
            "the tokens, call `resize_token_embeddings` before training."
        )
        return Finding("vocabulary", "warning", message)
    if rows - tokens > min(USUAL_PADDING, rows // 10):
        return Finding("vocabulary", "problem", f"{sizes}. Is this the tokenizer that it was trained with?")
    if rows > tokens:
        return Finding("vocabulary", "ok", f"{sizes}; the rest are padding, and never sampled.")
    return Finding("vocabulary", "ok", f"{sizes}.")


def _numbers(model: Model, whole: LoadPlan) -> list[Finding]:
    """Runs a prompt through transformers in float32, and returns the findings on the logits and on float16's range."""
    runner = model.selected.runner
    dtype = model.selected.precision
    prompt = model.inputs.prepare(Request(QUESTION)).unfinished[0].sequence.tokens
    tokens = prompt[-parity.PROBE_TOKENS * 2 :]
    if whole.streams_reference:
        hf_model = hf_model_of(whole, streamed=True, dtype="float32")
    else:
        hf_model = load_hf_model(whole.path, torch.float32, whole.options.trust_remote_code)
    peaks = [0.0]

    def record_peak(_module: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point() and output.numel():
            peaks.append(float(output.abs().max()))

    for module in hf_model.modules():
        module.register_forward_hook(record_peak)
    expected = hf_logits(hf_model, tokens, widen=False)
    actual = parity.runner_logits(runner, tokens, adapter=model.inputs.adapter)
    return [
        _logits(actual, expected, dtype, whole),
        _float16(max(peaks), in_use="float16" in (*model.plan.checkpoint.stored_dtypes, dtype)),
    ]


def _logits(actual: Logits, expected: Logits, dtype: str, whole: LoadPlan) -> Finding:
    """Returns a finding on how far the logits are from those expected.

    Where a load bounds only the median token, one token past the bound is a warning.
    """
    worst = parity.relative_error(actual, expected)
    tolerance = parity.TOLERANCES[dtype]
    message = f"They differ from plain transformers in float32 by {worst:.1e} of the largest (allowed: {tolerance:g})."
    if worst <= tolerance:
        return Finding("logits", "ok", message)
    measure = parity.measure_for(dtype, whole.description.config if whole.description else None)
    bounded = measure(actual, expected)
    if bounded <= tolerance:
        return Finding(
            "logits", "warning", f"{message} That is the worst token. The median one differs by {bounded:.1e}."
        )
    return Finding("logits", "problem", message)


def _float16(peak: float, in_use: bool) -> Finding:
    if peak <= FLOAT16_MAX:
        return Finding("float16", "ok", f"Activations reach {peak:,.0f} on the sample, within float16's range.")
    message = f"Activations reach {peak:,.0f} and would overflow float16. Train and serve in bfloat16 or float32."
    return Finding("float16", "problem" if in_use else "warning", message)
