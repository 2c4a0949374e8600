"""The tile for int4. Its weights are INT8's, held in fewer bits.

Each UNIT of a column's bytes lies on a grid of 2^bits evenly spaced levels, and a code is the number of a level. One
byte names the grid: its high bits are the step less one, and its low `bits` say how far the grid is shifted from zero.

    byte = WEIGHT_ZERO + (code - 2^(bits - 1)) * step + (shift - 2^(bits - 1)) * shift_size(bits)

A strip has a line with the grids of four units, then those units' codes in the planes that grouped.py describes, and
so on. The inputs and the sums are INT8's. The sums are exact integers, so a tile may take any way to them.

This tile unpacks the bytes for a dot instruction. The first rows use each line at once, and the rest share a block.
gridded_shorts.py has the tile for a CPU without one.
"""

from typing import Any, NamedTuple

from kobento.runners.cpu.tiles.amx_tile import int8_amx_tile
from kobento.runners.cpu.tiles.grouped import UNIT_LINES, codes_of_line
from kobento.runners.cpu.tiles.quantising import WEIGHT_ZERO
from kobento.runners.cpu.tiles.tile import (
    INT8,
    NO_LOOKAHEAD,
    PANEL,
    STEP_LINES,
    STEP_WORDS,
    STREAMING_ROWS,
    Lookahead,
    Panel,
    arithmetic_of,
    by_height,
    one_page,
    prefetch_stream,
)
from kobento.runners.native.amx import HAS_AMX
from kobento.runners.native.instruction_sets import AMD
from kobento.runners.native.language import kernel, macro
from kobento.runners.native.memory import CACHE_WORDS, Floats, Rows, corner, prefetch_to_l1, prefetch_to_l2
from kobento.runners.native.narrow import (
    add_shorts,
    add_words,
    byte_fields,
    load_bytes_twice,
    multiply_shorts,
    splat_bits,
    subtract_shorts,
)
from kobento.runners.native.simd import (
    LANES,
    TALL_ROWS,
    TILE_ROWS,
    Vector,
    load,
    splat,
    stack_vectors,
    store,
    tile_memory,
    tile_registers,
)
from kobento.runners.native.target import FEATURES

GRIDS_IN_A_LINE = 4
MOST_ROWS = 128  # that share one unpacking
_BLOCK_UNITS = 32  # unpacked at a time; fewer would fit L1, but short passes cost more
_BLOCK_WORDS = _BLOCK_UNITS * UNIT_LINES * LANES  # of each strip
_MOST_UNIT_WORDS = 7 * LANES  # of a packed strip: six planes, and a share of a line of grids
UNIT_STEPS = UNIT_LINES // STEP_LINES

INPUT_WORDS, _step = arithmetic_of(INT8)
_block_memory = stack_vectors(2 * _BLOCK_UNITS * UNIT_LINES)
_step_memory = stack_vectors(2 * STEP_LINES)


@kernel
def shift_size(bits: int) -> int:
    """Returns how far apart a grid's shifts are. These sizes leave the least error in Gaussian values."""
    return max(1, 7 - bits)


