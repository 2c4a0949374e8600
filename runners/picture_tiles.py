"""A tile is the part of a picture that a tower takes in one pass. Its rows replace the embeddings of some tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Scaling(NamedTuple):
    """A tower takes `patches * factors + shifts`. Both have an entry for each value of a patch."""

    factors: Floats
    shifts: Floats


@dataclass(eq=False)
class Tile:
    """A tile has its patches until a tower has computed its rows. Requests with the same picture share it."""

    height: int  # in tokens
    width: int
    patches: NDArray[np.uint8]  # [patch, value]; those of one token lie together, and the tokens are in reading order
    scaling: Scaling
    rows: Floats | None = None  # [token, the language model's width]

    @property
    def tokens(self) -> int:
        return self.height * self.width

    def finish(self, rows: Floats) -> None:
        """Keeps the rows that the tower has computed, and frees the patches."""
        self.rows = rows
        self.patches = self.patches[:0].copy()  # a view would keep them in memory


class PlacedTile(NamedTuple):
    """This is a tile in a sequence."""

    start: int  # the position of its first token
    tile: Tile

    @property
    def stop(self) -> int:
        return self.start + self.tile.tokens


def rows_within(tiles: Sequence[PlacedTile], start: int, stop: int) -> Iterator[tuple[slice, Floats]]:
    """Yields each tile's share of the positions from `start` to `stop`, counted from `start`, with its rows there."""
    for placed in tiles:
        first, last = max(start, placed.start), min(stop, placed.stop)
        if first < last:
            assert placed.tile.rows is not None
            yield slice(first - start, last - start), placed.tile.rows[first - placed.start : last - placed.start]


def coordinates_of(tiles: Sequence[PlacedTile], start: int, stop: int) -> NDArray[np.int64]:
    """Returns the [axis, token] coordinates of the positions from `start` to `stop`, for a RoPE with three axes.

    A text's token has the same number on all three. A tile that begins at p has (p, p + row, p + column), and the text
    after it goes on from the largest of those.
    """
    coordinates = np.tile(np.arange(start, stop), (3, 1))
    saved = 0  # how far the coordinates have fallen behind the positions
    for placed in tiles:
        tile = placed.tile
        first, last = max(start, placed.start), min(stop, placed.stop)
        if first < last:
            rows, columns = np.divmod(np.arange(first, last) - placed.start, tile.width)
            offsets = np.stack([np.zeros_like(rows), rows, columns])
            coordinates[:, first - start : last - start] = placed.start - saved + offsets
        saving = tile.tokens - max(tile.height, tile.width)
        coordinates[:, max(0, placed.stop - start) :] -= saving
        saved += saving
    return coordinates


def patch_coordinates(tile: Tile, merge: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the row and the column of each patch. A token is a square of `merge` patches on each side."""
    row, column, inner_row, inner_column = np.indices((tile.height, tile.width, merge, merge)).reshape(4, -1)
    return row * merge + inner_row, column * merge + inner_column
