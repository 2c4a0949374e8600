"""Picks the fastest runner that is right for a model."""

import contextlib
import hashlib
import importlib.util
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from kobento.errors import ModelError
from kobento.runners import parity
from kobento.runners.base import Runner, RunnerOptions, UnsuitableRunner
from kobento.runners.cpu.families import why_not_fused
from kobento.runners.cpu.runner import FusedRunner
from kobento.runners.hf.loading import choose_dtype, default_device, load_hf_model
from kobento.runners.hf.packed import PackedRunner
from kobento.runners.hf.plain import PlainRunner
from kobento.runners.hf.survey import why_not_packed
from kobento.runners.juliagpt import JuliaGPTRunner, is_juliagpt
from kobento.runners.native.jit import FINGERPRINT

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SelectedRunner:
    runner: Runner
    reason: str
    dtype: torch.dtype
    parameters: int


@dataclass(frozen=True)
class _Candidate:
    name: str
    dtype: torch.dtype
    objection: Callable[[Any], str | None]  # given the transformers model
    build: Callable[[Any], Runner]


def select_runner(folder: Path, config: Any, context: int, options: RunnerOptions) -> SelectedRunner:
    torch.set_num_threads(options.threads)
    device = default_device(options)
    dtype = choose_dtype(config, options.weights, device)
    hf_model = load_hf_model(folder, dtype, options.trust_remote_code)
    parameters = hf_model.num_parameters()
    reasons: list[str] = []

    def selected(runner: Runner, dtype: torch.dtype) -> SelectedRunner:
        runner = JuliaGPTRunner(runner, folder) if is_juliagpt(config) else runner
        return SelectedRunner(runner, "; ".join(reasons), dtype, parameters)

    for candidate in _candidates(device, dtype, context, options):
        hf_model = hf_model.to(device)
        if objection := _rope_objection(hf_model.config) or candidate.objection(hf_model):
            reasons.append(f"not {candidate.name}, as {objection}")
            continue
        try:
            runner = _checked(candidate, hf_model, context, _verdict_file(folder, candidate, options))
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise ModelError(f"There is not enough memory for it on the {device}: {error}") from error
        except Exception as error:
            reasons.append(f"not {candidate.name}, as {error if isinstance(error, UnsuitableRunner) else repr(error)}")
            logger.warning("Trying a simpler runner: %s.", reasons[-1])
            hf_model = load_hf_model(folder, dtype, options.trust_remote_code)  # the attempt has used it up
        else:
            reasons.append("it matches the transformers forward pass")
            return selected(runner, candidate.dtype)
    return selected(PlainRunner(hf_model, context, device), dtype)


def _candidates(device: str, dtype: torch.dtype, context: int, options: RunnerOptions) -> Iterator[_Candidate]:
    """Fastest first."""
    if device == "cpu":
        precision = torch.int8 if options.weights == "int8" else dtype
        fused = partial(FusedRunner, precision=precision, context=context, options=options)
        yield _Candidate("fused", precision, why_not_fused, fused)
    elif importlib.util.find_spec("triton"):
        from kobento.runners.cuda.decoder import why_not_fused_on_gpu
        from kobento.runners.cuda.runner import CudaRunner, runner_name

        for graphs, fuse in ((True, True), (True, False), (False, False)):
            cuda = partial(CudaRunner, context=context, options=options, device=device, graphs=graphs, fused=fuse)
            name = runner_name(graphs=graphs, fused=fuse)
            yield _Candidate(name, dtype, why_not_fused_on_gpu if fuse else why_not_packed, cuda)
    packed = partial(PackedRunner, context=context, options=options, device=device)
    yield _Candidate("packed", dtype, why_not_packed, packed)


def _rope_objection(config: Any) -> str | None:
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its RoPE changes with the sequence's length"
    return None


def _checked(candidate: _Candidate, hf_model: Any, context: int, verdict: Path | None) -> Runner:
    """The reference comes first, because building may use up the transformers model's weights."""
    if verdict and verdict.exists():
        return candidate.build(hf_model)
    tokens = parity.probe_tokens(hf_model.config.vocab_size, context)
    reference = parity.hf_logits(hf_model, tokens, widen=False)
    tolerance = parity.TOLERANCES[candidate.dtype]
    if candidate.name == "fused" and hf_model.dtype != torch.float32:
        # Most of its arithmetic is float32. A model that rounding upsets is allowed what transformers suffers.
        rounded = reference
        reference = parity.hf_logits(hf_model, tokens)
        tolerance *= max(1, 2 * parity.relative_error(rounded, reference) / parity.TOLERANCES[hf_model.dtype])
    runner = candidate.build(hf_model)
    error = parity.relative_error(parity.runner_logits(runner, tokens), reference)
    if not error <= tolerance:
        raise UnsuitableRunner(f"its logits differ from the transformers forward pass by {error:.1e}")
    if verdict:
        with contextlib.suppress(OSError):  # without a cache, the check just runs again
            verdict.parent.mkdir(parents=True, exist_ok=True)
            verdict.touch()
    return runner


def _verdict_file(folder: Path, candidate: _Candidate, options: RunnerOptions) -> Path | None:
    """It exists if these files passed with this code on this CPU. A GPU is checked at every load."""
    if options.cache_dir is None or default_device(options) != "cpu":
        return None
    files = sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in folder.glob("*.*"))
    key = repr((files, candidate.name, candidate.dtype, FINGERPRINT, transformers.__version__))
    return options.cache_dir / "verdicts" / hashlib.sha256(key.encode()).hexdigest()[:32]
