"""The BFLOAT16 and INT8 tiles on a CPU with AMX: up to TALL_ROWS rows times a panel, a BLOCK of lines at a time.

The layout is tile.py's. Rows are taken a BLOCK at a time as well, so a tile reads past its last one, and writes sums
that are of no use. No row's sums depend on another row.
"""

from typing import Any

from kobento.runners.cpu.tiles.tile import (
    BFLOAT16,
    INT8,
    STEP_LINES,
    STREAMING_ROWS,
    Lookahead,
    Panel,
    fetch,
    vector_tile,
)
from kobento.runners.native import amx
from kobento.runners.native.amx import BLOCK
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Rows, row_of
from kobento.runners.native.simd import LANES

# Four registers hold the quarters of the sums, two the upper and lower rows of inputs, and two the strips of weights.
_SUMS = range(4)
_UPPER_LEFT, _UPPER_RIGHT, _LOWER_LEFT, _LOWER_RIGHT = _SUMS
_UPPER, _LOWER, _LEFT, _RIGHT = range(4, 8)

_load_upper = amx.loader(_UPPER)
_load_lower = amx.loader(_LOWER)
_load_left = amx.loader(_LEFT)
_load_right = amx.loader(_RIGHT)
_store_upper_left = amx.storer(_UPPER_LEFT)
_store_upper_right = amx.storer(_UPPER_RIGHT)
_store_lower_left = amx.storer(_LOWER_LEFT)
_store_lower_right = amx.storer(_LOWER_RIGHT)
_zero_sums = amx.zeroer(*_SUMS)


def _tile(instruction: str) -> Any:
    """Returns the kernel of a tile that multiplies with this AMX instruction."""
    upper_left = amx.multiplier(instruction, sums=_UPPER_LEFT, inputs=_UPPER, weights=_LEFT)
    upper_right = amx.multiplier(instruction, sums=_UPPER_RIGHT, inputs=_UPPER, weights=_RIGHT)
    lower_left = amx.multiplier(instruction, sums=_LOWER_LEFT, inputs=_LOWER, weights=_LEFT)
    lower_right = amx.multiplier(instruction, sums=_LOWER_RIGHT, inputs=_LOWER, weights=_RIGHT)

    def tile(rows: int, source: Rows, panel: Panel, target: Rows, ahead: Lookahead) -> None:
        upcoming = ahead.offset
        _zero_sums()
        for line in range(0, panel.lines, BLOCK):
            for _ in range(BLOCK // STEP_LINES):
                fetch(rows, panel.left[upcoming:], panel.right[upcoming:], ahead.words)
                upcoming = upcoming + ahead.words
            _load_upper(source.data[line:], source.stride if rows > 1 else 0)  # spare rows would crowd L1
            _load_left(panel.left[line * LANES :], LANES)
            upper_left()
            _load_right(panel.right[line * LANES :], LANES)
            upper_right()
            if rows > BLOCK:
                _load_lower(row_of(source, BLOCK)[line:], source.stride)
                lower_left()
                lower_right()
        _store_upper_left(target.data, target.stride)
        _store_upper_right(target.data[LANES:], target.stride)
        if rows > BLOCK:
            _store_lower_left(row_of(target, BLOCK), target.stride)
            _store_lower_right(row_of(target, BLOCK)[LANES:], target.stride)

    return kernel(tile)


int8_amx_tile = _tile("tdpbsud")


def amx_tile(format: int) -> Any:
    """Returns the kernel of the tile for BFLOAT16 or INT8."""
    if format == BFLOAT16:  # even for one row, since it rounds in its own way
        return _tile("tdpbf16ps")
    streaming_tile = vector_tile(INT8, most_rows=STREAMING_ROWS)

    def int8_tile(rows: int, source: Rows, panel: Panel, target: Rows, ahead: Lookahead) -> None:
        if rows <= STREAMING_ROWS:
            streaming_tile(rows, source, panel, target, ahead)
        else:
            int8_amx_tile(rows, source, panel, target, ahead)

    return int8_tile
