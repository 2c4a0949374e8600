"""The tile for int4 on a CPU without a dot instruction. gridded.py describes the weights.

It multiplies the codes as they are, sums the products in shorts, and then applies a unit's grid to their sum.
Each input is loaded once for both strips.
"""

from typing import Any, NamedTuple

from kobento.runners.cpu.tiles.gridded import (
    INPUT_WORDS,
    UNIT_STEPS,
    Unit,
    clear_sums,
    gridded_words,
    load_sums,
    store_sums,
    unit_of,
)
from kobento.runners.cpu.tiles.grouped import UNIT_LINES, codes_of_line
from kobento.runners.cpu.tiles.quantising import unit_sums_of
from kobento.runners.cpu.tiles.tile import INT8, PANEL, STEP_LINES, STREAM_AHEAD, Lookahead, Panel, prefetch_stream
from kobento.runners.native.language import macro
from kobento.runners.native.memory import CACHE_WORDS, Floats, Rows, corner, prefetch_to_l2, row_of
from kobento.runners.native.narrow import add_shorts, add_words, byte_pair_products, short_pair_products
from kobento.runners.native.simd import LANES, load, splat, stack_vectors, store, tile_registers

# An unpacked unit has a line of both strips for each line of codes, and two for the grids.
_STEPS_LINE, _LOWEST_LINE = UNIT_LINES, UNIT_LINES + 1
_UNPACKED_WORDS = (UNIT_LINES + 2) * PANEL
_BLOCK_UNITS = 32  # so many fit in L1
_BLOCK_HEIGHT = 4  # rows that pass over a block together
_FETCHING_PASSES = 4  # so many passes over a block prefetch the whole of the next
_FEWEST_FOR_BLOCKS = _FETCHING_PASSES * _BLOCK_HEIGHT  # rows


class _Block(NamedTuple):
    """A run of a panel's units, unpacked."""

    unpacked: Floats
    first: int  # the number of its first unit
    units: int
    panel: Panel


@macro
def _unpack_codes(unit: Unit, bits: int, target: Floats) -> None:
    """Writes one strip's half of an unpacked unit."""
    for line in range(UNIT_LINES):
        store(target, line * PANEL, codes_of_line(unit.planes, line, 0, bits))
    store(target, _STEPS_LINE * PANEL, unit.step)
    store(target, _LOWEST_LINE * PANEL, unit.lowest)


@macro
def _fetch_next_block(block: _Block, bits: int, row: int, index: int) -> None:
    """Prefetches the share of the next block that falls to one unit of the pass that starts at this row."""
    share = gridded_words(bits, _BLOCK_UNITS) // (_BLOCK_UNITS * _FETCHING_PASSES) + 1
    units_passed = row // _BLOCK_HEIGHT % _FETCHING_PASSES * block.units + index
    word = gridded_words(bits, block.first + _BLOCK_UNITS) + units_passed * share
    prefetch_to_l2(block.panel.left, word)
    prefetch_to_l2(block.panel.right, word)


