"""The metadata and the tensors of a GGUF file, under llama.cpp's names."""

import os
import struct
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField, ReaderTensor

from kobento.errors import ModelError
from kobento.runners.files.gguf_parts import parts_of
from kobento.runners.files.versions import Stamp
from kobento.runners.gguf.blocks import Blocks
from kobento.runners.weights.file_array import FileArray
from kobento.runners.weights.floats import Array
from kobento.runners.weights.source import FLOATS, StoredTensor

MOST_ENTRIES = 20_000  # keys or tensors; a model has about a thousand
MOST_ITEMS = 2_000_000  # of a list

_LENGTH = struct.Struct("<Q")


class _Reader(GGUFReader):
    """The package reads on past a file's end, and takes seconds over a vocabulary, with an array for each token.

    It also maps the file. Here the header is read from a stream, and no page of that mapping is touched.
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
        """A list is one part."""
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


def read_file(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Only the headers are read. The first part has the metadata."""
    parts = [_read_part(part) for part in parts_of(path)]
    metadata = parts[0][0]
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise ModelError(f"{path} is one of {count} parts. Keep them together, named NAME-00001-of-{count:05}.gguf on.")
    return metadata, {name: tensor for _, tensors in parts for name, tensor in tensors.items()}


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    try:
        with path.open("rb") as stream:
            stamp = Stamp.of(os.fstat(stream.fileno()))
            reader = _Reader(path, stream)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
        return metadata, {tensor.name: _stored(path, stamp, tensor) for tensor in reader.tensors}
    except FileNotFoundError as error:
        raise ModelError(f"{path} is missing. Fetch every part of the model into one folder.") from error
    except (EOFError, struct.error) as error:
        raise ModelError(f"{path} is cut off, as if its download had stopped. Fetch it again.") from error
    except (ArithmeticError, LookupError, OSError, ValueError) as error:
        raise ModelError(f"{path} can't be read as a GGUF file ({error}). Fetch it again.") from error


def _value(field: ReaderField) -> Any:
    return field.parts[-1] if field.types == [GGUFValueType.ARRAY] else field.contents()


def _stored(path: Path, stamp: Stamp, tensor: ReaderTensor) -> StoredTensor:
    kind = tensor.tensor_type.name
    shape = tuple(reversed(tensor.shape.tolist()))
    in_file = partial(FileArray, path, stamp, tensor.data_offset)
    if kind in FLOATS:
        return StoredTensor(kind, shape, partial(in_file, FLOATS[kind], shape))
    decoder = Blocks(tensor.tensor_type) if Blocks.decodes(tensor.tensor_type) else None
    return StoredTensor(kind, shape, partial(in_file, tensor.data.dtype, tensor.data.shape), decoder)
