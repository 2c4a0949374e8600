"""Activations are functions of a single value. They apply to a matmul's outputs, or as an operation of their own."""

import math
from typing import NamedTuple

from kobento.runners.batch import Batch
from kobento.runners.cpu.operations import by_row
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Rows, row_of
from kobento.runners.native.simd import (
    LANES,
    Vector,
    exp,
    exp2,
    load,
    magnitude,
    maximum,
    multiply_add,
    soft_cap,
    splat,
    store,
    where_less,
)

SILU, GELU_TANH, GELU_ERF, RELU, SIGMOID, IDENTITY, SCALE, SOFT_CAP = range(8)
ACTIVATIONS = {
    "silu": SILU,
    "gelu_tanh": GELU_TANH,
    "gelu_erf": GELU_ERF,
    "relu": RELU,
    "sigmoid": SIGMOID,
    "identity": IDENTITY,
}

# The coefficients of a polynomial in z, highest power first, for log2 of the normal distribution's tail beyond z.
# They are fitted for z from 0 to 6, so that GELU's error is under 1e-7.
_LOG_TAIL = (2.90411702e-5, -7.32311932e-4, 7.95374931e-3, -5.32050546e-2, -0.458934864, -1.15114493, -0.999999097)


class Activate(NamedTuple):
    """Sets rows = function(rows), times `factors` if it is gated."""

    rows: Rows
    width: int
    function: int
    parameter: float  # of SCALE and SOFT_CAP
    gated: bool
    factors: Rows


@by_row
def activate(op: Activate, batch: Batch, row: int) -> None:
    """Activates one row in place. Rows are padded to whole vectors, so it may write a little past their width."""
    values = row_of(op.rows, row)
    factors = row_of(op.factors, row)
    for i in range(0, op.width, LANES):
        x = activated(load(values, i), op.function, op.parameter)
        store(values, i, x * load(factors, i) if op.gated else x)


@kernel
def activated(x: Vector, function: int, parameter: float) -> Vector:
    """Returns the function's value for each lane."""
    if function == SILU:
        return x * _sigmoid(x)
    if function == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return x * _sigmoid(splat(2 * math.sqrt(2 / math.pi)) * multiply_add(splat(0.044715) * x * x, x, x))
    if function == GELU_ERF:
        return _gelu(x)
    if function == RELU:
        return maximum(x, splat(0))
    if function == SIGMOID:
        return _sigmoid(x)
    if function == IDENTITY:
        return x
    return x * splat(parameter) if function == SCALE else soft_cap(x, parameter)


@kernel
def _sigmoid(x: Vector) -> Vector:
    return splat(1) / (splat(1) + exp(splat(0) - x))


@kernel
def _gelu(x: Vector) -> Vector:
    """Returns the exact GELU, x * P(X < x), which is relu(x) - |x| * P(X > |x|)."""
    z = magnitude(x)
    z = where_less(z, splat(6), z, splat(6))
    series = splat(_LOG_TAIL[0])
    for coefficient in _LOG_TAIL[1:]:
        series = multiply_add(series, z, splat(coefficient))
    return maximum(x, splat(0)) - z * exp2(series)
