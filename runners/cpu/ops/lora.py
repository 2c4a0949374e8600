"""The kernels that give each row of a step its own adapter.

Before a product, `shrink` takes a row down to its adapter's rank. The product then calls `updated` for each strip of
its outputs, so what the adapter adds is never stored. Both compute a row from that row alone.
"""

from typing import NamedTuple

from kobento.runners.batch import Batch
from kobento.runners.cpu.operations import by_row, in_tasks
from kobento.runners.cpu.tiles.matrix import Matrix, multiply_strips, scaled
from kobento.runners.cpu.tiles.tile import FLOAT32, PANEL, STEP_WORDS, STREAM_AHEAD, Lookahead
from kobento.runners.native.language import kernel, macro
from kobento.runners.native.memory import Floats, Ints, Rows, corner, ints_at, prefetch_to_l2, reader, row_of
from kobento.runners.native.narrow import load_bfloat16
from kobento.runners.native.simd import LANES, Vector, load, multiply_add, splat, store, tile_memory

SHRINK_ROWS = 4  # in a task


class PackedUpdate(NamedTuple):
    """A PackedUpdate is one adapter's part in one product. The ranks of its projections follow each other."""

    down: Matrix  # it takes the same encoded rows as the product
    down_strips: int
    up: Floats  # for each strip of the product, the lines that aren't zero: float32 beside FLOAT32, else bfloat16
    spans: Ints  # [strip, 3]: where those lines are in `up`, the first one's number, and the end
    affine: bool  # whether `scales` and `shifts` apply
    scales: Floats  # [column]
    shifts: Floats  # [column]


class Slot(NamedTuple):
    """A Slot tells a product where to find each row's adapter."""

    adapters: Ints  # [row]: 0, or the address of its adapter's table, which has 0 or a PackedUpdate's for each slot
    number: int  # the product's place in those tables
    shrunk: Rows  # each row, taken down to its adapter's rank


class Shrink(NamedTuple):
    """Multiplies each row that has an adapter by that adapter's `down` matrix, into the slot's `shrunk`."""

    source: Rows  # the product's encoded inputs
    slot: Slot


_read_update = reader(PackedUpdate)


@kernel
def _update_address(slot: Slot, row: int) -> int:
    """Returns the address of the PackedUpdate that applies to a row in this product, or 0."""
    return ints_at(slot.adapters[row])[slot.number] if slot.adapters[row] else 0


@kernel
def has_adapter(slot: Slot, first: int, height: int) -> bool:
    """Whether any of the `height` rows from `first` on has an adapter."""
    found = 0
    for row in range(first, first + height):
        found |= slot.adapters[row]
    return found != 0


def count_shrink_tasks(op: Shrink, batch: Batch, rows: int) -> int:
    return -(-rows // SHRINK_ROWS)


@in_tasks(count_shrink_tasks)
def shrink(op: Shrink, batch: Batch, rows: int, task: int, thread: int) -> None:
    """Shrinks one task's rows. Neighbouring rows that have the same adapter share a pass over its weights."""
    first = task * SHRINK_ROWS
    stop = min(first + SHRINK_ROWS, rows)
    for row in range(first, stop):
        if row + 1 == stop or op.slot.adapters[row + 1] != op.slot.adapters[row]:
            address = _update_address(op.slot, row)
            if address:
                _shrink_rows(op, _read_update(address), first, row + 1 - first)
            first = row + 1


@kernel
def _shrink_rows(op: Shrink, update: PackedUpdate, first: int, height: int) -> None:
    sums = Rows(tile_memory(), PANEL)
    ahead = Lookahead(STREAM_AHEAD, STEP_WORDS)
    for left in range(0, update.down_strips, 2):
        right = min(left + 1, update.down_strips - 1)  # a last, single strip is taken twice, and read once
        multiply_strips(update.down, left, right, height, corner(op.source, first, 0), sums, ahead)
        for row in range(height):
            for strip in range(left, right + 1):
                values = load(row_of(sums, row), (strip - left) * LANES)
                values = scaled(update.down, values, row_of(op.source, first + row), strip * LANES)
                store(row_of(op.slot.shrunk, first + row), strip * LANES, values)


@macro
def updated(products: Vector, slot: Slot, row: int, column: int) -> Vector:
    """Returns a strip of a row's products with the base's matrix, as the row's adapter changes it."""
    address = _update_address(slot, row)
    if not address:
        return products
    update = _read_update(address)
    span = update.spans[column // LANES * 3 :]
    up = update.up[span[0] :]
    shrunk = row_of(slot.shrunk, row)
    lines = span[2] - span[1]
    even = odd = splat(0)
    for index in range(lines):
        line = span[1] + index
        prefetch_to_l2(up, (lines + index) * LANES)  # the next strip's
        if update.down.format == FLOAT32:
            even = multiply_add(splat(shrunk[line]), load(up, index * LANES), even)
        else:
            even = multiply_add(splat(shrunk[2 * line]), load_bfloat16(up, index * LANES, 0), even)
            odd = multiply_add(splat(shrunk[2 * line + 1]), load_bfloat16(up, index * LANES, 1), odd)
    products = products + (even + odd)
    if update.affine:
        return multiply_add(products, load(update.scales, column), load(update.shifts, column))
    return products


UNCHANGED, ADDED_TO, REPLACED = range(3)


class Amend(NamedTuple):
    """Adds to or replaces the embeddings of the rows whose adapters change them."""

    rows: Rows
    width: int
    changes: Ints  # [row]: UNCHANGED, ADDED_TO or REPLACED
    values: Rows


@by_row
def amend(op: Amend, batch: Batch, row: int) -> None:
    if op.changes[row] != UNCHANGED:
        target = row_of(op.rows, row)
        values = row_of(op.values, row)
        for i in range(op.width):
            target[i] = values[i] if op.changes[row] == REPLACED else target[i] + values[i]


FOR_ADAPTERS = (Shrink, Amend)  # a step without adapters leaves these operations out
