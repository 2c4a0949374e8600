"""The BFLOAT16 and INT8 tiles on a CPU with AMX: up to TALL_ROWS rows times a panel, a BLOCK of lines at a time.

The layout is tile.py's. Rows are taken a BLOCK at a time as well, so a tile reads past its last one, and writes sums
that are of no use. No row's sums depend on another row.
"""

from typing import Any

from kobento.runners.cpu.tiles.tile import STEP_LINES, STREAMING_ROWS, Lookahead, Panel, fetch_panel, fetch_stream
from kobento.runners.native import amx
from kobento.runners.native.amx import BLOCK
from kobento.runners.native.jit import kernel
from kobento.runners.native.memory import Rows, row_of
from kobento.runners.native.simd import LANES

_SUMS = range(4)  # upper left, upper right, lower left and lower right
_UPPER, _LOWER, _LEFT, _RIGHT = range(4, 8)

_load_upper, _load_lower, _load_left, _load_right = map(amx.loader, (_UPPER, _LOWER, _LEFT, _RIGHT))
_store_upper_left, _store_upper_right, _store_lower_left, _store_lower_right = map(amx.storer, _SUMS)
_zero_sums = amx.zeroer(*_SUMS)


def _tile(instruction: str) -> Any:
    upper_left, upper_right, lower_left, lower_right = (
        amx.multiplier(instruction, sums, _UPPER + sums // 2, _LEFT + sums % 2) for sums in _SUMS
    )

    def tile(rows: int, source: Rows, panel: Panel, target: Rows, ahead: Lookahead) -> None:
        upcoming = ahead.offset
        _zero_sums()
        for line in range(0, panel.lines, BLOCK):
            for _ in range(BLOCK // STEP_LINES):
                if rows <= STREAMING_ROWS:
                    fetch_stream(panel.left[upcoming:], panel.right[upcoming:], ahead.words)
                else:
                    fetch_panel(panel.left[upcoming:], panel.right[upcoming:], ahead.words)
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

    tile.__qualname__ = f"tile_{instruction}"  # the symbol that profilers show
    return kernel(tile)


bfloat16_amx_tile, int8_amx_tile = _tile("tdpbf16ps"), _tile("tdpbsud")
