"""Arm's instructions for narrow numbers. Each dot emits `total` plus the products in each word of inputs and weights.

They are LLVM's intrinsics, since llvmlite on an x86 machine can compile those for Arm, and can't assemble for it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from kobento.runners.native.language import call
from kobento.runners.native.memory import I8, I32


class _BFloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_I16 = ir.IntType(16)
_FLOATS = ir.VectorType(ir.FloatType(), 4)
_WORDS = ir.VectorType(I32, 4)
_SHORTS = ir.VectorType(_I16, 8)
_BYTES = ir.VectorType(I8, 16)
_BFLOAT16 = _BFloat16()
_BFLOAT16S = ir.VectorType(_BFLOAT16, 8)
_FENCES = {_FLOATS: "llvm.arithmetic.fence.v4f32", _BFLOAT16S: "llvm.arithmetic.fence.v8bf16"}  # integers have none


def _intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    return call(builder, f"llvm.aarch64.neon.{name}", result, *values)


def _picked(builder: ir.IRBuilder, value: ir.Value, kind: ir.VectorType, elements: Sequence[int]) -> ir.Value:
    """Emits some of the elements that a vector has, when it is taken as one of this kind."""
    whole = builder.bitcast(value, kind)
    return builder.shuffle_vector(whole, whole, ir.VectorType(I32, len(elements))(list(elements)))


def _sdot(builder: ir.IRBuilder, inputs: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    factors = [builder.bitcast(value, _BYTES) for value in (weights, inputs)]
    sums = _intrinsic(builder, "sdot.v4i32.v16i8", _WORDS, builder.bitcast(total, _WORDS), *factors)
    return builder.bitcast(sums, _FLOATS)


def _smull(builder: ir.IRBuilder, inputs: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    """Gives the sums of `sdot` on a CPU that lacks it. No input is -128, so two products fit in 16 bits."""
    products = []
    for half in (range(8), range(8, 16)):
        factors = [_picked(builder, value, _BYTES, half) for value in (weights, inputs)]
        products.append(_intrinsic(builder, "smull.v8i16", _SHORTS, *factors))
    pairs = _intrinsic(builder, "addp.v8i16", _SHORTS, *products)
    sums = _intrinsic(builder, "saddlp.v4i32.v8i16", _WORDS, pairs)
    return builder.bitcast(builder.add(builder.bitcast(total, _WORDS), sums), _FLOATS)


def _smlal(builder: ir.IRBuilder, inputs: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    """Multiplies the first int16 of each word, and then the second. A tile's rows share the work of parting them."""
    sums = builder.bitcast(total, _WORDS)
    for first in range(2):
        factors = [_picked(builder, value, _SHORTS, range(first, 8, 2)) for value in (weights, inputs)]
        sums = builder.add(sums, _intrinsic(builder, "smull.v4i32", _WORDS, *factors))
    return builder.bitcast(sums, _FLOATS)


def _bfdot(builder: ir.IRBuilder, inputs: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    factors = [builder.bitcast(value, _BFLOAT16S) for value in (weights, inputs)]
    return _intrinsic(builder, "bfdot.v4f32.v8bf16", _FLOATS, total, *factors)


def _fmla(builder: ir.IRBuilder, inputs: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    return call(builder, "llvm.fma.v4f32", _FLOATS, weights, inputs, total)


class Instruction(NamedTuple):
    emit: Callable[..., ir.Value]
    factors: ir.VectorType  # how it takes its inputs and weights
    held_lines: int = 4  # how many lines of both strips a tile has registers for


INSTRUCTIONS = {
    "fmla": Instruction(_fmla, _FLOATS),
    "bfdot": Instruction(_bfdot, _BFLOAT16S),
    "smlal": Instruction(_smlal, _SHORTS, held_lines=2),  # a parted line takes two registers
    "sdot": Instruction(_sdot, _BYTES),
    "smull": Instruction(_smull, _BYTES),
}


def _opaque(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emits no instruction. It keeps LLVM from changing a loaded vector's kind, or cutting the load down to a word."""
    kind = value.type
    if kind in _FENCES:
        return call(builder, _FENCES[kind], kind, value)
    same = builder.asm(ir.FunctionType(kind, [kind]), "", "=w,0", [value], side_effect=False)
    same.attributes.add("readnone")
    same.attributes.add("nounwind")
    return same


def splat_word(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, kind: ir.VectorType) -> ir.Value:
    """Emits a vector that has word `index` in every lane, as a load of four neighbouring words and a choice of one.

    If `index` is a constant, the neighbours share the load, and the choice becomes part of the multiplying instruction.
    For that, LLVM must see a shuffle of the `kind` of vector that the instruction takes.
    """
    first = builder.gep(pointer, [builder.and_(index, index.type(~3))])
    loaded = builder.load(builder.bitcast(first, kind.as_pointer()), align=4)
    whole = _opaque(builder, loaded)
    per_word = kind.count // 4
    chosen = whole
    for lane in range(4):
        elements = [*range(lane * per_word, (lane + 1) * per_word)] * 4
        is_wanted = builder.icmp_signed("==", builder.and_(index, index.type(3)), index.type(lane))
        chosen = builder.select(is_wanted, _picked(builder, whole, kind, elements), chosen)
    return builder.bitcast(chosen, _FLOATS)


def rounded_to_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emits the bits of each lane's nearest bfloat16."""
    return builder.bitcast(builder.fptrunc(value, ir.VectorType(_BFLOAT16, 4)), ir.VectorType(_I16, 4))
