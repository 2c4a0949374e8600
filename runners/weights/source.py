"""A WeightSource has a checkpoint's tensors, as arrays that are read from disk when they are used."""

import json
import math
import os
import struct
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from kobento.runners.files.file_names import HEAD_BIAS_FILE
from kobento.runners.files.versions import Stamp
from kobento.runners.torch_private_names import offset_in_file
from kobento.runners.weights.file_array import FileArray
from kobento.runners.weights.floats import DTYPES, Array
from kobento.runners.weights.groups import Coding, Groups

FLOATS = {"F64": DTYPES["float64"], "F32": DTYPES["float32"], "F16": DTYPES["float16"], "BF16": DTYPES["bfloat16"]}
HEAD_BIAS = "lm_head.bias"  # transformers' classes have none, so a JuliaGPT's is stored in a file of its own
_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its header


@dataclass(frozen=True)
class Weight:
    """A weight names a stored tensor, or some of its rows."""

    name: str
    shape: tuple[int, ...]  # as it is used, after any transposing
    transposed: bool = False  # the file has its transpose
    runs: tuple[range, ...] = ()  # of its rows, after transposing; all of them if there are none
    stacked_at: int | None = None  # its index in a tensor that holds all the experts' matrices
    is_flattened: bool = False  # the file has more axes, all but the first of which are taken as one
    # What transformers calls it. An embedding and a head that are tied differ only in this.
    parameter: str = field(default="", compare=False)

    def rows(self, runs: Sequence[range]) -> "Weight":
        return replace(self, shape=(sum(map(len, runs)), *self.shape[1:]), runs=tuple(runs))

    def flattened(self) -> "Weight":
        return replace(self, shape=(self.shape[0], math.prod(self.shape[1:])), is_flattened=True)

    def unstacked(self) -> list["Weight"]:
        """Returns a weight for each expert's matrix in a stack of them."""
        return [replace(self, shape=self.shape[1:], stacked_at=index) for index in range(self.shape[0])]


class Decoder(Protocol):
    """A decoder gives the values of a quantised tensor, whose rows are read as bytes."""

    @property
    def coding(self) -> Coding | None:
        """Returns a coding that can hold the tensor's values as they are, or None."""

    def floats(self, rows: Array) -> Array: ...

    def groups(self, rows: Array) -> Groups: ...


class StoredRows(Protocol):
    """Stored rows are an array or a FileArray. Their first axis can be indexed, and `np.asarray` gives their values."""

    def __getitem__(self, index: Any, /) -> Any: ...


class StoredTensor(NamedTuple):
    dtype: str  # by safetensors' name, or GGUF's
    shape: tuple[int, ...]
    open: Callable[[], StoredRows]  # it works only for one of FLOATS, or with a decoder
    decoder: Decoder | None = None

    def read(self) -> Array:
        return np.asarray(self.open())


