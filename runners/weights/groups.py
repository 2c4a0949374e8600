"""These types hold weights as small integer codes, with a step for each group of neighbours in a row."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kobento.runners.weights.floats import DTYPES


class Coding(NamedTuple):
    """A coding says how codes stand for values: a value is code * step - minimum.

    Unless the coding is affine, the minimum is 2^(bits - 1) steps. A rotated coding is int4's: its groups have
    one byte for both their step and their minimum, as the CPU back end's gridded.py explains.
    """

    bits: int
    group: int  # the values in a group: 16 or 32
    affine: bool = False
    factor_bytes: int = 2  # of a step or a minimum, which is a whole number of its row's unit
    rotated: bool = False  # by a Hadamard transform, which the CPU back end's hadamard.py explains


class Groups(NamedTuple):
    """These are some rows of a matrix in a Coding."""

    codes: NDArray[np.uint8]  # [row, group, value]
    factors: NDArray[np.float32]  # [row, group, 1 or 2]: the step, and any minimum


# How a matrix is held in memory: a Coding, or a name in DTYPES.
Storage = Coding | str


def bits_per_value(storage: Storage) -> float:
    """Returns the bits that a value takes, with its share of its group's factors."""
    if isinstance(storage, str):
        return 8 * DTYPES[storage].itemsize
    factors = 2 if storage.affine else 1  # a group's step, and any minimum
    return storage.bits + 8 * storage.factor_bytes * factors / storage.group


def is_rotated(storage: Storage) -> bool:
    return storage == "int8" if isinstance(storage, str) else storage.rotated
