"""The quantised weights that a Bento carries, so that its containers need only lay them out for their CPU."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kobento.runners.weights.floats import Array
from kobento.runners.weights.groups import Storage
from kobento.runners.weights.source import Weight


@dataclass(frozen=True)
class QuantisedRows:
    """A folder with two arrays for each weight: its codes and its factors, both with a row for each of its rows.

    A CPU without a dot instruction needs coarser int8 scales than one that has it, so int8 is there in both forms.
    """

    folder: Path

    def read(self, weight: Weight, storage: Storage, for_dots: bool, rows: slice) -> list[Array]:
        return [np.load(file, mmap_mode="r")[rows] for file in self._files(weight, storage, for_dots)]

    def write(self, weight: Weight, storage: Storage, for_dots: bool, rows: slice, arrays: list[Array]) -> None:
        self.folder.mkdir(exist_ok=True)
        for file, array in zip(self._files(weight, storage, for_dots), arrays, strict=True):
            shape = weight.shape[0], *array.shape[1:]
            np.lib.format.open_memmap(file, "r+" if file.exists() else "w+", array.dtype, shape)[rows] = array

    def _files(self, weight: Weight, storage: Storage, for_dots: bool) -> list[Path]:
        identity = replace(weight, parameter=""), storage, for_dots and storage == "int8"
        name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        return [self.folder / f"{name}-{part}.npy" for part in ("codes", "factors")]
