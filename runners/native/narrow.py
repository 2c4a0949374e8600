"""Arithmetic on 16-bit and 8-bit numbers. They travel in Vectors too: each lane is a 32-bit word of 2 or 4 of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from kobento.runners.native import neon
from kobento.runners.native.instruction_sets import ARM
from kobento.runners.native.language import call, kernel, primitive
from kobento.runners.native.memory import I8, I32, Floats
from kobento.runners.native.simd import FLOATS, LANES, VECTOR, WORDS, Vector, broadcast, multiply_add
from kobento.runners.native.target import ARCHITECTURE, DOTS, FEATURES

HAS_BFLOAT16_DOT = bool(DOTS.bfloat16)
HAS_INT8_DOT = bool(DOTS.int8)
SIGNED_WEIGHTS = DOTS.signed_weights  # whether `int8_dot` takes signed weights, and not unsigned ones

_I16 = ir.IntType(16)
_SHORTS = ir.VectorType(_I16, 2 * LANES)


def _dot_instruction(name: str) -> Callable[..., ir.Value]:
    """Returns a primitive that adds the products of inputs and weights to a total, with the instruction `name`.

    x86's is written as assembly, whose "side effect" keeps LLVM from merging loads, or moving a whole step's to its
    start. They would not fit in the registers. Also, LLVM's intrinsics for these change their types between releases.
    """

    def dot(builder: ir.IRBuilder, inputs: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
        if ARCHITECTURE == ARM:
            return neon.INSTRUCTIONS[name].emit(builder, inputs, weights, total)
        signature = ir.FunctionType(FLOATS, [FLOATS] * 3)
        return builder.asm(signature, f"{name} $3, $2, $0", "=v,0,v,v", [total, weights, inputs], side_effect=True)

    return primitive(VECTOR, VECTOR, VECTOR, VECTOR)(dot)


# Each adds a lane's products to its total: one float32, two bfloat16, or four bytes.
float32_dot = _dot_instruction(DOTS.float32) if DOTS.float32 else multiply_add
bfloat16_dot = _dot_instruction(DOTS.bfloat16)
int8_dot = _dot_instruction(DOTS.int8)


def input_splatter(name: str) -> Callable[[Floats, int], Vector]:
    """Returns a primitive that gives the dot instruction `name` one word of its inputs, in every lane.

    The word's index should be a constant. On Arm, the rest of its vector is read as well.
    """

    @primitive(VECTOR, Floats, int)
    def splat_input(builder: ir.IRBuilder, inputs: ir.Value, index: ir.Value) -> ir.Value:
        if ARCHITECTURE == ARM:
            return neon.splat_word(builder, inputs, index, neon.INSTRUCTIONS[name].factors)
        return broadcast(builder, builder.load(builder.gep(inputs, [index])))

    return splat_input


def _pair_products(x86: dict[int, str], narrow: ir.IntType, widen_first: Any) -> Callable[..., ir.Value]:
    """Returns a primitive that multiplies narrow integers, and adds neighbouring products.

    `x86` names the instruction for each LANES.
    """
    count = 32 * LANES // narrow.width
    wide = ir.IntType(2 * narrow.width)

    def multiply(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
        a, b = (builder.bitcast(value, ir.VectorType(narrow, count)) for value in (first, second))
        if {4: "ssse3", 8: "avx2", 16: "avx512bw"}[LANES] in FEATURES:
            sums = call(builder, f"llvm.x86.{x86[LANES]}", ir.VectorType(wide, count // 2), a, b)
        else:
            wider = ir.VectorType(wide, count)
            products = builder.mul(widen_first(builder, a, wider), builder.sext(b, wider))
            halves = (ir.VectorType(I32, count // 2)(list(range(start, count, 2))) for start in (0, 1))
            sums = builder.add(*(builder.shuffle_vector(products, products, half) for half in halves))
        return builder.bitcast(sums, FLOATS)

    return primitive(VECTOR, VECTOR, VECTOR)(multiply)


# Unsigned times signed bytes, to int16. The caller must see to it that each sum fits.
byte_pair_products = _pair_products(
    {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}, I8, ir.IRBuilder.zext
)
# Signed int16 times signed int16, to int32.
short_pair_products = _pair_products(
    {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}, _I16, ir.IRBuilder.sext
)


def _wrapping(emit: Any, kind: ir.VectorType) -> Callable[..., ir.Value]:
    """Returns a primitive that applies `emit` to two Vectors as integers of this kind, which wrap round."""

    def combine(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.bitcast(emit(builder, builder.bitcast(a, kind), builder.bitcast(b, kind)), FLOATS)

    return primitive(VECTOR, VECTOR, VECTOR)(combine)


add_shorts = _wrapping(ir.IRBuilder.add, _SHORTS)
subtract_shorts = _wrapping(ir.IRBuilder.sub, _SHORTS)
multiply_shorts = _wrapping(ir.IRBuilder.mul, _SHORTS)
add_words = _wrapping(ir.IRBuilder.add, WORDS)


@primitive(VECTOR, VECTOR, VECTOR)
def paired_shorts(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Returns words that have their first short from `first`, and their second from `second`."""
    is_second = ir.VectorType(ir.IntType(1), 2 * LANES)([0, 1] * LANES)
    shorts = builder.select(is_second, builder.bitcast(second, _SHORTS), builder.bitcast(first, _SHORTS))
    return builder.bitcast(shorts, FLOATS)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def _int16_dot_in_two(builder: ir.IRBuilder, inputs: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    """Does in two instructions what `vpdpwssd` does in one."""
    signature = ir.FunctionType(ir.LiteralStructType([FLOATS, FLOATS]), [FLOATS] * 3)
    text = "vpmaddwd $4, $3, $1\nvpaddd $1, $0, $0"
    results = builder.asm(signature, text, "=v,=&v,0,v,v", [total, weights, inputs], side_effect=True)
    return builder.extract_value(results, 0)


@kernel
def _portable_int16_dot(inputs: Vector, weights: Vector, total: Vector) -> Vector:
    return add_words(total, short_pair_products(inputs, weights))


if DOTS.int16:
    int16_dot = _dot_instruction(DOTS.int16)
elif LANES > 4:
    int16_dot = _int16_dot_in_two
else:
    int16_dot = _portable_int16_dot


@primitive(VECTOR, np.uint32)
def splat_bits(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    """Returns a Vector that has these 32 bits in every lane."""
    return broadcast(builder, builder.bitcast(word, ir.FloatType()))


@primitive(VECTOR, VECTOR)
def flip_top_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Turns each unsigned byte into the signed one that is 128 lower."""
    return builder.bitcast(builder.xor(builder.bitcast(value, WORDS), WORDS([0x8080_8080] * LANES)), FLOATS)


@primitive(VECTOR, Floats, int, int)
def load_bfloat16(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, half: ir.Value) -> ir.Value:
    """Loads the first or second bfloat16 of each word, as float32."""
    words = builder.load(builder.bitcast(builder.gep(pointer, [index]), WORDS.as_pointer()), align=4)
    first = builder.shl(words, WORDS([16] * LANES))
    second = builder.and_(words, WORDS([-1 << 16] * LANES))
    return builder.bitcast(builder.select(builder.trunc(half, ir.IntType(1)), second, first), FLOATS)


@primitive(VECTOR, Floats, int, int)
def load_float16(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, half: ir.Value) -> ir.Value:
    """Loads the first or second float16 of each word, as float32 times 2^-16.

    It takes every exponent as a normal one, so any CPU can do it.
    """
    words = builder.load(builder.bitcast(builder.gep(pointer, [index]), WORDS.as_pointer()), align=4)
    high = builder.select(builder.trunc(half, ir.IntType(1)), words, builder.shl(words, WORDS([16] * LANES)))
    # Move the exponent and mantissa to their places in a float32, and then fill in the exponent's three highest bits.
    fields = builder.and_(builder.ashr(high, WORDS([3] * LANES)), WORDS([0x8FFF_E000] * LANES))
    return builder.bitcast(builder.or_(fields, WORDS([0x3000_0000] * LANES)), FLOATS)


@primitive(VECTOR, VECTOR, np.int32, np.int32, np.int32)
def byte_fields(builder: ir.IRBuilder, value: ir.Value, start: ir.Value, width: ir.Value, to: ir.Value) -> ir.Value:
    """Returns the `width` bits of each byte from bit `start` on, moved to bit `to`."""
    mask = builder.mul(builder.sub(builder.shl(I32(1), width), I32(1)), I32(0x0101_0101))
    fields = builder.and_(
        builder.lshr(builder.bitcast(value, WORDS), broadcast(builder, start)), broadcast(builder, mask)
    )
    return builder.bitcast(builder.shl(fields, broadcast(builder, to)), FLOATS)


@primitive(VECTOR, VECTOR, np.int32)
def byte_of_words(builder: ir.IRBuilder, value: ir.Value, byte: ir.Value) -> ir.Value:
    """Returns one unsigned byte of each word, as a float."""
    low = builder.lshr(builder.bitcast(value, WORDS), broadcast(builder, builder.mul(byte, I32(8))))
    return builder.sitofp(builder.and_(low, WORDS([0xFF] * LANES)), FLOATS)


@primitive(VECTOR, VECTOR)
def int32_to_float(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.sitofp(builder.bitcast(value, WORDS), FLOATS)


def _element(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
    """Returns a pointer to element `index`, where the elements are of this kind."""
    return builder.gep(builder.bitcast(pointer, kind.as_pointer()), [index])


# From here on, an index counts narrow elements, not words.


@primitive(None, Floats, int, VECTOR)
def store_bfloat16(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Stores a Vector, rounded to bfloat16. Only a CPU with HAS_BFLOAT16_DOT can run it."""
    shorts = ir.VectorType(_I16, LANES)
    if ARCHITECTURE == ARM:
        rounded = neon.rounded_to_bfloat16(builder, value)
    else:
        signature = ir.FunctionType(shorts, [FLOATS])
        rounded = builder.asm(signature, "vcvtneps2bf16 $1, $0", "=v,v", [value], side_effect=False)
    builder.store(rounded, builder.bitcast(_element(builder, pointer, index, _I16), shorts.as_pointer()), align=1)


def _low_bits_storer(kind: ir.IntType) -> Callable[..., ir.Value]:
    """Returns a primitive that stores the low bits of each lane as an integer of this kind.

    A float to which ROUNDER was added has the nearest integer in its low bits.
    """

    def store_low_bits(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
        narrow = ir.VectorType(kind, LANES)
        target = builder.bitcast(_element(builder, pointer, index, kind), narrow.as_pointer())
        builder.store(builder.trunc(builder.bitcast(value, WORDS), narrow), target, align=1)

    return primitive(None, Floats, int, VECTOR)(store_low_bits)


store_low_bytes = _low_bits_storer(I8)
store_low_shorts = _low_bits_storer(_I16)


@primitive(None, Floats, int, np.float32)
def set_low_short(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Stores the low 16 bits of a single float."""
    builder.store(builder.trunc(builder.bitcast(value, I32), _I16), _element(builder, pointer, index, _I16))


@primitive(VECTOR, Floats, int)
def load_bytes_twice(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    """Loads LANES unsigned bytes, each into both shorts of its word."""
    source = builder.bitcast(_element(builder, pointer, index, I8), ir.VectorType(I8, LANES).as_pointer())
    words = builder.zext(builder.load(source, align=1), WORDS)
    return builder.bitcast(builder.or_(words, builder.shl(words, WORDS([16] * LANES))), FLOATS)


def _integer_loader(kind: ir.IntType) -> Callable[..., ir.Value]:
    """Returns a primitive that loads LANES signed integers of this kind, as floats."""

    def load_integers(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
        source = builder.bitcast(_element(builder, pointer, index, kind), ir.VectorType(kind, LANES).as_pointer())
        return builder.sitofp(builder.load(source, align=1), FLOATS)

    return primitive(VECTOR, Floats, int)(load_integers)


load_int8 = _integer_loader(I8)
load_int16 = _integer_loader(_I16)
