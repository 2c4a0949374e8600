"""Packed weight matrices, and the two operations that read them.

A matrix is cut into panels of PANEL output columns, stored one after another, so that a thread reads its
share of the weights as one stream:

    float32    [panel][input][2][LANES]
    bfloat16   [panel][input][LANES][2]    one load gives both vectors, by a shift and a mask
"""

from typing import NamedTuple

from runners.fused.batch import Batch
from runners.fused.tile import PANEL, Lookahead, Panel, bfloat16_tile, float32_tile
from runners.native.jit import kernel
from runners.native.memory import Floats, Rows, corner, row_of
from runners.native.simd import LANES, TILE_ROWS, first_lane, high_halves, shift_bits_left, splat

STREAM_AHEAD = 1024  # words; far enough to cover the memory's latency


class Matrix(NamedTuple):
    words: Floats
    panels: int
    depth: int
    line: int  # words in one line of a panel: PANEL for float32, LANES for bfloat16


class Matmul(NamedTuple):
    """target = source @ matrix + bias, or target += that."""

    source: Rows
    target: Rows
    matrix: Matrix
    bias: Floats
    accumulate: bool
    parts: int  # the panels are shared among this many tasks


@kernel
def matmul(op: Matmul, first: int, stop: int, part: int) -> None:
    words, panels, depth, line = op.matrix
    size, tiles = depth * line, (stop - first + TILE_ROWS - 1) // TILE_ROWS
    for index in range(panels * part // op.parts, panels * (part + 1) // op.parts):
        panel = Panel(words[index * size :], words[index * size + LANES :], line, depth, op.bias[index * PANEL :])
        for tile in range(tiles):
            # Several tiles pass over a panel that is already cached, and each fetches a share of the next.
            ahead = Lookahead(size + size * tile // tiles, (line + tiles - 1) // tiles)
            if tiles == 1:
                ahead = Lookahead(STREAM_AHEAD, line)
            row = first + tile * TILE_ROWS
            source, target = corner(op.source, row, 0), corner(op.target, row, index * PANEL)
            if line == LANES:
                bfloat16_tile(stop - row, source, panel, target, op.accumulate != 0, ahead)
            else:
                float32_tile(stop - row, source, panel, target, op.accumulate != 0, ahead)


class Embed(NamedTuple):
    """Reads embeddings as columns of a packed matrix, so that a tied output head needs no second copy."""

    table: Matrix
    target: Rows
    by_position: bool  # add the position's embedding, rather than write the token's


@kernel
def embed(op: Embed, batch: Batch, row: int) -> None:
    words, _, depth, line = op.table
    entry = batch.positions[row] if op.by_position else batch.tokens[row]
    column, target = words[entry // PANEL * depth * line + entry % line :], row_of(op.target, row)
    for k in range(depth):
        value = column[k * line]
        if line == LANES:
            pair = splat(value)
            value = first_lane(shift_bits_left(pair, 16) if entry % PANEL < LANES else high_halves(pair))
        target[k] = target[k] + value if op.by_position else value
