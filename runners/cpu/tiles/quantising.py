"""Rotated inputs and weights as bytes. Inputs are signed, and weights are stored unsigned, WEIGHT_ZERO too high.
Arm's dot instructions take signed weights, so there the tile takes WEIGHT_ZERO off as it loads them.

Without a dot instruction, the quickest way to multiply bytes gives int16 sums of neighbouring products, and the tile
adds up STEP_LINES of those before it widens them. So a GROUP of 16 values makes two sums of 8 products: one of the
first two bytes in each word, and one of the last two. Three things keep that exact:

- Two neighbouring inputs add up to at most 128, so the instruction never saturates: 128 * 255 < 2^15.
- A sum starts from its `offset`, which is -WEIGHT_ZERO times its inputs. It may wrap round on the way.
- Its 8 inputs, and its 8 weights, are each a vector no longer than 181, so it ends inside int16: 181^2 < 2^15.

A scale is raised until these hold. Rotated values are nearly Gaussian, so that costs less than half a bit.

An encoded row of n values starts with its bytes, and there each group is followed by a word with its two offsets.
There, too, the shorts from word n / 2 on have the sum of the inputs in each pair of groups, which int4 needs.
Word n is its scale, and word n + 1 what is still to be added to a sum for WEIGHT_ZERO.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kobento.runners.batch import Batch
from kobento.runners.cpu.operations import by_row
from kobento.runners.cpu.tiles.tile import INT8, STEP_LINES
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Floats, Rows, row_of
from kobento.runners.native.narrow import (
    HAS_INT8_DOT,
    SIGNED_WEIGHTS,
    add_shorts,
    byte_pair_products,
    int32_to_float,
    set_low_short,
    short_pair_products,
    splat_bits,
    store_low_bytes,
    subtract_shorts,
)
from kobento.runners.native.simd import (
    LANES,
    ROUNDER,
    Vector,
    lane_at,
    lane_max,
    lane_sum,
    load,
    magnitude,
    maximum,
    multiply_add,
    partners_at,
    splat,
)

WEIGHT_ZERO = 128
LEVELS = 127
GROUP = STEP_LINES * INT8
LONGEST = 179.5  # rounding 8 values can lengthen their vector by sqrt(8) / 2

_HALVES = np.array([[1, 0], [1, 0], [0, 1], [0, 1]] * STEP_LINES, np.float32)  # which sum each value of a group is in

# Each of these swaps the lanes that are so far apart.
_swap_1 = partners_at(1)
_swap_2 = partners_at(2)
_swap_4 = partners_at(4)
_swap_8 = partners_at(8)


def row_scales(rotated: Floats, for_dots: bool, step: int = 1) -> Floats:
    """Returns a scale for each row of weights, for a CPU with or without a dot instruction.

    The limits at the top of this file still hold once the weights are rounded to levels that are `step` apart.
    """
    further = (step - 1) / 2  # than rounding to a whole number moves a value
    scales = np.maximum(np.abs(rotated).max(axis=1), 1e-30) / (LEVELS - further)
    if for_dots:
        return scales
    squares = (np.square(rotated).reshape(-1, GROUP) @ _HALVES).reshape(len(rotated), -1)
    return np.maximum(scales, np.sqrt(squares.max(axis=1)) / (LONGEST - math.sqrt(8) * further))


def quantised_weights(rotated: Floats, for_dots: bool) -> tuple[NDArray[np.uint8], Floats]:
    """Returns the weights as bytes, and a scale for each row, for a CPU with or without a dot instruction."""
    scales = row_scales(rotated, for_dots)
    with np.errstate(invalid="ignore"):  # a NaN lives on in its row's scale
        return (np.rint(rotated / scales[:, None]) + WEIGHT_ZERO).astype(np.uint8), scales


class Quantise(NamedTuple):
    """Encodes rotated rows of inputs for the INT8 tile, in place."""

    rows: Rows
    width: int  # a multiple of HADAMARD_BLOCK


@by_row
def quantise(op: Quantise, batch: Batch, row: int) -> None:
    values = row_of(op.rows, row)
    total = splat(0)
    scale = _scale(values, op.width)
    for i in range(0, op.width, LANES):
        rounded = multiply_add(load(values, i), splat(1 / scale), splat(ROUNDER))
        total += rounded - splat(ROUNDER)
        store_low_bytes(values, i if HAS_INT8_DOT else i + i // GROUP * INT8, rounded)
    values[op.width] = scale
    values[op.width + 1] = -WEIGHT_ZERO * lane_sum(total) if HAS_INT8_DOT and not SIGNED_WEIGHTS else 0
    if not HAS_INT8_DOT:
        _write_offsets(values, op.width // GROUP)
        _write_unit_sums(values, op.width)


@kernel
def _scale(values: Floats, count: int) -> float:
    """Returns a row's scale, raised as far as the limits at the top of this file need."""
    largest = splat(1e-30)
    longest = splat(0)
    poison = splat(0)
    for group in range(0, count, GROUP):
        squares = splat(0)
        for i in range(group, group + GROUP, LANES):
            value = load(values, i)
            largest = maximum(magnitude(value), largest)
            poison = multiply_add(value, splat(0), poison)  # NaN if any value is NaN or Inf, which integers would hide
            if not HAS_INT8_DOT:
                largest = maximum(magnitude(value + _swap_1(value)), largest)
                squares = multiply_add(value, value, squares)
        squares += _swap_1(squares)
        if LANES > 4:
            squares += _swap_4(squares)
        if LANES > 8:
            squares += _swap_8(squares)
        longest = maximum(squares, longest)
    return max(lane_max(largest) / LEVELS, math.sqrt(lane_max(longest)) / LONGEST) + lane_sum(poison)


@kernel
def _write_offsets(words: Floats, groups: int) -> None:
    """Writes the word with its two offsets after each group of bytes."""
    for start in range(0, groups * (STEP_LINES + 1), STEP_LINES + 1):
        sums = byte_pair_products(splat_bits(WEIGHT_ZERO * 0x01010101), load(words, start))
        sums = add_shorts(sums, _swap_1(sums))
        words[start + STEP_LINES] = lane_at(subtract_shorts(splat(0), add_shorts(sums, _swap_2(sums))), 0)


@kernel
def unit_sums_of(encoded_row: Floats, width: int) -> Floats:
    return encoded_row[width // 2 :]


@kernel
def _write_unit_sums(words: Floats, width: int) -> None:
    """Writes a short for each of int4's units, which is a pair of groups, with the sum of its inputs."""
    ones = splat_bits(0x0101_0101)
    for unit in range(width // (2 * GROUP)):
        first = words[unit * 2 * (STEP_LINES + 1) :]
        sums = byte_pair_products(ones, load(first, 0))
        sums = add_shorts(sums, byte_pair_products(ones, load(first, STEP_LINES + 1)))
        sums = add_shorts(sums, _swap_1(sums))
        total = short_pair_products(add_shorts(sums, _swap_2(sums)), splat_bits(0x0001_0001))
        set_low_short(unit_sums_of(words, width), unit, lane_at(total, 0))


@kernel
def dequantised(sums: Vector, encoded_row: Floats, lines: int, scales: Vector) -> Vector:
    """Returns the tile's int32 sums for one row and a strip of columns, as the floats that they stand for."""
    factors = encoded_row[lines * INT8 :]
    return (int32_to_float(sums) + splat(factors[1])) * (splat(factors[0]) * scales)
