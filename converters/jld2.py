"""This module reads a JLD2 file as a tree, lazily, whichever way JLD2 chose to store each part.

JLD2 is HDF5. A struct or tuple is a compound whose fields are inline or references, except that a tuple of more than 10
like items is an array. Functions and `nothing` are left out. Arrays have their dimensions reversed.
"""

import contextlib
import math
import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from kobento.converters.jld2_filters import values_of
from kobento.converters.signatures import require_jld2
from kobento.errors import ModelError

MAX_NESTING = 32
MAX_NODES = 100_000
MAX_RECORD_BYTES = 1 << 24  # of a struct, or of an array of them

_HEAP_SIGNATURE = b"GCOL\1"  # starts one of HDF5's global heaps
_HEADER_BYTES = 16  # of a heap, and of each object in it
_MAX_CHUNK_RATIO = 4  # of a storage chunk's size to that of its whole array
_MIN_FILE_BYTES = 1024  # a shorter file that fails to open is taken to be cut off


class Node:
    """A node is a struct, tuple, dictionary or group (these have children), an array of numbers, or a number."""

    def __init__(self, reader: "_Reader", value: Any, path: tuple[str, ...]) -> None:
        self._reader = reader
        self._stored = value
        self.path = path
        reader.admit(self)

    @cached_property
    def _value(self) -> Any:
        return self._reader.follow(self._stored, self)

    def __str__(self) -> str:
        return ".".join(self.path)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Returns the shape of an array of numbers, and None for any other node."""
        return tuple(self._value.shape) if isinstance(self._value, h5py.Dataset) else None

    @property
    def is_list(self) -> bool:
        return isinstance(self._value, np.ndarray)

    @property
    def is_dict(self) -> bool:
        return isinstance(self._value, np.void) and self._value.dtype.names == ("kvvec",)

    @property
    def number(self) -> float | None:
        return float(self._value) if isinstance(self._value, np.number | np.bool_) else None

    @cached_property
    def children(self) -> dict[str, "Node"]:
        value = self._value
        items: Any = ()
        if isinstance(value, h5py.Group):  # links may lead to other files, and _types holds no data
            names = (name for name in value if isinstance(value.get(name, getlink=True), h5py.HardLink))
            items = ((name, value[name]) for name in names if name != "_types")
        elif isinstance(value, np.void) and value.dtype.names:
            items = ((name, value[name]) for name in value.dtype.names)
        elif isinstance(value, np.ndarray):
            items = ((str(number), item) for number, item in enumerate(value.flat, start=1))
        children = {name: Node(self._reader, item, (*self.path, name)) for name, item in items}
        if self.is_dict:  # a Dict is a vector of pairs
            pairs = [pair.children for pair in children["kvvec"].children.values()]
            return {_text(pair["first"]._value): pair["second"] for pair in pairs if pair.keys() >= {"first", "second"}}
        return children

    def find(self, path: str) -> "Node | None":
        """Returns the descendant at a dotted path, or None. It doesn't look inside lists."""
        name, _, rest = path.partition(".")
        child = None if self.is_list else self.children.get(name)  # a list of losses may be very long
        return child.find(rest) if child and rest else child

    def arrays(self) -> Iterator["Node"]:
        """Yields every array of numbers at or under this node."""
        if self.shape is not None:
            yield self
        for child in self.children.values():
            yield from child.arrays()

    def is_same_array(self, other: "Node") -> bool:
        return bool(self._value == other._value)

    def read(self) -> NDArray[np.float32]:
        """Returns this array's values as float32, and refuses any that are not finite floats."""
        dataset = self._value
        if dataset.dtype.kind != "f":
            raise ModelError(f"The tensor {self} is not Float16, Float32 or Float64. Save `f32(model)` instead.")
        if not dataset.id.get_storage_size() or math.prod(dataset.chunks or ()) > _MAX_CHUNK_RATIO * dataset.size:
            raise ValueError(f"{self} is not stored at its declared size")
        with np.errstate(over="ignore", invalid="ignore"):
            values: NDArray[np.float32] = values_of(dataset).astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise ModelError(
                f"The tensor {self} holds NaN or Inf, so training has diverged. Import an earlier checkpoint."
            )
        return values


