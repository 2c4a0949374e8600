"""Arithmetic on 16-bit and 8-bit numbers. They travel in Vectors too: each lane is a 32-bit word of 2 or 4 of them."""

from collections.abc import Callable

from llvmlite import binding, ir
from numba import types

from runners.native.jit import CPU_FEATURES, call, primitive
from runners.native.memory import FLOAT_POINTER, I32
from runners.native.simd import FLOATS, LANES, VECTOR, WORDS

HAS_BFLOAT16_DOT = LANES == 16 and "+avx512bf16" in CPU_FEATURES
HAS_INT8_DOT = LANES == 16 and "+avx512vnni" in CPU_FEATURES

_I8, _I16 = ir.IntType(8), ir.IntType(16)
_SHORTS = ir.VectorType(_I16, 2 * LANES)

binding.initialize_native_asmparser()


def _dot_instruction(name: str) -> Callable[..., ir.Value]:
    """As assembly, because LLVM's intrinsics for these change their types from release to release."""

    def dot(builder: ir.IRBuilder, inputs: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
        signature = ir.FunctionType(FLOATS, [FLOATS] * 3)
        return builder.asm(signature, f"{name} $3, $2, $0", "=v,0,v,v", [total, weights, inputs], side_effect=False)

    return primitive(VECTOR, VECTOR, VECTOR, VECTOR)(dot)


# Each adds a lane's products to its total: two of bfloat16, or four of signed inputs and unsigned weights.
bfloat16_dot, int8_dot = _dot_instruction("vdpbf16ps"), _dot_instruction("vpdpbusd")


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def int16_dot(builder: ir.IRBuilder, inputs: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    """Adds a lane's two products to its int32 total."""
    a, b = builder.bitcast(inputs, _SHORTS), builder.bitcast(weights, _SHORTS)
    if "+avx512bw" in CPU_FEATURES and LANES == 16:
        sums = call(builder, "llvm.x86.avx512.pmaddw.d.512", WORDS, a, b)
    elif LANES == 8:
        sums = call(builder, "llvm.x86.avx2.pmadd.wd", WORDS, a, b)
    else:
        wide = ir.VectorType(I32, 2 * LANES)
        products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
        halves = (WORDS(list(range(first, 2 * LANES, 2))) for first in (0, 1))
        sums = builder.add(*(builder.shuffle_vector(products, products, half) for half in halves))
    return builder.bitcast(builder.add(builder.bitcast(total, WORDS), sums), FLOATS)


def _reload(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, kind: ir.VectorType) -> ir.Value:
    """A load that LLVM can't merge with an earlier one: keeping that one's value would cost AVX2 a register."""
    barrier = ir.FunctionType(pointer.type, [pointer.type])
    opaque = builder.asm(barrier, "", "=r,0", [pointer], side_effect=True)
    return builder.load(builder.bitcast(builder.gep(opaque, [index]), kind.as_pointer()), align=4)


@primitive(VECTOR, FLOAT_POINTER, types.int64, types.int64)
def load_bfloat16(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, half: ir.Value) -> ir.Value:
    """The first or second bfloat16 of each word, as float32."""
    words = _reload(builder, pointer, index, WORDS)
    first, second = builder.shl(words, WORDS([16] * LANES)), builder.and_(words, WORDS([-1 << 16] * LANES))
    return builder.bitcast(builder.select(builder.trunc(half, ir.IntType(1)), second, first), FLOATS)


@primitive(VECTOR, FLOAT_POINTER, types.int64, types.int64)
def load_uint8(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, half: ir.Value) -> ir.Value:
    """Bytes 0 and 2, or 1 and 3, of each word, as int16."""
    shorts = _reload(builder, pointer, index, _SHORTS)
    even, odd = builder.and_(shorts, _SHORTS([0xFF] * 2 * LANES)), builder.lshr(shorts, _SHORTS([8] * 2 * LANES))
    return builder.bitcast(builder.select(builder.trunc(half, ir.IntType(1)), odd, even), FLOATS)


@primitive(VECTOR, VECTOR)
def int32_to_float(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.sitofp(builder.bitcast(value, WORDS), FLOATS)


def _element(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.gep(builder.bitcast(pointer, kind.as_pointer()), [index])


def _store_narrowed(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, words: ir.Value, kind: ir.Type) -> None:
    narrow = ir.VectorType(kind, LANES)
    target = builder.bitcast(_element(builder, pointer, index, kind), narrow.as_pointer())
    builder.store(builder.trunc(words, narrow), target, align=1)


# From here on, an index counts narrow elements, not words.


@primitive(types.void, FLOAT_POINTER, types.int64, VECTOR)
def store_bfloat16(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Only for a CPU with HAS_BFLOAT16_DOT."""
    shorts = ir.VectorType(_I16, LANES)
    rounded = builder.asm(ir.FunctionType(shorts, [FLOATS]), "vcvtneps2bf16 $1, $0", "=v,v", [value], side_effect=False)
    builder.store(rounded, builder.bitcast(_element(builder, pointer, index, _I16), shorts.as_pointer()), align=1)


@primitive(types.void, FLOAT_POINTER, types.int64, VECTOR)
def store_low_bytes(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    _store_narrowed(builder, pointer, index, builder.bitcast(value, WORDS), _I8)


@primitive(types.void, FLOAT_POINTER, types.int64, VECTOR)
def store_low_shorts(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """In the order 0, 2, 1, 3, to meet what `load_uint8` gives."""
    words, order = builder.bitcast(value, WORDS), [start + i for start in range(0, LANES, 4) for i in (0, 2, 1, 3)]
    _store_narrowed(builder, pointer, index, builder.shuffle_vector(words, words, WORDS(order)), _I16)


@primitive(types.void, FLOAT_POINTER, types.int64, types.float32)
def set_bfloat16(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Rounded to nearest, ties to even."""
    bits = builder.bitcast(value, I32)
    odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
    rounded = builder.trunc(builder.lshr(builder.add(builder.add(bits, I32(0x7FFF)), odd), I32(16)), _I16)
    builder.store(rounded, _element(builder, pointer, index, _I16))


@primitive(types.float32, FLOAT_POINTER, types.int64)
def get_bfloat16(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    bits = builder.zext(builder.load(_element(builder, pointer, index, _I16)), I32)
    return builder.bitcast(builder.shl(bits, I32(16)), ir.FloatType())


@primitive(types.float32, FLOAT_POINTER, types.int64)
def get_uint8(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    return builder.uitofp(builder.load(_element(builder, pointer, index, _I8)), ir.FloatType())
