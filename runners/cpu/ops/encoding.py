"""Prepares a row of float32 inputs: it is padded with zeros, and narrowed if the BFLOAT16 tile takes it so."""

from typing import NamedTuple

from kobento.runners.batch import Batch
from kobento.runners.cpu.operations import by_row
from kobento.runners.cpu.ops.hadamard import HADAMARD_BLOCK
from kobento.runners.cpu.tiles.tile import BFLOAT16
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Floats, Rows, row_of
from kobento.runners.native.narrow import HAS_BFLOAT16_DOT, store_bfloat16
from kobento.runners.native.simd import LANES, Vector, keep_lanes, load, splat, store


class Encode(NamedTuple):
    """Copies rows as the tile of `format` takes them, with zeros up to a multiple of HADAMARD_BLOCK."""

    source: Rows
    target: Rows
    width: int
    format: int


@by_row
def encode(op: Encode, batch: Batch, row: int) -> None:
    source = row_of(op.source, row)
    target = row_of(op.target, row)
    for i in range(0, (op.width + HADAMARD_BLOCK - 1) // HADAMARD_BLOCK * HADAMARD_BLOCK, LANES):
        put_inputs(target, i, keep_lanes(load(source, i), 0, op.width - i, 0) if i < op.width else splat(0), op.format)


@kernel
def put_inputs(row: Floats, index: int, values: Vector, format: int) -> None:
    """Stores a vector as the format's tile takes it. Without its dot instruction, the BFLOAT16 tile takes float32."""
    if HAS_BFLOAT16_DOT and format == BFLOAT16:
        store_bfloat16(row, index, values)
    else:
        store(row, index, values)
