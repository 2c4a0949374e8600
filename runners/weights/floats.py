"""Conversions between the types that weights come in. numpy has no bfloat16, so its bits travel as uint16."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in ("float64", "float32", "float16", "int8")}
DTYPES["bfloat16"] = np.dtype(np.uint16)


def widened(array: Array) -> NDArray[np.float32]:
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32, copy=False)


def converted(array: Array, dtype: str) -> Array:
    """Rounded to the nearest, and a tie to even."""
    if array.dtype == DTYPES[dtype]:
        return array
    wide = widened(array)
    if dtype != "bfloat16":
        return wide.astype(dtype, copy=False)
    bits = wide.view(np.uint32)
    return np.where(np.isnan(wide), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def rounded(array: Array, dtype: str) -> NDArray[np.float32]:
    """The values that it would have in `dtype`."""
    return widened(converted(array, dtype))
