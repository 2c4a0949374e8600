"""A packed weight matrix, and the ways to read one whatever its format.

A matrix is cut into strips (see tile.py, gridded.py and grouped.py) that are stored one after another. The first half
are the panels' left strips, and the second half their right ones. So a thread reads its share of the weights as two
streams, which is faster than one.
"""

from typing import NamedTuple

import numpy as np

from kobento.runners.cpu.tiles.amx_tile import amx_tile
from kobento.runners.cpu.tiles.gridded import MOST_ROWS, gridded_line, gridded_tile
from kobento.runners.cpu.tiles.gridded_shorts import gridded_tile_in_shorts
from kobento.runners.cpu.tiles.grouped import grouped_line, grouped_tile
from kobento.runners.cpu.tiles.quantising import WEIGHT_ZERO, dequantised
from kobento.runners.cpu.tiles.tile import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    GROUPED,
    INT8,
    Lookahead,
    has_column_scales,
    multiply,
    one_page,
    tile_for,
    values_in_a_word,
)
from kobento.runners.native.amx import HAS_AMX
from kobento.runners.native.entry_points import EntryPoint
from kobento.runners.native.language import kernel, macro
from kobento.runners.native.memory import Floats, Rows
from kobento.runners.native.narrow import HAS_INT8_DOT, byte_of_words, load_bfloat16, load_float16
from kobento.runners.native.simd import LANES, TALL_ROWS, TILE_ROWS, Vector, lane_at, load, splat
from kobento.runners.weights.groups import Coding


class Matrix(NamedTuple):
    """A packed matrix, which has a column for each output."""

    words: Floats
    scales: Floats  # [column], for INT8, FLOAT16 and GROUPED, which are the formats above BFLOAT16
    panels: int
    lines: int  # of a strip; once it is unpacked, if it has a coding
    strip_words: int
    format: int
    coding: Coding  # for GROUPED, and for INT8 that is held in fewer bits
    tile: EntryPoint
    tile_rows: int  # the most that the tile takes at once


@kernel
def shifted(matrix: Matrix, words: int) -> Matrix:
    """Returns the matrix of the same shape that is packed `words` later."""
    first, scales, panels, lines, strip_words, format, coding, tile, tile_rows = matrix
    return Matrix(first[words:], scales[words:], panels, lines, strip_words, format, coding, tile, tile_rows)


def tile_of(format: int, coding: Coding) -> tuple[EntryPoint, int]:
    """Returns the tile for a matrix of this format, and the most rows that it takes at once."""
    if format == GROUPED:
        return EntryPoint(grouped_tile, coding), TALL_ROWS
    if coding.bits:
        return EntryPoint(gridded_tile if HAS_INT8_DOT else gridded_tile_in_shorts, coding.bits), MOST_ROWS
    if HAS_AMX and format in (BFLOAT16, INT8):
        return EntryPoint(amx_tile, format), TALL_ROWS
    return tile_for(format), TILE_ROWS


@macro
def multiply_strips(
    matrix: Matrix, left: int, right: int, rows: int, source: Rows, sums: Rows, ahead: Lookahead
) -> None:
    """Multiplies at most `tile_rows` rows by two of the matrix's strips.

    The rows are encoded for its format. Their sums are then to be `scaled`.
    """
    size = matrix.strip_words
    panel = one_page(matrix.words[left * size :], matrix.words[right * size :], matrix.lines)
    multiply(matrix.tile, rows, source, panel, sums, ahead)


@kernel
def scaled(matrix: Matrix, sums: Vector, encoded_row: Floats, column: int) -> Vector:
    """Returns a tile's sums for one row and a strip of columns, as the floats that they stand for."""
    if matrix.format == INT8:
        return dequantised(sums, encoded_row, matrix.lines, load(matrix.scales, column))
    return sums * load(matrix.scales, column) if has_column_scales(matrix.format) else sums


@kernel
def read_column(matrix: Matrix, column: int, target: Floats, accumulate: bool) -> None:
    """Writes or adds a column to `target` as floats, with its padding, and still rotated if it was packed so."""
    strip = matrix.words[column // LANES * matrix.strip_words :]
    format = matrix.format
    if format == FLOAT32:
        for line in range(matrix.lines):
            target[line] = strip[line * LANES + column % LANES] + (target[line] if accumulate else np.float32(0))
        return
    count = values_in_a_word(format)
    for line in range(matrix.lines):
        words = splat(0)
        if format == INT8:
            bits = matrix.coding.bits
            words = gridded_line(bits, strip, line) if bits else load(strip, line * LANES)
        for i in range(count):
            if format == BFLOAT16:
                values = load_bfloat16(strip, line * LANES, i)
            elif format == FLOAT16:
                values = load_float16(strip, line * LANES, i)
            elif format == INT8:
                values = byte_of_words(words, i) - splat(WEIGHT_ZERO)
            else:
                values = grouped_line(matrix.coding, strip, line, i)
            value = lane_at(values, column % LANES)
            value = value * matrix.scales[column] if has_column_scales(format) else value
            target[line * count + i] = target[line * count + i] + value if accumulate else value
