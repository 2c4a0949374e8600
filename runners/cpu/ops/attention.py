"""Attention over the pages that kv_pages.py describes.

The keys are taken a stretch at a time with an online softmax, so the scores stay in the CPU's cache however long the
context is. Stretches, vectors and words are cut by absolute position, and a hidden key weighs exactly 0. So a query
gets the same bits whichever neighbours it is grouped with.

A task is one group of tokens against one KV head. Where that would leave threads idle, as with one long stream,
`AttendInStretches` takes the step instead. It does the same arithmetic in the same order, so it gives the same bits.
"""

from typing import NamedTuple

import numpy as np

from kobento.runners.base import BLOCK_SIZE, StepLimits
from kobento.runners.batch import QUERY_GROUPS, TOKENS, Batch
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

SCORING, WEIGHING, COMBINING = PHASES = range(3)  # of a split step

# What a row carries from one stretch to the next lies at these offsets, after its sums of values.
_TOTALS = 0  # a vector whose lanes add up to the sum of its weights
_SCORE_SCALE = LANES  # the factor of its scores
_HIGHEST = LANES + 1  # its highest score so far
_KEPT = LANES + 2  # what this stretch multiplies the earlier sums by
_WEIGHT_SCALE = LANES + 3  # what this stretch multiplies its own sums by
_OWN_HIGHEST = LANES + 4  # in a split step, its highest score in this stretch alone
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


class _Scratch(NamedTuple):
    """The working memory of one task. Its matrices have a row for each query head of each token."""

    scales: Floats  # of the stretch's keys, and then of its values
    queries: Rows
    added: Rows  # the stretch's sums of values
    sums: Rows  # the running sums, with what they carry
    scores: Rows


@kernel
def _scratch_at(words: Floats, rows: int, padded_size: int) -> _Scratch:
    queries = Rows(words[2 * STRETCH :], padded_size)
    added = Rows(row_of(queries, rows), padded_size)
    sums = Rows(row_of(added, rows), padded_size + _CARRIED)
    scores = Rows(row_of(sums, rows), STRETCH + CACHE_WORDS)
    return _Scratch(words, queries, added, sums, scores)


@kernel
def _words_for(rows: int, padded_size: int) -> int:
    """Returns the size of a _Scratch."""
    scale_words = 2 * STRETCH
    row_words = padded_size + padded_size + (padded_size + _CARRIED) + (STRETCH + CACHE_WORDS)
    return scale_words + rows * row_words


def scratch_words(gqa_group_size: int, padded_size: int) -> int:
    """Returns the size of the scratch that `attend` needs for one thread."""
    return _words_for(StepLimits.query_group * gqa_group_size, padded_size)


