"""These primitives give kernels atomic operations, and ways to wait that need no GIL.

Arm, unlike x86, may show a thread's plain writes to other cores in any order. So every write here releases, and every
read acquires: a thread that reads a word also sees all that its writer had written before.
"""

import numpy as np
from llvmlite import ir

from kobento.runners.native.instruction_sets import ARM, X86
from kobento.runners.native.language import call, on_stack, primitive, stack_room
from kobento.runners.native.memory import I8, I32, I64, Ints
from kobento.runners.native.target import ARCHITECTURE

_FULL_SYSTEM = 15  # the one option that Arm's `isb` has


@primitive(int, Ints)
def atomic_load(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    return builder.load_atomic(word, "acquire", 8)


@primitive(None, Ints, int)
def atomic_store(builder: ir.IRBuilder, word: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, word, "release", 8)


@primitive(int, Ints, int)
def atomic_subtract(builder: ir.IRBuilder, word: ir.Value, amount: ir.Value) -> ir.Value:
    """Subtracts from the word, and returns its new value."""
    return builder.sub(builder.atomic_rmw("sub", word, amount, "acq_rel"), amount)


@primitive(np.bool_, Ints, int, int)
def compare_and_swap(builder: ir.IRBuilder, word: ir.Value, expected: ir.Value, value: ir.Value) -> ir.Value:
    """Sets the word to `value` if it is `expected`, and returns whether it was."""
    return builder.extract_value(builder.cmpxchg(word, expected, value, "acq_rel", "acquire"), 1)


@primitive(None)
def spin(builder: ir.IRBuilder) -> None:
    """Pauses for some nanoseconds in a waiting loop. Arm's own hint, `yield`, does nothing on most of its cores."""
    if ARCHITECTURE == X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif ARCHITECTURE == ARM:
        call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(_FULL_SYSTEM))


@primitive(None)
def nap(builder: ir.IRBuilder) -> None:
    """Takes the shortest sleep that the system offers. Unlike a yield, it lets a thread from another core move here."""
    call(builder, "usleep", I32, I32(1))


@primitive(None, np.int32)
def ring(builder: ir.IRBuilder, pipe: ir.Value) -> None:
    """Writes a byte to the pipe, which lets one thread out of `await_ring`."""
    call(builder, "write", I64, pipe, on_stack(builder, I8(0)), I64(1))


@primitive(None, np.int32)
def await_ring(builder: ir.IRBuilder, pipe: ir.Value) -> None:
    """Blocks until it can read a byte from the pipe."""
    call(builder, "read", I64, pipe, stack_room(builder, I8), I64(1))
