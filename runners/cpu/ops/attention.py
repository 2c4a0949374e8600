"""Attention over the pages that kv_pages.py describes.

The keys are taken a stretch at a time with an online softmax, so the scores stay in the CPU's cache however long the
context is. Stretches, vectors and words are cut by absolute position, and a hidden key weighs exactly 0. So a query
gets the same bits whichever neighbours it is grouped with.

A task is one group of tokens against one KV head. Where that would leave threads idle, as with one long stream,
`is_split` says so, and the operation of split_attention.py takes the step instead.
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
RECORD_WORDS = 1 << 24  # for the records of a split step; only a very long context ever touches more than a few MB
SPLIT_COST = 1.25  # how much more work a split step's attention is

# What a row carries from one stretch to the next lies at these offsets, after its sums of values.
TOTALS = 0  # a vector whose lanes add up to the sum of its weights
SCORE_SCALE = LANES  # the factor of its scores
HIGHEST = LANES + 1  # its highest score so far
KEPT = LANES + 2  # what this stretch multiplies the earlier sums by
WEIGHT_SCALE = LANES + 3  # what this stretch multiplies its own sums by
OWN_HIGHEST = LANES + 4  # in a split step, its highest score in this stretch alone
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
    split_among: int  # the number of threads if AttendInStretches follows, and otherwise 1


class Scratch(NamedTuple):
    """The working memory of one task. Its matrices have a row for each query head of each token."""

    scales: Floats  # of the stretch's keys, and then of its values
    queries: Rows
    added: Rows  # the stretch's sums of values
    sums: Rows  # the running sums, with what they carry
    scores: Rows


@kernel
def scratch_at(words: Floats, rows: int, padded_size: int) -> Scratch:
    queries = Rows(words[2 * STRETCH :], padded_size)
    added = Rows(row_of(queries, rows), padded_size)
    sums = Rows(row_of(added, rows), padded_size + _CARRIED)
    scores = Rows(row_of(sums, rows), STRETCH + CACHE_WORDS)
    return Scratch(words, queries, added, sums, scores)


@kernel
def _words_for(rows: int, padded_size: int) -> int:
    """Returns the size of a Scratch."""
    scale_words = 2 * STRETCH
    row_words = padded_size + padded_size + (padded_size + _CARRIED) + (STRETCH + CACHE_WORDS)
    return scale_words + rows * row_words


def scratch_words(gqa_group_size: int, padded_size: int) -> int:
    """Returns the size of the scratch that `attend` needs for one thread."""
    return _words_for(StepLimits.query_group * gqa_group_size, padded_size)


def count_attend_tasks(op: Attend, batch: Batch, rows: int) -> int:
    return 0 if is_split(op, batch) else batch.counts[QUERY_GROUPS] * op.cache.heads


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

    scales, queries, added, sums, scores = scratch_at(row_of(op.scratch, thread), rows, padded)
    for row in range(rows):
        query = row_of(op.queries, first + row // heads)[(head * heads + row % heads) * size :]
        start_row(op, query, row_of(queries, row), row_of(sums, row))

    while begin < end:
        stop = min(end, (begin // STRETCH + 1) * STRETCH)
        score_keys(cache, table, head, begin, stop, end, rows, queries, scores, scales, True)
        for token in range(tokens):
            own = position + token - begin
            for row in range(token * heads, (token + 1) * heads):
                carried = row_of(sums, row)[padded:]
                bias = row_of(op.bias, head * heads + row % heads)[op.bias_origin - own :]
                weigh_scores(
                    op, row_of(scores, row), scales, bias, stop - begin, own + 1 - op.window, own + 1 + ahead, carried
                )
        weighted_sum(cache, table, head, begin, stop, rows, scores, added)
        for row in range(rows):
            accumulate(cache, row_of(added, row), row_of(sums, row))
        begin = stop

    for row in range(rows):
        target = row_of(op.target, first + row // heads)[(head * heads + row % heads) * size :]
        share = np.float32(1) / lane_sum(load(row_of(sums, row), padded + TOTALS))
        for i in range(size):
            target[i] = row_of(sums, row)[i] * share


@kernel
def start_row(op: Attend, query: Floats, encoded: Floats, sums: Floats) -> None:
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
    store(sums, padded + TOTALS, splat(0))
    sums[padded + SCORE_SCALE] = scale * op.scale
    sums[padded + HIGHEST] = -np.inf


@kernel
def fetch(words: Floats, start: int, stop: int) -> None:
    for i in range(start, stop, CACHE_WORDS):
        prefetch_to_l2(words, i)


@kernel
def score_keys(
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
    values_follow: bool,
) -> None:
    """Writes the queries' unscaled products with the keys from `begin` to `stop` to `out`.

    In INT16 it also copies the scales of those positions' keys and values to `scales`.
    If `values_follow` in the same task, they are fetched along with the keys.
    """
    lines = lines_for(cache.head_size, cache.per_word)
    fetched = begin
    for key in range(begin, stop, PANEL):
        while fetched < min(end, key + FETCH_AHEAD):  # the CPU can't guess where the next page is
            pages = pages_at(cache, table, head, fetched)
            fetched = fetched + BLOCK_SIZE
            fetch(pages, 0, 2 * cache.page_words if values_follow else cache.page_words)
            fetch(pages, 2 * cache.page_words, cache.head_words)  # any scales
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
def weigh_scores(
    op: Attend, scores: Floats, scales: Floats, bias: Floats, count: int, first: int, stop: int, carried: Floats
) -> None:
    """Replaces the scores from `first` to `stop` by softmax weights, and the others by 0, encoded for the tile.

    In INT16 the weights take on their values' scales, and add up to LEVELS, so that no sum of products overflows.
    """
    is_int16 = op.cache.format == INT16
    first, stop = max(first, 0), min(stop, count)
    low, high = first // LANES * LANES, (stop + LANES - 1) // LANES * LANES
    carried[KEPT] = carried[WEIGHT_SCALE] = 1
    if first >= stop:
        low = high = 0
    else:
        highest = scale_scores(op, scores, scales, bias, carried[SCORE_SCALE], first, stop, carried[HIGHEST])
        kept = exp(splat(carried[HIGHEST] - highest))
        carried[HIGHEST] = highest
        carried[KEPT] = lane_max(kept)
        totals = load(carried, TOTALS) * kept
        if is_int16:
            mass = splat(TINY)
            for i in range(low, high, LANES):
                weights = rough_exp(load(scores, i) - splat(highest))
                totals += weights
                store(scores, i, weights * load(scales, STRETCH + i))
                mass += load(scores, i)
            carried[WEIGHT_SCALE] = lane_sum(mass) / np.float32(LEVELS)
            per_weight = splat(np.float32(1) / carried[WEIGHT_SCALE])
            for i in range(low, high, LANES):
                store_low_shorts(scores, i, multiply_add(load(scores, i), per_weight, splat(ROUNDER)))
        else:
            for i in range(low, high, LANES):
                store(scores, i, exp(load(scores, i) - splat(highest)))
                totals += load(scores, i)
        store(carried, TOTALS, totals)
    for start, end in ((0, low), (high, (count + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE)):
        for i in range(start, end, LANES):
            if is_int16:
                store_low_shorts(scores, i, splat(0))
            else:
                store(scores, i, splat(0))


@kernel
def scale_scores(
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
def weighted_sum(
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
def accumulate(cache: LayerCache, added: Floats, sums: Floats) -> None:
    """Rescales a row's sums for its highest score so far, and adds this stretch's to them."""
    kept = splat(sums[cache.padded_size + KEPT])
    scale = splat(sums[cache.padded_size + WEIGHT_SCALE])
    for i in range(0, cache.padded_size, LANES):
        values = int32_to_float(load(added, i)) if cache.format == INT16 else load(added, i)
        store(sums, i, multiply_add(values, scale, load(sums, i) * kept))


class QueryGroup(NamedTuple):
    """A group of tokens that look only backwards, with the keys that any of them sees."""

    first: int  # its first row in the batch
    tokens: int
    position: int  # of its first token
    begin: int
    end: int
    stretches: int
    rows: int  # in a Scratch
    record_words: int  # for one stretch of one KV head


@kernel
def group_at(op: Attend, batch: Batch, number: int) -> QueryGroup:
    first = batch.query_groups[number]
    tokens = batch.query_groups[number + 1] - first
    position = batch.positions[first]
    begin = max(0, position + 1 - op.window) // SPAN * SPAN
    end = position + tokens
    stretches = (end - 1) // STRETCH + 1 - begin // STRETCH
    rows = tokens * op.gqa_group_size
    record_words = _words_for(rows, op.cache.padded_size) + rows * STRETCH
    return QueryGroup(first, tokens, position, begin, end, stretches, rows, record_words)


@kernel
def is_split(op: Attend, batch: Batch) -> bool:
    """Whether this step's attention would end sooner in stretches. Time is counted in keys that a thread reads."""
    threads = op.split_among
    groups = batch.counts[QUERY_GROUPS]
    tasks = groups * op.cache.heads
    if threads == 1 or tasks >= 4 * threads:
        return False
    keys = longest = words = 0
    for number in range(groups):
        group = group_at(op, batch, number)
        keys += (group.end - group.begin) * op.cache.heads
        longest = max(longest, group.end - group.begin)
        words += group.record_words * group.stretches * op.cache.heads
    rounds = -(-tasks // threads)
    time_whole = max(longest, rounds * keys / tasks)
    time_split = SPLIT_COST * max(STRETCH, keys / threads + STRETCH / 2)  # some thread ends part of a stretch late
    return time_split < time_whole and words <= RECORD_WORDS
