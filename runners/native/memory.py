"""Pointers and structs.

Python describes work as NamedTuples of numbers and arrays. `Struct` lays one out as 64-bit words, and
`reader` gives kernels the same NamedTuple back, with a bare pointer in place of each array. A pointer
is indexed (`p[i]`) and advanced (`p[i:]`) like the array, but has no length and no reference count.
"""

import functools
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_type_hints

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from kobento.runners.native.language import call, kernel, primitive

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

I8 = ir.IntType(8)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
CACHE_LINE = 64  # bytes
CACHE_WORDS = CACHE_LINE // 4


def aligned_floats(count: int) -> Floats:
    """Returns zeros that start on a cache line. Their pages cost nothing until they are written."""
    spare = np.zeros(count + CACHE_WORDS, np.float32)
    bytes_to_next_line = -spare.ctypes.data % CACHE_LINE
    start = bytes_to_next_line // spare.itemsize
    return spare[start : start + count]


class Struct:
    """A Struct is a NamedTuple laid out in memory. Its arrays stay alive as long as it does."""

    def __init__(self, fields: tuple[Any, ...]) -> None:
        self.fields = fields
        self.words = np.fromiter(_words(fields), np.int64)
        self.address: int = self.words.ctypes.data


def is_struct(annotation: Any) -> bool:
    return hasattr(annotation, "_fields")


@functools.cache
def field_types(tuple_type: type) -> list[Any]:
    return list(get_type_hints(tuple_type).values())


def _words(fields: tuple[Any, ...]) -> Iterator[int]:
    """Yields a 64-bit word for each field, with nested tuples flattened and an address for each array or kernel."""
    for value, annotation in zip(fields, field_types(type(fields)), strict=True):
        if isinstance(value, tuple):
            yield from _words(value)
        elif isinstance(value, np.ndarray):
            yield value.ctypes.data
        elif annotation is float:
            yield from struct.unpack("q", struct.pack("d", value))
        else:
            yield int(value)


def reader(tuple_type: type) -> Callable[[int], Any]:
    """Returns a primitive that loads a NamedTuple of this type from a Struct's address."""

    @primitive(tuple_type, int)
    def read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return address

    return read


def _advance(builder: ir.IRBuilder, pointer: ir.Value, span: ir.Value) -> ir.Value:
    """Emits `pointer[start:]`."""
    return builder.gep(pointer, [builder.extract_value(span, 0)])


for _pointer in (Floats, Ints):
    primitive(_pointer, _pointer, slice, spelled=operator.getitem)(_advance)


@primitive(Ints, int)
def ints_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


def _prefetch(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, locality: int) -> None:
    """Emits a prefetch. That is only a hint, so any address will do."""
    line = builder.bitcast(builder.gep(pointer, [index]), I8.as_pointer())
    reading = I32(0)
    data_cache = I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, reading, I32(locality), data_cache)


@primitive(None, Floats, int)
def prefetch_to_l1(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> None:
    _prefetch(builder, pointer, index, locality=3)


@primitive(None, Floats, int)
def prefetch_to_l2(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> None:
    _prefetch(builder, pointer, index, locality=2)


class Rows(NamedTuple):
    """A matrix of float32 whose rows start `stride` values apart."""

    data: Floats
    stride: int


@kernel
def row_of(rows: Rows, row: int) -> Floats:
    return rows.data[row * rows.stride :]


@kernel
def corner(rows: Rows, row: int, column: int) -> Rows:
    """Returns the part of the matrix from this row and column on."""
    return Rows(rows.data[row * rows.stride + column :], rows.stride)
