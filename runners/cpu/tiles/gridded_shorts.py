"""The tile for int4 on a CPU without a dot instruction. gridded.py describes the weights.

It multiplies the codes as they are, sums the products in shorts, and then applies a unit's grid to their sum.
Each input is loaded once for both strips.
"""

from typing import Any, NamedTuple

from kobento.runners.cpu.tiles.gridded import UNIT_STEPS, load_sums, store_sums, unit_of
from kobento.runners.cpu.tiles.grouped import UNIT_LINES, codes_of_line
from kobento.runners.cpu.tiles.quantising import unit_sums_of
from kobento.runners.cpu.tiles.tile import (
    INT8,
    PANEL,
    STEP_LINES,
    STREAM_AHEAD,
    Lookahead,
    Panel,
    arithmetic_of,
    prefetch_stream,
)
from kobento.runners.native.language import macro
from kobento.runners.native.memory import CACHE_WORDS, Floats, Rows, corner, row_of
from kobento.runners.native.narrow import add_shorts, add_words, byte_pair_products, short_pair_products
from kobento.runners.native.simd import LANES, load, splat, stack_vectors, store, tile_registers

# An unpacked unit has a line of both strips for each line of codes, and two for the grids.
_STEPS_LINE, _LOWEST_LINE = UNIT_LINES, UNIT_LINES + 1
_UNPACKED_WORDS = (UNIT_LINES + 2) * PANEL
_BLOCK_UNITS = 32  # so many fit in L1
_FEWEST_FOR_BLOCKS = 16  # rows
_INPUT_WORDS = arithmetic_of(INT8).input_words


class _Block(NamedTuple):
    """A run of a panel's units, unpacked."""

    unpacked: Floats
    first: int  # the number of its first unit
    units: int
    width: int  # of the whole panel, in values


@macro
def _unpack_codes(strip: Floats, bits: int, index: int, target: Floats) -> None:
    """Writes one strip's half of an unpacked unit, and prefetches a later unit."""
    unit = unit_of(strip, bits, index)
    for word in range(0, (bits + 1) * LANES, CACHE_WORDS):
        prefetch_stream(unit.planes, STREAM_AHEAD + word)
    for line in range(UNIT_LINES):
        store(target, line * PANEL, codes_of_line(unit.planes, line, 0, bits))
    store(target, _STEPS_LINE * PANEL, unit.step)
    store(target, _LOWEST_LINE * PANEL, unit.lowest)


def _block_adder(bits: int) -> Any:
    """Returns a kernel that adds the products of `height` rows with some unpacked units to the target.

    A step adds to each short the products of 8 codes with 8 inputs, whose length is at most 181 (see quantising.py).
    That is below 2^(9 + bits), so a short holds a whole unit's products, or a step's if the codes have 6 bits.
    """
    run = UNIT_LINES if bits <= 5 else STEP_LINES

    @macro
    def add_unit(height: int, sums: Any, unit: Floats, source: Rows, unit_sums: Floats, number: int) -> None:
        """Adds the products of `height` rows with an unpacked unit, which has this number, to their sums."""
        inputs = corner(source, 0, number * UNIT_STEPS * _INPUT_WORDS)
        shorts = tile_registers()  # [row, strip], as the sums are
        for index in range(2 * height):
            lowest = load(unit, _LOWEST_LINE * PANEL + index % 2 * LANES)
            unit_sum = splat(unit_sums[index // 2 * source.stride + number])
            sums[index] = add_words(sums[index], short_pair_products(unit_sum, lowest))
        for first in range(UNIT_LINES // run):
            for index in range(2 * height):
                shorts[index] = splat(0)
            for line in range(first * run, (first + 1) * run):
                for index in range(2 * height):
                    codes = load(unit, line * PANEL + index % 2 * LANES)
                    value = splat(row_of(inputs, index // 2)[line // STEP_LINES * _INPUT_WORDS + line % STEP_LINES])
                    shorts[index] = add_shorts(shorts[index], byte_pair_products(codes, value))
            for index in range(2 * height):
                step = load(unit, _STEPS_LINE * PANEL + index % 2 * LANES)
                sums[index] = add_words(sums[index], short_pair_products(shorts[index], step))

    @macro
    def add_block(height: int, row: int, block: _Block, source: Rows, target: Rows) -> None:
        sums = tile_registers()
        inputs = corner(source, row, 0)
        unit_sums = unit_sums_of(inputs.data, block.width)
        load_sums(height, sums, corner(target, row, 0))
        for index in range(block.units):
            add_unit(height, sums, block.unpacked[index * _UNPACKED_WORDS :], inputs, unit_sums, block.first + index)
        store_sums(height, sums, corner(target, row, 0))

    return add_block


def _panel_adder(bits: int, most_units: int, height: int) -> Any:
    """Returns a kernel that unpacks so many units at a time, and takes the rows past them, `height` at a time."""
    add_block = _block_adder(bits)
    block_memory = stack_vectors(most_units * _UNPACKED_WORDS // LANES)

    @macro
    def add_panel(rows: int, source: Rows, panel: Panel, sums: Rows) -> None:
        unpacked = block_memory()
        all_units = panel.lines // UNIT_LINES
        for first in range(0, all_units, most_units):
            units = min(most_units, all_units - first)
            for index in range(units):
                _unpack_codes(panel.left, bits, first + index, unpacked[index * _UNPACKED_WORDS :])
                _unpack_codes(panel.right, bits, first + index, unpacked[index * _UNPACKED_WORDS + LANES :])
            block = _Block(unpacked, first, units, panel.lines * INT8)
            for index in range(rows // height):
                add_block(height, index * height, block, source, sums)
            for row in range(rows // height * height, rows):
                add_block(1, row, block, source, sums)

    return add_panel


def gridded_tile_in_shorts(bits: int) -> Any:
    """Returns the kernel of the tile for codes of so many bits. Its sums are PANEL wide.

    A block keeps the sums in the registers, but fetches its weights in one burst. So few rows take one unit at a time.
    """
    by_units = _panel_adder(bits, most_units=1, height=2)
    by_blocks = _panel_adder(bits, most_units=_BLOCK_UNITS, height=4)

    def tile(rows: int, source: Rows, panel: Panel, sums: Rows, ahead: Lookahead) -> None:
        for word in range(0, rows * PANEL, LANES):
            store(sums.data, word, splat(0))
        if rows == 1:  # with a constant number of rows, the codes stay in the registers
            by_units(1, source, panel, sums)
        elif rows == 2:
            by_units(2, source, panel, sums)
        elif rows < _FEWEST_FOR_BLOCKS:
            by_units(rows, source, panel, sums)
        else:
            by_blocks(rows, source, panel, sums)

    return tile
