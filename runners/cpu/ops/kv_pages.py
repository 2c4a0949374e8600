"""How keys and values lie in the cache's blocks, and the operation that writes them.

A block holds BLOCK_SIZE positions of every layer. Within it, each KV head of a layer has two pages of
strips (see tiles/tile.py), in FLOAT32 or INT16:

    keys     lines run along the head, and a column is a position:   scores = queries @ keys
    values   lines run along the positions:                          output = weights @ values

INT16 pages are followed by each position's scale for its key, and then by those for the values. A key is scaled by its
length, as a query is, so that their product fits in int32. A value is scaled by its largest element.
"""

import math
from typing import NamedTuple

import numpy as np

from kobento.runners.base import BLOCK_SIZE
from kobento.runners.batch import TOKENS, Batch
from kobento.runners.cpu.operations import by_row
from kobento.runners.cpu.tiles.tile import FLOAT32, lines_for, word_at
from kobento.runners.native.entry_points import EntryPoint
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Floats, Ints, Rows, row_of
from kobento.runners.native.narrow import set_low_short, store_low_shorts
from kobento.runners.native.simd import (
    LANES,
    ROUNDER,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    magnitude,
    maximum,
    multiply_add,
    splat,
    stack_vectors,
    store,
)

LEVELS = 32760  # a little below int16's limit, which rounding may not pass
TINY = 1e-30  # keeps a scale of zero from being divided by

_vector_memory = stack_vectors(1)


class LayerCache(NamedTuple):
    """One layer's part of every block, with the sizes of its pages."""

    blocks: Rows  # a row for each block, starting at this layer's part of it
    heads: int
    head_size: int
    padded_size: int  # head_size, rounded up to whole panels
    format: int
    tile: EntryPoint  # the format's
    per_word: int  # values in a word
    page_words: int
    head_words: int


@kernel
def pages_at(cache: LayerCache, table: Ints, head: int, position: int) -> Floats:
    """Returns the start of a head's pages, in the block that holds a position."""
    return row_of(cache.blocks, table[position // BLOCK_SIZE])[head * cache.head_words :]


@kernel
def key_column(cache: LayerCache, table: Ints, head: int, position: int) -> Floats:
    """Returns the first word of a position's key. Its next words are LANES apart."""
    return pages_at(cache, table, head, position)[word_at(0, position % BLOCK_SIZE, cache.page_words // BLOCK_SIZE) :]


@kernel
def scales_at(cache: LayerCache, table: Ints, head: int, position: int) -> Floats:
    """Returns the place of the scale of a position's key. Its value's scale is BLOCK_SIZE words on."""
    return pages_at(cache, table, head, position)[2 * cache.page_words + position % BLOCK_SIZE :]


@kernel
def scale_by_length(vector: Floats, size: int) -> float:
    """Returns the scale in which the vector's length is LEVELS."""
    squares = splat(0)
    for i in range(0, size, LANES):
        values = keep_lanes(load(vector, i), 0, size - i, 0)
        squares = multiply_add(values, values, squares)
    return np.float32(math.sqrt(lane_sum(squares) + TINY) / LEVELS)  # type: ignore[return-value]


@kernel
def _scale_by_largest(vector: Floats, size: int) -> float:
    """Returns the scale in which the vector's largest magnitude is LEVELS."""
    largest = splat(TINY)
    poison = splat(0)
    for i in range(0, size, LANES):
        values = keep_lanes(load(vector, i), 0, size - i, 0)
        largest = maximum(magnitude(values), largest)
        poison = multiply_add(values, splat(0), poison)  # NaN for a NaN or Inf, which integers would hide
    return lane_max(largest) / np.float32(LEVELS) + lane_sum(poison)


class StoreKV(NamedTuple):
    """Writes each token's keys and values to its block."""

    keys: Rows
    values: Rows
    cache: LayerCache


@by_row
def store_kv(op: StoreKV, batch: Batch, row: int) -> None:
    """Writes one token's keys and values to its block.

    The positions after a chunk's last will weigh 0, but must not be a stale NaN. So that token also clears their
    values, or in INT16 their values' scales.
    """
    table = batch.tables[batch.table_starts[row] :]
    position = batch.positions[row]
    cache = op.cache
    slot = position % BLOCK_SIZE
    size = cache.head_size
    value_lines = BLOCK_SIZE // cache.per_word
    is_last = row + 1 == batch.counts[TOKENS] or batch.table_starts[row + 1] != batch.table_starts[row]
    for head in range(cache.heads):
        key, value = row_of(op.keys, row)[head * size :], row_of(op.values, row)[head * size :]
        keys = key_column(cache, table, head, position)
        values = pages_at(cache, table, head, position)[cache.page_words :]
        if cache.format == FLOAT32:
            if is_last:
                for line in range(slot + 1, lines_for(slot + 1, 1)):
                    for column in range(0, size, LANES):
                        store(values, word_at(line, column, value_lines), splat(0))
            for i in range(size):
                keys[i * LANES] = key[i]
                values[word_at(slot, i, value_lines)] = value[i]
            continue
        scales = scales_at(cache, table, head, position)
        scales[0] = scale_by_length(key, size)
        scales[BLOCK_SIZE] = _scale_by_largest(value, size)
        if is_last:
            for later in range(1, BLOCK_SIZE - slot):
                scales[BLOCK_SIZE + later] = 0
        _store_key(key, size, scales[0], keys)
        _store_value(value, size, scales[BLOCK_SIZE], values, slot)


@kernel
def _store_key(key: Floats, size: int, scale: float, column: Floats) -> None:
    """Writes a key in INT16 down its column. A query is zero wherever the key's last vector goes past its size."""
    pairs = _vector_memory()
    per_level = splat(np.float32(1) / scale)
    for start in range(0, size, LANES):
        store_low_shorts(pairs, 0, load(key, start) * per_level + splat(ROUNDER))
        for pair in range(LANES // 2):
            column[(start // 2 + pair) * LANES] = pairs[pair]


@kernel
def _store_value(value: Floats, size: int, scale: float, page: Floats, slot: int) -> None:
    """Writes a value in INT16 along its line.

    It is written one short at a time, since another thread may be writing the other position that shares its words.
    """
    levels = _vector_memory()
    per_level = splat(np.float32(1) / scale)
    for start in range(0, size, LANES):
        store(levels, 0, load(value, start) * per_level + splat(ROUNDER))
        line = page[word_at(slot // 2, start, BLOCK_SIZE // 2) :]
        for lane in range(LANES):
            set_low_short(line, 2 * lane + slot % 2, levels[lane])
