"""The operations that work on one row at a time: norms, rotary positions and activations.

Rows are padded to whole vectors, so a loop may read, and an activation write, a little past their width.
"""

import math
from typing import NamedTuple

import numpy as np

from runners.batch import Batch
from runners.native.jit import kernel
from runners.native.memory import Floats, Rows, row_of
from runners.native.simd import (
    LANES,
    Vector,
    exp,
    keep_lanes,
    lane_sum,
    load,
    maximum,
    multiply_add,
    soft_cap,
    splat,
    store,
    where_less,
)


class Normalize(NamedTuple):
    """LayerNorm or RMSNorm, over each of `heads` neighbouring runs of `width` values."""

    source: Rows
    target: Rows
    heads: int
    width: int
    weight: Floats
    bias: Floats
    epsilon: float
    centered: bool
    accumulate: bool


@kernel
def normalize(op: Normalize, row: int) -> None:
    width = np.float32(op.width)
    for head in range(op.heads):
        source, target = row_of(op.source, row)[head * op.width :], row_of(op.target, row)[head * op.width :]
        total, squares = splat(0), splat(0)
        if op.centered:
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


class Angles(NamedTuple):
    """The cosines, then the sines, by which a token's position turns each pair of a head's values."""

    frequencies: Floats
    pairs: int
    scale: float
    target: Rows


@kernel
def angles(op: Angles, batch: Batch, row: int) -> None:
    target = row_of(op.target, row)
    for i in range(op.pairs):
        angle = np.float32(batch.positions[row]) * op.frequencies[i]  # rounded to float32, as transformers does
        target[i], target[op.pairs + i] = math.cos(angle) * op.scale, math.sin(angle) * op.scale


class Rotate(NamedTuple):
    """RoPE in place. Value i of a head pairs with value i + pairs."""

    rows: Rows
    heads: int
    pairs: int
    angles: Rows


@kernel
def rotate(op: Rotate, row: int) -> None:
    cosines = row_of(op.angles, row)
    sines = cosines[op.pairs :]
    for head in range(op.heads):
        low = row_of(op.rows, row)[2 * head * op.pairs :]
        high = low[op.pairs :]
        for i in range(op.pairs):
            low[i], high[i] = low[i] * cosines[i] - high[i] * sines[i], high[i] * cosines[i] + low[i] * sines[i]


SILU, GELU_TANH, GELU_ERF, RELU, SCALE, SOFT_CAP = range(6)


class Activate(NamedTuple):
    """rows = function(rows), times `factors` if it is gated."""

    rows: Rows
    width: int
    function: int
    parameter: float  # of SCALE and SOFT_CAP
    gated: bool
    factors: Rows


@kernel
def activate(op: Activate, row: int) -> None:
    values, factors = row_of(op.rows, row), row_of(op.factors, row)
    for i in range(0, op.width, LANES):
        x = load(values, i)
        if op.function == SILU:
            x *= _sigmoid(x)
        elif op.function == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u)
            x *= _sigmoid(splat(2 * math.sqrt(2 / math.pi)) * multiply_add(splat(0.044715) * x * x, x, x))
        elif op.function == GELU_ERF:
            x *= _normal_cdf(x)
        elif op.function == RELU:
            x = maximum(x, splat(0))
        elif op.function == SCALE:
            x *= splat(op.parameter)
        else:
            x = soft_cap(x, op.parameter)
        store(values, i, x * load(factors, i) if op.gated else x)


@kernel
def _sigmoid(x: Vector) -> Vector:
    return splat(1) / (splat(1) + exp(splat(0) - x))


@kernel
def _normal_cdf(x: Vector) -> Vector:
    """Through formula 7.1.26 of Abramowitz and Stegun for erfc, whose error is under 1.5e-7."""
    z = maximum(x, splat(0) - x) * splat(math.sqrt(0.5))
    t, series = splat(1) / multiply_add(z, splat(0.3275911), splat(1)), splat(0)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + splat(coefficient)) * t
    tail = splat(0.5) * series * exp(splat(0) - z * z)
    return where_less(x, splat(0), tail, splat(1) - tail)


class Select(NamedTuple):
    """Copies the rows whose logits are wanted to the top of `target`."""

    source: Rows
    target: Rows
    width: int


@kernel
def select(op: Select, batch: Batch, output: int) -> None:
    source, target = row_of(op.source, batch.output_rows[output]), row_of(op.target, output)
    for i in range(0, op.width, LANES):
        store(target, i, load(source, i))
