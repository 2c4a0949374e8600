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
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from kobento.runners.native.jit import call, kernel, llvm_type, primitive

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

FLOAT_POINTER = types.CPointer(types.float32)
INT_POINTER = types.CPointer(types.int64)
I32 = ir.IntType(32)
CACHE_LINE = 64  # bytes
CACHE_WORDS = CACHE_LINE // 4

_FIELD_TYPES = {int: types.int64, bool: types.int64, float: types.float64, Floats: FLOAT_POINTER, Ints: INT_POINTER}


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


@functools.cache
def _annotations(tuple_type: type) -> list[Any]:
    return list(get_type_hints(tuple_type).values())


def _words(fields: tuple[Any, ...]) -> Iterator[int]:
    """Yields a 64-bit word for each field, with nested tuples flattened and an address for each array."""
    for value, annotation in zip(fields, _annotations(type(fields)), strict=True):
        if isinstance(value, tuple):
            yield from _words(value)
        elif isinstance(value, np.ndarray):
            yield value.ctypes.data
        elif annotation is float:
            yield from struct.unpack("q", struct.pack("d", value))
        else:
            yield int(value)


def _numba_type(annotation: Any) -> Any:
    if annotation in _FIELD_TYPES:
        return _FIELD_TYPES[annotation]
    return types.BaseTuple.from_types([_numba_type(field) for field in _annotations(annotation)], annotation)


def reader(tuple_type: type) -> Callable[[int], Any]:
    """Returns a primitive that loads a NamedTuple of this type from a Struct's address."""
    numba_type = _numba_type(tuple_type)
    layout = llvm_type(numba_type)

    @primitive(numba_type, types.int64)
    def read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.load(builder.inttoptr(address, layout.as_pointer()))

    return read


def _advance(builder: ir.IRBuilder, pointer: ir.Value, span: ir.Value) -> ir.Value:
    """Emits `pointer[start:]`."""
    return builder.gep(pointer, [builder.extract_value(span, 0)])


for _pointer in (FLOAT_POINTER, INT_POINTER):
    primitive(_pointer, _pointer, types.slice2_type, spelled=operator.getitem)(_advance)


@primitive(FLOAT_POINTER, types.uintp)
def floats_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


@primitive(INT_POINTER, types.uintp)
def ints_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


def _prefetch(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, locality: int) -> None:
    """Emits a prefetch. That is only a hint, so any address will do."""
    line = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
    reading = I32(0)
    data_cache = I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, reading, I32(locality), data_cache)


@primitive(types.void, FLOAT_POINTER, types.int64)
def prefetch_to_l1(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> None:
    _prefetch(builder, pointer, index, locality=3)


@primitive(types.void, FLOAT_POINTER, types.int64)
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
