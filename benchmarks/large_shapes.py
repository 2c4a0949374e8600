"""Measures models' memory and speed, up to the largest shapes. Each runs in a process of its own."""

import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.models import SMOLLM2, hub_folder, load, save_random, seconds_for
from benchmarks.report import Figures, print_figures
from kobento.engine.structured.token_bytes import TokenBytes
from kobento.operating_system import return_freed_memory
from kobento.runners.hf.tokenizer import load_tokenizer


def _megabytes(field: str) -> float:
    """Returns a figure of this process's memory, by its name in /proc/self/status."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def _tokenizer_megabytes(folder: Path) -> float:
    """Returns the memory that the tokenizer and llguidance's table of it take. Neither is Kobento's to choose."""
    before = _megabytes("VmRSS")
    tokenizer = load_tokenizer(folder)
    _kept = TokenBytes(tokenizer.backend_tokenizer, len(tokenizer), frozenset({tokenizer.eos_token_id}))
    return_freed_memory()
    return _megabytes("VmRSS") - before


def _measure(folder: Path, weights: str, tokens: int) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:  # what the runtime takes is known once a model has run
        seconds_for(load(save_random("tiny", Path(scratch)), weights), [[5]], 2)
    runtime = _megabytes("VmRSS")
    model = load(folder, weights)
    return_freed_memory()  # as a server does
    rng = random.Random(0)
    assert model.selected.runner.name == "fused", model.selected.reason
    memory = {
        "weights, MB": model.plan.weight_bytes() / 2**20,
        "runtime, MB": runtime,
        "peak above it, MB": _megabytes("VmHWM") - runtime,
        "resident above it, MB": _megabytes("VmRSS") - runtime,
        "the tokenizer, MB": _tokenizer_megabytes(folder),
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
