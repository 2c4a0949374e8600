"""Weights as small integer codes, with a step for each group of neighbours in a row."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kobento.runners.weights.floats import DTYPES


class Coding(NamedTuple):
    """A value is code * step - minimum. Unless the coding is affine, the minimum is 2^(bits - 1) steps."""

    bits: int
    group: int  # values: 16 or 32
    affine: bool = False
    factor_bytes: int = 2  # of a step or a minimum, which is a whole number of its row's unit
    rotated: bool = False  # see cpu/hadamard.py


class Groups(NamedTuple):
    codes: NDArray[np.uint8]  # [row, group, value]
    factors: NDArray[np.float32]  # [row, group, 1 or 2]: the step, and any minimum


# How a matrix is held in memory: a Coding, or a name in DTYPES.
Storage = Coding | str


def bits_per_value(storage: Storage) -> float:
    if isinstance(storage, str):
        return 8 * DTYPES[storage].itemsize
    return storage.bits + 8 * storage.factor_bytes * (1 + storage.affine) / storage.group


def is_rotated(storage: Storage) -> bool:
    return storage == "int8" if isinstance(storage, str) else storage.rotated
