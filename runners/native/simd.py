"""A vector of LANES float32 values as a type of the kernels, with + - * / and the few operations that kernels need.

All of it but `finished` is target-neutral LLVM IR: only the width depends on the CPU.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from kobento.runners.native.instruction_sets import ARM, X86
from kobento.runners.native.language import call, kernel, primitive, stack_room
from kobento.runners.native.memory import I32, Floats
from kobento.runners.native.target import ARCHITECTURE, VECTORS

LANES = VECTORS.lanes
TILE_ROWS = VECTORS.tile_rows
TALL_ROWS = 32  # of a tile that keeps weights in the registers, and its sums in memory

Vector = Any  # exists only in compiled code
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)


# These stand for a Vector, and for a pointer to some, among a primitive's types.
VECTOR = "Vector"
VECTOR_POINTER = "Vector pointer"

for _operators, _emit in {
    (operator.add, operator.iadd): ir.IRBuilder.fadd,
    (operator.sub, operator.isub): ir.IRBuilder.fsub,
    (operator.mul, operator.imul): ir.IRBuilder.fmul,
    (operator.truediv, operator.itruediv): ir.IRBuilder.fdiv,
}.items():
    for _operator in _operators:
        primitive(VECTOR, VECTOR, VECTOR, spelled=_operator)(_emit)


def broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emits a vector that has the value in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return builder.shuffle_vector(first, first, WORDS(None))


splat = primitive(VECTOR, np.float32)(broadcast)


@primitive(VECTOR, Floats, int)
def load(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(builder.gep(pointer, [index]), FLOATS.as_pointer()), align=4)


@primitive(None, Floats, int, VECTOR)
def store(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [index]), FLOATS.as_pointer()), align=4)


def _tile_on_stack(builder: ir.IRBuilder, element: ir.Type, rows: int) -> ir.Value:
    return builder.bitcast(stack_room(builder, ir.ArrayType(FLOATS, 2 * rows)), element.as_pointer())


@primitive(VECTOR_POINTER)
def tile_registers(builder: ir.IRBuilder) -> ir.Value:
    """Returns room for a tile's sums. If only constants index it, it ends up in registers."""
    return _tile_on_stack(builder, FLOATS, TILE_ROWS)


@primitive(Floats)
def tile_memory(builder: ir.IRBuilder) -> ir.Value:
    """Returns room on the stack for TALL_ROWS rows of two vectors."""
    return _tile_on_stack(builder, ir.FloatType(), TALL_ROWS)


def stack_vectors(count: int) -> Callable[[], Floats]:
    """Returns a primitive that gives room on the stack for so many vectors."""

    def room(builder: ir.IRBuilder) -> ir.Value:
        return builder.bitcast(stack_room(builder, ir.ArrayType(FLOATS, count)), ir.FloatType().as_pointer())

    return primitive(Floats)(room)


@primitive(VECTOR, VECTOR)
def finished(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Returns the value, and keeps LLVM from starting on later work before it has been computed."""
    register = {X86: "v", ARM: "w"}.get(ARCHITECTURE)
    if not register:
        return value
    return builder.asm(ir.FunctionType(FLOATS, [FLOATS]), "", f"={register},0", [value], side_effect=True)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Returns a * b + c, fused where the CPU can."""
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def where_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    """Returns `then` in the lanes where a < b, which is false for NaN, and `otherwise` in the rest."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@primitive(np.bool_, VECTOR, VECTOR)
def all_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Whether a < b in every lane."""
    lanes = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(LANES))
    return builder.icmp_unsigned("==", lanes, lanes.type(-1))


@primitive(VECTOR, VECTOR, np.int32, np.int32, np.float32)
def keep_lanes(builder: ir.IRBuilder, value: ir.Value, first: ir.Value, stop: ir.Value, fill: ir.Value) -> ir.Value:
    """Returns `value` in the lanes where first <= lane < stop, and `fill` in the others."""
    lanes = WORDS(list(range(LANES)))
    started = builder.icmp_signed(">=", lanes, broadcast(builder, first))
    unfinished = builder.icmp_signed("<", lanes, broadcast(builder, stop))
    return builder.select(builder.and_(started, unfinished), value, broadcast(builder, fill))


@primitive(np.float32, VECTOR, int)
def lane_at(builder: ir.IRBuilder, value: ir.Value, index: ir.Value) -> ir.Value:
    return builder.extract_element(value, index)


def _partners(builder: ir.IRBuilder, value: ir.Value, distance: int) -> ir.Value:
    return builder.shuffle_vector(value, value, WORDS([lane ^ distance for lane in range(LANES)]))


