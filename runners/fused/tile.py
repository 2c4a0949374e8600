"""The one inner loop: a few rows times a panel of PANEL columns, with the sums in registers.

Each output is a single chain of multiply-adds over the depth, whatever the tile's height.
"""

from collections.abc import Callable
from typing import NamedTuple

from runners.native.jit import kernel
from runners.native.memory import Floats, Rows, prefetch
from runners.native.simd import (
    LANES,
    TILE_ROWS,
    high_halves,
    load,
    multiply_add,
    shift_bits_left,
    splat,
    store,
    tile_registers,
)

PANEL = 2 * LANES


class Panel(NamedTuple):
    """`depth` lines, `stride` words apart, each of a left and a right vector of columns.

    In bfloat16 a line is one vector at `left`, with the left columns in the low halves of its words.
    """

    left: Floats
    right: Floats
    stride: int
    depth: int
    bias: Floats  # [PANEL]: where the sums start


class Lookahead(NamedTuple):
    """While line k is multiplied, the memory `offset + k * stride` words after the panel's start is fetched."""

    offset: int
    stride: int


# (rows, source, panel, target, add to the target?, lookahead)
Tile = Callable[[int, Rows, Panel, Rows, bool, Lookahead], None]


def _tiles_up_to(height: int, bfloat16: bool) -> Tile:
    """The height must be a constant for the sums to stay in registers, so each height is a function of its own."""
    shorter = _tiles_up_to(height - 1, bfloat16) if height > 1 else None

    def tile(rows: int, source: Rows, panel: Panel, target: Rows, accumulate: bool, ahead: Lookahead) -> None:
        if shorter is not None and rows < height:
            shorter(rows, source, panel, target, accumulate, ahead)
            return
        sums = tile_registers()
        for row in range(height):
            sums[2 * row], sums[2 * row + 1] = load(panel.bias, 0), load(panel.bias, LANES)
        for k in range(panel.depth):
            prefetch(panel.left, ahead.offset + k * ahead.stride)
            left = load(panel.left, k * panel.stride)
            if bfloat16:
                left, right = shift_bits_left(left, 16), high_halves(left)
            else:
                prefetch(panel.right, ahead.offset + k * ahead.stride)
                right = load(panel.right, k * panel.stride)
            for row in range(height):
                value = splat(source.data[row * source.stride + k])
                sums[2 * row] = multiply_add(value, left, sums[2 * row])
                sums[2 * row + 1] = multiply_add(value, right, sums[2 * row + 1])
        for index in range(2 * height):
            at = index // 2 * target.stride + index % 2 * LANES
            store(target.data, at, load(target.data, at) + sums[index] if accumulate else sums[index])

    tile.__qualname__ = f"tile_{height}_{'bfloat16' if bfloat16 else 'float32'}"  # the symbol that profilers show
    return kernel(tile)


# Each computes the first min(rows, TILE_ROWS) rows.
float32_tile = _tiles_up_to(TILE_ROWS, bfloat16=False)
bfloat16_tile = _tiles_up_to(TILE_ROWS, bfloat16=True)
