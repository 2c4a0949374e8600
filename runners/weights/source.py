"""WeightSource: a checkpoint's tensors as read-only arrays, mapped from disk."""

import json
import struct
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from kobento.runners.weights.floats import DTYPES, Array
from kobento.runners.weights.groups import Coding, Groups

FLOATS = {"F64": DTYPES["float64"], "F32": DTYPES["float32"], "F16": DTYPES["float16"], "BF16": DTYPES["bfloat16"]}
_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Weight:
    """A stored tensor, or some of its rows."""

    name: str
    shape: tuple[int, ...]  # as it is used
    transposed: bool = False  # in the file
    runs: tuple[range, ...] = ()  # of its rows, after transposing; all of them if there are none
    stacked_at: int | None = None  # its index in a tensor that holds all the experts' matrices
    # What transformers calls it. An embedding and a head that are tied differ only in this.
    parameter: str = field(default="", compare=False)

    def rows(self, runs: Sequence[range]) -> "Weight":
        return replace(self, shape=(sum(map(len, runs)), *self.shape[1:]), runs=tuple(runs))

    def unstacked(self) -> list["Weight"]:
        return [replace(self, shape=self.shape[1:], stacked_at=index) for index in range(self.shape[0])]


class Decoder(Protocol):
    """Of a quantised tensor, whose rows are read as bytes."""

    @property
    def coding(self) -> Coding | None:
        """One that can hold its values as they are."""

    def floats(self, rows: Array) -> Array: ...

    def groups(self, rows: Array) -> Groups: ...


class StoredTensor(NamedTuple):
    dtype: str  # by safetensors' name, or GGUF's
    shape: tuple[int, ...]
    read: Callable[[], Array]  # only for one of FLOATS, or with a decoder
    decoder: Decoder | None = None


class WeightSource:
    """Each array has a mapping of its own, so its pages leave the process when it is dropped."""

    def __init__(self, tensors: dict[str, StoredTensor], *, transposes: bool = True) -> None:
        """`transposes` says whether it keeps GPT-2's matrices as [inputs, outputs], as transformers does."""
        self.tensors = tensors
        self.transposes = transposes

    @classmethod
    def of_folder(cls, folder: Path) -> "WeightSource":
        """The files that transformers would take. It has no tensors if there are none."""
        for name in _FILES:
            read = _read_pickle if name.endswith(".bin") else read_safetensors
            if (folder / name).exists():
                return cls(read(folder / name))
            if (index := folder / f"{name}.index.json").exists():
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                return cls({key: tensor for shard in shards for key, tensor in read(folder / shard).items()})
        return cls({})

    @classmethod
    def of_arrays(cls, arrays: dict[str, Array]) -> "WeightSource":
        """Of float32."""
        return cls({name: StoredTensor("F32", array.shape, array.view) for name, array in arrays.items()})

    def __getitem__(self, weight: Weight) -> Array:
        """In the type that it is stored in, or float32 if that is quantised."""
        return self.rows(weight, slice(None))

    def rows(self, weight: Weight, index: Any) -> Array:
        return self.decoded(weight, self.stored(weight)[index])

    def decoded(self, weight: Weight, rows: Array) -> Array:
        decoder = self.tensors[weight.name].decoder
        return decoder.floats(rows) if decoder else rows

    def stored(self, weight: Weight) -> Array:
        """Any of its rows can be `decoded` on their own."""
        array = self.tensors[weight.name].read()
        array = array if weight.stacked_at is None else array[weight.stacked_at]
        array = array.T if weight.transposed else array
        pieces = [array[run.start : run.stop] for run in weight.runs] or [array]
        return np.concatenate(pieces) if pieces[1:] else pieces[0]

    def mismatch(self, weight: Weight) -> str | None:
        """Why the whole tensor can't be this weight, as a clause."""
        dtype, shape, _, decoder = self.tensors[weight.name]
        if dtype not in FLOATS and not decoder:
            return f"its {weight.name} is stored as {dtype}"
        if (shape[::-1] if weight.transposed else shape) != weight.shape:
            return f"its {weight.name} has the shape {shape}, which its settings don't imply"
        return None


def read_safetensors(file: Path) -> dict[str, StoredTensor]:
    """Reads only the header. The library would copy each tensor for numpy, and has no bfloat16 for it."""
    with file.open("rb") as stream:
        (header_bytes,) = struct.unpack("<Q", stream.read(8))
        header = json.loads(stream.read(min(header_bytes, file.stat().st_size)))
    header.pop("__metadata__", None)

    def mapped(entry: dict[str, Any]) -> Array:
        offset = 8 + header_bytes + entry["data_offsets"][0]
        return np.asarray(np.memmap(file, FLOATS[entry["dtype"]], "r", offset, tuple(entry["shape"])))

    return {name: StoredTensor(e["dtype"], tuple(e["shape"]), partial(mapped, e)) for name, e in header.items()}


def _read_pickle(file: Path) -> dict[str, StoredTensor]:
    """As plain tensors only, so that no code in it runs."""
    import torch

    def viewed(tensor: torch.Tensor, dtype: str) -> Array:
        array = tensor.detach().reshape(-1).view(torch.uint8).numpy().view(FLOATS[dtype]).reshape(tensor.shape)
        array.flags.writeable = False
        return array

    names = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
    entries = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, torch.Tensor)}
    dtypes = {name: names.get(tensor.dtype, str(tensor.dtype)) for name, tensor in tensors.items()}
    return {n: StoredTensor(dtypes[n], tuple(t.shape), partial(viewed, t, dtypes[n])) for n, t in tensors.items()}