def partners_at(distance: int) -> Callable[[Vector], Vector]:
    """Returns a primitive that gives each lane the value of lane `lane ^ distance`.

    A lane keeps its own value if that one is past the vector's end.
    """

    def partners(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return _partners(builder, value, distance % LANES)

    return primitive(VECTOR, VECTOR)(partners)


@primitive(np.float32, VECTOR)
def lane_sum(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    for level in reversed(range(LANES.bit_length() - 1)):
        value = builder.fadd(value, _partners(builder, value, 1 << level))
    return builder.extract_element(value, I32(0))


@primitive(np.float32, VECTOR)
def lane_max(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Returns the highest lane. The result is unspecified if a lane is NaN.

    LLVM's own reduction handles NaN, which makes it serial and slow.
    """
    for level in reversed(range(LANES.bit_length() - 1)):
        partners = _partners(builder, value, 1 << level)
        value = builder.select(builder.fcmp_ordered("<", value, partners), partners, value)
    return builder.extract_element(value, I32(0))


@primitive(VECTOR, VECTOR, np.int32)
def shift_bits_left(builder: ir.IRBuilder, value: ir.Value, bits: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.bitcast(value, WORDS), broadcast(builder, bits)), FLOATS)


@primitive(VECTOR, VECTOR)
def lane_hadamard(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Returns the unscaled Hadamard transform of the lanes."""
    for level in range(LANES.bit_length() - 1):
        signs = FLOATS([-1.0 if lane & (1 << level) else 1.0 for lane in range(LANES)])
        value = call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, value, signs, _partners(builder, value, 1 << level))
    return value


@kernel
def maximum(a: Vector, b: Vector) -> Vector:
    """Returns the higher value in each lane. A NaN in `a` comes through."""
    return where_less(a, b, b, a)


@kernel
def magnitude(values: Vector) -> Vector:
    return maximum(values, splat(0) - values)


ROUNDER = 1.5 * 2**23  # adding it leaves round(x) in the low bits
_LOG2_E = math.log2(math.e)
_LN2_HIGH = 355 / 512  # few bits, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXPONENT_ROUNDER = ROUNDER + 127  # adding it leaves a float32's biased exponent in the low bits
_MANTISSA_BITS = 23
_TAYLOR = tuple(1 / math.factorial(power) for power in range(7, -1, -1))  # of e^x, highest power first


@kernel
def exp(x: Vector) -> Vector:
    """Returns e^x, as 2^n * e^r with |r| <= ln(2) / 2. It is exactly 0 below -87, and levels off above 88."""
    x = where_less(splat(88), x, splat(88), x)
    rounded = multiply_add(x, splat(_LOG2_E), splat(_EXPONENT_ROUNDER))
    n = rounded - splat(_EXPONENT_ROUNDER)
    r = multiply_add(n, splat(-_LN2_LOW), multiply_add(n, splat(-_LN2_HIGH), x))
    series = splat(_TAYLOR[0])
    for coefficient in _TAYLOR[1:]:
        series = multiply_add(series, r, splat(coefficient))
    return where_less(x, splat(-87), splat(0), series * shift_bits_left(rounded, _MANTISSA_BITS))


def _power_of_two(degree: int) -> Callable[[Vector], Vector]:
    """Returns a kernel for 2^x, with x from -127 to 127.

    It computes 2^n * 2^r with |r| <= 1 / 2, and 2^r by a Taylor series of this degree.
    """
    taylor = tuple(math.log(2) ** power / math.factorial(power) for power in range(degree, -1, -1))

    @kernel
    def power_of_two(x: Vector) -> Vector:
        rounded = x + splat(_EXPONENT_ROUNDER)
        r = x - (rounded - splat(_EXPONENT_ROUNDER))
        series = splat(taylor[0])
        for coefficient in taylor[1:]:
            series = multiply_add(series, r, splat(coefficient))
        return series * shift_bits_left(rounded, _MANTISSA_BITS)

    return power_of_two


exp2 = _power_of_two(degree=6)
_rough_exp2 = _power_of_two(degree=4)


@kernel
def rough_exp(x: Vector) -> Vector:
    """Returns e^x for x <= 0, to four digits, which is enough beside 16-bit numbers. It is exactly 0 below -88."""
    return _rough_exp2(maximum(x * splat(_LOG2_E), splat(-127)))


@kernel
def soft_cap(x: Vector, cap: float) -> Vector:
    """Returns cap * tanh(x / cap)."""
    return splat(cap) - splat(2 * cap) / (exp(x * splat(2 / cap)) + splat(1))
