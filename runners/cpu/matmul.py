"""Packed weight matrices, and the two operations that read them.

A matrix is cut into strips (see tile.py) that are stored one after another, [strip][line][LANES] words. The first
half are the panels' left strips, and the second half their right ones. So a thread reads its share of the weights as
two streams, which is faster than one.
"""

from typing import NamedTuple

import numpy as np

from kobento.runners.batch import Batch
from kobento.runners.cpu.activations import activated
from kobento.runners.cpu.encoding import put_inputs
from kobento.runners.cpu.lora import Slot, has_adapter, updated
from kobento.runners.cpu.quantizing import WEIGHT_ZERO, dequantized
from kobento.runners.cpu.tile import (
    BFLOAT16,
    FLOAT32,
    INT8,
    PANEL,
    STEP_WORDS,
    STREAM_AHEAD,
    STREAMING_ROWS,
    Lookahead,
    multiply,
    one_page,
    word_at,
)
from kobento.runners.native.jit import kernel
from kobento.runners.native.memory import Floats, Rows, corner, prefetch_to_l2, row_of
from kobento.runners.native.narrow import get_bfloat16, get_uint8
from kobento.runners.native.simd import LANES, TILE_ROWS, Vector, load, splat, store, tile_memory

ROWS_PER_SPLIT = 32
BAND_ROWS = 48  # at least: with fewer, a thread would wait for the weights

UNGATED = -1


class Matrix(NamedTuple):
    words: Floats
    panels: int
    lines: int
    format: int
    scales: Floats  # [column], for INT8


class Matmul(NamedTuple):
    """target = (source @ matrix + bias) * scale, or target += that."""

    source: Rows  # encoded for the matrix's format
    target: Rows
    matrix: Matrix
    bias: Floats
    scale: float
    accumulate: bool
    gate: int  # UNGATED, or an activation: a panel gives activation(left strip) * right strip, as `encode` would
    parts: int  # tasks, when there are few rows
    threads: int
    slot: Slot


@kernel
def _bands(op: Matmul, rows: int) -> int:
    """A band for each thread, if there are rows enough. Each reads all the weights, but its rows stay on one core."""
    return max(1, min(op.threads, rows // BAND_ROWS))


@kernel
def count_parts(op: Matmul, rows: int) -> int:
    """More rows make more tasks, so that no thread waits long for another's last one."""
    return op.parts * _bands(op, rows) * -(-rows // (_bands(op, rows) * ROWS_PER_SPLIT))


@kernel
def matmul(op: Matmul, rows: int, task: int) -> None:
    bands = _bands(op, rows)
    all_tiles = -(-rows // TILE_ROWS)
    parts = count_parts(op, rows) // bands
    band, part = divmod(task, parts)
    above = all_tiles * band // bands
    multiply_part(op, rows, above, all_tiles * (band + 1) // bands - above, part, parts)


@kernel
def multiply_part(op: Matmul, rows: int, above: int, tiles: int, part: int, parts: int) -> None:
    """Of a band that is `tiles` tall. Its tiles are numbered down each panel in turn, and a part is a run of them."""
    words, panels, lines, format, _ = op.matrix
    size = lines * LANES
    sums = Rows(tile_memory(), PANEL)
    for number in range(panels * tiles * part // parts, panels * tiles * (part + 1) // parts):
        index, tile = divmod(number, tiles)
        panel = one_page(words[index * size :], words[(panels + index) * size :], lines)
        # The tiles pass over a panel that is already cached, and each fetches a share of the next.
        ahead = Lookahead(size + size * tile // tiles, (STEP_WORDS + tiles - 1) // tiles)
        if rows <= STREAMING_ROWS:
            ahead = Lookahead(STREAM_AHEAD, STEP_WORDS)
        first = (above + tile) * TILE_ROWS
        for column in (index * LANES, (panels + index) * LANES):  # what `_finish` would wait for
            prefetch_to_l2(op.bias, column)
            prefetch_to_l2(op.matrix.scales, column)
        multiply(format, rows - first, corner(op.source, first, 0), panel, sums, ahead)
        height = min(TILE_ROWS, rows - first)
        is_adapted = has_adapter(op.slot, first, height)
        if is_adapted:
            _adapt(op, sums, first, height, index * LANES)
        _finish(op, sums, first, height, index * LANES, format == INT8 and not is_adapted)


@kernel
def _adapt(op: Matmul, sums: Rows, first: int, height: int, column: int) -> None:
    """Leaves floats. It is a pass of its own: inside `_finish`, it would slow a step without adapters by a tenth."""
    format = op.matrix.format
    for side in range(2):
        start = column + side * op.matrix.panels * LANES
        for row in range(height):
            values = load(row_of(sums, row), side * LANES)
            if format == INT8:
                scales = load(op.matrix.scales, start)
                values = dequantized(values, row_of(op.source, first + row), op.matrix.lines, scales)
            store(row_of(sums, row), side * LANES, updated(values, op.slot, format, first + row, start))


@kernel
def _finish(op: Matmul, sums: Rows, first: int, height: int, column: int, are_integers: bool) -> None:
    opposite = column + op.matrix.panels * LANES
    for row in range(height):
        left = _output(op, load(row_of(sums, row), 0), first + row, column, are_integers)
        right = _output(op, load(row_of(sums, row), LANES), first + row, opposite, are_integers)
        target = row_of(op.target, first + row)
        if op.gate != UNGATED:
            put_inputs(target, column, activated(left, op.gate, 0.0) * right, op.matrix.format)
        else:
            store(target, column, load(target, column) + left if op.accumulate else left)
            store(target, opposite, load(target, opposite) + right if op.accumulate else right)


@kernel
def _output(op: Matmul, sums: Vector, row: int, column: int, are_integers: bool) -> Vector:
    if are_integers:
        sums = dequantized(sums, row_of(op.source, row), op.matrix.lines, load(op.matrix.scales, column))
    return (sums + load(op.bias, column)) * splat(op.scale)


class Embed(NamedTuple):
    """Reads embeddings as columns of a packed matrix, so that a tied output head needs no second copy."""

    matrix: Matrix
    target: Rows  # INT8 embeddings are still rotated
    by_position: bool  # add the position's embedding, which is never INT8, rather than write the token's


@kernel
def embed(op: Embed, batch: Batch, row: int) -> None:
    words, _, lines, format, scales = op.matrix
    entry = batch.positions[row] if op.by_position else batch.tokens[row]
    column = words[word_at(0, entry, lines) :]
    target = row_of(op.target, row)
    for line in range(lines):
        word = column[line * LANES :]
        for i in range(format):
            if format == FLOAT32:
                value = word[0]
            elif format == BFLOAT16:
                value = get_bfloat16(word, i)
            else:
                value = (get_uint8(word, i) - np.float32(WEIGHT_ZERO)) * scales[entry]
            target[line * format + i] = target[line * format + i] + value if op.by_position else value
