"""A row of float32 inputs, padded with zeros, and narrowed if the BFLOAT16 tile takes it so."""

from typing import NamedTuple

from runners.fused.mixing import MIX
from runners.native.jit import kernel
from runners.native.memory import Floats, Rows, row_of
from runners.native.narrow import HAS_BFLOAT16_DOT, store_bfloat16
from runners.native.simd import LANES, keep_lanes, load, splat, store


class Encode(NamedTuple):
    source: Rows
    target: Rows
    width: int
    to_bfloat16: bool


@kernel
def encode(op: Encode, row: int) -> None:
    source, target, padded = row_of(op.source, row), row_of(op.target, row), (op.width + MIX - 1) // MIX * MIX
    for i in range(0, padded, LANES):
        store(target, i, keep_lanes(load(source, i), 0, op.width - i, 0) if i < op.width else splat(0))
    if op.to_bfloat16:
        for_bfloat16_tile(target, padded)


@kernel
def for_bfloat16_tile(values: Floats, count: int) -> None:
    """In place. Without the dot instruction, the tile takes float32 as it is."""
    if HAS_BFLOAT16_DOT:
        for i in range(0, count, LANES):
            store_bfloat16(values, i, load(values, i))
