"""A FileArray is an array that stays in its file until it is used.

It is read, and never mapped. A mapping shows what others write to the file, and kills the process if they cut it short.
"""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kobento.errors import ModelError
from kobento.runners.files.versions import FilesChanged, Stamp
from kobento.runners.weights.floats import Array


class CutShort(ModelError, ValueError):
    """A file is shorter than its header says."""


@dataclass(frozen=True)
class FileArray:
    """This is an array in a file, of which only the first axis can be indexed.

    A number or a slice reads nothing, and gives another FileArray. An array of indices reads those rows, and
    `np.asarray` reads all the values.
    """

    file: Path
    stamp: Stamp  # of the file whose header gave the offset
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def __getitem__(self, index: int | slice | Array) -> "FileArray | Array":
        rows = range(self.shape[0])
        if isinstance(index, int):
            return replace(self, offset=self.offset + rows[index] * self._row_bytes, shape=self.shape[1:])
        if isinstance(index, slice):
            run = rows[index]
            assert run.step == 1
            return replace(self, offset=self.offset + run.start * self._row_bytes, shape=(len(run), *self.shape[1:]))
        offsets = [self.offset + rows[row] * self._row_bytes for row in index.ravel().tolist()]
        return self._read(offsets, self._row_bytes).reshape(*index.shape, *self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        size = math.prod(self.shape) * self.dtype.itemsize
        return np.asarray(self._read([self.offset], size).reshape(self.shape), dtype)

    def _read(self, offsets: list[int], size: int) -> Array:
        """Returns the values in `size` bytes from each of the offsets."""
        if not all(0 <= offset <= self.stamp.size - size for offset in offsets):
            raise CutShort(f"{self.file.name} ends before one of its tensors does.")
        pieces = np.empty((len(offsets), size), np.uint8)
        with self.file.open("rb") as stream:
            for offset, piece in zip(offsets, pieces, strict=True):
                stream.seek(offset)
                stream.readinto(piece.data)
            if Stamp.of(os.fstat(stream.fileno())) != self.stamp:
                raise FilesChanged(self.file)
        return pieces.reshape(-1).view(self.dtype)
