"""The tile for a GGUF file's own types, whose weights are coded in groups.

A strip is a run of units, and a unit has the next UNIT values of each of its columns:

    `bits` lines      their codes, cut into planes of 4, 2 or 1 bits, the lowest first
    factors           for each group, LANES steps and then any LANES minimums, as integers of 1 or 2 bytes

Unpacked, the codes are 8 lines of bytes, as INT8's are. Each byte of a plane holds a field of several such lines.
A row of inputs has UNIT_INPUTS words for each unit: its signed bytes, their scale, the sum of the values that they
stand for, and the sums of their two halves.

Unpacking costs as much as multiplying a row. So this tile keeps a group's codes in the registers, and takes its rows
past them. Each output is still a single chain of sums down the groups.
"""

from typing import Any, NamedTuple

import numpy as np

from kobento.runners.batch import Batch
from kobento.runners.cpu.operations import by_row
from kobento.runners.cpu.tiles.amx_tile import int8_amx_tile
from kobento.runners.cpu.tiles.tile import (
    NO_LOOKAHEAD,
    PANEL,
    STREAM_AHEAD,
    Lookahead,
    Panel,
    one_page,
    prefetch_stream,
)
from kobento.runners.native.amx import BLOCK, HAS_AMX
from kobento.runners.native.instruction_sets import ARM
from kobento.runners.native.language import kernel, macro
from kobento.runners.native.memory import CACHE_WORDS, Floats, Rows, corner, row_of
from kobento.runners.native.narrow import (
    HAS_INT8_DOT,
    SIGNED_WEIGHTS,
    add_shorts,
    add_words,
    byte_fields,
    byte_of_words,
    byte_pair_products,
    flip_top_bits,
    input_splatter,
    int8_dot,
    int32_to_float,
    load_int8,
    load_int16,
    short_pair_products,
    splat_bits,
    store_low_bytes,
)
from kobento.runners.native.simd import (
    LANES,
    ROUNDER,
    Vector,
    lane_max,
    lane_sum,
    load,
    magnitude,
    maximum,
    multiply_add,
    splat,
    store,
    tile_memory,
    tile_registers,
)
from kobento.runners.native.target import ARCHITECTURE, DOTS, VECTORS
from kobento.runners.weights.groups import Coding

UNIT = 32  # values
# Each dot instruction waits for its row's last, so rows take turns. Arm holds the rows' inputs in registers too.
_ROWS_TOGETHER = (2 if ARCHITECTURE == ARM else 4) if HAS_INT8_DOT else 1
UNIT_LINES = UNIT // 4
UNIT_INPUTS = UNIT_LINES + 4  # words
_LEVELS = 127
_FEWEST_FOR_AMX = 12  # rows
_STRIPS = 2 if VECTORS.registers == 32 else 1  # how many strips' codes fit in the registers together
_splat_bytes = input_splatter(DOTS.int8)


@kernel
def unit_words(coding: Coding) -> int:
    """Returns how many words one unit of a strip takes: its codes, and then its factors."""
    return coding.bits * LANES + UNIT // coding.group * (1 + coding.affine) * coding.factor_bytes * LANES // 4