def _text(key: Any) -> str:
    return key.decode(errors="replace") if isinstance(key, bytes) else str(key)


class _Reader:
    """A reader follows a file's references within the limits, which also end cycles."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._nodes = 0
        self._heaps_checked = False

    def admit(self, node: Node) -> None:
        """Counts a new node, and raises ModelError if it lies too deep or is one too many."""
        self._nodes += 1
        if len(node.path) > MAX_NESTING:
            raise ModelError(
                f"The checkpoint nests deeper than the limit of {MAX_NESTING} levels, under {node.path[0]}."
            )
        if self._nodes > MAX_NODES:
            raise ModelError(f"The checkpoint has more than the limit of {MAX_NODES:,} fields. Save only the model.")

    def follow(self, value: Any, node: Node) -> Any:
        """Returns what a stored value stands for. Arrays of numbers stay on disk, and the rest is small, so is read."""
        if isinstance(value, h5py.Reference):
            value = self._file[value] if value else None
        if not isinstance(value, h5py.Dataset):
            return value
        if value.external or value.is_virtual:
            raise ModelError(f"{node} keeps its data in another file, which JLD2 never does. Save it again.")
        if value.shape is None:
            return None
        if value.shape and not (value.dtype.names or value.dtype.hasobject):
            return value
        if max(value.size, math.prod(value.chunks or ())) * value.dtype.itemsize > MAX_RECORD_BYTES:
            raise ModelError(f"{node} declares more than the limit of {MAX_RECORD_BYTES >> 20} MB for a struct.")
        if not self._heaps_checked and _uses_heap(value.dtype):
            _check_heaps(self._file.filename)
            self._heaps_checked = True
        content = values_of(value)
        if isinstance(content, h5py.Reference):  # a new node counts against the limits, so a cycle ends
            return Node(self, content, (*node.path, "ref"))._value
        return content


def _uses_heap(dtype: np.dtype[Any]) -> bool:
    """Whether values of this type keep data in a heap, as strings do."""
    if dtype.names:
        return any(_uses_heap(dtype[name]) for name in dtype.names)
    return dtype.hasobject and not h5py.check_ref_dtype(dtype)


def _check_heaps(filename: str) -> None:
    """Raises ValueError if an object in one of the file's heaps has an impossible size.

    Strings live in heaps that have no checksum, and HDF5 loops for ever on an object that takes no room.
    """
    content = Path(filename).read_bytes()
    start = content.find(_HEAP_SIGNATURE)
    while 0 <= start <= len(content) - _HEADER_BYTES:
        (heap_size,) = struct.unpack_from("<8xQ", content, start)
        end = start + heap_size
        position = start + _HEADER_BYTES
        while position + _HEADER_BYTES <= end <= len(content):
            index, size = struct.unpack_from("<H6xQ", content, position)
            padded_size = (size + 7) // 8 * 8
            room = size if index == 0 else _HEADER_BYTES + padded_size  # object 0 is the free space
            if not 0 < room <= heap_size:
                raise ValueError("its strings can't be read")
            position += room
        start = content.find(_HEAP_SIGNATURE, start + 1)


@contextlib.contextmanager
def open_jld2(file: Path) -> Iterator[Node]:
    """Yields the file's root node. Within the block, any failure of HDF5's becomes a ModelError."""
    require_jld2(file)
    try:
        with h5py.File(file, "r", locking=False) as opened:
            yield Node(_Reader(opened), opened, ())
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        if "truncated file" in str(error) or file.stat().st_size < _MIN_FILE_BYTES:
            raise ModelError(f"{file} is cut off, as if its download broke. Fetch it again.") from error
        raise ModelError(f"{file} is damaged ({error}). Fetch or save it again.") from error
