"""Picks the fastest runner that is right for a model."""

import contextlib
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from runners import parity
from runners.base import Runner, RunnerOptions
from runners.fused.families import unsupported_part
from runners.fused.runner import FusedRunner
from runners.juliagpt import JuliaGPTRunner, is_juliagpt
from runners.native.jit import FINGERPRINT
from runners.native.simd import INSTRUCTION_SET
from runners.plain import PlainRunner
from runners.stock import choose_dtype, default_device, load_stock

logger = logging.getLogger(__name__)

# The fused decoder computes in float32 from float32 and bfloat16 weights alike, and so does its reference.
FUSED_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Choice:
    runner: Runner
    reason: str
    dtype: torch.dtype
    parameters: int


def choose_runner(folder: Path, config: Any, context: int, options: RunnerOptions) -> Choice:
    torch.set_num_threads(options.threads)
    device = default_device()
    dtype = choose_dtype(config, options.weights, device)
    stock = load_stock(folder, dtype, options.trust_remote_code)
    parameters = stock.num_parameters()

    runner: Runner | None = None
    if not (reason := _why_not_fused(stock.config, device)):
        verdict = _verdict_file(folder, dtype, options)
        runner, reason = _checked(lambda: FusedRunner(stock, context, options), stock, context, verdict)
        if runner is None:
            logger.warning("%s, so the plain runner takes over.", reason)
            stock = load_stock(folder, dtype, options.trust_remote_code)
    runner = runner or PlainRunner(stock, context, device)
    return Choice(JuliaGPTRunner(runner, folder) if is_juliagpt(config) else runner, reason, dtype, parameters)


def _why_not_fused(config: Any, device: str) -> str | None:
    if device != "cpu":
        return "the fused decoder is for CPUs"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its RoPE changes with the sequence's length"
    missing = unsupported_part(config)
    return missing and f"the fused decoder lacks {missing}"


def _checked(build: Callable[[], Runner], stock: Any, context: int, verdict: Path | None) -> tuple[Runner | None, str]:
    """The reference comes first, because building uses up the stock model's weights."""
    agreement = f"it matches the stock forward pass ({INSTRUCTION_SET} kernels)"
    if verdict and verdict.exists():
        return build(), agreement
    tokens = parity.probe_tokens(stock.config.vocab_size, context)
    reference = parity.stock_logits(stock, tokens)
    runner = build()
    error = parity.relative_error(parity.runner_logits(runner, tokens), reference)
    if not error <= FUSED_TOLERANCE:
        return None, f"The {runner.name} runner's logits differ from the stock forward pass by {error:.1e}"
    if verdict:
        with contextlib.suppress(OSError):  # without a cache, the check just runs again
            verdict.parent.mkdir(parents=True, exist_ok=True)
            verdict.touch()
    return runner, agreement


def _verdict_file(folder: Path, dtype: torch.dtype, options: RunnerOptions) -> Path | None:
    """It exists if these files passed with this code on this CPU."""
    if options.cache_dir is None:
        return None
    files = sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in folder.glob("*.*"))
    key = repr((files, dtype, FINGERPRINT, transformers.__version__))
    return options.cache_dir / "verdicts" / hashlib.sha256(key.encode()).hexdigest()[:32]
