"""A matrix product that computes only some strips of its outputs, as the 4-bit copy's head does."""

from typing import NamedTuple

from kobento.runners.batch import Batch
from kobento.runners.cpu.operations import in_tasks
from kobento.runners.cpu.ops.activations import SOFT_CAP, activated
from kobento.runners.cpu.ops.lora import updated
from kobento.runners.cpu.ops.matmul import Matmul
from kobento.runners.cpu.tiles.matrix import multiply_strips, scaled
from kobento.runners.cpu.tiles.tile import PANEL, STEP_WORDS, STREAM_AHEAD, Lookahead
from kobento.runners.native.memory import Ints, Rows, row_of
from kobento.runners.native.simd import LANES, load, splat, store, tile_memory

_PAIRS_IN_A_TASK = 16


class ListedMatmul(NamedTuple):
    """Writes the listed strips of a plain product's outputs, for no more rows than one tile takes."""

    product: Matmul
    cap: float  # a soft cap on the outputs, or 0
    strips: Ints
    listed: Ints  # [1]: how many of `strips` count


def count_listed_tasks(op: ListedMatmul, batch: Batch, rows: int) -> int:
    return -(-op.listed[0] // (2 * _PAIRS_IN_A_TASK))


@in_tasks(count_listed_tasks)
def listed_matmul(op: ListedMatmul, batch: Batch, rows: int, task: int, thread: int) -> None:
    """Pairs strips of the list's first half with those of its second, so that the weights are read as two streams."""
    product = op.product
    sums = Rows(tile_memory(), PANEL)
    pairs = (op.listed[0] + 1) // 2
    for pair in range(task * _PAIRS_IN_A_TASK, min((task + 1) * _PAIRS_IN_A_TASK, pairs)):
        left = op.strips[pair]
        right = op.strips[min(pairs + pair, op.listed[0] - 1)]
        multiply_strips(product.matrix, left, right, rows, product.source, sums, Lookahead(STREAM_AHEAD, STEP_WORDS))
        for row in range(rows):
            for side in range(2):
                column = (right if side else left) * LANES
                values = load(row_of(sums, row), side * LANES)
                values = scaled(product.matrix, values, row_of(product.source, row), column)
                values = updated(values, product.slot, row, column)
                values = (values + load(product.bias, column)) * splat(product.scale)
                if op.cap:
                    values = activated(values, SOFT_CAP, op.cap)
                store(row_of(product.target, row), column, values)
