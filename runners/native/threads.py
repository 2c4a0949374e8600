"""Atomics, and ways to wait that need no GIL."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kobento.runners.native.jit import TRIPLE, call, primitive
from kobento.runners.native.memory import I32, INT_POINTER

_I64 = ir.IntType(64)


@primitive(types.int64, INT_POINTER)
def atomic_load(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    return builder.load_atomic(word, "acquire", 8)


@primitive(types.void, INT_POINTER, types.int64)
def atomic_store(builder: ir.IRBuilder, word: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, word, "release", 8)


@primitive(types.int64, INT_POINTER, types.int64)
def atomic_subtract(builder: ir.IRBuilder, word: ir.Value, amount: ir.Value) -> ir.Value:
    """Returns the new value."""
    return builder.sub(builder.atomic_rmw("sub", word, amount, "acq_rel"), amount)


@primitive(types.boolean, INT_POINTER, types.int64, types.int64)
def compare_and_swap(builder: ir.IRBuilder, word: ir.Value, expected: ir.Value, value: ir.Value) -> ir.Value:
    return builder.extract_value(builder.cmpxchg(word, expected, value, "acq_rel", "acquire"), 1)


@primitive(types.void)
def spin(builder: ir.IRBuilder) -> None:
    if TRIPLE.startswith("x86"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def nap(builder: ir.IRBuilder) -> None:
    """The shortest sleep that the system offers. Unlike a yield, it lets a thread from another core move here."""
    call(builder, "usleep", I32, I32(1))


@primitive(types.void, types.int32)
def ring(builder: ir.IRBuilder, pipe: ir.Value) -> None:
    call(builder, "write", _I64, pipe, cgutils.alloca_once_value(builder, cgutils.int8_t(0)), _I64(1))


@primitive(types.void, types.int32)
def await_ring(builder: ir.IRBuilder, pipe: ir.Value) -> None:
    call(builder, "read", _I64, pipe, cgutils.alloca_once(builder, cgutils.int8_t), _I64(1))
