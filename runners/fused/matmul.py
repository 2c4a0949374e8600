"""Packed weight matrices, and the two operations that read them.

A matrix is cut into panels (see tile.py) that are stored one after another, [panel][line][PANEL] words,
so that a thread reads its share of the weights as one stream.
"""

from typing import NamedTuple

import numpy as np

from runners.batch import Batch
from runners.fused.quantizing import WEIGHT_ZERO
from runners.fused.tile import BFLOAT16, FLOAT32, INT8, PANEL, STREAMING_ROWS, Lookahead, multiply, one_page
from runners.native.jit import kernel
from runners.native.memory import Floats, Rows, corner, row_of
from runners.native.narrow import get_bfloat16, get_uint8, int32_to_float
from runners.native.simd import LANES, TILE_ROWS, load, splat, store, tile_memory

STREAM_AHEAD = 1024  # words; far enough to cover the memory's latency


class Matrix(NamedTuple):
    words: Floats
    panels: int
    lines: int
    format: int
    scales: Floats  # [column], for INT8


class Matmul(NamedTuple):
    """target = source @ matrix + bias, or target += that."""

    source: Rows  # encoded for the matrix's format
    target: Rows
    matrix: Matrix
    bias: Floats
    accumulate: bool
    parts: int  # the panels are shared among this many tasks


@kernel
def matmul(op: Matmul, first: int, stop: int, part: int) -> None:
    words, panels, lines, format, _ = op.matrix
    size, tiles, sums = lines * PANEL, (stop - first + TILE_ROWS - 1) // TILE_ROWS, Rows(tile_memory(), PANEL)
    for index in range(panels * part // op.parts, panels * (part + 1) // op.parts):
        panel = one_page(words[index * size :], words[index * size + LANES :], PANEL, lines)
        for tile in range(tiles):
            # The tiles pass over a panel that is already cached, and each fetches a share of the next.
            ahead = Lookahead(size + size * tile // tiles, (PANEL + tiles - 1) // tiles)
            if stop - first <= STREAMING_ROWS:
                ahead = Lookahead(STREAM_AHEAD, PANEL)
            row = first + tile * TILE_ROWS
            multiply(format, stop - row, corner(op.source, row, 0), panel, sums, ahead)
            for offset in range(min(TILE_ROWS, stop - row)):
                _finish(op, row_of(sums, offset), row + offset, index * PANEL)


@kernel
def _finish(op: Matmul, sums: Floats, row: int, column: int) -> None:
    target, row_factors = row_of(op.target, row)[column:], row_of(op.source, row)[op.matrix.lines * INT8 :]
    for i in range(0, PANEL, LANES):
        value = load(sums, i)
        if op.matrix.format == INT8:
            value = (int32_to_float(value) + splat(row_factors[1])) * splat(row_factors[0])
            value *= load(op.matrix.scales, column + i)
        value += load(op.bias, column + i)
        store(target, i, load(target, i) + value if op.accumulate else value)


class Embed(NamedTuple):
    """Reads embeddings as columns of a packed matrix, so that a tied output head needs no second copy."""

    table: Matrix
    target: Rows  # INT8 embeddings are still mixed
    by_position: bool  # add the position's embedding, which is never INT8, rather than write the token's


@kernel
def embed(op: Embed, batch: Batch, row: int) -> None:
    words, _, lines, format, scales = op.table
    entry = batch.positions[row] if op.by_position else batch.tokens[row]
    column, target = words[entry // PANEL * lines * PANEL + entry % PANEL :], row_of(op.target, row)
    for line in range(lines):
        word = column[line * PANEL :]
        for i in range(format):
            if format == FLOAT32:
                value = word[0]
            elif format == BFLOAT16:
                value = get_bfloat16(word, i)
            else:
                value = (get_uint8(word, i) - np.float32(WEIGHT_ZERO)) * scales[entry]
            target[line * format + i] = target[line * format + i] + value if op.by_position else value
