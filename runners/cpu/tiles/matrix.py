"""A packed weight matrix, and the ways to read one whatever its format.

A matrix is cut into strips (see tile.py and grouped.py) that are stored one after another. The first half are the
panels' left strips, and the second half their right ones. So a thread reads its share of the weights as two streams,
which is faster than one.
"""

from typing import NamedTuple

import numpy as np

from kobento.runners.cpu.tiles.amx_tile import bfloat16_amx_tile, int8_amx_tile
from kobento.runners.cpu.tiles.grouped import UNIT_LINES, grouped_line, multiply_grouped
from kobento.runners.cpu.tiles.quantising import WEIGHT_ZERO, dequantised
from kobento.runners.cpu.tiles.tile import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    GROUPED,
    INT8,
    STREAMING_ROWS,
    Lookahead,
    multiply,
    one_page,
)
from kobento.runners.native.amx import HAS_AMX
from kobento.runners.native.jit import kernel, macro
from kobento.runners.native.memory import Floats, Rows
from kobento.runners.native.narrow import byte_of_words, load_bfloat16, load_float16
from kobento.runners.native.simd import LANES, TALL_ROWS, TILE_ROWS, Vector, lane_at, load, splat
from kobento.runners.weights.groups import Coding


class Matrix(NamedTuple):
    """A packed matrix, which has a column for each output."""

    words: Floats
    scales: Floats  # [column], for INT8, FLOAT16 and GROUPED, which are the formats above BFLOAT16
    panels: int
    lines: int  # of a strip; for GROUPED, once it is unpacked
    strip_words: int
    format: int
    coding: Coding  # for GROUPED


@kernel
def shifted(matrix: Matrix, words: int) -> Matrix:
    """Returns the matrix of the same shape that is packed `words` later."""
    first, scales, panels, lines, strip_words, format, coding = matrix
    return Matrix(first[words:], scales[words:], panels, lines, strip_words, format, coding)


@kernel
def tile_rows(matrix: Matrix) -> int:
    """Returns the most rows that the matrix's tile takes at once."""
    is_tall = matrix.format == GROUPED or (HAS_AMX and matrix.format in (BFLOAT16, INT8))
    return TALL_ROWS if is_tall else TILE_ROWS


@macro
def multiply_strips(
    matrix: Matrix, left: int, right: int, rows: int, source: Rows, sums: Rows, ahead: Lookahead
) -> None:
    """Multiplies at most `tile_rows` rows by two of the matrix's strips.

    The rows are encoded for its format. Their sums are then to be `scaled`.
    """
    size = matrix.strip_words
    if matrix.format == GROUPED:
        units = matrix.lines // UNIT_LINES
        multiply_grouped(matrix.coding, matrix.words[left * size :], (right - left) * size, units, rows, source, sums)
    else:
        panel = one_page(matrix.words[left * size :], matrix.words[right * size :], matrix.lines)
        if HAS_AMX and matrix.format == BFLOAT16:  # even for one row, since it rounds in its own way
            bfloat16_amx_tile(rows, source, panel, sums, ahead)
        elif HAS_AMX and matrix.format == INT8 and rows > STREAMING_ROWS:
            int8_amx_tile(rows, source, panel, sums, ahead)
        else:
            multiply(matrix.format, rows, source, panel, sums, ahead)


@kernel
def scaled(matrix: Matrix, sums: Vector, encoded_row: Floats, column: int) -> Vector:
    """Returns a tile's sums for one row and a strip of columns, as the floats that they stand for."""
    if matrix.format == INT8:
        return dequantised(sums, encoded_row, matrix.lines, load(matrix.scales, column))
    return sums * load(matrix.scales, column) if matrix.format > BFLOAT16 else sums


@kernel
def read_column(matrix: Matrix, column: int, target: Floats, accumulate: bool) -> None:
    """Writes or adds a column to `target` as floats, with its padding, and still rotated if it was packed so."""
    strip = matrix.words[column // LANES * matrix.strip_words :]
    format = matrix.format
    if format == FLOAT32:
        for line in range(matrix.lines):
            target[line] = strip[line * LANES + column % LANES] + (target[line] if accumulate else np.float32(0))
        return
    count = 2 if format == FLOAT16 else min(format, INT8)  # values in a word
    for line in range(matrix.lines):
        for i in range(count):
            if format == BFLOAT16:
                values = load_bfloat16(strip, line * LANES, i)
            elif format == FLOAT16:
                values = load_float16(strip, line * LANES, i)
            elif format == INT8:
                values = byte_of_words(load(strip, line * LANES), i) - splat(WEIGHT_ZERO)
            else:
                values = grouped_line(matrix.coding, strip, line, i)
            value = lane_at(values, column % LANES)
            value = value * matrix.scales[column] if format > BFLOAT16 else value
            target[line * count + i] = target[line * count + i] + value if accumulate else value
