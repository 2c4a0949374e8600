"""Attention over the pages that kv_pages.py describes.

The keys are taken a stretch at a time with an online softmax, so the scores stay in the CPU's cache however long the
context is. Stretches, vectors and words are cut by absolute position, and a hidden key weighs exactly 0. So a query
gets the same bits whichever neighbours it is grouped with.
"""

from typing import NamedTuple

import numpy as np

from kobento.runners.base import BLOCK_SIZE, StepLimits
from kobento.runners.batch import QUERY_GROUPS, Batch
from kobento.runners.cpu.operations import in_tasks
from kobento.runners.cpu.ops.kv_pages import LEVELS, TINY, LayerCache, key_column, pages_at, scale_by_length, scales_at
from kobento.runners.cpu.tiles.tile import INT16, NO_LOOKAHEAD, PANEL, Panel, lines_for, multiply, one_page, word_at
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import CACHE_WORDS, Floats, Ints, Rows, corner, prefetch_to_l2, row_of
from kobento.runners.native.narrow import int32_to_float, store_low_shorts
from kobento.runners.native.simd import (
    LANES,
    ROUNDER,
    TILE_ROWS,
    exp,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    multiply_add,
    rough_exp,
    soft_cap,
    splat,
    store,
)

SPAN = max(PANEL, BLOCK_SIZE)  # a pass over the keys starts at a multiple of this
STRETCH = 512  # positions
FETCH_AHEAD = 4 * BLOCK_SIZE  # positions

# What a row carries from one stretch to the next lies at these offsets, after its sums of values.
_TOTALS = 0  # a vector whose lanes add up to the sum of its weights
_SCORE_SCALE = LANES  # the factor of its scores
_HIGHEST = LANES + 1  # its highest score so far
_KEPT = LANES + 2  # what this stretch multiplies the earlier sums by
_WEIGHT_SCALE = LANES + 3  # what this stretch multiplies its own sums by
_CARRIED = 2 * CACHE_WORDS  # words for all of that


class Attend(NamedTuple):
    """Writes each query's attention over its sequence's cached keys and values to `target`."""

    queries: Rows
    target: Rows
    cache: LayerCache
    gqa_group_size: int  # query heads for each KV head
    scale: float
    cap: float  # the soft cap on scores, or 0
    window: int  # a token sees only those that are less than this far from it
    bidirectional: bool  # a token also sees the tokens after it
    bias: Rows  # [query head, bias_origin + key's position - query's position], which is added to the scores
    bias_origin: int  # 0 if there is no bias
    scratch: Rows  # a row of `scratch_words` for each thread


def scratch_words(gqa_group_size: int, padded_size: int) -> int:
    """Returns the size of the scratch that `attend` needs for one thread."""
    scale_words = 2 * STRETCH
    rows = StepLimits.query_group * gqa_group_size
    # A row has its query, the stretch's sum of values, its running sums with what they carry, and its scores.
    row_words = padded_size + padded_size + (padded_size + _CARRIED) + (STRETCH + CACHE_WORDS)
    return scale_words + rows * row_words


def count_attend_tasks(op: Attend, batch: Batch, rows: int) -> int:
    return batch.counts[QUERY_GROUPS] * op.cache.heads


