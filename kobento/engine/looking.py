"""Spends a step's share of a tower's work. A tower takes one tile at a time, so its memory is that of one."""

from collections.abc import Callable

from kobento.engine.scheduling.sequences import Sequence
from kobento.runners.picture_tiles import Tile

Fail = Callable[[Sequence, Exception], None]


class Looker:
    """The tile that has been begun is finished first, unless no running sequence wants it any more."""

    def __init__(self) -> None:
        self._begun: Tile | None = None

    def look(self, shares: dict[Sequence, int], fail: Fail) -> None:
        """Works on the sequences' tiles, in order, for as long as all their shares of tokens would take."""
        tokens = sum(shares.values())
        wanted = [(sequence, tile) for sequence in shares for tile in sequence.unseen_tiles]
        wanted.sort(key=lambda entry: entry[1] is not self._begun)  # the begun tile goes first
        for sequence, tile in wanted:
            assert sequence.pictures
            if tokens <= 0:
                return
            if tile.rows is not None:  # it is listed twice, and has just been finished
                continue
            try:
                if tile is not self._begun:
                    sequence.pictures.tower.begin(tile, sequence.pictures.adapter)
                    self._begun = tile
                tokens = sequence.pictures.tower.advance(tokens)
            except Exception as error:
                self._begun = None
                fail(sequence, error)
                return
