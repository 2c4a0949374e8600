"""Functions of a single value, for a matmul's outputs or as an operation of their own."""

import math
from typing import NamedTuple

from kobento.runners.native.jit import kernel
from kobento.runners.native.memory import Rows, row_of
from kobento.runners.native.simd import (
    LANES,
    Vector,
    exp,
    load,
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
    """Rows are padded to whole vectors, so it may write a little past their width."""
    values = row_of(op.rows, row)
    factors = row_of(op.factors, row)
    for i in range(0, op.width, LANES):
        x = activated(load(values, i), op.function, op.parameter)
        store(values, i, x * load(factors, i) if op.gated else x)


@kernel
def activated(x: Vector, function: int, parameter: float) -> Vector:
    if function == SILU:
        return x * _sigmoid(x)
    if function == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return x * _sigmoid(splat(2 * math.sqrt(2 / math.pi)) * multiply_add(splat(0.044715) * x * x, x, x))
    if function == GELU_ERF:
        return x * _normal_cdf(x)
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
def _normal_cdf(x: Vector) -> Vector:
    """Through formula 7.1.26 of Abramowitz and Stegun for erfc, whose error is under 1.5e-7."""
    z = maximum(x, splat(0) - x) * splat(math.sqrt(0.5))
    t = splat(1) / multiply_add(z, splat(0.3275911), splat(1))
    series = splat(0)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + splat(coefficient)) * t
    tail = splat(0.5) * series * exp(splat(0) - z * z)
    return where_less(x, splat(0), tail, splat(1) - tail)
