"""Reads the metadata of a GGUF file and finds its tensors, under llama.cpp's names."""

import os
import struct
from functools import partial
from pathlib import Path
from typing import Any

from gguf import GGUFValueType, ReaderField, ReaderTensor

from kobento.errors import ModelError
from kobento.runners.files.gguf_parts import parts_of
from kobento.runners.files.versions import Stamp
from kobento.runners.gguf.blocks import Blocks
from kobento.runners.gguf.header_reader import HeaderReader
from kobento.runners.weights.file_array import FileArray
from kobento.runners.weights.source import FLOATS, StoredTensor


def read_file(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Returns the metadata, which the first part has, and the tensors of all parts. Only the headers are read."""
    parts = [_read_part(part) for part in parts_of(path)]
    metadata, _ = parts[0]
    count = metadata.get("split.count") or 1
    if count != len(parts):
        raise ModelError(f"{path} is one of {count} parts. Keep them together, named NAME-00001-of-{count:05}.gguf on.")
    return metadata, {name: tensor for _, tensors in parts for name, tensor in tensors.items()}


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    try:
        with path.open("rb") as stream:
            stamp = Stamp.of(os.fstat(stream.fileno()))
            reader = HeaderReader(path, stream)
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
