"""Intel's matrix instructions. They have eight registers, and each holds BLOCK lines of LANES words.

A register's number is part of an instruction, so each of these functions returns the primitive for some registers.
"""

from collections.abc import Callable

from llvmlite import ir

from kobento.runners.native.language import on_stack, primitive
from kobento.runners.native.memory import I8, Floats
from kobento.runners.native.target import FEATURES

HAS_AMX = "amx-tile" in FEATURES
BLOCK = 16

# The 64 bytes that `ldtilecfg` reads: the palette's number, the bytes in each register's lines, and its count of lines.
_REGISTERS = 8
_PALETTE_NUMBER = bytes([1]).ljust(16, b"\0")
_LINE_BYTES = bytes([64, 0] * _REGISTERS).ljust(32, b"\0")  # as 16-bit numbers
_LINE_COUNTS = bytes([BLOCK] * _REGISTERS).ljust(16, b"\0")
_PALETTE = _PALETTE_NUMBER + _LINE_BYTES + _LINE_COUNTS


def _emit(builder: ir.IRBuilder, text: str, *values: ir.Value) -> None:
    """Emits assembly. Without AMX it emits nothing, so that code which is never reached there still compiles."""
    if HAS_AMX:
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.asm(signature, text, "r," * len(values) + "~{memory}", values, side_effect=True)


@primitive(None)
def configure_registers(builder: ir.IRBuilder) -> None:
    """Gives the calling thread's registers their shapes, until other code gives them others, as torch does."""
    palette = on_stack(builder, ir.ArrayType(I8, len(_PALETTE))(bytearray(_PALETTE)))
    _emit(builder, "ldtilecfg ($0)", palette)


def _on_registers(text: str) -> Callable[[], None]:
    """Returns a primitive for an instruction that takes no arguments."""

    def instruction(builder: ir.IRBuilder) -> None:
        _emit(builder, text)

    return primitive(None)(instruction)


def _on_memory(text: str) -> Callable[..., None]:
    """Returns a primitive that takes a pointer to the first line, and the words from one line to the next."""

    def instruction(builder: ir.IRBuilder, pointer: ir.Value, stride: ir.Value) -> None:
        _emit(builder, text, pointer, stride)

    return primitive(None, Floats, int)(instruction)


def loader(register: int) -> Callable[..., None]:
    return _on_memory(f"tileloadd ($0,$1,4), %tmm{register}")


def storer(register: int) -> Callable[..., None]:
    return _on_memory(f"tilestored %tmm{register}, ($0,$1,4)")


def zeroer(*registers: int) -> Callable[[], None]:
    return _on_registers("\n".join(f"tilezero %tmm{register}" for register in registers))


def multiplier(name: str, sums: int, inputs: int, weights: int) -> Callable[[], None]:
    """Returns a primitive that computes sums += inputs @ weights with the instruction `name`."""
    return _on_registers(f"{name} %tmm{weights}, %tmm{inputs}, %tmm{sums}")
