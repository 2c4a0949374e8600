"""These operations multiply whole heads, in place, by factors that differ from token to token."""

import math
from typing import NamedTuple

import numpy as np

from kobento.runners.batch import Batch
from kobento.runners.cpu.operations import by_row
from kobento.runners.native.memory import Rows, row_of


class LengthenQueries(NamedTuple):
    """Multiplies the first `width` values of each row by 1 + rate * log(1 + position // period)."""

    rows: Rows
    width: int
    rate: float
    period: int


@by_row
def lengthen_queries(op: LengthenQueries, batch: Batch, row: int) -> None:
    queries = row_of(op.rows, row)
    factor = np.float32(1 + op.rate * math.log(1 + batch.positions[row] // op.period))
    for i in range(op.width):
        queries[i] *= factor


class WeighHeads(NamedTuple):
    """Multiplies each head of a row by its own column of `shares`."""

    rows: Rows
    heads: int
    head_size: int
    shares: Rows


@by_row
def weigh_heads(op: WeighHeads, batch: Batch, row: int) -> None:
    for head in range(op.heads):
        values = row_of(op.rows, row)[head * op.head_size :]
        share = row_of(op.shares, row)[head]
        for i in range(op.head_size):
            values[i] *= share