class WeightSource:
    """This reads the values of weights. It keeps none of them, so they leave memory when their user drops them."""

    def __init__(self, tensors: dict[str, StoredTensor], *, transposes: bool = True) -> None:
        """`transposes` says whether GPT-2's matrices are stored as [inputs, outputs], as they are by transformers."""
        self.tensors = tensors
        self.transposes = transposes

    @classmethod
    def of_folder(cls, folder: Path) -> "WeightSource":
        """Reads the headers of the files that transformers would take, and of a head's bias that lies beside them."""
        tensors = _read_weight_files(folder)
        if (folder / HEAD_BIAS_FILE).exists():
            tensors[HEAD_BIAS] = read_safetensors(folder / HEAD_BIAS_FILE)["bias"]
        return cls(tensors)

    @classmethod
    def of_arrays(cls, arrays: dict[str, Array]) -> "WeightSource":
        """Returns a source of arrays that are already in memory. They must be float32."""
        return cls({name: StoredTensor("F32", array.shape, array.view) for name, array in arrays.items()})

    def __getitem__(self, weight: Weight) -> Array:
        """Returns a weight's values in the type that they are stored in, or as float32 if that is quantised."""
        return self.rows(weight, slice(None))

    def rows(self, weight: Weight, index: Any) -> Array:
        return self.decoded(weight, self.stored(weight)[index])

    def decoded(self, weight: Weight, rows: StoredRows) -> Array:
        """Reads rows that `stored` gave, and decodes them to float32 if they are quantised."""
        decoder = self.tensors[weight.name].decoder
        return decoder.floats(np.asarray(rows)) if decoder else np.asarray(rows)

    def stored(self, weight: Weight) -> StoredRows:
        """Returns a weight's rows as they are stored. Any of them can be `decoded` on their own.

        A weight whose rows aren't in its file in this order is read whole.
        """
        rows = self.tensors[weight.name].open()
        if weight.stacked_at is not None:
            rows = rows[weight.stacked_at]
        if weight.transposed:
            rows = np.asarray(rows).T
        if weight.is_flattened:
            rows = np.asarray(rows).reshape(weight.shape)
        pieces = [rows[run.start : run.stop] for run in weight.runs] or [rows]
        return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]

    def mismatch(self, weight: Weight) -> str | None:
        """Returns a clause that says why the whole stored tensor can't be this weight, or None if it can."""
        tensor = self.tensors[weight.name]
        if tensor.dtype not in FLOATS and not tensor.decoder:
            return f"its {weight.name} is stored as {tensor.dtype}"
        shape_in_use = tensor.shape[::-1] if weight.transposed else tensor.shape
        if shape_in_use != weight.shape:
            return f"its {weight.name} has the shape {tensor.shape}, which its settings don't imply"
        return None


def _read_weight_files(folder: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of the first of _FILES that the folder has, whole or in shards."""
    for name in _FILES:
        read = read_pickle if name.endswith(".bin") else read_safetensors
        if (folder / name).exists():
            return read(folder / name)
        index = folder / f"{name}.index.json"
        if index.exists():
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            tensors: dict[str, StoredTensor] = {}
            for shard in shards:
                tensors |= read(folder / shard)
            return tensors
    return {}


def read_safetensors(file: Path) -> dict[str, StoredTensor]:
    """Returns a safetensors file's tensors, and reads only its header.

    The library is not used, as it has no bfloat16 for numpy.
    """
    with file.open("rb") as stream:
        stamp = Stamp.of(os.fstat(stream.fileno()))
        (header_bytes,) = struct.unpack("<Q", stream.read(_LENGTH_BYTES))
        header = json.loads(stream.read(min(header_bytes, stamp.size)))
    header.pop("__metadata__", None)

    def in_file(entry: dict[str, Any]) -> FileArray:
        offset = _LENGTH_BYTES + header_bytes + entry["data_offsets"][0]
        return FileArray(file, stamp, offset, FLOATS[entry["dtype"]], tuple(entry["shape"]))

    return {
        name: StoredTensor(entry["dtype"], tuple(entry["shape"]), partial(in_file, entry))
        for name, entry in header.items()
    }


def read_pickle(file: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of a file that torch saved. It takes only plain tensors, so that no code in the file runs.

    A file from before torch 1.6 is read whole.
    """
    import torch

    stamp = Stamp.of(file.stat())

    def opened(tensor: torch.Tensor, dtype: str) -> StoredRows:
        if not tensor.is_meta:
            return tensor.detach().reshape(-1).view(torch.uint8).numpy().view(FLOATS[dtype]).reshape(tensor.shape)
        offset = offset_in_file(tensor.untyped_storage()) + int(tensor.storage_offset()) * tensor.itemsize
        if tensor.is_contiguous():
            return FileArray(file, stamp, offset, FLOATS[dtype], tuple(tensor.shape))
        # Its values are not in order, so all from its first to its last are read, and picked by its strides.
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        span = np.asarray(FileArray(file, stamp, offset, FLOATS[dtype], (last + 1,)))
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        return np.ndarray(tuple(tensor.shape), span.dtype, span, strides=strides).copy()

    dtype_names = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
    entries = torch.load(file, map_location="meta" if zipfile.is_zipfile(file) else "cpu", weights_only=True)
    tensors = {}
    for name, entry in entries.items():
        if isinstance(entry, torch.Tensor):
            dtype = dtype_names.get(entry.dtype, str(entry.dtype))
            tensors[name] = StoredTensor(dtype, tuple(entry.shape), partial(opened, entry, dtype))
    return tensors