def count_attend_tasks(op: Attend, batch: Batch, rows: int) -> int:
    return 0 if _is_split(op, batch) else batch.counts[QUERY_GROUPS] * op.cache.heads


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

    scales, queries, added, sums, scores = _scratch_at(row_of(op.scratch, thread), rows, padded)
    for row in range(rows):
        query = row_of(op.queries, first + row // heads)[(head * heads + row % heads) * size :]
        _start_row(op, query, row_of(queries, row), row_of(sums, row))

    while begin < end:
        stop = min(end, (begin // STRETCH + 1) * STRETCH)
        _score(cache, table, head, begin, stop, end, rows, queries, scores, scales, True)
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
def _fetch(words: Floats, start: int, stop: int) -> None:
    for i in range(start, stop, CACHE_WORDS):
        prefetch_to_l2(words, i)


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
            _fetch(pages, 0, 2 * cache.page_words if values_follow else cache.page_words)
            _fetch(pages, 2 * cache.page_words, cache.head_words)  # any scales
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


class AttendInStretches(NamedTuple):
    """One phase of the steps that an Attend leaves alone. The three PHASES follow it in order, and it has no bias.

    SCORING has a task for each stretch of each of Attend's tasks. It finds the scores, and the highest of them.
    WEIGHING has the same tasks. Each now knows the highest score before its stretch, as `attend` would there.
    COMBINING has a task for each query head of each token, which adds its stretches up in order.
    """

    whole: Attend
    phase: int
    records: Rows  # one row, of [group, KV head, stretch]: a _Scratch, and then [row, STRETCH] scaled scores


class _Group(NamedTuple):
    """A group of tokens that look only backwards, with the keys that any of them sees."""

    first: int  # its first row in the batch
    tokens: int
    position: int  # of its first token
    begin: int
    end: int
    stretches: int
    rows: int  # in a _Scratch
    record_words: int  # for one stretch of one KV head


@kernel
def _group_at(op: Attend, batch: Batch, number: int) -> _Group:
    first = batch.query_groups[number]
    tokens = batch.query_groups[number + 1] - first
    position = batch.positions[first]
    begin = max(0, position + 1 - op.window) // SPAN * SPAN
    end = position + tokens
    stretches = (end - 1) // STRETCH + 1 - begin // STRETCH
    rows = tokens * op.gqa_group_size
    record_words = _words_for(rows, op.cache.padded_size) + rows * STRETCH
    return _Group(first, tokens, position, begin, end, stretches, rows, record_words)


@kernel
def _bounds(group: _Group, stretch: int) -> tuple[int, int]:
    """Returns the positions at which one of the group's stretches begins and stops."""
    start = (group.begin // STRETCH + stretch) * STRETCH
    return max(group.begin, start), min(group.end, start + STRETCH)


@kernel
def _is_split(op: Attend, batch: Batch) -> bool:
    """Whether this step's attention would end sooner in stretches. Time is counted in keys that a thread reads."""
    threads = op.split_among
    groups = batch.counts[QUERY_GROUPS]
    tasks = groups * op.cache.heads
    if threads == 1 or tasks >= 4 * threads:
        return False
    keys = longest = words = 0
    for number in range(groups):
        group = _group_at(op, batch, number)
        keys += (group.end - group.begin) * op.cache.heads
        longest = max(longest, group.end - group.begin)
        words += group.record_words * group.stretches * op.cache.heads
    rounds = -(-tasks // threads)
    time_whole = max(longest, rounds * keys / tasks)
    time_split = SPLIT_COST * max(STRETCH, keys / threads + STRETCH / 2)  # some thread ends part of a stretch late
    return time_split < time_whole and words <= RECORD_WORDS


def count_stretch_tasks(op: AttendInStretches, batch: Batch, rows: int) -> int:
    whole = op.whole
    if not _is_split(whole, batch):
        return 0
    if op.phase == COMBINING:
        return batch.counts[TOKENS] * whole.gqa_group_size * whole.cache.heads
    stretches = 0
    for number in range(batch.counts[QUERY_GROUPS]):
        stretches += _group_at(whole, batch, number).stretches
    return stretches * whole.cache.heads


@in_tasks(count_stretch_tasks)
def attend_in_stretches(op: AttendInStretches, batch: Batch, _: int, task: int, thread: int) -> None:
    """Finds the task's group and KV head, and computes one of their stretches or combines one of their rows."""
    whole = op.whole
    kv_heads = whole.cache.heads
    words = op.records.data
    for number in range(batch.counts[QUERY_GROUPS]):
        group = _group_at(whole, batch, number)
        head_words = group.stretches * group.record_words
        head, part = divmod(task, group.rows if op.phase == COMBINING else group.stretches)
        if head < kv_heads:
            records = Rows(words[head * head_words :], group.record_words)
            table = batch.tables[batch.table_starts[group.first] :]
            if op.phase == SCORING:
                _score_stretch(whole, group, table, head, records, part)
            elif op.phase == WEIGHING:
                _weigh_stretch(whole, group, table, head, records, part)
            else:
                _combine_row(whole, group, head, records, part)
            return
        task -= kv_heads * (group.rows if op.phase == COMBINING else group.stretches)
        words = words[kv_heads * head_words :]


@kernel
def _record(op: Attend, group: _Group, records: Rows, stretch: int) -> tuple[_Scratch, Rows]:
    """Returns a stretch's scratch, and its scaled scores."""
    scratch = _scratch_at(row_of(records, stretch), group.rows, op.cache.padded_size)
    return scratch, Rows(row_of(scratch.scores, group.rows), STRETCH)


@kernel
def _visible(op: Attend, group: _Group, stretch: int, row: int) -> tuple[int, int]:
    """Returns the range of a stretch's scores that a row sees, which may be empty."""
    begin, stop = _bounds(group, stretch)
    seen = group.position + row // op.gqa_group_size + 1 - begin
    return max(seen - op.window, 0), min(seen, stop - begin)


@kernel
def _head_in(op: Attend, matrix: Rows, group: _Group, head: int, row: int) -> Floats:
    """Returns a row's place in the queries or in the target."""
    token, query_head = divmod(row, op.gqa_group_size)
    return row_of(matrix, group.first + token)[(head * op.gqa_group_size + query_head) * op.cache.head_size :]


@kernel
def _score_stretch(op: Attend, group: _Group, table: Ints, head: int, records: Rows, stretch: int) -> None:
    """Leaves the scores as `_weigh` takes them. A scaled copy gives each row's highest, and later its total weight."""
    own, scaled = _record(op, group, records, stretch)
    begin, stop = _bounds(group, stretch)
    for row in range(group.rows):
        _start_row(op, _head_in(op, op.queries, group, head, row), row_of(own.queries, row), row_of(own.sums, row))
    _score(op.cache, table, head, begin, stop, stop, group.rows, own.queries, own.scores, own.scales, False)
    for row in range(group.rows):
        first, seen = _visible(op, group, stretch, row)
        carried = row_of(own.sums, row)[op.cache.padded_size :]
        carried[_OWN_HIGHEST] = -np.inf
        if first < seen:
            copy = row_of(scaled, row)
            for i in range(first // LANES * LANES, seen, LANES):
                store(copy, i, load(row_of(own.scores, row), i))
            scale = carried[_SCORE_SCALE]
            highest = carried[_HIGHEST]
            carried[_OWN_HIGHEST] = _scale_scores(op, copy, own.scales, op.bias.data, scale, first, seen, highest)


@kernel
def _weigh_stretch(op: Attend, group: _Group, table: Ints, head: int, records: Rows, stretch: int) -> None:
    """Leaves the stretch's sums of values, with the factors that `_accumulate` needs."""
    padded = op.cache.padded_size
    own, _ = _record(op, group, records, stretch)
    begin, stop = _bounds(group, stretch)
    for row in range(group.rows):
        for position in range(begin + row * BLOCK_SIZE, stop, group.rows * BLOCK_SIZE):  # its share of the values
            _fetch(pages_at(op.cache, table, head, position), op.cache.page_words, 2 * op.cache.page_words)
        carried = row_of(own.sums, row)[padded:]
        highest = carried[_HIGHEST]
        for earlier in range(stretch):
            other, _ = _record(op, group, records, earlier)
            highest = max(highest, row_of(other.sums, row)[padded + _OWN_HIGHEST])
        carried[_HIGHEST] = highest
        first, seen = _visible(op, group, stretch, row)
        _weigh(op, row_of(own.scores, row), own.scales, op.bias.data, stop - begin, first, seen, carried)
    _weighted_sum(op.cache, table, head, begin, stop, group.rows, own.scores, own.added)


@kernel
def _combine_row(op: Attend, group: _Group, head: int, records: Rows, row: int) -> None:
    """Adds a row's stretches up in the first one's sums, and writes the result to the target.

    `attend` adds every weight to the total of all before it, and no sum of the stretches' own totals rounds alike.
    So the weights are computed again here.
    """
    padded = op.cache.padded_size
    sums = row_of(_record(op, group, records, 0)[0].sums, row)
    totals = splat(0)
    for stretch in range(group.stretches):
        own, scaled = _record(op, group, records, stretch)
        carried = row_of(own.sums, row)[padded:]
        first, seen = _visible(op, group, stretch, row)
        if first < seen:
            totals *= splat(carried[_KEPT])
            for i in range(first // LANES * LANES, seen, LANES):
                exponents = load(row_of(scaled, row), i) - splat(carried[_HIGHEST])
                totals += rough_exp(exponents) if op.cache.format == INT16 else exp(exponents)
        sums[padded + _KEPT] = carried[_KEPT]
        sums[padded + _WEIGHT_SCALE] = carried[_WEIGHT_SCALE]
        _accumulate(op.cache, row_of(own.added, row), sums)
    target = _head_in(op, op.target, group, head, row)
    share = np.float32(1) / lane_sum(totals)
    for i in range(op.cache.head_size):
        target[i] = sums[i] * share
