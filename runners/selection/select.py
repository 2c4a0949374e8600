"""Picks the fastest runner that is right for a model. torch is imported only for a runner that needs it."""

import importlib.util
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from kobento import load_progress
from kobento.errors import ModelError
from kobento.runners.base import KVDemand, Runner, UnsuitableRunner
from kobento.runners.cpu.runner import FusedRunner, kv_pool_for
from kobento.runners.files.versions import FilesChanged
from kobento.runners.loading.description import Description
from kobento.runners.loading.plan import LoadPlan, plan_load
from kobento.runners.native.target import HOST_NAME, INSTRUCTION_SET
from kobento.runners.selection import parity
from kobento.runners.selection.faults import failed_load
from kobento.runners.selection.findings import findings_of
from kobento.runners.weights.floats import DTYPES

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SelectedRunner:
    """A model's runner, with the reason why it was chosen, and what it holds."""

    runner: Runner
    reason: str
    precision: str
    parameters: int


@dataclass(frozen=True)
class _Candidate:
    name: str
    described: bool  # whether it compiles the ModelConfig, rather than running transformers' class
    build: Callable[..., Runner]  # takes that config, or the transformers model
    may_fail: bool = True  # it rests on a GPU's driver or a model's own class, so after any error the next is tried


def select_runner(plan: LoadPlan, context: int) -> SelectedRunner:
    """Returns the first candidate that passes its check, or else a plain runner, which needs none."""
    context = max(context, min(parity.PROBE_TOKENS, plan.context))  # the check needs that many positions
    hf_model = cache(partial(_load_hf_model, plan))
    reasons: list[str] = []

    def selected(runner: Runner, described: Description | None = None) -> SelectedRunner:
        if described:
            return SelectedRunner(runner, "; ".join(reasons), plan.precision, described.parameters)
        # A transformers model may refer to itself, so its weights are freed explicitly when the runner goes.
        weakref.finalize(runner, hf_model().to, "meta").atexit = False
        return SelectedRunner(runner, "; ".join(reasons), plan.dtype, hf_model().num_parameters())

    for candidate in _candidates(plan, context):
        try:
            runner = _checked(candidate, plan, context, hf_model)
        except ModelError:
            raise
        except Exception as error:
            if plan.checkpoint.files.have_changed():  # which is no fault of this runner
                raise FilesChanged(plan.path) from error
            if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
                raise ModelError(f"There is not enough memory for it on the {plan.device}: {error}") from error
            is_unsuitable = isinstance(error, UnsuitableRunner)
            if not is_unsuitable and not candidate.may_fail:
                raise failed_load(plan, f"start its {candidate.name} runner", error) from error
            reasons.append(f"not {candidate.name}, as {error if is_unsuitable else repr(error)}")
            if plan.description or plan.reader_failed or not is_unsuitable:
                logger.warning("Trying a simpler runner: %s.", reasons[-1], exc_info=not is_unsuitable)
        else:
            reasons.append("it matches transformers' forward pass")
            return selected(runner, plan.description if candidate.described else None)

    from kobento.runners.hf.plain import PlainRunner
    from kobento.runners.hf.whole import WholeRunner

    if hf_model.cache_info().currsize:  # a check may have replaced its attention
        hf_model().to("meta")  # frees its weights, as above
        hf_model.cache_clear()
    runner_class = WholeRunner if plan.checkpoint.pipeline else PlainRunner
    return selected(runner_class(hf_model(), context, plan.device))