@macro
def codes_of_line(unit: Floats, line: int, lowest: int, stop: int) -> Vector:
    """Returns bits `lowest` to `stop` of a line's codes. A plane's first line is the number of its lowest bit."""
    codes = splat(0)
    done = lowest
    for width in (4, 4, 2, 1):
        if done + width <= stop:
            packed = load(unit, (done + line * width // 8) * LANES)
            codes = add_words(codes, byte_fields(packed, line * width % 8, width, done - lowest))
            done = done + width
    return codes


@macro
def _step_and_minimum(unit: Floats, coding: Coding, number: int) -> tuple[Vector, Vector]:
    """Returns the steps and the minimums of a unit's first or second group."""
    factors = unit[coding.bits * LANES :]
    at = number * (1 + coding.affine) * LANES
    step = load_int8(factors, at) if coding.factor_bytes == 1 else load_int16(factors, at)
    minimum = step * splat(1 << (coding.bits - 1))
    if coding.affine:
        minimum = load_int8(factors, at + LANES) if coding.factor_bytes == 1 else load_int16(factors, at + LANES)
    return step, minimum


class _Group(NamedTuple):
    """One pass's bits of a group, unpacked into the registers."""

    codes: Any  # [strip, line]
    factors: Any  # [strip, 2]: the step, and the negated minimum
    number: int  # in its unit
    lowest: int  # of the bits
    amx_dots: Floats  # [row, PANEL], if AMX has multiplied it


def _tile(coding: Coding, on_amx: bool) -> Any:
    """Returns the kernel of a coding's tile, which multiplies with vectors or with AMX."""
    bits = coding.bits
    group = coding.group
    size = unit_words(coding)
    lines = group // 4
    # Without a dot instruction, products are summed in int16, and a byte's would overflow. It is then two passes.
    pass_bits = 4 if bits == 8 and not HAS_INT8_DOT else bits
    largest_pair = 2 * _LEVELS * (2**pass_bits - 1)  # the most that one line adds to such a sum
    lines_that_fit = min(lines, 2**15 // largest_pair)
    run = 1 << max(0, lines_that_fit.bit_length() - 1)  # lines in one such sum: a power of two

    # A dot instruction that takes signed weights gets 8-bit codes 128 lower. Shorter ones are the same either way.
    flipped = bits == 8 and SIGNED_WEIGHTS

    @macro
    def add_dots(height: int, codes: Any, inputs: Rows, dots: Any) -> None:
        """Adds the products of one group's codes with each row's inputs to the [row, strip] dots."""
        if HAS_INT8_DOT:
            for line in range(lines):
                for row in range(height):
                    value = _splat_bytes(row_of(inputs, row), line)
                    for strip in range(_STRIPS):
                        weights = codes[strip * lines + line]
                        dots[row * _STRIPS + strip] = int8_dot(value, weights, dots[row * _STRIPS + strip])
        else:
            for index in range(height * _STRIPS):
                values, at = row_of(inputs, index // _STRIPS), index % _STRIPS * lines
                for first in range(lines // run):
                    shorts = splat(0)
                    for line in range(first * run, (first + 1) * run):
                        shorts = add_shorts(shorts, byte_pair_products(codes[at + line], splat(values[line])))
                    dots[index] = add_words(dots[index], short_pair_products(shorts, splat_bits(0x0001_0001)))

    @macro
    def add_rows(height: int, first: int, unpacked: _Group, inputs: Rows, sums: Rows) -> None:
        """Adds the products of a group with `height` rows, from `first` on, to their sums."""
        dots = tile_registers()
        for index in range(height * _STRIPS):
            dots[index] = load(unpacked.amx_dots, first * PANEL + index * LANES) if on_amx else splat(0)
        if not on_amx:
            add_dots(height, unpacked.codes, corner(inputs, first, unpacked.number * lines), dots)
        for row in range(height):
            values, totals = row_of(inputs, first + row), sums.data[(first + row) * PANEL :]
            scale = splat(values[UNIT_LINES])
            total = splat(values[UNIT_LINES + (1 if group == UNIT else 2 + unpacked.number)])
            for strip in range(_STRIPS):
                before = load(totals, strip * LANES)
                if unpacked.lowest == 0:
                    before = multiply_add(total, unpacked.factors[2 * strip + 1], before)
                products = int32_to_float(dots[row * _STRIPS + strip])
                store(totals, strip * LANES, multiply_add(products, unpacked.factors[2 * strip] * scale, before))

    @macro
    def add_group(
        left: Floats, right: Floats, number: int, lowest: int, rows: int, inputs: Rows, sums: Rows, block: Floats
    ) -> None:
        """Unpacks one pass's bits of one group's codes, and adds their products with every row to the sums."""
        codes = tile_registers()
        factors = tile_registers()
        dots = tile_memory()
        for strip in range(_STRIPS):
            unit = right if strip else left
            step, minimum = _step_and_minimum(unit, coding, number)
            factors[2 * strip] = step * splat(1 << lowest)
            factors[2 * strip + 1] = (step * splat(128) if flipped else splat(0)) - minimum
            for line in range(lines):
                unsigned = codes_of_line(unit, number * lines + line, lowest, lowest + pass_bits)
                codes[strip * lines + line] = flip_top_bits(unsigned) if flipped else unsigned
        if on_amx:
            for index in range(2 * lines):
                store(block, (index // lines * BLOCK + index % lines) * LANES, codes[index])
            panel = one_page(block, block[BLOCK * LANES :], BLOCK)
            int8_amx_tile(rows, corner(inputs, 0, number * lines), panel, Rows(dots, PANEL), NO_LOOKAHEAD)
        unpacked = _Group(codes, factors, number, lowest, dots)
        for first in range(rows // _ROWS_TOGETHER):
            add_rows(_ROWS_TOGETHER, first * _ROWS_TOGETHER, unpacked, inputs, sums)
        for row in range(rows // _ROWS_TOGETHER * _ROWS_TOGETHER, rows):
            add_rows(1, row, unpacked, inputs, sums)

    @kernel
    def tile(rows: int, source: Rows, panel: Panel, sums: Rows, ahead: Lookahead) -> None:
        block = tile_memory()  # for AMX: a group's lines of each strip, and then zeros
        if on_amx:
            for index in range(2 * BLOCK):
                store(block, index * LANES, splat(0))
        for index in range(2 * rows):
            store(sums.data, index * LANES, splat(0))
        for index in range(panel.lines // UNIT_LINES):
            inputs = Rows(source.data[index * UNIT_INPUTS :], source.stride)
            left, right = panel.left[index * size :], panel.right[index * size :]
            for word in range(0, (bits + 1) * LANES + CACHE_WORDS // 2, CACHE_WORDS):
                prefetch_stream(left, STREAM_AHEAD + word)
                prefetch_stream(right, STREAM_AHEAD + word)
            for strip in range(2 // _STRIPS):
                unit = right if strip else left
                own = Rows(sums.data[strip * LANES :], sums.stride)
                add_group(unit, right, 0, 0, rows, inputs, own, block)
                if group < UNIT:
                    add_group(unit, right, 1, 0, rows, inputs, own, block)
                if pass_bits < bits:
                    add_group(unit, right, 0, pass_bits, rows, inputs, own, block)

    return tile


def grouped_tile(coding: Coding) -> Any:
    """Returns the kernel of a coding's tile. Its sums are PANEL wide, and lack their columns' units.

    It takes many rows to AMX where it can. AMX finds the same integer sums, so the choice changes no result.
    """
    short = _tile(coding, on_amx=False)
    if not HAS_AMX or coding.group < UNIT:
        return short
    tall = _tile(coding, on_amx=True)

    def by_height(rows: int, source: Rows, panel: Panel, sums: Rows, ahead: Lookahead) -> None:
        if rows < _FEWEST_FOR_AMX:
            short(rows, source, panel, sums, ahead)
        else:
            tall(rows, source, panel, sums, ahead)

    return by_height


@kernel
def grouped_line(coding: Coding, strip: Floats, line: int, byte: int) -> Vector:
    """Returns value 4 * line + byte of each column, in the column's unit."""
    unit = strip[line // UNIT_LINES * unit_words(coding) :]
    step, minimum = _step_and_minimum(unit, coding, line % UNIT_LINES * 4 // coding.group)
    codes = byte_of_words(codes_of_line(unit, line % UNIT_LINES, 0, coding.bits), byte)
    return codes * step - minimum


class QuantiseGroups(NamedTuple):
    """Encodes rows of inputs for the grouped tile, with a scale for each UNIT of values."""

    source: Rows  # which may be the target
    target: Rows
    width: int  # a multiple of UNIT


@by_row
def quantise_groups(op: QuantiseGroups, batch: Batch, row: int) -> None:
    for index in range(op.width // UNIT):
        values = row_of(op.source, row)[index * UNIT :]
        target = row_of(op.target, row)[index * UNIT_INPUTS :]
        largest = splat(1e-30)
        poison = first = second = splat(0)
        for i in range(0, UNIT, LANES):
            largest = maximum(magnitude(load(values, i)), largest)
            poison = multiply_add(load(values, i), splat(0), poison)  # NaN for a NaN or Inf, which integers would hide
        scale = lane_max(largest) * np.float32(1 / _LEVELS)
        for i in range(0, UNIT, LANES):
            rounded = multiply_add(load(values, i), splat(np.float32(1) / scale), splat(ROUNDER))
            store_low_bytes(target, i, rounded)
            if i < UNIT // 2:
                first += rounded - splat(ROUNDER)
            else:
                second += rounded - splat(ROUNDER)
        low, high = lane_sum(first + poison) * scale, lane_sum(second) * scale
        target[UNIT_LINES] = scale
        target[UNIT_LINES + 1] = low + high
        target[UNIT_LINES + 2] = low
        target[UNIT_LINES + 3] = high
