"""Measures models' memory and speed, up to the largest shapes. Each runs in a process of its own."""

import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.memory import anonymous_megabytes, peak_of
from benchmarks.models import SMOLLM2, THREADS, hub_folder, save_random, seconds_for
from benchmarks.report import Figures, print_figures
from kobento.engine.models.model import load_model
from kobento.engine.specs import ModelSpec
from kobento.operating_system import return_freed_memory
from kobento.runners.base import RunnerOptions
from kobento.runners.files.cache import Cache
from kobento.runners.loading.plan import plan_load


def _measure(folder: Path, weights: str, tokens: int) -> Figures:
    this = psutil.Process()
    with tempfile.TemporaryDirectory() as empty, peak_of(this) as peak:
        options = RunnerOptions(weights, THREADS, kv_bytes=4 << 30, cache=Cache(Path(empty), 16 << 30), speculate=False)
        model = load_model(plan_load(folder, options), ModelSpec("benchmark", str(folder)))
    return_freed_memory()  # as a server does
    rng = random.Random(0)
    assert model.selected.runner.name == "fused", model.selected.reason
    memory = {
        "weights, MB": model.plan.weight_bytes() / 2**20,
        "anonymous peak, MB": peak.megabytes,
        "then kept, MB": anonymous_megabytes(this),
    }

    def prompts(count: int, length: int) -> list[Any]:
        return [rng.choices(range(1000), k=length) for _ in range(count)]

    return memory | {
        "solo, tokens/s": tokens / seconds_for(model, prompts(1, 8), tokens, temperature=0.7),
        "crowd, tokens/s": 16 * tokens / seconds_for(model, prompts(16, 8), tokens, temperature=0.7),
        "prefill, ms": 1e3 * seconds_for(model, prompts(1, 1000), 1),
    }


def _in_a_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def gemmas(_: Path) -> None:
    """Measures SmolLM2-135M and two Gemmas with random weights.

    Gemma 4 E2B needs 10 GB of disk, and as much memory while it is written.
    """
    both = ("bfloat16", "int8")
    results = {
        f"SmolLM2-135M, {weights}": _in_a_new_process(_measure, hub_folder(SMOLLM2), weights, 64) for weights in both
    }
    for shape, precisions, tokens in (("Gemma 3 270M", both, 64), ("Gemma 4 E2B", ("bfloat16", "int4"), 16)):
        with tempfile.TemporaryDirectory() as scratch:
            folder = _in_a_new_process(save_random, shape, Path(scratch))
            for weights in precisions:
                results[f"{shape}, {weights}"] = _in_a_new_process(_measure, folder, weights, tokens)
    print_figures("In-process; the Gemmas have random weights", results)
