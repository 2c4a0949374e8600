"""Reads a GGUF file's header with the gguf package, quickly and safely.

This is the only file that uses that package's private names, which may change in any of its releases.
tests/test_private_names.py checks that they still work as they are used here.
"""

import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField

from kobento.runners.weights.floats import Array

MOST_ENTRIES = 20_000  # keys or tensors; a model has about a thousand
MOST_ITEMS = 2_000_000  # of a list

_LENGTH = struct.Struct("<Q")


class HeaderReader(GGUFReader):
    """This is the package's reader, with three of its habits mended.

    The original reads on past a file's end, takes seconds over a vocabulary because it makes an array for each token,
    and reads through a mapping of the file. This one reads the header from a stream, and leaves the mapping untouched.
    """

    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._stream = stream
        self._in_header = True
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        size = np.dtype(dtype).itemsize * int(count)
        if offset + size > len(self.data):
            raise EOFError
        if not self._in_header:  # only the type and shape of a tensor's array are used
            return np.frombuffer(self.data, np.dtype(dtype), int(count), offset)
        self._stream.seek(offset)
        return np.frombuffer(self._stream.read(size), np.dtype(dtype), int(count))

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self._in_header = False
        super()._build_tensors(start_offs, fields)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it was written for big-endian machines")
        if max(count, self.fields["GGUF.tensor_count"].contents()) > MOST_ENTRIES:
            raise ValueError(f"it lists more than {MOST_ENTRIES:,} keys or tensors")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """Reads a whole list as one part, where the package would make a part of each item."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count = int(self._get(orig_offs + 4, np.uint64)[0])
        if count > MOST_ITEMS:
            raise ValueError(f"it has a list of more than {MOST_ITEMS:,} items")
        offset = orig_offs + 12
        if item_type != GGUFValueType.STRING:
            numbers = self._get(offset, self.gguf_scalar_to_np[item_type], count)
            return 12 + numbers.nbytes, [numbers.tolist()], [0], [GGUFValueType.ARRAY]
        read, file_size = self._stream.read, len(self.data)
        texts = []
        for _ in range(count):
            (length,) = _LENGTH.unpack(read(8))
            offset += 8 + length
            if offset > file_size:
                raise EOFError
            texts.append(read(length).decode(errors="replace"))
        return offset - orig_offs, [texts], [0], [GGUFValueType.ARRAY]