def _block_adder(bits: int, fetches: bool) -> Any:
    """Returns a kernel that adds the products of `height` rows with some unpacked units to the target.

    If it `fetches`, it also prefetches these rows' share of the next block.

    A step adds to each short the products of 8 codes with 8 inputs, whose length is at most 181 (see quantising.py).
    That is below 2^(9 + bits), so a short holds a whole unit's products, or a step's if the codes have 6 bits.
    """
    run = UNIT_LINES if bits <= 5 else STEP_LINES

    @macro
    def add_unit(height: int, sums: Any, unit: Floats, source: Rows, unit_sums: Floats, number: int) -> None:
        """Adds the products of `height` rows with an unpacked unit, which has this number, to their sums."""
        inputs = corner(source, 0, number * UNIT_STEPS * INPUT_WORDS)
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
                    value = splat(row_of(inputs, index // 2)[line // STEP_LINES * INPUT_WORDS + line % STEP_LINES])
                    shorts[index] = add_shorts(shorts[index], byte_pair_products(codes, value))
            for index in range(2 * height):
                step = load(unit, _STEPS_LINE * PANEL + index % 2 * LANES)
                sums[index] = add_words(sums[index], short_pair_products(shorts[index], step))

    @macro
    def add_block(height: int, row: int, block: _Block, source: Rows, target: Rows) -> None:
        sums = tile_registers()
        inputs = corner(source, row, 0)
        unit_sums = unit_sums_of(inputs.data, block.panel.lines * INT8)
        load_sums(height, sums, corner(target, row, 0))
        for index in range(block.units):
            if fetches:
                _fetch_next_block(block, bits, row, index)
            add_unit(height, sums, block.unpacked[index * _UNPACKED_WORDS :], inputs, unit_sums, block.first + index)
        store_sums(height, sums, corner(target, row, 0))

    return add_block


def _unit_by_unit(bits: int) -> Any:
    """Returns a kernel that unpacks one unit at a time, and takes the rows past it in pairs."""
    add_block = _block_adder(bits, fetches=False)
    unit_memory = stack_vectors(_UNPACKED_WORDS // LANES)

    @macro
    def add_panel(rows: int, source: Rows, panel: Panel, sums: Rows) -> None:
        unpacked = unit_memory()
        for number in range(panel.lines // UNIT_LINES):
            for strip, target in ((panel.left, unpacked), (panel.right, unpacked[LANES:])):
                unit = unit_of(strip, bits, number)
                for word in range(0, (bits + 1) * LANES, CACHE_WORDS):
                    prefetch_stream(unit.planes, STREAM_AHEAD + word)
                _unpack_codes(unit, bits, target)
            block = _Block(unpacked, number, 1, panel)
            for pair in range(rows // 2):
                add_block(2, 2 * pair, block, source, sums)
            if rows % 2:
                add_block(1, rows - 1, block, source, sums)

    return add_panel


def _block_by_block(bits: int) -> Any:
    """Returns a kernel that unpacks a block at a time, and takes the rows past it."""
    add_block = _block_adder(bits, fetches=True)
    block_memory = stack_vectors(_BLOCK_UNITS * _UNPACKED_WORDS // LANES)

    @macro
    def add_panel(rows: int, source: Rows, panel: Panel, sums: Rows) -> None:
        unpacked = block_memory()
        all_units = panel.lines // UNIT_LINES
        whole_rows = rows // _BLOCK_HEIGHT * _BLOCK_HEIGHT
        for first in range(0, all_units, _BLOCK_UNITS):
            block = _Block(unpacked, first, min(_BLOCK_UNITS, all_units - first), panel)
            for index in range(block.units):
                target = unpacked[index * _UNPACKED_WORDS :]
                _unpack_codes(unit_of(panel.left, bits, first + index), bits, target)
                _unpack_codes(unit_of(panel.right, bits, first + index), bits, target[LANES:])
            for row in range(0, whole_rows, _BLOCK_HEIGHT):
                add_block(_BLOCK_HEIGHT, row, block, source, sums)
            for row in range(whole_rows, rows):
                add_block(1, row, block, source, sums)

    return add_panel


def gridded_tile_in_shorts(bits: int) -> Any:
    """Returns the kernel of the tile for codes of so many bits. Its sums are PANEL wide.

    A block keeps the sums in the registers, but few rows are past it before the next has come from memory. So they
    take one unit at a time.
    """
    by_units, by_blocks = _unit_by_unit(bits), _block_by_block(bits)

    def tile(rows: int, source: Rows, panel: Panel, sums: Rows, ahead: Lookahead) -> None:
        clear_sums(rows, sums)
        if rows == 1:  # with a constant number of rows, the codes stay in the registers
            by_units(1, source, panel, sums)
        elif rows == 2:
            by_units(2, source, panel, sums)
        elif rows < _FEWEST_FOR_BLOCKS:
            by_units(rows, source, panel, sums)
        else:
            by_blocks(rows, source, panel, sums)

    return tile
