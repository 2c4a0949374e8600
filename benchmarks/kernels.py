"""Measures each format's matrix product by itself, as a share of what this CPU's memory and arithmetic allow."""

import time
from pathlib import Path

import numpy as np

from benchmarks.ceilings import bytes_per_second, products_per_second
from benchmarks.models import THREADS
from benchmarks.report import Figures, in_turns, print_figures
from kobento.runners.base import StepLimits
from kobento.runners.batch import TOKENS, BatchBuffer
from kobento.runners.cpu.builder import Builder
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.cpu.tiles.tile import INT8
from kobento.runners.models.config import Linear
from kobento.runners.models.storage import INT4_CODINGS
from kobento.runners.native.memory import Floats, aligned_floats
from kobento.runners.weights.groups import Coding, Storage
from kobento.runners.weights.source import Weight, WeightSource

OUTPUTS, INPUTS = 4096, 2048
MEMORY_WORDS = 64 << 20  # a matrix is repeated until it fills so many, so that it has to come from memory
ROWS = (1, 16, 256)
STORAGES: dict[str, Storage] = {
    "float32": "float32",
    "bfloat16": "bfloat16",
    "int8": "int8",
    **{f"int4, {bits} bits": coding for bits, coding in INT4_CODINGS.items()},
    "Q8_0": Coding(8, 32),
    "Q6_K": Coding(6, 16),
    "Q5_0": Coding(5, 32),
    "Q4_K": Coding(4, 32, affine=True),
    "Q4_0": Coding(4, 32),
}


class _Products:
    """Times the products of some rows with one matrix after another. Their weights are whatever `memory` holds."""

    def __init__(self, storage: Storage, memory: Floats, pool: ThreadPool) -> None:
        self._pool = pool
        self._buffer = BatchBuffer(StepLimits(), vocab_size=1, context=1, block_count=1)
        weight = Weight("matrix", (OUTPUTS, INPUTS))
        builder = Builder(WeightSource.of_arrays({}), "float32", {weight: storage}, None, self._buffer, 1, THREADS)
        inputs = builder.buffer("inputs", INPUTS)
        inputs.as_array()[:] = np.random.default_rng(0).standard_normal(inputs.as_array().shape)
        builder.project(inputs, [Linear(weight)])
        *encoding, (product, over) = builder.operations(keep=lambda size, _: memory.view(np.uint8)[:size])
        self._run(AssembledProgram(encoding, self._buffer.batch), max(ROWS))
        self._matrix = product.matrix
        size = self._matrix.words.size
        copies = [self._matrix._replace(words=memory[start:]) for start in range(0, len(memory) - size, size)]
        self._copies = len(copies)
        self._program = AssembledProgram([(product._replace(matrix=each), over) for each in copies], self._buffer.batch)

    def measure(self, _: int) -> Figures:
        """Returns a percentage for each of ROWS: the least time that the machine would allow, over the time taken."""
        to_read = self._matrix.words.nbytes / bytes_per_second()
        to_multiply_a_row = OUTPUTS * INPUTS / products_per_second(min(self._matrix.format, INT8))
        shares = {}
        for rows in ROWS:
            least = self._copies * max(to_read, rows * to_multiply_a_row)
            shares[f"{rows} x {INPUTS:,}"] = 100 * least / self._run(self._program, rows)
        return shares

    def _run(self, program: AssembledProgram, rows: int) -> float:
        """Returns the seconds that the program takes for so many rows."""
        self._buffer.batch.counts[TOKENS] = rows
        began = time.perf_counter()
        self._pool.run(program)
        return time.perf_counter() - began


def kernels(_: Path) -> None:
    memory = aligned_floats(MEMORY_WORDS)
    memory.view(np.uint8)[:] = 0x3C  # which is an ordinary number in every format
    pool = ThreadPool(THREADS)
    contenders = {name: _Products(storage, memory, pool).measure for name, storage in STORAGES.items()}
    title = f"Inputs times a matrix of {OUTPUTS:,} outputs, as % of the ceiling"
    print_figures(title, in_turns(contenders, rounds=3))
