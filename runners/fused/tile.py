"""The one inner loop: a few rows times a panel of PANEL columns, with the sums in registers.

A panel is a run of lines. A line has one 32-bit word for each column, and a word holds that column's next
1, 2 or 4 values, by the format. Each output is a single chain of multiply-adds down the lines, whatever
the tile's height.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from runners.native import narrow
from runners.native.jit import kernel
from runners.native.memory import Floats, Ints, Rows, ints_at, prefetch_to_l1, prefetch_to_l2
from runners.native.simd import LANES, TILE_ROWS, Vector, load, multiply_add, splat, store, tile_registers

PANEL = 2 * LANES
STREAMING_ROWS = 2  # up to here, a tile only waits for memory

FLOAT32, BFLOAT16, INT8 = 1, 2, 4  # a format is the number of values in a word


class Panel(NamedTuple):
    """A line's left and right vectors need not be neighbours, and the lines may be spread over pages."""

    left: Floats
    right: Floats
    stride: int  # words from a line to the next
    lines: int
    page_lines: int
    page_stride: int  # page p starts `pages[p] * page_stride` words after `left` and `right`
    pages: Ints


@kernel
def one_page(left: Floats, right: Floats, stride: int, lines: int) -> Panel:
    return Panel(left, right, stride, lines, lines, 0, ints_at(0))


class Lookahead(NamedTuple):
    """While line k is multiplied, the memory `offset + k * stride` words after its page's start is fetched."""

    offset: int
    stride: int


class Arithmetic(NamedTuple):
    """Without a dot instruction for a format, each word of weights is widened in two passes."""

    name: str
    passes: int  # each takes one word of the row's inputs
    load: Callable[..., Vector]
    accumulate: Callable[..., Vector]


@kernel
def _load_whole(words: Floats, index: int, _: int) -> Vector:
    return load(words, index)


_FLOAT32 = Arithmetic("float32", 1, _load_whole, multiply_add)
_BFLOAT16 = Arithmetic("bfloat16_widened", 2, narrow.load_bfloat16, multiply_add)
_INT8 = Arithmetic("int8_widened", 2, narrow.load_uint8, narrow.int16_dot)
if narrow.HAS_BFLOAT16_DOT:
    _BFLOAT16 = Arithmetic("bfloat16_dot", 1, _load_whole, narrow.bfloat16_dot)
if narrow.HAS_INT8_DOT:
    _INT8 = Arithmetic("int8_dot", 1, _load_whole, narrow.int8_dot)


def _tiles_up_to(height: int, arithmetic: Arithmetic) -> Any:
    """The height must be a constant for the sums to stay in registers, so each height is a function of its own."""
    shorter = _tiles_up_to(height - 1, arithmetic) if height > 1 else None
    name, passes, load_weights, accumulate = arithmetic
    prefetch = prefetch_to_l1 if height <= STREAMING_ROWS else prefetch_to_l2  # a tall tile needs L1 for its inputs

    def tile(rows: int, source: Rows, panel: Panel, target: Rows, ahead: Lookahead) -> None:
        if shorter is not None and rows < height:
            shorter(rows, source, panel, target, ahead)
            return
        sums, page, done = tile_registers(), 0, 0
        for index in range(2 * height):
            sums[index] = splat(0)
        while done < panel.lines:
            start = panel.pages[page] * panel.page_stride if panel.page_stride else 0
            lefts, rights, inputs = panel.left[start:], panel.right[start:], source.data[done * passes :]
            for k in range(min(panel.page_lines, panel.lines - done)):
                prefetch(lefts, ahead.offset + k * ahead.stride)
                if LANES == 16:  # otherwise both vectors are in one cache line
                    prefetch(rights, ahead.offset + k * ahead.stride)
                for half in range(passes):
                    left, right = (
                        load_weights(lefts, k * panel.stride, half),
                        load_weights(rights, k * panel.stride, half),
                    )
                    for row in range(height):
                        value = splat(inputs[row * source.stride + k * passes + half])
                        sums[2 * row] = accumulate(value, left, sums[2 * row])
                        sums[2 * row + 1] = accumulate(value, right, sums[2 * row + 1])
            page, done = page + 1, done + panel.page_lines
        for index in range(2 * height):
            store(target.data, index // 2 * target.stride + index % 2 * LANES, sums[index])

    tile.__qualname__ = f"tile_{name}_{height}"  # the symbol that profilers show
    return kernel(tile)


_float32_tile, _bfloat16_tile, _int8_tile = (_tiles_up_to(TILE_ROWS, kind) for kind in (_FLOAT32, _BFLOAT16, _INT8))


@kernel
def multiply(format: int, rows: int, source: Rows, panel: Panel, target: Rows, ahead: Lookahead) -> None:
    """The first min(rows, TILE_ROWS) rows of source @ panel. encoding.py prepares the source; INT8 gives int32."""
    if format == FLOAT32:
        _float32_tile(rows, source, panel, target, ahead)
    elif format == BFLOAT16:
        _bfloat16_tile(rows, source, panel, target, ahead)
    else:
        _int8_tile(rows, source, panel, target, ahead)
