"""Random models of real shapes: their speed, and their memory while loading. Each runs in a process of its own."""

import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.models import load, save_random, seconds_for
from benchmarks.report import Figures, print_figures


def _megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def _measure(folder: Path, weights: str, tokens: int) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:  # what the runtime takes is known once a model has run
        seconds_for(load(save_random("tiny", Path(scratch)), weights), [[5]], 2)
    runtime, model, rng = _megabytes("VmRSS"), load(folder, weights), random.Random(0)
    assert model.chosen.runner.name == "fused", model.chosen.reason
    memory = {
        "weights, MB": model.chosen.parameters * model.chosen.dtype.itemsize / 2**20,
        "runtime, MB": runtime,
        "peak above it, MB": _megabytes("VmHWM") - runtime,
        "resident above it, MB": _megabytes("VmRSS") - runtime,
    }

    def prompts(count: int, length: int) -> list[Any]:
        return [rng.choices(range(1000), k=length) for _ in range(count)]

    return memory | {
        "solo, tokens/s": tokens / seconds_for(model, prompts(1, 8), tokens, temperature=0.7),
        "crowd, tokens/s": 16 * tokens / seconds_for(model, prompts(16, 8), tokens, temperature=0.7),
        "prefill, ms": 1e3 * seconds_for(model, prompts(1, 1000), 1),
    }


def _apart(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def gemmas(_: Path) -> None:
    """Gemma 4 E2B needs 10 GB of disk, and as much memory while it is written."""
    results: dict[str, Figures] = {}
    for shape, precisions, tokens in (("Gemma 3 270M", ("bfloat16", "int8"), 64), ("Gemma 4 E2B", ("bfloat16",), 16)):
        with tempfile.TemporaryDirectory() as scratch:
            folder = _apart(save_random, shape, Path(scratch))
            results |= {f"{shape}, {weights}": _apart(_measure, folder, weights, tokens) for weights in precisions}
    print_figures("Random models, in-process", results)