@kernel
def gridded_words(bits: int, units: int) -> int:
    """Returns how many words the first `units` of a strip take, with the lines that have their grids."""
    return (units * bits + (units + GRIDS_IN_A_LINE - 1) // GRIDS_IN_A_LINE) * LANES


class Unit(NamedTuple):
    """A unit of one strip. The vectors have each column's number in both shorts of its word."""

    planes: Floats
    step: Vector
    lowest: Vector  # the level of code 0, without WEIGHT_ZERO


@macro
def _shorts(value: int) -> Vector:
    return splat_bits((value & 0xFFFF) * 0x0001_0001)


@macro
def unit_of(strip: Floats, bits: int, index: int) -> Unit:
    middle = 1 << (bits - 1)
    grids = strip[gridded_words(bits, index // GRIDS_IN_A_LINE * GRIDS_IN_A_LINE) :]
    grid = load_bytes_twice(grids, index % GRIDS_IN_A_LINE * LANES)
    step = add_shorts(byte_fields(grid, bits, 8 - bits, 0), _shorts(1))
    shift = multiply_shorts(subtract_shorts(byte_fields(grid, 0, bits, 0), _shorts(middle)), _shorts(shift_size(bits)))
    lowest = subtract_shorts(shift, multiply_shorts(step, _shorts(middle)))
    return Unit(grids[(1 + index % GRIDS_IN_A_LINE * bits) * LANES :], step, lowest)


@macro
def _line_of(unit: Unit, bits: int, line: int) -> Vector:
    """Returns a line of bytes. Each short computes two. It may wrap round on the way, but every level in use fits."""
    lowest_twice = multiply_shorts(add_shorts(unit.lowest, _shorts(WEIGHT_ZERO)), _shorts(0x0101))
    return add_shorts(multiply_shorts(codes_of_line(unit.planes, line, 0, bits), unit.step), lowest_twice)


@kernel
def gridded_line(bits: int, strip: Floats, line: int) -> Vector:
    """Returns a line of a strip as INT8 would hold it."""
    return _line_of(unit_of(strip, bits, line // UNIT_LINES), bits, line % UNIT_LINES)


class _Upcoming(NamedTuple):
    """The packed strips that are prefetched beside a block's products, `words` of each at every unit."""

    left: Floats
    right: Floats
    words: int


# On Zen 5, a crowd's products are more than a tenth faster through L1.
_prefetch_panel = prefetch_to_l1 if AMD in FEATURES else prefetch_to_l2


@macro
def _fetch_for(height: int, index: int, upcoming: _Upcoming) -> None:
    """Prefetches what falls to one unit of a pass, and little more, since even a needless prefetch takes time."""
    start = index * upcoming.words
    for word in range(0, _MOST_UNIT_WORDS, CACHE_WORDS):  # a loop of constant length is far cheaper
        if word >= max(upcoming.words, 2 * CACHE_WORDS):  # Arm's units are so short that its loop has no branch
            break
        for strip in (upcoming.left, upcoming.right):
            if height <= STREAMING_ROWS:
                prefetch_stream(strip, start + word)
            else:
                _prefetch_panel(strip, start + word)


@macro
def clear_sums(rows: int, target: Rows) -> None:
    for word in range(0, rows * PANEL, LANES):
        store(target.data, word, splat(0))


@macro
def load_sums(height: int, sums: Any, target: Rows) -> None:
    for index in range(2 * height):
        sums[index] = load(target.data, index * LANES)


@macro
def store_sums(height: int, sums: Any, target: Rows) -> None:
    for index in range(2 * height):
        store(target.data, index * LANES, sums[index])


@macro
def _vector_pass(rows: int, source: Rows, block: Panel, target: Rows, upcoming: _Upcoming) -> None:
    """Adds the products of TILE_ROWS rows with an unpacked block to the target."""
    sums = tile_registers()
    load_sums(TILE_ROWS, sums, target)
    for index in range(block.lines // UNIT_LINES):
        _fetch_for(TILE_ROWS, index, upcoming)
        for part in range(UNIT_STEPS):
            step = index * UNIT_STEPS + part
            inputs = corner(source, 0, step * INPUT_WORDS)
            _step(TILE_ROWS, sums, inputs, block.left[step * STEP_WORDS :], block.right[step * STEP_WORDS :])
    store_sums(TILE_ROWS, sums, target)


@macro
def _amx_pass(rows: int, source: Rows, block: Panel, target: Rows, upcoming: _Upcoming) -> None:
    """Adds the products of up to TALL_ROWS rows with an unpacked block to the target."""
    for word in range(0, block.lines // UNIT_LINES * upcoming.words, CACHE_WORDS):
        prefetch_to_l2(upcoming.left, word)
        prefetch_to_l2(upcoming.right, word)
    sums = tile_memory()
    int8_amx_tile(min(rows, TALL_ROWS), source, block, Rows(sums, PANEL), NO_LOOKAHEAD)
    for word in range(0, min(rows, TALL_ROWS) * PANEL, LANES):
        store(target.data, word, add_words(load(target.data, word), load(sums, word)))


_later_pass, _LATER_ROWS = (_amx_pass, TALL_ROWS) if HAS_AMX else (_vector_pass, TILE_ROWS)


def _first_pass(bits: int) -> Any:
    """Returns a kernel that unpacks lines, and adds their products with up to TILE_ROWS rows to the target.

    It takes two panels. It reads the first, and leaves as many unpacked lines in the second as that has room for: all,
    or none.
    """

    @macro
    def first_pass(height: int, source: Rows, panels: tuple[Panel, Panel], target: Rows, upcoming: _Upcoming) -> None:
        packed, block = panels
        sums = tile_registers()
        lefts = _step_memory()
        rights = lefts[STEP_WORDS:]
        load_sums(height, sums, target)
        for index in range(packed.lines // UNIT_LINES):
            left, right = unit_of(packed.left, bits, index), unit_of(packed.right, bits, index)
            _fetch_for(height, index, upcoming)
            for part in range(UNIT_STEPS):
                step = index * UNIT_STEPS + part
                for line in range(STEP_LINES):
                    store(lefts, line * LANES, _line_of(left, bits, part * STEP_LINES + line))
                    store(rights, line * LANES, _line_of(right, bits, part * STEP_LINES + line))
                _step(height, sums, corner(source, 0, step * INPUT_WORDS), lefts, rights)
                if block.lines:
                    for word in range(0, STEP_WORDS, LANES):
                        store(block.left, step * STEP_WORDS + word, load(lefts, word))
                        store(block.right, step * STEP_WORDS + word, load(rights, word))
        store_sums(height, sums, target)

    return by_height(first_pass, TILE_ROWS)


def gridded_tile(bits: int) -> Any:
    """Returns the kernel of the tile for codes of so many bits. It takes MOST_ROWS, and its sums are PANEL wide."""
    first_pass = _first_pass(bits)

    def tile(rows: int, source: Rows, panel: Panel, sums: Rows, ahead: Lookahead) -> None:
        clear_sums(rows, sums)
        unpacked = _block_memory()
        all_units = panel.lines // UNIT_LINES
        first_rows = 1 if HAS_AMX and rows > TILE_ROWS else (rows - 1) % TILE_ROWS + 1
        # `ahead` counts in INT8's words. The packed ones are fewer, and each pass over a block fetches its share.
        passes = 1 + (rows - first_rows + _LATER_ROWS - 1) // _LATER_ROWS
        words = (ahead.words * (GRIDS_IN_A_LINE * bits + 1) - 1) // (GRIDS_IN_A_LINE * STEP_LINES * passes) + 1
        for first in range(0, all_units, _BLOCK_UNITS):
            lines = min(_BLOCK_UNITS, all_units - first) * UNIT_LINES
            start = gridded_words(bits, first)
            inputs = corner(source, 0, first * UNIT_STEPS * INPUT_WORDS)
            packed = one_page(panel.left[start:], panel.right[start:], lines)
            block = one_page(unpacked, unpacked[_BLOCK_WORDS:], lines if passes > 1 else 0)
            fetched = ahead.offset + start * ahead.words // STEP_WORDS
            upcoming = _Upcoming(panel.left[fetched:], panel.right[fetched:], words)
            first_pass(first_rows, inputs, (packed, block), sums, upcoming)
            for row in range(first_rows, rows, _LATER_ROWS):
                fetched += lines // UNIT_LINES * words
                upcoming = _Upcoming(panel.left[fetched:], panel.right[fetched:], words)
                _later_pass(rows - row, corner(inputs, row, 0), block, corner(sums, row, 0), upcoming)

    return tile
