"""The operations that work on one row at a time: norms, clamps, rotary positions and the choice of rows.

Rows are padded to whole vectors, so a loop may read a little past their width.
"""

import math
from typing import NamedTuple

import numpy as np

from kobento.runners.batch import Batch
from kobento.runners.cpu.operations import by_row
from kobento.runners.native.memory import Floats, Ints, Rows, row_of
from kobento.runners.native.simd import LANES, keep_lanes, lane_sum, load, multiply_add, splat, store


class Normalise(NamedTuple):
    """Applies LayerNorm or RMSNorm to each of `heads` neighbouring runs of `width` values."""

    source: Rows
    target: Rows
    heads: int
    width: int
    weight: Floats
    bias: Floats
    epsilon: float
    centred: bool
    accumulate: bool


@by_row
def normalise(op: Normalise, batch: Batch, row: int) -> None:
    width = np.float32(op.width)
    for head in range(op.heads):
        source = row_of(op.source, row)[head * op.width :]
        target = row_of(op.target, row)[head * op.width :]
        total = splat(0)
        squares = splat(0)
        if op.centred:
            for i in range(0, op.width, LANES):
                total += keep_lanes(load(source, i), 0, op.width - i, 0)
        mean = lane_sum(total) / width
        for i in range(0, op.width, LANES):
            deviation = keep_lanes(load(source, i) - splat(mean), 0, op.width - i, 0)
            squares = multiply_add(deviation, deviation, squares)
        scale = np.float32(1 / math.sqrt(lane_sum(squares) / width + op.epsilon))
        for i in range(op.width):
            value = (source[i] - mean) * scale * op.weight[i] + op.bias[i]
            target[i] = target[i] + value if op.accumulate else value


class Clamp(NamedTuple):
    """Sets the first `width` values of the target to those of the source, within the bounds. A NaN stays one."""

    source: Rows
    target: Rows
    width: int
    lowest: float
    highest: float


@by_row
def clamp(op: Clamp, batch: Batch, row: int) -> None:
    source = row_of(op.source, row)
    target = row_of(op.target, row)
    for i in range(op.width):
        raised = op.lowest if source[i] < op.lowest else source[i]
        target[i] = op.highest if raised > op.highest else raised


class Replace(NamedTuple):
    """Replaces the marked rows of the target by those of the source."""

    source: Rows
    target: Rows
    width: int
    marks: Ints  # [row]


@by_row
def replace(op: Replace, batch: Batch, row: int) -> None:
    if op.marks[row]:
        source = row_of(op.source, row)
        target = row_of(op.target, row)
        for i in range(op.width):
            target[i] = source[i]


class Angles(NamedTuple):
    """Writes the cosines, then the sines, by which a token's position turns each pair of a head's values."""

    frequencies: Floats  # [2, pairs]: for a short sequence, and for a long one
    pairs: int
    coordinates: Ints  # the batch's positions, or its coordinates
    offsets: Ints  # [pair]: where its axis starts in those
    scale: float
    target: Rows


@by_row
def angles(op: Angles, batch: Batch, row: int) -> None:
    target = row_of(op.target, row)
    frequencies = op.frequencies[batch.past_rope_boundary[row] * op.pairs :]
    for i in range(op.pairs):
        position = op.coordinates[op.offsets[i] + row]
        angle = np.float32(position) * frequencies[i]  # rounded to float32, as transformers does
        target[i] = math.cos(angle) * op.scale
        target[op.pairs + i] = math.sin(angle) * op.scale


class Rope(NamedTuple):
    """Applies RoPE in place. Value i of a head pairs with value i + pairs."""

    rows: Rows
    heads: int
    head_size: int
    pairs: int
    angles: Rows


@by_row
def rope(op: Rope, batch: Batch, row: int) -> None:
    cosines = row_of(op.angles, row)
    sines = cosines[op.pairs :]
    for head in range(op.heads):
        low = row_of(op.rows, row)[head * op.head_size :]
        high = low[op.pairs :]
        for i in range(op.pairs):
            low[i], high[i] = low[i] * cosines[i] - high[i] * sines[i], high[i] * cosines[i] + low[i] * sines[i]


class Select(NamedTuple):
    """Sets target[row] = source[rows[row]]."""

    source: Rows
    target: Rows
    width: int
    rows: Ints


@by_row
def select(op: Select, batch: Batch, row: int) -> None:
    source = row_of(op.source, op.rows[row])
    target = row_of(op.target, row)
    for i in range(0, op.width, LANES):
        store(target, i, load(source, i))
