"""Measures what this machine's memory and arithmetic can do at best, on the threads that Kobento uses."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.models import THREADS
from kobento.runners.cpu.tiles.tile import BFLOAT16, INT8, INT16
from kobento.runners.native import narrow
from kobento.runners.native.entry_points import EntryPoint, python_function
from kobento.runners.native.language import kernel
from kobento.runners.native.simd import LANES, Vector, lane_sum, multiply_add, splat, tile_registers

CHAINS = 12  # of dependent instructions: enough to hide their latency, and few enough for AVX2's registers
ROUNDS = 5_000_000
_MEMORY_BYTES = 512 << 20


def _seconds(work: Callable[[int], object]) -> float:
    """Returns how long it takes for all the threads to run `work`, each with its own number."""
    with ThreadPoolExecutor(THREADS) as pool:
        began = time.perf_counter()
        list(pool.map(work, range(THREADS)))
        return time.perf_counter() - began


@functools.cache
def _memory() -> list[Any]:
    return np.array_split(np.ones(_MEMORY_BYTES // 8, np.int64), THREADS)


def bytes_per_second(passes: int = 2) -> float:
    """Returns the speed of a plain read of 512 MB."""
    shares = _memory()
    return passes * _MEMORY_BYTES / _seconds(lambda thread: [shares[thread].max() for _ in range(passes)])


@kernel
def _in_shorts(inputs: Vector, weights: Vector, total: Vector) -> Vector:
    """Adds up int8 products in 16 bits, as a CPU without an int8 dot product does."""
    return narrow.add_shorts(total, narrow.byte_pair_products(weights, inputs))


def _instruction_of(format: int) -> tuple[Any, int]:
    """Returns the format's multiplying vector instruction, and how many products it makes."""
    if format == INT8:
        return narrow.int8_dot if narrow.HAS_INT8_DOT else _in_shorts, 4 * LANES
    if format == INT16:
        return narrow.int16_dot, 2 * LANES
    if format == BFLOAT16 and narrow.HAS_BFLOAT16_DOT:
        return narrow.bfloat16_dot, 2 * LANES
    return multiply_add, LANES


def _spinner(format: int) -> Any:
    """Returns a kernel that does nothing but the format's instruction, in CHAINS independent chains."""
    accumulate, _ = _instruction_of(format)

    def spin(rounds: int, value: float) -> float:
        sums = tile_registers()
        total = splat(0)
        for chain in range(CHAINS):
            sums[chain] = splat(value + chain)
        for _ in range(rounds):
            for chain in range(CHAINS):
                sums[chain] = accumulate(sums[chain], splat(value), sums[chain])
        for chain in range(CHAINS):
            total += sums[chain]
        return lane_sum(total)

    return spin


def products_per_second(format: int) -> float:
    """Returns the speed of the format's vector instruction alone, on values that are in registers already.

    AMX can do more.
    """
    _, products = _instruction_of(format)
    spin = python_function(EntryPoint(_spinner, format), release_gil=True)
    best_seconds = min(_seconds(lambda _: spin(ROUNDS, 0.5)) for _ in range(3))
    return THREADS * ROUNDS * CHAINS * products / best_seconds
