"""Attention over paged keys and values.

A block holds BLOCK_SIZE positions of every layer. Within it, each KV head of a layer has two pages of
strips (see tile.py), in FLOAT32 or BFLOAT16:

    keys     lines run along the head, and a column is a position:   scores = queries @ keys
    values   lines run along the positions:                          output = weights @ values

Keys are cut into vectors and words by absolute position, and a hidden key weighs exactly 0. So a query
gets the same bits whichever neighbours it is grouped with.
"""

from typing import NamedTuple

import numpy as np

from kobento.runners.base import BLOCK_SIZE
from kobento.runners.batch import QUERY_GROUP, TOKENS, Batch
from kobento.runners.cpu.encoding import put_inputs
from kobento.runners.cpu.tile import (
    BFLOAT16,
    FLOAT32,
    NO_LOOKAHEAD,
    PANEL,
    Panel,
    lines_for,
    multiply,
    one_page,
    word_at,
)
from kobento.runners.native.jit import kernel
from kobento.runners.native.memory import CACHE_WORDS, Floats, Ints, Rows, corner, prefetch_to_l2, row_of
from kobento.runners.native.narrow import round_to_bfloat16, set_bfloat16
from kobento.runners.native.simd import (
    LANES,
    TILE_ROWS,
    exp,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    rough_exp,
    soft_cap,
    splat,
    store,
)

SPAN = max(PANEL, BLOCK_SIZE)  # a pass over the keys starts at a multiple of this
FETCH_AHEAD = 4 * BLOCK_SIZE


class LayerCache(NamedTuple):
    blocks: Rows  # a row for each block, starting at this layer's part of it
    heads: int
    head_size: int
    padded_size: int  # head_size, rounded up to whole panels
    format: int
    page_words: int  # a head has two such pages: its keys, then its values


