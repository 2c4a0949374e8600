"""The tile for int4 on a CPU without a dot instruction. gridded.py describes the weights.

It multiplies the codes as they are, and sums a unit's products in shorts. Then it applies the unit's grid:

    inputs . levels = step * (inputs . codes) + lowest * sum(inputs)

The last term has a pass of its own, in which one instruction serves two units. Each input is loaded once for both
strips.
"""

from typing import Any, NamedTuple

from kobento.runners.cpu.tiles.gridded import (
    INPUT_WORDS,
    UNIT_STEPS,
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
from kobento.runners.native.narrow import add_shorts, add_words, byte_pair_products, paired_shorts, short_pair_products
from kobento.runners.native.simd import LANES, finished, load, splat, stack_vectors, store, tile_registers

# An unpacked unit has a line of both strips for each line of codes, and then one for the grids' steps.
_UNPACKED_WORDS = (UNIT_LINES + 1) * PANEL
_BLOCK_UNITS = 16  # so many fit in L1 beside the inputs of 16 rows
_BLOCK_HEIGHT = 4  # rows that pass over a block together
_FETCHING_PASSES = 4  # so many passes over a block prefetch the whole of the next
_FEWEST_FOR_BLOCKS = _FETCHING_PASSES * _BLOCK_HEIGHT  # rows

_unit_memory = stack_vectors(_UNPACKED_WORDS // LANES)
_block_memory = stack_vectors(_BLOCK_UNITS * _UNPACKED_WORDS // LANES)
_pair_lowest_memory = stack_vectors(2 * PANEL // LANES)
_block_lowest_memory = stack_vectors(_BLOCK_UNITS * PANEL // LANES)


class _Block(NamedTuple):
    """A run of a panel's units. There is an even number of them."""

    panel: Panel
    first: int  # the number of its first unit
    units: int
    lowest: Rows  # [unit, column], which unpacking fills in


@macro
def _unpack(block: _Block, bits: int, index: int, target: Floats, streams: bool) -> None:
    """Writes one of a block's units to the target, and notes its lowest levels. A stream prefetches a later unit."""
    for strip, column in ((block.panel.left, 0), (block.panel.right, LANES)):
        unit = unit_of(strip, bits, block.first + index)
        if streams:
            for word in range(0, (bits + 1) * LANES, CACHE_WORDS):
                prefetch_stream(unit.planes, STREAM_AHEAD + word)
        for line in range(UNIT_LINES):
            store(target, line * PANEL + column, codes_of_line(unit.planes, line, 0, bits))
        store(target, UNIT_LINES * PANEL + column, unit.step)
        store(row_of(block.lowest, index), column, unit.lowest)


@macro
def _add_unit(height: int, bits: int, unit: Floats, number: int, source: Rows, target: Rows) -> None:
    """Adds the first term to the target, for `height` rows and an unpacked unit that has this number.

    A step adds to each short the products of 8 codes with 8 inputs, whose length is at most 181 (see quantising.py).
    That is below 2^(9 + bits), so a short holds a whole unit's products, or a step's if the codes have 6 bits.
    Left to order these instructions, LLVM would run out of registers.
    """
    run = UNIT_LINES if bits <= 5 else STEP_LINES
    inputs = corner(source, 0, number * UNIT_STEPS * INPUT_WORDS)
    shorts = tile_registers()  # [row, strip], as the sums are
    for first in range(0, UNIT_LINES, run):
        for index in range(2 * height):
            shorts[index] = splat(0)
        for line in range(first, first + run):
            left_codes, right_codes = load(unit, line * PANEL), load(unit, line * PANEL + LANES)
            for row in range(height):
                value = splat(row_of(inputs, row)[line // STEP_LINES * INPUT_WORDS + line % STEP_LINES])
                left = finished(byte_pair_products(left_codes, value))
                right = finished(byte_pair_products(right_codes, value))
                shorts[2 * row] = finished(add_shorts(shorts[2 * row], left))
                shorts[2 * row + 1] = finished(add_shorts(shorts[2 * row + 1], right))
        left_steps, right_steps = load(unit, UNIT_LINES * PANEL), load(unit, UNIT_LINES * PANEL + LANES)
        for index in range(2 * height):
            products = short_pair_products(shorts[index], right_steps if index % 2 else left_steps)
            store(target.data, index * LANES, finished(add_words(load(target.data, index * LANES), products)))


@macro
def _add_lowest(height: int, block: _Block, source: Rows, target: Rows) -> None:
    """Adds the last term to the target, for `height` rows and a block whose units have all been unpacked."""
    sums = tile_registers()
    load_sums(height, sums, target)
    unit_sums = unit_sums_of(source.data, block.panel.lines * INT8)[block.first // 2 :]
    for pair in range(block.units // 2):
        even, odd = row_of(block.lowest, 2 * pair), row_of(block.lowest, 2 * pair + 1)
        for index in range(2 * height):
            lowest = paired_shorts(load(even, index % 2 * LANES), load(odd, index % 2 * LANES))
            both_sums = splat(unit_sums[index // 2 * source.stride + pair])
            sums[index] = add_words(sums[index], short_pair_products(both_sums, lowest))
    store_sums(height, sums, target)


@macro
def _unit_by_unit(rows: int, bits: int, source: Rows, panel: Panel, target: Rows) -> None:
    """Adds the products to the target. It unpacks one unit at a time, and takes the rows past it two by two."""
    unit, lowest = _unit_memory(), Rows(_pair_lowest_memory(), PANEL)
    for pair in range(panel.lines // (2 * UNIT_LINES)):
        block = _Block(panel, 2 * pair, 2, lowest)
        for index in range(2):
            _unpack(block, bits, index, unit, streams=True)
            for row in range(0, rows - 1, 2):
                _add_unit(2, bits, unit, block.first + index, corner(source, row, 0), corner(target, row, 0))
            if rows % 2:
                _add_unit(1, bits, unit, block.first + index, corner(source, rows - 1, 0), corner(target, rows - 1, 0))
        for row in range(rows):
            _add_lowest(1, block, corner(source, row, 0), corner(target, row, 0))


@macro
def _block_by_block(rows: int, bits: int, source: Rows, panel: Panel, target: Rows) -> None:
    """Adds the products to the target. It unpacks a block at a time, and prefetches the next beside its products."""
    units, lowest = Rows(_block_memory(), _UNPACKED_WORDS), Rows(_block_lowest_memory(), PANEL)
    all_units = panel.lines // UNIT_LINES
    share = gridded_words(bits, _BLOCK_UNITS) // (_BLOCK_UNITS * _FETCHING_PASSES) + 1  # of each unit in each pass
    passes = rows // _BLOCK_HEIGHT
    for first in range(0, all_units, _BLOCK_UNITS):
        block = _Block(panel, first, min(_BLOCK_UNITS, all_units - first), lowest)
        for index in range(block.units):
            _unpack(block, bits, index, row_of(units, index), streams=False)
        for number in range(passes):
            inputs, sums = corner(source, number * _BLOCK_HEIGHT, 0), corner(target, number * _BLOCK_HEIGHT, 0)
            upcoming = gridded_words(bits, first + _BLOCK_UNITS) + number % _FETCHING_PASSES * block.units * share
            for index in range(block.units):
                prefetch_to_l2(panel.left, upcoming + index * share)
                prefetch_to_l2(panel.right, upcoming + index * share)
                _add_unit(_BLOCK_HEIGHT, bits, row_of(units, index), first + index, inputs, sums)
            _add_lowest(_BLOCK_HEIGHT, block, inputs, sums)
        for row in range(passes * _BLOCK_HEIGHT, rows):
            inputs, sums = corner(source, row, 0), corner(target, row, 0)
            for index in range(block.units):
                _add_unit(1, bits, row_of(units, index), first + index, inputs, sums)
            _add_lowest(1, block, inputs, sums)


def gridded_tile_in_shorts(bits: int) -> Any:
    """Returns the kernel of the tile for codes of so many bits. Its sums are PANEL wide.

    Blocks are faster for many rows. Few would be past one before the next had come from memory.
    """

    def tile(rows: int, source: Rows, panel: Panel, sums: Rows, ahead: Lookahead) -> None:
        clear_sums(rows, sums)
        target = Rows(sums.data, PANEL)  # whose stride is a constant
        if rows == 1:  # with a constant number of rows, the codes stay in the registers
            _unit_by_unit(1, bits, source, panel, target)
        elif rows == 2:
            _unit_by_unit(2, bits, source, panel, target)
        elif rows < _FEWEST_FOR_BLOCKS:
            _unit_by_unit(rows, bits, source, panel, target)
        else:
            _block_by_block(rows, bits, source, panel, target)

    return tile