@in_tasks(count_attend_tasks)
def attend(op: Attend, batch: Batch, _: int, task: int, thread: int) -> None:
    """Computes one group of tokens against one KV head. The scratch has a row for each query head of each token."""
    group, head = divmod(task, op.cache.heads)
    first = batch.query_groups[group]
    cache = op.cache
    size = cache.head_size
    padded = cache.padded_size
    heads = op.gqa_group_size
    tokens = batch.query_groups[group + 1] - first
    rows = tokens * heads
    table = batch.tables[batch.table_starts[first] :]
    position = batch.positions[first]
    begin = max(0, position + 1 - op.window) // SPAN * SPAN
    ahead = op.window - 1 if op.bidirectional else 0  # how many later tokens one may see
    end = min(batch.lengths[first], position + tokens + ahead) if op.bidirectional else position + tokens

    scales = row_of(op.scratch, thread)  # of the stretch's keys, and then of its values
    queries = Rows(scales[2 * STRETCH :], padded)
    added = Rows(row_of(queries, rows), padded)
    sums = Rows(row_of(added, rows), padded + _CARRIED)
    scores = Rows(row_of(sums, rows), STRETCH + CACHE_WORDS)
    for row in range(rows):
        query = row_of(op.queries, first + row // heads)[(head * heads + row % heads) * size :]
        _start_row(op, query, row_of(queries, row), row_of(sums, row))

    while begin < end:
        stop = min(end, (begin // STRETCH + 1) * STRETCH)
        _score(cache, table, head, begin, stop, end, rows, queries, scores, scales)
        for token in range(tokens):
            own = position + token - begin
            for row in range(token * heads, (token + 1) * heads):
                carried = row_of(sums, row)[padded:]
                bias = row_of(op.bias, head * heads + row % heads)[op.bias_origin - own :]
                _weigh(
                    op, row_of(scores, row), scales, bias, stop - begin, own + 1 - op.window, own + 1 + ahead, carried
                )
        _weighted_sum(cache, table, head, begin, stop, rows, scores, added)
        for row in range(rows):
            _accumulate(cache, row_of(added, row), row_of(sums, row))
        begin = stop

    for row in range(rows):
        target = row_of(op.target, first + row // heads)[(head * heads + row % heads) * size :]
        share = np.float32(1) / lane_sum(load(row_of(sums, row), padded + _TOTALS))
        for i in range(size):
            target[i] = row_of(sums, row)[i] * share


@kernel
def _start_row(op: Attend, query: Floats, encoded: Floats, sums: Floats) -> None:
    """Encodes one query for the tile, and resets its sums and what they carry."""
    size, padded = op.cache.head_size, op.cache.padded_size
    scale = scale_by_length(query, size) if op.cache.format == INT16 else np.float32(1)
    for i in range(0, padded, LANES):
        values = keep_lanes(load(query, i), 0, size - i, 0)
        if op.cache.format == INT16:
            store_low_shorts(encoded, i, multiply_add(values, splat(np.float32(1) / scale), splat(ROUNDER)))
        else:
            store(encoded, i, values)
        store(sums, i, splat(0))
    store(sums, padded + _TOTALS, splat(0))
    sums[padded + _SCORE_SCALE] = scale * op.scale
    sums[padded + _HIGHEST] = -np.inf


@kernel
def _score(
    cache: LayerCache,
    table: Ints,
    head: int,
    begin: int,
    stop: int,
    end: int,
    rows: int,
    queries: Rows,
    out: Rows,
    scales: Floats,
) -> None:
    """Writes the queries' unscaled products with the keys from `begin` to `stop` to `out`.

    In INT16 it also copies the scales of those positions' keys and values to `scales`.
    """
    lines = lines_for(cache.head_size, cache.per_word)
    fetched = begin
    for key in range(begin, stop, PANEL):
        while fetched < min(end, key + FETCH_AHEAD):  # the CPU can't guess where the next page is
            pages = pages_at(cache, table, head, fetched)
            fetched = fetched + BLOCK_SIZE
            for i in range(0, cache.head_words, CACHE_WORDS):
                prefetch_to_l2(pages, i)
        second = key + LANES if key + LANES < stop else key  # past the end there may be no block
        panel = one_page(key_column(cache, table, head, key), key_column(cache, table, head, second), lines)
        for row in range(0, rows, TILE_ROWS):
            multiply(
                cache.tile, rows - row, corner(queries, row, 0), panel, corner(out, row, key - begin), NO_LOOKAHEAD
            )
    if cache.format == INT16:
        for key in range(begin, stop, LANES):
            store(scales, key - begin, load(scales_at(cache, table, head, key), 0))
            store(scales, STRETCH + key - begin, load(scales_at(cache, table, head, key), BLOCK_SIZE))


@kernel
def _weigh(
    op: Attend, scores: Floats, scales: Floats, bias: Floats, count: int, first: int, stop: int, carried: Floats
) -> None:
    """Replaces the scores from `first` to `stop` by softmax weights, and the others by 0, encoded for the tile.

    In INT16 the weights take on their values' scales, and add up to LEVELS, so that no sum of products overflows.
    """
    is_int16 = op.cache.format == INT16
    first, stop = max(first, 0), min(stop, count)
    low, high = first // LANES * LANES, (stop + LANES - 1) // LANES * LANES
    carried[_KEPT] = carried[_WEIGHT_SCALE] = 1
    if first >= stop:
        low = high = 0
    else:
        highest = _scale_scores(op, scores, scales, bias, carried[_SCORE_SCALE], first, stop, carried[_HIGHEST])
        kept = exp(splat(carried[_HIGHEST] - highest))
        carried[_HIGHEST] = highest
        carried[_KEPT] = lane_max(kept)
        totals = load(carried, _TOTALS) * kept
        if is_int16:
            mass = splat(TINY)
            for i in range(low, high, LANES):
                weights = rough_exp(load(scores, i) - splat(highest))
                totals += weights
                store(scores, i, weights * load(scales, STRETCH + i))
                mass += load(scores, i)
            carried[_WEIGHT_SCALE] = lane_sum(mass) / np.float32(LEVELS)
            per_weight = splat(np.float32(1) / carried[_WEIGHT_SCALE])
            for i in range(low, high, LANES):
                store_low_shorts(scores, i, multiply_add(load(scores, i), per_weight, splat(ROUNDER)))
        else:
            for i in range(low, high, LANES):
                store(scores, i, exp(load(scores, i) - splat(highest)))
                totals += load(scores, i)
        store(carried, _TOTALS, totals)
    for start, end in ((0, low), (high, (count + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE)):
        for i in range(start, end, LANES):
            if is_int16:
                store_low_shorts(scores, i, splat(0))
            else:
                store(scores, i, splat(0))


@kernel
def _scale_scores(
    op: Attend, scores: Floats, scales: Floats, bias: Floats, scale: float, first: int, stop: int, before: float
) -> float:
    """Scales, caps and biases the scores from `first` to `stop` in place, and returns the highest so far.

    The scores outside that range, in the vectors at its ends, become -inf.
    """
    highest = splat(before)
    for i in range(first // LANES * LANES, stop, LANES):
        values = load(scores, i)
        values = (int32_to_float(values) * load(scales, i) if op.cache.format == INT16 else values) * splat(scale)
        if op.cap:
            values = soft_cap(values, op.cap)
        if op.bias_origin:
            values += load(bias, i)
        if i < first or i + LANES > stop:
            values = keep_lanes(values, first - i, stop - i, -np.inf)
        store(scores, i, values)
        highest = maximum(values, highest)
    return lane_max(highest)


@kernel
def _weighted_sum(
    cache: LayerCache, table: Ints, head: int, begin: int, stop: int, rows: int, weights: Rows, out: Rows
) -> None:
    """Writes weights @ values to `out`, for the positions from `begin` to `stop`."""
    lines = lines_for(stop - begin, cache.per_word)
    page_lines = BLOCK_SIZE // cache.per_word
    pages = table[begin // BLOCK_SIZE :]
    for column in range(0, cache.padded_size, PANEL):
        values = cache.blocks.data[head * cache.head_words + cache.page_words + word_at(0, column, page_lines) :]
        panel = Panel(values, values[word_at(0, LANES, page_lines) :], lines, page_lines, cache.blocks.stride, pages)
        for row in range(0, rows, TILE_ROWS):
            multiply(cache.tile, rows - row, corner(weights, row, 0), panel, corner(out, row, column), NO_LOOKAHEAD)


@kernel
def _accumulate(cache: LayerCache, added: Floats, sums: Floats) -> None:
    """Rescales a row's sums for its highest score so far, and adds this stretch's to them."""
    kept = splat(sums[cache.padded_size + _KEPT])
    scale = splat(sums[cache.padded_size + _WEIGHT_SCALE])
    for i in range(0, cache.padded_size, LANES):
        values = int32_to_float(load(added, i)) if cache.format == INT16 else load(added, i)
        store(sums, i, multiply_add(values, scale, load(sums, i) * kept))
