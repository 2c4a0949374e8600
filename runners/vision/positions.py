"""Finds the learned position of each patch of a tile."""

import math

import numpy as np
from numpy.typing import NDArray

from kobento.runners.picture_tiles import Floats
from kobento.runners.vision.towers import LARGEST_GEMMA4_BUDGET, TowerConfig
from kobento.runners.weights.floats import rounded
from kobento.runners.weights.source import WeightSource

Ints = NDArray[np.int64]


class PositionTable:
    """This holds the table that a tower's `Positions` describes."""

    def __init__(self, tower: TowerConfig, source: WeightSource, dtype: str) -> None:
        self._kind = tower.positions.kind
        table = source[tower.positions.table]
        if self._kind == "axes":  # no tile is long enough for most of its rows
            table = table[:, : LARGEST_GEMMA4_BUDGET * tower.connector.merge]
        else:
            side = math.isqrt(len(table))
            table = table.reshape(side, side, -1)
        self._table = rounded(np.ascontiguousarray(table), dtype).copy()

    def of(self, rows: Ints, columns: Ints) -> Floats:
        """Returns a vector for each patch, given the coordinates of all the patches of a tile."""
        if self._kind == "axes":
            return self._table[0, columns] + self._table[1, rows]
        stretched = _stretched(self._table, rows.max() + 1).swapaxes(0, 1)  # [column, row, value]
        return _stretched(stretched, columns.max() + 1)[columns, rows]


def _stretched(grid: Floats, length: int) -> Floats:
    """Returns the grid with its first axis resampled linearly to this length. Both ends stay in place."""
    if length == len(grid):
        return grid
    places = np.linspace(0, len(grid) - 1, length, dtype=np.float32)
    before = places.astype(np.int64)
    after = np.minimum(before + 1, len(grid) - 1)
    shares = (places - np.floor(places))[:, None, None]
    return grid[before] * (1 - shares) + grid[after] * shares
