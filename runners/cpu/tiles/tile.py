"""The inner loop: a few rows times a panel of PANEL columns, with the sums in registers.

A panel is two strips of LANES columns, a left and a right one, and a strip is a run of lines. A line is a vector:
it has one 32-bit word for each column, and a word holds that column's next 1, 2 or 4 values, by the format.
Lines are taken STEP_LINES at a time, so strips and pages are padded to that.
Each output is a single chain of multiply-adds down the lines, whatever the tile's height.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from kobento.runners.native import narrow, neon
from kobento.runners.native.entry_points import EntryPoint, caller
from kobento.runners.native.instruction_sets import AMD, ARM
from kobento.runners.native.language import kernel, macro
from kobento.runners.native.memory import CACHE_WORDS, Floats, Ints, Rows, ints_at, prefetch_to_l1, prefetch_to_l2
from kobento.runners.native.narrow import add_shorts, add_words, byte_pair_products, short_pair_products, splat_bits
from kobento.runners.native.simd import LANES, TILE_ROWS, Vector, finished, load, splat, store, tile_registers
from kobento.runners.native.target import ARCHITECTURE, DOTS, FEATURES

PANEL = 2 * LANES
STREAMING_ROWS = 2  # up to here, a tile only waits for memory
STREAM_AHEAD = 512  # words; far enough to cover the memory's latency
STEP_LINES = 4
STEP_WORDS = STEP_LINES * LANES  # of each strip
_STEP_CACHE_LINES = STEP_WORDS // CACHE_WORDS

FLOAT32, BFLOAT16, INT8 = 1, 2, 4  # each of these formats is the number of values in a word
FLOAT16, GROUPED = 5, 6  # for weights alone; grouped.py has GROUPED's tile
INT16 = 7  # for keys and values alone


class Panel(NamedTuple):
    """A panel is two strips of weights. They need not be neighbours, and their lines may be spread over pages."""

    left: Floats
    right: Floats
    lines: int
    page_lines: int
    page_stride: int  # page p starts `pages[p] * page_stride` words after `left` and `right`
    pages: Ints


@kernel
def values_in_a_word(format: int) -> int:
    """Returns how many of a column's weights one word stands for. A GROUPED word is counted once it is unpacked."""
    if format == FLOAT16:
        return 2
    return 4 if format == GROUPED else format


@kernel
def has_column_scales(format: int) -> bool:
    """Whether a matrix of this format has a factor for each column."""
    return format != FLOAT32 and format != BFLOAT16


@kernel
def lines_for(values: int, per_word: int) -> int:
    """Returns how many lines hold so many values of a column, rounded up to a multiple of STEP_LINES."""
    return (values + STEP_LINES * per_word - 1) // (STEP_LINES * per_word) * STEP_LINES


