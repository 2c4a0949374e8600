"""The rotation that INT8 inputs and weights both go through.

It leaves their products unchanged and spreads an outlier over the whole row. One scale for a row, and one for a
column, is then as exact as one for every 32 values is without it, and the inner loop is integer arithmetic alone.

A row, padded to a multiple of HADAMARD_BLOCK, is an odd number of runs whose length is a power of two. A Hartley
transform goes across the runs, and a Hadamard transform along each. Both are symmetric, so the rotation is its own
inverse.
"""

import functools
from typing import NamedTuple

import numpy as np

from kobento.runners.batch import Batch
from kobento.runners.cpu.operations import by_row
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Floats, Rows, row_of
from kobento.runners.native.simd import LANES, Vector, lane_hadamard, load, multiply_add, splat, store

HADAMARD_BLOCK = 64


def padded(width: int) -> int:
    """Returns the width, rounded up to a multiple of HADAMARD_BLOCK."""
    return -(-width // HADAMARD_BLOCK) * HADAMARD_BLOCK


def _run_length(width: int) -> int:
    """Returns the largest power of two that divides the padded width."""
    return padded(width) & -padded(width)


@functools.cache
def _hartley(width: int) -> Floats:
    """Returns the Hartley matrix that goes across the runs, scaled so that the whole rotation keeps lengths."""
    runs = np.arange(padded(width) // _run_length(width))
    angles = np.outer(runs, runs) * (2 * np.pi / len(runs))
    return ((np.cos(angles) + np.sin(angles)) / padded(width) ** 0.5).astype(np.float32)


@functools.cache
def _sylvester(size: int) -> Floats:
    """Returns the unscaled Hadamard matrix of a size that is a power of two."""
    signs = []
    for row in range(size):
        signs.append([(-1) ** (row & column).bit_count() for column in range(size)])
    return np.array(signs, np.float32)


def rotated_weights(weights: Floats) -> Floats:
    """Returns the rows as `hadamard` would rotate them, computed in numpy. They are padded already."""
    count, width = weights.shape
    across = np.kron(_hartley(width), _sylvester(_run_length(width) // HADAMARD_BLOCK))
    blocks = weights.reshape(-1, HADAMARD_BLOCK) @ _sylvester(HADAMARD_BLOCK)
    return (across @ blocks.reshape(count, -1, HADAMARD_BLOCK)).reshape(count, width)


class Hadamard(NamedTuple):
    """Writes each row of `source`, rotated, to `target`."""

    source: Rows  # padded with zeros
    target: Rows
    run: int  # the length of each
    runs: int
    hartley: Floats  # [runs, runs]


def hadamard_of(source: Rows, target: Rows, width: int) -> Hadamard:
    """Returns the operation that rotates rows of this width."""
    hartley = _hartley(width)
    return Hadamard(source, target, run=_run_length(width), runs=len(hartley), hartley=hartley.flatten())


@by_row
def hadamard(op: Hadamard, batch: Batch, row: int) -> None:
    source = row_of(op.source, row)
    target = row_of(op.target, row)
    count = op.run * op.runs
    for run in range(op.runs):
        for column in range(0, op.run, 4 * LANES):
            a = b = c = d = splat(0)
            for other in range(op.runs):
                share = splat(op.hartley[run * op.runs + other])
                values = source[other * op.run + column :]
                a, b = multiply_add(share, load(values, 0), a), multiply_add(share, load(values, LANES), b)
                c, d = multiply_add(share, load(values, 2 * LANES), c), multiply_add(share, load(values, 3 * LANES), d)
            _store_hadamard(target[run * op.run + column :], a, b, c, d)
    distance = 4 * LANES
    while 2 * distance < op.run:  # two stages in each pass
        for i in range(0, count // 4, LANES):
            quad = target[i + 3 * (i & -distance) :]  # i, with two zero bits put in at `distance`
            a, b, c, d = load(quad, 0), load(quad, distance), load(quad, 2 * distance), load(quad, 3 * distance)
            a, b, c, d = a + b, a - b, c + d, c - d
            store(quad, 0, a + c)
            store(quad, distance, b + d)
            store(quad, 2 * distance, a - c)
            store(quad, 3 * distance, b - d)
        distance *= 4
    if distance < op.run:
        for i in range(0, count // 2, LANES):
            at = i + (i & -distance)  # i, with a zero bit put in at `distance`
            low, high = load(target, at), load(target, at + distance)
            store(target, at, low + high)
            store(target, at + distance, low - high)


@kernel
def _store_hadamard(target: Floats, a: Vector, b: Vector, c: Vector, d: Vector) -> None:
    """Stores the Hadamard transform of four vectors that lie end to end."""
    a, b, c, d = a + b, a - b, c + d, c - d
    store(target, 0, lane_hadamard(a + c))
    store(target, LANES, lane_hadamard(b + d))
    store(target, 2 * LANES, lane_hadamard(a - c))
    store(target, 3 * LANES, lane_hadamard(b - d))
