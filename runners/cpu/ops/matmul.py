"""Two operations read a packed matrix: the matrix product, and the look-up of embeddings."""

from typing import NamedTuple

from kobento.runners.batch import Batch
from kobento.runners.cpu.operations import by_row, in_tasks
from kobento.runners.cpu.ops.activations import activated
from kobento.runners.cpu.ops.encoding import put_inputs
from kobento.runners.cpu.ops.lora import Slot, has_adapter, updated
from kobento.runners.cpu.tiles.gridded import MOST_ROWS
from kobento.runners.cpu.tiles.matrix import Matrix, multiply_strips, read_column, scaled
from kobento.runners.cpu.tiles.tile import (
    PANEL,
    STEP_WORDS,
    STREAM_AHEAD,
    STREAMING_ROWS,
    Lookahead,
)
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Floats, Ints, Rows, corner, prefetch_to_l2, row_of
from kobento.runners.native.simd import LANES, TALL_ROWS, Vector, load, splat, stack_vectors, store

ROWS_PER_SPLIT = 32  # a band has `parts` tasks for each so many of its rows
BAND_ROWS = 48  # the fewest in a band: with fewer, a thread would wait for the weights

NO_ACTIVATION = -1

_sums_memory = stack_vectors(2 * MOST_ROWS)


class Matmul(NamedTuple):
    """Sets target = (source @ matrix + bias) * scale, or adds that to the target."""

    source: Rows  # encoded for the matrix's format
    target: Rows
    matrix: Matrix
    bias: Floats
    scale: float
    accumulate: bool
    activation: int  # with one, the results are encoded for `target_format`, as `encode` would
    gated: bool  # a panel gives activation(left strip) * right strip
    target_format: int
    parts: int  # tasks, when there are few rows
    threads: int
    slot: Slot


@kernel
def _bands(op: Matmul, rows: int) -> int:
    """Returns how many bands the rows are cut into: one for each thread, if there are rows enough.

    Each band reads all the weights, but its rows stay on one core.
    """
    return max(1, min(op.threads, rows // BAND_ROWS))


@kernel
def count_parts(op: Matmul, batch: Batch, rows: int) -> int:
    """Returns the number of tasks. More rows make more, so that no thread waits long for another's last one."""
    return op.parts * _bands(op, rows) * -(-rows // (_bands(op, rows) * ROWS_PER_SPLIT))


@in_tasks(count_parts)
def matmul(op: Matmul, batch: Batch, rows: int, task: int, thread: int) -> None:
    """Runs one task, which is one part of one band."""
    bands = _bands(op, rows)
    parts = count_parts(op, batch, rows) // bands
    band, part = divmod(task, parts)
    grain = min(op.matrix.tile_rows, TALL_ROWS)  # a band starts at a multiple of this
    grains = -(-rows // grain)
    multiply_part(op, grains * band // bands * grain, min(grains * (band + 1) // bands * grain, rows), part, parts)


@kernel
def multiply_part(op: Matmul, start: int, stop: int, part: int, parts: int) -> None:
    """Computes one of the `parts` of the band of rows from `start` to `stop`.

    The band's tiles are numbered down each panel in turn, and a part is a run of them.
    """
    tiles = -(-(stop - start) // op.matrix.tile_rows)
    panels = op.matrix.panels
    size = op.matrix.strip_words
    sums = Rows(_sums_memory(), PANEL)
    for number in range(panels * tiles * part // parts, panels * tiles * (part + 1) // parts):
        index, tile = divmod(number, tiles)
        # The tiles pass over a panel that is already cached, and each fetches a share of the next.
        ahead = Lookahead(size + size * tile // tiles, (STEP_WORDS + tiles - 1) // tiles)
        if stop <= STREAMING_ROWS:
            ahead = Lookahead(STREAM_AHEAD, STEP_WORDS)
        first = start + tile * op.matrix.tile_rows
        height = min(op.matrix.tile_rows, stop - first)
        for column in (index * LANES, (panels + index) * LANES):  # what `_finish` would wait for
            prefetch_to_l2(op.bias, column)
            prefetch_to_l2(op.matrix.scales, column)
        multiply_strips(op.matrix, index, panels + index, height, corner(op.source, first, 0), sums, ahead)
        is_adapted = has_adapter(op.slot, first, height)
        if is_adapted:
            _adapt(op, sums, first, height, index * LANES)
        _finish(op, sums, first, height, index * LANES, is_adapted)


@kernel
def _adapt(op: Matmul, sums: Rows, first: int, height: int, column: int) -> None:
    """Scales a tile's sums in place, and applies each row's adapter to them.

    It is a pass of its own: inside `_finish`, it would slow a step without adapters by a tenth.
    """
    for side in range(2):
        start = column + side * op.matrix.panels * LANES
        for row in range(height):
            values = scaled(op.matrix, load(row_of(sums, row), side * LANES), row_of(op.source, first + row), start)
            store(row_of(sums, row), side * LANES, updated(values, op.slot, first + row, start))


@kernel
def _finish(op: Matmul, sums: Rows, first: int, height: int, column: int, are_scaled: bool) -> None:
    """Turns a tile's sums into outputs, applies any activation, and stores them in the target."""
    opposite = column + op.matrix.panels * LANES
    for row in range(height):
        left = _output(op, load(row_of(sums, row), 0), first + row, column, are_scaled)
        right = _output(op, load(row_of(sums, row), LANES), first + row, opposite, are_scaled)
        target = row_of(op.target, first + row)
        if op.gated:
            put_inputs(target, column, activated(left, op.activation, 0.0) * right, op.target_format)
        elif op.activation != NO_ACTIVATION:
            put_inputs(target, column, activated(left, op.activation, 0.0), op.target_format)
            put_inputs(target, opposite, activated(right, op.activation, 0.0), op.target_format)
        else:
            store(target, column, load(target, column) + left if op.accumulate else left)
            store(target, opposite, load(target, opposite) + right if op.accumulate else right)


@kernel
def _output(op: Matmul, sums: Vector, row: int, column: int, are_scaled: bool) -> Vector:
    """Returns one strip of a row's outputs, with the bias and the product's scale."""
    if not are_scaled:
        sums = scaled(op.matrix, sums, row_of(op.source, row), column)
    return (sums + load(op.bias, column)) * splat(op.scale)


class Embed(NamedTuple):
    """Reads embeddings as columns of a packed matrix, so that a tied output head needs no second copy."""

    matrix: Matrix
    target: Rows
    entries: Ints  # [row]
    accumulate: bool  # only for a table that is not rotated


@by_row
def embed(op: Embed, batch: Batch, row: int) -> None:
    read_column(op.matrix, op.entries[row], row_of(op.target, row), op.accumulate)
