"""Attention over paged keys and values.

A block holds BLOCK_SIZE positions of every layer. Within it, each KV head of a layer has

    keys     [head_size][BLOCK_SIZE]     so that scores = queries @ keys is a tile
    values   [BLOCK_SIZE][value_size]    so that output = weights @ values is one too

Keys are cut into vectors and blocks by absolute position, and a hidden key weighs exactly 0. So a query
gets the same bits whichever neighbours it is grouped with.
"""

from typing import NamedTuple

import numpy as np

from runners.base import BLOCK_SIZE
from runners.fused.batch import QUERY_GROUP, Batch
from runners.fused.tile import PANEL, Lookahead, Panel, float32_tile
from runners.native.jit import kernel
from runners.native.memory import Floats, Ints, Rows, corner, row_of
from runners.native.simd import (
    LANES,
    TILE_ROWS,
    exp,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    soft_cap,
    splat,
    store,
)

SPAN = max(PANEL, BLOCK_SIZE)  # a pass over the keys starts at a multiple of this


class LayerCache(NamedTuple):
    blocks: Rows  # a row for each block, starting at this layer's part of it
    heads: int
    head_size: int
    value_size: int  # head_size, rounded up to whole panels


@kernel
def _keys(cache: LayerCache, table: Ints, head: int, position: int) -> Floats:
    head_words = BLOCK_SIZE * (cache.head_size + cache.value_size)
    return row_of(cache.blocks, table[position // BLOCK_SIZE])[head * head_words + position % BLOCK_SIZE :]


@kernel
def _values(cache: LayerCache, table: Ints, head: int, position: int) -> Floats:
    slot = position % BLOCK_SIZE
    return _keys(cache, table, head, position - slot)[BLOCK_SIZE * cache.head_size + slot * cache.value_size :]


class Remember(NamedTuple):
    """Writes each token's keys and values to its block."""

    keys: Rows
    values: Rows
    cache: LayerCache


@kernel
def remember(op: Remember, batch: Batch, row: int) -> None:
    table, position, size = batch.tables[batch.table_starts[row] :], batch.positions[row], op.cache.head_size
    for head in range(op.cache.heads):
        key, kept_key = row_of(op.keys, row)[head * size :], _keys(op.cache, table, head, position)
        value, kept_value = row_of(op.values, row)[head * size :], _values(op.cache, table, head, position)
        for i in range(size):
            kept_key[i * BLOCK_SIZE] = key[i]
        for i in range(size):
            kept_value[i] = value[i]


class Attend(NamedTuple):
    queries: Rows
    target: Rows
    cache: LayerCache
    sharing: int  # query heads for each KV head
    scale: float
    cap: float  # the soft cap on scores, or 0
    window: int  # a token sees this many positions, its own included
    scratch: Rows  # a row of `scratch_words` for each thread
    zeros: Floats  # [PANEL]


def scratch_words(sharing: int, value_size: int, context: int) -> int:
    return QUERY_GROUP * sharing * (2 * value_size + context + 3 * SPAN)


@kernel
def attend(op: Attend, batch: Batch, group: int, head: int, thread: int) -> None:
    """One group of tokens against one KV head. Scratch row r is token r // sharing, query head r % sharing."""
    first, size, padded = batch.query_groups[group], op.cache.head_size, op.cache.value_size
    tokens = batch.query_groups[group + 1] - first
    rows, table, position = tokens * op.sharing, batch.tables[batch.table_starts[first] :], batch.positions[first]
    begin, end = max(0, position + 1 - op.window) // SPAN * SPAN, position + tokens
    span = (end - begin + SPAN - 1) // SPAN * SPAN

    scratch = row_of(op.scratch, thread)
    queries, mixed = Rows(scratch, padded), Rows(scratch[rows * padded :], padded)
    scores = Rows(scratch[2 * rows * padded :], span + LANES)  # a row's total is kept after its weights
    for row in range(rows):
        query = row_of(op.queries, first + row // op.sharing)[(head * op.sharing + row % op.sharing) * size :]
        for i in range(size):
            queries.data[row * padded + i] = query[i]

    _score(op, table, head, begin, end, rows, queries, scores)
    for row in range(rows):
        stop = position + row // op.sharing + 1 - begin
        weights = row_of(scores, row)
        weights[span] = _soften(weights, span, stop - op.window, stop, op.scale, op.cap)
    _mix(op, table, head, begin, end, rows, scores, mixed)

    for row in range(rows):
        target = row_of(op.target, first + row // op.sharing)[(head * op.sharing + row % op.sharing) * size :]
        total = row_of(scores, row)[span]
        for i in range(size):
            target[i] = mixed.data[row * padded + i] / total


@kernel
def _score(op: Attend, table: Ints, head: int, begin: int, end: int, rows: int, queries: Rows, scores: Rows) -> None:
    values_ahead = Lookahead(BLOCK_SIZE * op.cache.head_size, BLOCK_SIZE)
    for key in range(begin, end, PANEL):
        left = _keys(op.cache, table, head, key)
        right = _keys(op.cache, table, head, key + LANES) if key + LANES < end else left  # it may have no block yet
        panel = Panel(left, right, BLOCK_SIZE, op.cache.head_size, op.zeros)
        for row in range(0, rows, TILE_ROWS):
            target = corner(scores, row, key - begin)
            float32_tile(rows - row, corner(queries, row, 0), panel, target, False, values_ahead)


@kernel
def _soften(scores: Floats, span: int, first: int, stop: int, scale: float, cap: float) -> float:
    """Replace the scores from `first` to `stop` by unnormalised softmax weights, the others by 0. Returns their sum."""
    highest = splat(-np.inf)
    for i in range(0, span, LANES):
        scaled = load(scores, i) * splat(scale)
        visible = keep_lanes(soft_cap(scaled, cap) if cap else scaled, first - i, stop - i, -np.inf)
        store(scores, i, visible)
        highest = maximum(visible, highest)
    highest, total = splat(lane_max(highest)), splat(0)
    for i in range(0, span, LANES):
        weights = exp(load(scores, i) - highest)
        store(scores, i, weights)
        total += weights
    return lane_sum(total)


@kernel
def _mix(op: Attend, table: Ints, head: int, begin: int, end: int, rows: int, weights: Rows, mixed: Rows) -> None:
    padded, cached = op.cache.value_size, Lookahead(0, 0)
    for key in range(begin, end, BLOCK_SIZE):
        values = _values(op.cache, table, head, key)
        for column in range(0, padded, PANEL):
            panel = Panel(values[column:], values[column + LANES :], padded, min(BLOCK_SIZE, end - key), op.zeros)
            for row in range(0, rows, TILE_ROWS):
                source, target = corner(weights, row, key - begin), corner(mixed, row, column)
                float32_tile(rows - row, source, panel, target, key > begin, cached)