def _candidates(plan: LoadPlan, context: int) -> Iterator[_Candidate]:
    """Yields the runners that might suit the model, fastest first."""
    common: dict[str, Any] = {"context": context, "options": plan.options, "device": plan.device}
    if plan.device == "cpu":
        build = partial(FusedRunner, plan=plan, context=context)
        yield _Candidate("fused", described=True, build=build, may_fail=False)
    elif importlib.util.find_spec("triton"):
        from kobento.runners.cuda.runner import fused_runner, packed_runner

        yield _Candidate("packed+triton+graphs+fused", described=True, build=partial(fused_runner, plan=plan, **common))
        if not plan.checkpoint.pipeline:
            yield _Candidate(
                "packed+triton+graphs", described=False, build=partial(packed_runner, graphs=True, **common)
            )
            yield _Candidate("packed+triton", described=False, build=partial(packed_runner, graphs=False, **common))
    if plan.checkpoint.pipeline:
        return

    from kobento.runners.hf.packed import PackedModel, PackedRunner

    yield _Candidate("packed", described=False, build=lambda hf_model: PackedRunner(PackedModel(hf_model), **common))


def _load_hf_model(plan: LoadPlan) -> Any:
    from kobento.runners.hf.loading import load_hf_model, use_threads
    from kobento.runners.selection.streamed import hf_model_of

    use_threads(plan.options.threads)
    if plan.checkpoint.gguf:
        return hf_model_of(plan, streamed=False)
    return load_hf_model(plan.path, plan.dtype, plan.options.trust_remote_code)


def _checked(candidate: _Candidate, plan: LoadPlan, context: int, hf_model: Callable[[], Any]) -> Runner:
    """Builds the candidate's runner and checks it against transformers. Raises UnsuitableRunner if it fails.

    A pass is remembered for these files, with this code, on this CPU. A GPU is checked at every load.
    """
    described = plan.description if candidate.described else None
    if candidate.described and not described:
        raise UnsuitableRunner(plan.objection)

    def build(limits: parity.ContextLimits | None) -> Runner:
        if described:
            return candidate.build(limits.cut(described.config) if limits else described.config)
        return candidate.build(hf_model())

    precision = plan.precision if described else plan.dtype
    verdict = "verdict", candidate.name, precision, plan.dtype, context, HOST_NAME, INSTRUCTION_SET
    if plan.device == "cpu" and plan.cache.recall(*verdict):
        return build(None)

    if described:
        findings = findings_of(plan)
        findings.refuse_if_uncheckable(plan)
        load_progress.begin("reading its weights")
        may_be_unsteady = described.config.is_encoder and plan.device == "cpu" and precision != "float32"
        in_float32 = partial(_in_float32, plan) if may_be_unsteady else None
        runner = parity.checked(build, findings.references, precision, described.config, in_float32)
    else:
        from kobento.runners.hf.probe import refuse_unpackable
        from kobento.runners.selection.reference import references

        load_progress.begin("checking it against transformers")
        refuse_unpackable(hf_model().to(plan.device))
        with closing(references(hf_model(), context, None)) as expected:
            runner = parity.checked(build, expected, precision, None)
    plan.cache.remember(*verdict)
    return runner


def _in_float32(plan: LoadPlan) -> tuple[parity.Reference, parity.Build]:
    """Returns the model's first reference in float32, and what builds a runner for it that leaves nothing cached."""
    float32_plan = plan_load(plan.path, replace(plan.options, weights="float32", cache=None))
    assert float32_plan.description
    config = float32_plan.description.config

    def build(limits: parity.ContextLimits | None) -> Runner:
        return FusedRunner(limits.cut(config) if limits else config, float32_plan, parity.PROBE_TOKENS)

    findings = findings_of(float32_plan)
    findings.refuse_if_uncheckable(float32_plan)
    return findings.references[0], build


def kv_demand(plan: LoadPlan, context: int) -> KVDemand:
    """Returns how much of the host's memory the model's KV cache can use."""
    if plan.device != "cpu":
        return KVDemand(one_context=0, most=0)
    if plan.description:
        pool = kv_pool_for(plan.description.config, plan, context, budget_bytes=0)
        return KVDemand.of(pool.kv_bytes_per_token, context, pool.state_blocks)
    # A key and a value in each layer are at most as wide as a hidden state, with few exceptions.
    return KVDemand.of(2 * plan.layers * plan.width * DTYPES[plan.dtype].itemsize, context)