@kernel
def _pages(cache: LayerCache, table: Ints, head: int, position: int) -> Floats:
    return row_of(cache.blocks, table[position // BLOCK_SIZE])[2 * head * cache.page_words :]


@kernel
def _key_column(cache: LayerCache, table: Ints, head: int, position: int) -> Floats:
    return _pages(cache, table, head, position)[word_at(0, position % BLOCK_SIZE, cache.page_words // BLOCK_SIZE) :]


class StoreKV(NamedTuple):
    """Writes each token's keys and values to its block."""

    keys: Rows
    values: Rows
    cache: LayerCache


@kernel
def store_kv(op: StoreKV, batch: Batch, row: int) -> None:
    table = batch.tables[batch.table_starts[row] :]
    position = batch.positions[row]
    cache = op.cache
    slot = position % BLOCK_SIZE
    size = cache.head_size
    value_lines = BLOCK_SIZE // cache.format
    is_last = row + 1 == batch.counts[TOKENS] or batch.table_starts[row + 1] != batch.table_starts[row]
    if cache.format == BFLOAT16:
        for rows in (op.keys, op.values):
            for i in range(0, cache.heads * size, LANES):
                store(row_of(rows, row), i, round_to_bfloat16(load(row_of(rows, row), i)))
    for head in range(cache.heads):
        key, value = row_of(op.keys, row)[head * size :], row_of(op.values, row)[head * size :]
        keys = _key_column(cache, table, head, position)
        values = _pages(cache, table, head, position)[cache.page_words :]
        if is_last:  # the rest of the tile's last step will weigh 0, but must not be a stale NaN
            for line in range((slot + cache.format - 1) // cache.format, lines_for(slot + 1, cache.format)):
                for column in range(0, size, LANES):
                    store(values, word_at(line, column, value_lines), splat(0))
        if cache.format == FLOAT32:
            for i in range(size):
                keys[i * LANES] = key[i]
                values[word_at(slot, i, value_lines)] = value[i]
        else:
            for i in range(size):
                set_bfloat16(keys[(i >> 1) * LANES :], i & 1, key[i])
                set_bfloat16(values[word_at(slot >> 1, i, value_lines) :], slot & 1, value[i])


class Attend(NamedTuple):
    queries: Rows
    target: Rows
    cache: LayerCache
    gqa_group_size: int  # query heads for each KV head
    scale: float
    cap: float  # the soft cap on scores, or 0
    window: int  # a token sees this many positions, its own included
    scratch: Rows  # a row of `scratch_words` for each thread


def scratch_words(gqa_group_size: int, padded_size: int, context: int) -> int:
    return QUERY_GROUP * gqa_group_size * (2 * padded_size + context + 3 * SPAN)


@kernel
def attend(op: Attend, batch: Batch, group: int, head: int, thread: int) -> None:
    """One group of tokens against one KV head. The scratch has a row for each query head of each token."""
    first = batch.query_groups[group]
    size = op.cache.head_size
    padded = op.cache.padded_size
    tokens = batch.query_groups[group + 1] - first
    rows = tokens * op.gqa_group_size
    table = batch.tables[batch.table_starts[first] :]
    position = batch.positions[first]
    begin, end = max(0, position + 1 - op.window) // SPAN * SPAN, position + tokens
    span = (end - begin + SPAN - 1) // SPAN * SPAN

    scratch = row_of(op.scratch, thread)
    queries = Rows(scratch, padded)
    attended = Rows(scratch[rows * padded :], padded)
    scores = Rows(scratch[2 * rows * padded :], span + LANES)  # a row's total is kept after its weights
    for row in range(rows):
        query = row_of(op.queries, first + row // op.gqa_group_size)[
            (head * op.gqa_group_size + row % op.gqa_group_size) * size :
        ]
        for i in range(0, padded, LANES):
            put_inputs(row_of(queries, row), i, keep_lanes(load(query, i), 0, size - i, 0), op.cache.format)

    _score(op.cache, table, head, begin, end, rows, queries, scores)
    for row in range(rows):
        stop = position + row // op.gqa_group_size + 1 - begin
        weights = row_of(scores, row)
        weights[span] = _softmax(op, weights, span, stop)
    _weighted_sum(op.cache, table, head, begin, end, rows, scores, attended)

    for row in range(rows):
        target = row_of(op.target, first + row // op.gqa_group_size)[
            (head * op.gqa_group_size + row % op.gqa_group_size) * size :
        ]
        share = np.float32(1) / row_of(scores, row)[span]
        for i in range(size):
            target[i] = attended.data[row * padded + i] * share


@kernel
def _score(
    cache: LayerCache, table: Ints, head: int, begin: int, end: int, rows: int, queries: Rows, out: Rows
) -> None:
    lines = lines_for(cache.head_size, cache.format)
    fetched = begin
    for key in range(begin, end, PANEL):
        while fetched < min(end, key + FETCH_AHEAD):  # the CPU can't guess where the next page is
            pages = _pages(cache, table, head, fetched)
            fetched = fetched + BLOCK_SIZE
            for i in range(0, 2 * cache.page_words, CACHE_WORDS):
                prefetch_to_l2(pages, i)
        second = key + LANES if key + LANES < end else key  # past the end there may be no block
        panel = one_page(_key_column(cache, table, head, key), _key_column(cache, table, head, second), lines)
        for row in range(0, rows, TILE_ROWS):
            multiply(
                cache.format, rows - row, corner(queries, row, 0), panel, corner(out, row, key - begin), NO_LOOKAHEAD
            )


@kernel
def _softmax(op: Attend, scores: Floats, span: int, stop: int) -> float:
    """Replace the window's scores by unnormalised softmax weights, and the others by 0, encoded for the tile.

    Returns their sum.
    """
    first = stop - op.window
    scale = op.scale
    highest = splat(-np.inf)
    total = splat(0)
    if op.cap:
        for i in range(0, span, LANES):
            store(scores, i, soft_cap(load(scores, i) * splat(scale), op.cap))
        scale = 1.0
    for start, end in ((0, first), (stop // LANES * LANES, span)):
        for i in range(start, end, LANES):
            store(scores, i, keep_lanes(load(scores, i), first - i, stop - i, -np.inf))
    for i in range(0, span, LANES):
        highest = maximum(load(scores, i), highest)
    highest = splat(lane_max(highest))
    for i in range(0, span, LANES):
        below = load(scores, i) - highest
        weights = exp(below * splat(scale)) if op.cache.format == FLOAT32 else rough_exp(below, scale)
        total += weights
        put_inputs(scores, i, weights, op.cache.format)
    return lane_sum(total)


@kernel
def _weighted_sum(
    cache: LayerCache, table: Ints, head: int, begin: int, end: int, rows: int, weights: Rows, out: Rows
) -> None:
    lines = lines_for(end - begin, cache.format)
    page_lines = BLOCK_SIZE // cache.format
    pages = table[begin // BLOCK_SIZE :]
    for column in range(0, cache.padded_size, PANEL):
        values = cache.blocks.data[(2 * head + 1) * cache.page_words + word_at(0, column, page_lines) :]
        panel = Panel(values, values[word_at(0, LANES, page_lines) :], lines, page_lines, cache.blocks.stride, pages)
        for row in range(0, rows, TILE_ROWS):
            multiply(cache.format, rows - row, corner(weights, row, 0), panel, corner(out, row, column), NO_LOOKAHEAD)
