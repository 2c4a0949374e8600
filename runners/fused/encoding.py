"""A row of float32 inputs, in the form that a format's tile multiplies.

INT8 rows and weights are both mixed by a Hadamard transform over each run of MIX values, which leaves their
products unchanged and spreads an outlier over the run. One scale for a whole row, and one for a whole column,
is then as exact as one for every 32 values is without it, and the inner loop is integer arithmetic alone.
"""

from typing import NamedTuple

import numpy as np

from runners.fused.tile import BFLOAT16
from runners.native.jit import kernel
from runners.native.memory import Floats, Rows, row_of
from runners.native.narrow import HAS_BFLOAT16_DOT, HAS_INT8_DOT, store_bfloat16, store_low_bytes, store_low_shorts
from runners.native.simd import (
    LANES,
    keep_lanes,
    lane_hadamard,
    lane_max,
    lane_sum,
    load,
    maximum,
    multiply_add,
    splat,
    store,
)

MIX = 64
WEIGHT_ZERO = 128  # INT8 weights are stored unsigned

_ROUNDER = 1.5 * 2**23  # adding it leaves round(x) in the low bits


class Encode(NamedTuple):
    source: Rows
    target: Rows
    width: int
    format: int


@kernel
def encode(op: Encode, row: int) -> None:
    source, target, padded = row_of(op.source, row), row_of(op.target, row), (op.width + MIX - 1) // MIX * MIX
    for i in range(0, padded, LANES):
        store(target, i, keep_lanes(load(source, i), 0, op.width - i, 0) if i < op.width else splat(0))
    if op.format == BFLOAT16:
        for_bfloat16_tile(target, padded)
    else:
        _quantize(target, padded)


@kernel
def for_bfloat16_tile(values: Floats, count: int) -> None:
    """In place. Without the dot instruction, the tile takes float32 as it is."""
    if HAS_BFLOAT16_DOT:
        for i in range(0, count, LANES):
            store_bfloat16(values, i, load(values, i))


@kernel
def hadamard(values: Floats, count: int) -> None:
    """In place and unscaled: doing it twice multiplies by MIX."""
    for i in range(0, count, LANES):
        store(values, i, lane_hadamard(load(values, i)))
    distance = LANES
    while distance < MIX:
        for i in range(0, count, LANES):
            if not i & distance:
                low, high = load(values, i), load(values, i + distance)
                store(values, i, low + high)
                store(values, i + distance, low - high)
        distance *= 2


@kernel
def _quantize(values: Floats, count: int) -> None:
    """In place. values[count] becomes the row's scale, and values[count + 1] what undoes WEIGHT_ZERO."""
    hadamard(values, count)
    largest, poison, total = splat(1e-30), splat(0), splat(0)
    for i in range(0, count, LANES):
        value = load(values, i)
        largest = maximum(maximum(value, splat(0) - value), largest)
        poison = multiply_add(value, splat(0), poison)  # NaN if any value is NaN or Inf, which integers would hide
    levels = 127 if HAS_INT8_DOT else min(32767, 2**31 // (256 * count))  # so that no sum overflows
    scale = lane_max(largest) / np.float32(levels) + lane_sum(poison)
    for i in range(0, count, LANES):
        rounded = multiply_add(load(values, i), splat(1 / scale), splat(_ROUNDER))
        total += rounded - splat(_ROUNDER)
        store_low_bytes(values, i, rounded) if HAS_INT8_DOT else store_low_shorts(values, i, rounded)
    values[count], values[count + 1] = scale, -WEIGHT_ZERO * scale * lane_sum(total)
