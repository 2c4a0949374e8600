"""The marks that make a Python function part of a kernel.

They only take notes, which compiler.py reads. So a process that runs kernels, and compiles none, never imports numba.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir

Function = TypeVar("Function", bound=Callable[..., Any])


class Primitive(NamedTuple):
    """A Primitive is a function or an operator of kernels that is written in LLVM IR."""

    spelling: Callable[..., Any]
    result: Any
    parameters: tuple[Any, ...]
    emit: Callable[..., Any]


# The compiler takes these notes away as it reads them.
NEW_KERNELS: list[Callable[..., Any]] = []
NEW_MACROS: list[Callable[..., Any]] = []
NEW_PRIMITIVES: list[Primitive] = []


def kernel(function: Function) -> Function:
    """Marks a function that compiled code may call. It allocates nothing, raises nothing and checks no bounds.

    There is no fast-math: sums are added in the order written, which keeps results the same in any batch.
    """
    NEW_KERNELS.append(function)
    return function


def macro(function: Function) -> Function:
    """Marks a kernel that is pasted into its caller, so that the caller's constants are constants in it too."""
    NEW_MACROS.append(function)
    return function


def primitive(result: Any, *parameters: Any, spelled: Any = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns `emit(builder, *values)`, which writes LLVM IR, into a function for kernels or the operator `spelled`.

    Types are given as in annotations. `emit` takes and returns a NamedTuple as its address.
    """

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def handle(*_: Any) -> Any:
            raise TypeError(f"{emit.__name__} exists only in compiled code")

        NEW_PRIMITIVES.append(Primitive(spelled or handle, result, parameters, emit))
        return handle

    return define


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Emits a call to an LLVM intrinsic or a C library function."""
    signature = ir.FunctionType(result, [value.type for value in values])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, values)


def stack_room(builder: ir.IRBuilder, kind: ir.Type) -> ir.Value:
    """Emits room on the stack for a value. It is taken once, at the function's start, even if this is in a loop."""
    with builder.goto_entry_block():
        return builder.alloca(kind)


def on_stack(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emits a copy of the value on the stack, and returns a pointer to it."""
    room = stack_room(builder, value.type)
    builder.store(value, room)
    return room
