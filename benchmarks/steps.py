"""Measures where a step's time goes, beside the least that this CPU's memory and arithmetic allow."""

import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.ceilings import bytes_per_second, products_per_second
from benchmarks.models import SMOLLM2, THREADS, hub_folder, load
from benchmarks.report import Figures, in_turns, print_figures
from kobento.runners.base import Chunk
from kobento.runners.cpu.ops.attention import Attend
from kobento.runners.cpu.ops.matmul import Matmul
from kobento.runners.cpu.ops.split_attention import AttendInStretches
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.runner import FusedRunner
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.cpu.tiles.tile import INT8, PANEL

_BLOCKS = list(range(128))
STEPS = {
    "1 token after 100": [Chunk(sequence_id=0, tokens=[7], start=100, blocks=_BLOCKS, outputs=1)],
    "16 streams after 70": [
        Chunk(sequence_id=i, tokens=[7 + i], start=70, blocks=_BLOCKS[8 * i :], outputs=1) for i in range(16)
    ],
    "20 tokens after 1,000": [Chunk(sequence_id=0, tokens=list(range(20)), start=1000, blocks=_BLOCKS, outputs=1)],
    "256 tokens after 384": [Chunk(sequence_id=0, tokens=list(range(256)), start=384, blocks=_BLOCKS, outputs=1)],
}
PARTS = {
    "whole": lambda _: True,
    "matrix products": lambda operation: isinstance(operation, Matmul),
    "attention": lambda operation: isinstance(operation, Attend | AttendInStretches),
    "the rest": lambda operation: not isinstance(operation, Matmul | Attend | AttendInStretches),
}


class _Profile:
    """Times a step of one model, whole and in PARTS. A part is the step's program with only those operations."""

    def __init__(self, weights: str) -> None:
        runner = load(hub_folder(SMOLLM2), weights).selected.runner
        self._runner = runner  # it owns the memory that the programs point into
        assert isinstance(runner, FusedRunner)
        self._buffer = runner.buffer
        self._pool = ThreadPool(THREADS)
        self._products = [(op.matrix, over) for op, over in runner.operations if isinstance(op, Matmul)]
        self._attentions = [op for op, _ in runner.operations if isinstance(op, Attend)]
        self._programs = {}
        for name, is_in_part in PARTS.items():
            operations = [(op, over) for op, over in runner.operations if is_in_part(op)]
            self._programs[name] = AssembledProgram(operations, self._buffer.batch, THREADS)
        for first in range(0, len(_BLOCKS), 16):  # pages that were never written would all be one page of zeros
            self._buffer.fill(
                [Chunk(sequence_id=0, tokens=list(range(256)), start=0, blocks=_BLOCKS[first:], outputs=1)]
            )
            self._milliseconds(self._programs["whole"])

    def measure(self, chunks: list[Chunk], _: int) -> Figures:
        """Returns the milliseconds of each part of this step, and the least that the machine would allow."""
        self._buffer.fill(chunks)
        parts = {name: self._milliseconds(program) for name, program in self._programs.items()}
        weights = sum(matrix.words.nbytes for matrix, _ in self._products)
        products = 0
        for matrix, over in self._products:
            values_in_a_word = min(matrix.format, INT8)
            rows = int(self._buffer.batch.counts[over])
            products += matrix.panels * PANEL * matrix.lines * values_in_a_word * rows
        # Each token sees itself and all before it, and has a product with each of their keys and values.
        seen = sum(chunk.start + index + 1 for chunk in chunks for index in range(len(chunk.tokens)))
        attended = sum(2 * seen * op.gqa_group_size * op.cache.heads * op.cache.head_size for op in self._attentions)
        first_matrix = self._products[0][0]
        return parts | {
            "least to read the weights": 1e3 * weights / bytes_per_second(),
            "least to multiply them": 1e3 * products / products_per_second(min(first_matrix.format, INT8)),
            "least to attend": 1e3 * attended / products_per_second(self._attentions[0].cache.format),
        }

    def _milliseconds(self, program: Any) -> float:
        times = []
        for _ in range(3):
            began = time.perf_counter()
            self._pool.run(program)
            times.append(time.perf_counter() - began)
        return 1e3 * statistics.median(times)


def _shares(step: Figures) -> Figures:
    """Returns the speed of a step's products and of its attention, as a percentage of the most that is possible."""
    least_for_products = max(step["least to read the weights"], step["least to multiply them"])
    return {
        "matrix products": 100 * least_for_products / step["matrix products"],
        "attention": 100 * step["least to attend"] / step["attention"],
    }


def steps(_: Path) -> None:
    profiles = {weights: _Profile(weights) for weights in ("bfloat16", "int8", "int4")}
    contenders = {
        f"{step}, {weights}": partial(profile.measure, chunks)
        for step, chunks in STEPS.items()
        for weights, profile in profiles.items()
    }
    figures = in_turns(contenders, rounds=5)
    print_figures("A step of SmolLM2-135M, in ms", figures)
    print_figures("The same, as % of the ceiling", {name: _shares(step) for name, step in figures.items()})
