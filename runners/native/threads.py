"""These primitives give kernels atomic operations, and ways to wait that need no GIL."""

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
    """Subtracts from the word, and returns its new value."""
    return builder.sub(builder.atomic_rmw("sub", word, amount, "acq_rel"), amount)


@primitive(types.boolean, INT_POINTER, types.int64, types.int64)
def compare_and_swap(builder: ir.IRBuilder, word: ir.Value, expected: ir.Value, value: ir.Value) -> ir.Value:
    """Sets the word to `value` if it is `expected`, and returns whether it was."""
    return builder.extract_value(builder.cmpxchg(word, expected, value, "acq_rel", "acquire"), 1)


@primitive(types.void)
def spin(builder: ir.IRBuilder) -> None:
    """Tells an x86 CPU that the thread is in a waiting loop. Elsewhere it does nothing."""
    if TRIPLE.startswith("x86"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def nap(builder: ir.IRBuilder) -> None:
    """Takes the shortest sleep that the system offers. Unlike a yield, it lets a thread from another core move here."""
    call(builder, "usleep", I32, I32(1))


@primitive(types.void, types.int32)
def ring(builder: ir.IRBuilder, pipe: ir.Value) -> None:
    """Writes a byte to the pipe, which lets one thread out of `await_ring`."""
    call(builder, "write", _I64, pipe, cgutils.alloca_once_value(builder, cgutils.int8_t(0)), _I64(1))


@primitive(types.void, types.int32)
def await_ring(builder: ir.IRBuilder, pipe: ir.Value) -> None:
    """Blocks until it can read a byte from the pipe."""
    call(builder, "read", _I64, pipe, cgutils.alloca_once(builder, cgutils.int8_t), _I64(1))