@kernel
def word_at(line: int, column: int, lines: int) -> int:
    """Returns the index of a column's word in a line, among strips of `lines` lines that follow each other."""
    return (column // LANES * lines + line) * LANES + column % LANES


@kernel
def one_page(left: Floats, right: Floats, lines: int) -> Panel:
    """Returns a panel whose strips are each in one piece."""
    return Panel(left, right, lines, lines, 0, ints_at(0))


class Lookahead(NamedTuple):
    """A Lookahead says what a tile prefetches.

    Each step fetches the next `words` of the memory from `offset` words after each strip's start.
    """

    offset: int
    words: int


NO_LOOKAHEAD = Lookahead(0, 0)

# multiply(tile, rows, source, panel, target, ahead) writes source @ panel to `target`, for as many of the rows as the
# tile takes at once. The source is encoded for the tile's format, and integer formats give int32 sums.
multiply = caller(None, int, Rows, Panel, Rows, Lookahead)


def _fetcher(prefetch: Any) -> Any:
    """Returns a kernel that prefetches the next `words` of both strips, at most a step's worth."""

    @macro
    def fetch_both(left: Floats, right: Floats, words: int) -> None:
        prefetch(left, 0)
        prefetch(right, 0)
        if words > CACHE_WORDS:  # a loop of constant length is far cheaper
            for i in range(1, _STEP_CACHE_LINES):
                prefetch(left, i * words // _STEP_CACHE_LINES)
                prefetch(right, i * words // _STEP_CACHE_LINES)

    return fetch_both


# A tall tile needs L1 for its inputs. A stream is about a tenth faster through L1 on Ice Lake, and through L2 on Zen 4.
prefetch_stream = prefetch_to_l2 if AMD in FEATURES else prefetch_to_l1
_fetch_panel = _fetcher(prefetch_to_l2)
_fetch_stream = _fetcher(prefetch_stream)


@macro
def fetch(rows: int, left: Floats, right: Floats, words: int) -> None:
    """Prefetches the next `words` of both strips, in the way that suits a tile of so many rows."""
    if rows <= STREAMING_ROWS:
        _fetch_stream(left, right, words)
    else:
        _fetch_panel(left, right, words)


class Arithmetic(NamedTuple):
    """An Arithmetic is how a tile multiplies one format on this CPU."""

    input_words: int  # of a row, for each step
    step: Callable[..., None]  # adds the products of STEP_LINES lines to the sums of `height` rows


def _word_by_word(passes: int, load_weights: Any, accumulate: Any, instruction: str) -> Arithmetic:
    """Returns an arithmetic that adds each line's products straight to the sums.

    Where no instruction takes a whole word, the word is widened in two passes.
    """
    if ARCHITECTURE == ARM:
        return Arithmetic(STEP_LINES * passes, _step_by_lanes(passes, load_weights, accumulate, instruction))

    @macro
    def step(height: int, sums: Any, inputs: Rows, lefts: Floats, rights: Floats) -> None:
        for index in range(STEP_LINES * passes):
            at = index // passes * LANES
            half = index % passes
            left, right = load_weights(lefts, at, half), load_weights(rights, at, half)
            for row in range(height):
                value = splat(inputs.data[row * inputs.stride + index])
                sums[2 * row] = accumulate(value, left, sums[2 * row])
                sums[2 * row + 1] = accumulate(value, right, sums[2 * row + 1])

    return Arithmetic(STEP_LINES * passes, step)


def _step_by_lanes(passes: int, load_weights: Any, accumulate: Any, instruction: str) -> Any:
    """Returns the same step for Arm, whose instructions can multiply by any one lane of a register.

    So a few lines of weights wait in the registers, and one load gives a row's words for all of them.
    """
    splat_input = narrow.input_splatter(instruction)
    held = neon.INSTRUCTIONS[instruction].held_lines

    @macro
    def step(height: int, sums: Any, inputs: Rows, lefts: Floats, rights: Floats) -> None:
        weights = tile_registers()
        for first in range(0, STEP_LINES * passes, held):
            for index in range(held):
                at = (first + index) // passes * LANES
                half = index % passes
                weights[2 * index] = load_weights(lefts, at, half)
                weights[2 * index + 1] = load_weights(rights, at, half)
            for row in range(height):
                left, right = sums[2 * row], sums[2 * row + 1]
                for index in range(held):
                    value = splat_input(inputs.data[row * inputs.stride :], first + index)
                    left = accumulate(value, weights[2 * index], left)
                    right = accumulate(value, weights[2 * index + 1], right)
                sums[2 * row], sums[2 * row + 1] = finished(left), finished(right)

    return step


@macro
def _step_in_shorts(height: int, sums: Any, inputs: Rows, lefts: Floats, rights: Floats) -> None:
    """Sums a step's lines in int16 before it widens them. quantising.py explains why they fit."""
    ones = splat_bits(0x0001_0001)
    for row in range(height):
        words = inputs.data[row * inputs.stride :]
        left = right = splat(words[STEP_LINES])
        for line in range(STEP_LINES):
            value = splat(words[line])
            left = add_shorts(left, byte_pair_products(load(lefts, line * LANES), value))
            right = add_shorts(right, byte_pair_products(load(rights, line * LANES), value))
        sums[2 * row] = add_words(sums[2 * row], short_pair_products(left, ones))
        sums[2 * row + 1] = add_words(sums[2 * row + 1], short_pair_products(right, ones))


@kernel
def _load_bytes(words: Floats, index: int, _: int) -> Vector:
    """Loads a line of unsigned weights, as the dot instruction takes them."""
    line = load(words, index)
    return narrow.flip_top_bits(line) if narrow.SIGNED_WEIGHTS else line


@kernel
def _load_whole(words: Floats, index: int, _: int) -> Vector:
    return load(words, index)


_ARITHMETIC = {
    FLOAT32: _word_by_word(1, _load_whole, narrow.float32_dot, DOTS.float32),
    BFLOAT16: _word_by_word(2, narrow.load_bfloat16, narrow.float32_dot, DOTS.float32),
    FLOAT16: _word_by_word(2, narrow.load_float16, narrow.float32_dot, DOTS.float32),
    INT16: _word_by_word(1, _load_whole, narrow.int16_dot, DOTS.int16),
    INT8: Arithmetic(STEP_LINES + 1, _step_in_shorts),
}
if narrow.HAS_BFLOAT16_DOT:
    _ARITHMETIC[BFLOAT16] = _word_by_word(1, _load_whole, narrow.bfloat16_dot, DOTS.bfloat16)
if narrow.HAS_INT8_DOT:
    _ARITHMETIC[INT8] = _word_by_word(1, _load_bytes, narrow.int8_dot, DOTS.int8)


def arithmetic_of(format: int) -> Arithmetic:
    return _ARITHMETIC[format]


def tile_for(format: int) -> EntryPoint:
    """Returns the tile that takes up to TILE_ROWS rows of this format."""
    return EntryPoint(vector_tile, format)


def vector_tile(format: int, most_rows: int = TILE_ROWS) -> Any:
    """Returns the kernel of a format's tile."""
    input_words, step = _ARITHMETIC[format]

    @macro
    def tile(height: int, source: Rows, panel: Panel, target: Rows, ahead: Lookahead) -> None:
        sums = tile_registers()
        inputs = source.data
        upcoming = ahead.offset
        page = 0
        done = 0
        for index in range(2 * height):
            sums[index] = splat(0)
        while done < panel.lines:
            start = panel.pages[page] * panel.page_stride if panel.page_stride else 0
            lefts, rights = panel.left[start:], panel.right[start:]
            for _ in range(min(panel.page_lines, panel.lines - done) // STEP_LINES):
                fetch(height, panel.left[upcoming:], panel.right[upcoming:], ahead.words)
                step(height, sums, Rows(inputs, source.stride), lefts, rights)
                lefts, rights = lefts[STEP_WORDS:], rights[STEP_WORDS:]
                inputs = inputs[input_words:]
                upcoming = upcoming + ahead.words
            page = page + 1
            done = done + panel.page_lines
        for index in range(2 * height):
            store(target.data, index // 2 * target.stride + index % 2 * LANES, sums[index])

    return by_height(tile, most_rows)


def by_height(tile: Any, height: int) -> Any:
    """Returns a kernel that runs a copy of `tile` for the number of rows, or for `height` if there are more.

    The height must be a constant for the sums to stay in registers, so each height has a copy of its own.
    """
    shorter = by_height(tile, height - 1) if height > 1 else None

    @macro
    def chosen(rows: int, source: Rows, panel: Panel, target: Rows, ahead: Lookahead) -> None:
        if shorter is not None and rows < height:
            shorter(rows, source, panel, target, ahead)
        else:
            tile(height, source, panel, target, ahead)

    return chosen
