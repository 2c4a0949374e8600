"""These functions convert between the types that weights come in.

numpy has no bfloat16, so its bits travel as uint16.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in ("float64", "float32", "float16", "int8")}
DTYPES["bfloat16"] = np.dtype(np.uint16)
_BFLOAT16_NAN = 0x7FC0


def widened(array: Array) -> NDArray[np.float32]:
    """Returns the values as float32."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32, copy=False)


def converted(array: Array, dtype: str) -> Array:
    """Returns the array in `dtype`. A float is rounded to the nearest, and a tie to even."""
    if array.dtype == DTYPES[dtype]:
        return array
    wide = widened(array)
    if dtype != "bfloat16":
        return wide.astype(dtype, copy=False)
    bits = wide.view(np.uint32)
    # A bfloat16 is the upper half of a float32. Adding just under half of its last place rounds to the nearest, and
    # adding its last bit too sends a tie to the even neighbour.
    return np.where(np.isnan(wide), _BFLOAT16_NAN, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def rounded(array: Array, dtype: str) -> NDArray[np.float32]:
    """Returns as float32 the values that the array would have in `dtype`."""
    return widened(converted(array, dtype))
