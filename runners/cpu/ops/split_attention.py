"""Attention with a task for each stretch of keys, for a step that has too few tokens and KV heads for its threads.

It does the arithmetic of attention.py in the same order, so it gives the same bits.
"""

from typing import NamedTuple

import numpy as np

from kobento.runners.base import BLOCK_SIZE
from kobento.runners.batch import QUERY_GROUPS, TOKENS, Batch
from kobento.runners.cpu.operations import in_tasks
from kobento.runners.cpu.ops.attention import (
    HIGHEST,
    KEPT,
    OWN_HIGHEST,
    SCORE_SCALE,
    STRETCH,
    WEIGHT_SCALE,
    Attend,
    QueryGroup,
    Scratch,
    accumulate,
    fetch,
    group_at,
    is_split,
    scale_scores,
    score_keys,
    scratch_at,
    start_row,
    weigh_scores,
    weighted_sum,
)
from kobento.runners.cpu.ops.kv_pages import pages_at
from kobento.runners.cpu.tiles.tile import INT16
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Floats, Ints, Rows, row_of
from kobento.runners.native.simd import LANES, exp, lane_sum, load, rough_exp, splat, store

PHASES = range(3)
SCORING, WEIGHING, COMBINING = PHASES


class AttendInStretches(NamedTuple):
    """One phase of the steps that an Attend leaves alone. The three PHASES follow it in order, and it has no bias.

    SCORING has a task for each stretch of each of Attend's tasks. It finds the scores, and the highest of them.
    WEIGHING has the same tasks. Each now knows the highest score before its stretch, as `attend` would there.
    COMBINING has a task for each query head of each token, which adds its stretches up in order.
    """

    whole: Attend
    phase: int
    records: Rows  # one row, of [group, KV head, stretch]: a Scratch, and then [row, STRETCH] scaled scores


def count_stretch_tasks(op: AttendInStretches, batch: Batch, rows: int) -> int:
    whole = op.whole
    if not is_split(whole, batch):
        return 0
    if op.phase == COMBINING:
        return batch.counts[TOKENS] * whole.gqa_group_size * whole.cache.heads
    stretches = 0
    for number in range(batch.counts[QUERY_GROUPS]):
        stretches += group_at(whole, batch, number).stretches
    return stretches * whole.cache.heads


@in_tasks(count_stretch_tasks)
def attend_in_stretches(op: AttendInStretches, batch: Batch, _: int, task: int, thread: int) -> None:
    """Finds the task's group and KV head, and computes one of their stretches or combines one of their rows."""
    whole = op.whole
    kv_heads = whole.cache.heads
    words = op.records.data
    for number in range(batch.counts[QUERY_GROUPS]):
        group = group_at(whole, batch, number)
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
def _bounds(group: QueryGroup, stretch: int) -> tuple[int, int]:
    """Returns the positions at which one of the group's stretches begins and stops."""
    start = (group.begin // STRETCH + stretch) * STRETCH
    return max(group.begin, start), min(group.end, start + STRETCH)


@kernel
def _record(op: Attend, group: QueryGroup, records: Rows, stretch: int) -> tuple[Scratch, Rows]:
    """Returns a stretch's scratch, and its scaled scores."""
    scratch = scratch_at(row_of(records, stretch), group.rows, op.cache.padded_size)
    return scratch, Rows(row_of(scratch.scores, group.rows), STRETCH)


@kernel
def _visible(op: Attend, group: QueryGroup, stretch: int, row: int) -> tuple[int, int]:
    """Returns the range of a stretch's scores that a row sees, which may be empty."""
    begin, stop = _bounds(group, stretch)
    seen = group.position + row // op.gqa_group_size + 1 - begin
    return max(seen - op.window, 0), min(seen, stop - begin)


@kernel
def _head_in(op: Attend, matrix: Rows, group: QueryGroup, head: int, row: int) -> Floats:
    """Returns a row's place in the queries or in the target."""
    token, query_head = divmod(row, op.gqa_group_size)
    return row_of(matrix, group.first + token)[(head * op.gqa_group_size + query_head) * op.cache.head_size :]


@kernel
def _score_stretch(op: Attend, group: QueryGroup, table: Ints, head: int, records: Rows, stretch: int) -> None:
    """Leaves the scores as `weigh_scores` takes them.

    A scaled copy of them gives each row's highest, and later its total weight.
    """
    own, scaled = _record(op, group, records, stretch)
    begin, stop = _bounds(group, stretch)
    for row in range(group.rows):
        start_row(op, _head_in(op, op.queries, group, head, row), row_of(own.queries, row), row_of(own.sums, row))
    score_keys(op.cache, table, head, begin, stop, stop, group.rows, own.queries, own.scores, own.scales, False)
    for row in range(group.rows):
        first, seen = _visible(op, group, stretch, row)
        carried = row_of(own.sums, row)[op.cache.padded_size :]
        carried[OWN_HIGHEST] = -np.inf
        if first < seen:
            copy = row_of(scaled, row)
            for i in range(first // LANES * LANES, seen, LANES):
                store(copy, i, load(row_of(own.scores, row), i))
            scale = carried[SCORE_SCALE]
            highest = carried[HIGHEST]
            carried[OWN_HIGHEST] = scale_scores(op, copy, own.scales, op.bias.data, scale, first, seen, highest)


@kernel
def _weigh_stretch(op: Attend, group: QueryGroup, table: Ints, head: int, records: Rows, stretch: int) -> None:
    """Leaves the stretch's sums of values, with the factors that `accumulate` needs."""
    padded = op.cache.padded_size
    own, _ = _record(op, group, records, stretch)
    begin, stop = _bounds(group, stretch)
    for row in range(group.rows):
        for position in range(begin + row * BLOCK_SIZE, stop, group.rows * BLOCK_SIZE):  # its share of the values
            fetch(pages_at(op.cache, table, head, position), op.cache.page_words, 2 * op.cache.page_words)
        carried = row_of(own.sums, row)[padded:]
        highest = carried[HIGHEST]
        for earlier in range(stretch):
            other, _ = _record(op, group, records, earlier)
            highest = max(highest, row_of(other.sums, row)[padded + OWN_HIGHEST])
        carried[HIGHEST] = highest
        first, seen = _visible(op, group, stretch, row)
        weigh_scores(op, row_of(own.scores, row), own.scales, op.bias.data, stop - begin, first, seen, carried)
    weighted_sum(op.cache, table, head, begin, stop, group.rows, own.scores, own.added)


@kernel
def _combine_row(op: Attend, group: QueryGroup, head: int, records: Rows, row: int) -> None:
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
            totals *= splat(carried[KEPT])
            for i in range(first // LANES * LANES, seen, LANES):
                exponents = load(row_of(scaled, row), i) - splat(carried[HIGHEST])
                totals += rough_exp(exponents) if op.cache.format == INT16 else exp(exponents)
        sums[padded + KEPT] = carried[KEPT]
        sums[padded + WEIGHT_SCALE] = carried[WEIGHT_SCALE]
        accumulate(op.cache, row_of(own.added, row), sums)
    target = _head_in(op, op.target, group, head, row)
    share = np.float32(1) / lane_sum(totals)
    for i in range(op.cache.head_size):
        target[i] = sums[i] * share
