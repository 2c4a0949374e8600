"""Picks the fastest runner that is right for a model. torch is imported only to check one, or to be one."""

import importlib.util
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from kobento import load_progress
from kobento.errors import ModelError
from kobento.machine import return_freed_memory
from kobento.runners.base import Runner, UnsuitableRunner
from kobento.runners.cpu.runner import FusedRunner
from kobento.runners.files.versions import FilesChanged
from kobento.runners.juliagpt import JuliaGPTRunner
from kobento.runners.loading.checkpoint import Checkpoint, Description
from kobento.runners.native.jit import FINGERPRINT

if TYPE_CHECKING:
    from kobento.runners.selection.parity import Reach, Reference

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SelectedRunner:
    runner: Runner
    reason: str
    precision: str
    parameters: int


@dataclass(frozen=True)
class _Candidate:
    name: str
    described: bool  # it compiles the ModelConfig, where the others run transformers' class
    build: Callable[..., Runner]  # from that config or that class


def select_runner(checkpoint: Checkpoint, context: int) -> SelectedRunner:
    hf_model = cache(partial(_load_hf_model, checkpoint))
    reasons: list[str] = []

    def selected(runner: Runner, described: Description | None = None) -> SelectedRunner:
        runner = JuliaGPTRunner(runner, checkpoint.path) if checkpoint.juliagpt else runner
        if described:
            return SelectedRunner(runner, "; ".join(reasons), checkpoint.precision, described.parameters)
        weakref.finalize(runner, hf_model().to, "meta").atexit = False  # frees the weights of one that refers to itself
        return SelectedRunner(runner, "; ".join(reasons), checkpoint.dtype, hf_model().num_parameters())

    for candidate in _candidates(checkpoint, context):
        try:
            runner = _checked(candidate, checkpoint, context, hf_model)
        except ModelError:
            raise
        except Exception as error:
            if checkpoint.files.have_changed():  # which is no fault of this runner
                raise FilesChanged(checkpoint.path) from error
            if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
                raise ModelError(f"There is not enough memory for it on the {checkpoint.device}: {error}") from error
            reasons.append(f"not {candidate.name}, as {error if isinstance(error, UnsuitableRunner) else repr(error)}")
            if checkpoint.description or not isinstance(error, UnsuitableRunner):
                logger.warning("Trying a simpler runner: %s.", reasons[-1])
        else:
            reasons.append("it matches transformers' forward pass")
            return selected(runner, checkpoint.description if candidate.described else None)

    from kobento.runners.hf.plain import PlainRunner
    from kobento.runners.hf.whole import WholeRunner

    if hf_model.cache_info().currsize:  # a check may have replaced its attention
        hf_model().to("meta")  # frees its weights, as above
        hf_model.cache_clear()
    return selected((WholeRunner if checkpoint.pipeline else PlainRunner)(hf_model(), context, checkpoint.device))


def _candidates(checkpoint: Checkpoint, context: int) -> Iterator[_Candidate]:
    """Fastest first."""
    given: dict[str, Any] = {"context": context, "options": checkpoint.options, "device": checkpoint.device}
    if checkpoint.device == "cpu":
        yield _Candidate("fused", True, partial(FusedRunner, checkpoint=checkpoint, context=context))
    elif importlib.util.find_spec("triton"):
        from kobento.runners.cuda.runner import fused_runner, packed_runner

        yield _Candidate("packed+triton+graphs+fused", True, partial(fused_runner, checkpoint=checkpoint, **given))
        if not checkpoint.pipeline:
            yield _Candidate("packed+triton+graphs", False, partial(packed_runner, graphs=True, **given))
            yield _Candidate("packed+triton", False, partial(packed_runner, graphs=False, **given))
    if checkpoint.pipeline:
        return

    from kobento.runners.hf.packed import PackedModel, PackedRunner

    yield _Candidate("packed", False, lambda hf_model: PackedRunner(PackedModel(hf_model), **given))


def _load_hf_model(checkpoint: Checkpoint, *, streamed: bool = False) -> Any:
    from kobento.runners.hf.loading import load_hf_model, use_threads
    from kobento.runners.selection.reference import hf_model_of

    use_threads(checkpoint.options.threads)
    if streamed or checkpoint.gguf:
        return hf_model_of(checkpoint, streamed=streamed)
    return load_hf_model(checkpoint.path, checkpoint.dtype, checkpoint.options.trust_remote_code)


def _checked(candidate: _Candidate, checkpoint: Checkpoint, context: int, hf_model: Callable[[], Any]) -> Runner:
    """A verdict is remembered for these files, with this code, on this CPU. A GPU is checked at every load."""
    described = checkpoint.description if candidate.described else None
    if candidate.described and not described:
        raise UnsuitableRunner(checkpoint.objection)

    def build(reach: "Reach | None") -> Runner:
        if described:
            return candidate.build(reach.cut(described.config) if reach else described.config)
        return candidate.build(hf_model())

    precision = checkpoint.precision if described else checkpoint.dtype
    verdict = "verdict", candidate.name, precision, checkpoint.dtype, context, FINGERPRINT
    if checkpoint.device == "cpu" and checkpoint.recall(*verdict):
        return build(None)

    load_progress.begin("checking it against transformers")
    from kobento.runners.hf.survey import refuse_unpackable
    from kobento.runners.selection import parity

    if described:
        runner = parity.checked(build, _references(checkpoint, described, context))
    else:
        refuse_unpackable(hf_model().to(checkpoint.device))
        with closing(parity.references(hf_model(), precision, context, None)) as references:
            runner = parity.checked(build, references)
    checkpoint.remember(*verdict)
    return runner


def _references(checkpoint: Checkpoint, described: Description, context: int) -> "list[Reference]":
    """transformers' copy of the weights is freed before the runner makes its own."""
    from kobento.runners.selection import parity

    hf_model = _load_hf_model(checkpoint, streamed=checkpoint.streams_reference)
    try:
        parity.refuse_unread_settings(hf_model.config, checkpoint.settings, described.settings_read)
        return list(parity.references(hf_model, checkpoint.precision, context, described.config))
    finally:
        hf_model.to("meta")  # it may refer to itself
        return_freed_memory()
