"""A mixture of experts. A step's rows are sorted by expert, so each chosen expert is read once, and no other at all.

A routed row is one token's visit to one expert. Its result doesn't depend on the rows beside it, and a token adds its
results up in the order of their shares. So the sums are the same bits in any batch.
"""

from typing import NamedTuple

import numpy as np

from kobento.runners.batch import ROUTED, Batch
from kobento.runners.cpu.operations import by_row, in_tasks
from kobento.runners.cpu.ops.matmul import Matmul, multiply_part
from kobento.runners.cpu.tiles.matrix import shifted
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Floats, Ints, Rows, corner, row_of
from kobento.runners.native.simd import (
    LANES,
    exp,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    multiply_add,
    splat,
    store,
)

GROUP_FIELDS = 3  # in `Route.groups`, for each expert in use


class Route(NamedTuple):
    """Chooses each row's experts and their shares, and sorts the routed rows by expert."""

    scores: Rows  # [row, expert]; routing overwrites them
    experts: int
    chosen: int
    renormalised: bool
    shares: Rows  # [row, chosen]
    places: Ints  # [row, chosen]: the row's routed rows
    origins: Ints  # [routed row]: the row that it is a copy of
    groups: Ints  # how many experts are in use, and then each one's number, first routed row and count of them
    cursors: Ints  # [expert]: the sort's counts, and then its next free routed rows


def count_route_tasks(op: Route, batch: Batch, rows: int) -> int:
    return 1


@in_tasks(count_route_tasks)
def route(op: Route, batch: Batch, rows: int, task: int, thread: int) -> None:
    """Routes all of a step's rows, with a counting sort."""
    for expert in range(op.experts):
        op.cursors[expert] = 0
    for row in range(rows):
        _choose(op, row_of(op.scores, row), row_of(op.shares, row), op.places[row * op.chosen :])
    used = 0
    routed = 0
    for expert in range(op.experts):
        count = op.cursors[expert]
        if count:
            group = op.groups[1 + GROUP_FIELDS * used :]
            group[0], group[1], group[2] = expert, routed, count
            op.cursors[expert] = routed
            used += 1
            routed += count
    for visit in range(routed):
        place = op.cursors[op.places[visit]]
        op.cursors[op.places[visit]] = place + 1
        op.places[visit] = place
        op.origins[place] = visit // op.chosen
    op.groups[0] = used
    batch.counts[ROUTED] = routed


@kernel
def _choose(op: Route, scores: Floats, shares: Floats, choices: Ints) -> None:
    """Writes one row's best experts to `choices` and their softmax weights to `shares`, and counts the visits.

    A NaN comes through in the shares, and the choices are valid even then.
    """
    highest = splat(-np.inf)
    for i in range(0, op.experts, LANES):
        store(scores, i, keep_lanes(load(scores, i), 0, op.experts - i, -np.inf))
        highest = maximum(load(scores, i), highest)
    highest = splat(lane_max(highest))
    all_weights = splat(0)
    for i in range(0, op.experts, LANES):
        store(scores, i, exp(load(scores, i) - highest))
        all_weights += load(scores, i)
    total = np.float32(0) * lane_sum(all_weights)  # 0, or NaN if a score is
    for rank in range(op.chosen):
        best = 0
        for expert in range(1, op.experts):
            best = expert if scores[expert] > scores[best] else best
        choices[rank] = best
        shares[rank] = scores[best]
        total += scores[best]
        scores[best] = -1
        op.cursors[best] += 1
    for rank in range(op.chosen):
        shares[rank] /= total if op.renormalised else lane_sum(all_weights)


class ExpertMatmul(NamedTuple):
    """Multiplies each group of routed rows by its expert's matrix."""

    first: Matmul  # the product with the first expert's matrix
    stride: int  # words from one expert's matrix to the next
    groups: Ints  # as in Route


def count_expert_tasks(op: ExpertMatmul, batch: Batch, rows: int) -> int:
    return op.groups[0] * op.first.parts


@in_tasks(count_expert_tasks)
def expert_matmul(op: ExpertMatmul, batch: Batch, rows: int, task: int, thread: int) -> None:
    """Computes one part of one group's product."""
    number, part = divmod(task, op.first.parts)
    group = op.groups[1 + GROUP_FIELDS * number :]
    source, target, first, bias, scale, adds, activation, gated, target_format, parts, threads, slot = op.first
    matrix = shifted(first, group[0] * op.stride)
    source, target = corner(source, group[1], 0), corner(target, group[1], 0)
    product = Matmul(source, target, matrix, bias, scale, adds, activation, gated, target_format, parts, threads, slot)
    multiply_part(product, 0, group[2], part, parts)


class Combine(NamedTuple):
    """Sets target[row] += shares[row] @ source[places[row]]."""

    source: Rows
    target: Rows
    width: int
    chosen: int
    shares: Rows
    places: Ints


@by_row
def combine(op: Combine, batch: Batch, row: int) -> None:
    target = row_of(op.target, row)
    for rank in range(op.chosen):
        source = row_of(op.source, op.places[row * op.chosen + rank])
        share = splat(row_of(op.shares, row)[rank])
        for i in range(0, op.width, LANES):
            store(target, i, multiply_add(share, load(source, i), load(target, i)))
