"""The layers that keep a state of fixed size for each sequence: convolutions, and the gated delta rule.

A state is cut into pieces, which lie in blocks of the KV cache. A task takes one piece through one chunk, a token at a
time, and the piece stays float32. So the results are the same bits wherever a prompt is split.
"""

import math
from typing import NamedTuple

import numpy as np

from kobento.runners.batch import CHUNKS, Batch
from kobento.runners.cpu.operations import in_tasks
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import CACHE_WORDS, Floats, Ints, Rows, prefetch_to_l2, row_of
from kobento.runners.native.simd import LANES, Vector, keep_lanes, lane_sum, load, multiply_add, splat, store

CHANNELS = 512  # of a convolution, in one piece
STRIP = 4 * LANES  # columns of a head's matrix that go through a chunk together; they fit in L1
_EPSILON = 1e-6  # added to a query's or key's squared length

# `_write_factors` leaves these for each token. A key's or a query's scale is what normalises it.
FACTORS = 5
_DECAY = 0  # of the matrix
_STRENGTH = 1  # of the write, times the key's scale
_KEY_READ = 2  # the decay times the key's scale
_QUERY_READ = 3  # the decay times the query's scale
_OVERLAP = 4  # the scaled query's product with the unscaled key


class State(NamedTuple):
    """A State says where the pieces of one convolution's or one delta rule's state lie in a sequence's blocks."""

    blocks: Rows
    places: Ints  # [piece, 2]: which of a sequence's state blocks it is in, and its first word there
    pieces: int
    piece_words: int


@kernel
def _piece(state: State, batch: Batch, first_row: int, piece: int) -> Floats:
    """Returns the words of one piece of a sequence's state. At the sequence's start, it zeroes them first."""
    block = batch.tables[batch.table_starts[first_row] - 1 - state.places[2 * piece]]
    words = row_of(state.blocks, block)[state.places[2 * piece + 1] :]
    if batch.positions[first_row] == 0:
        for i in range(0, state.piece_words, LANES):
            store(words, i, splat(0))
    return words


class Convolve(NamedTuple):
    """Convolves each channel with its own taps, over a token and those before it."""

    source: Rows
    target: Rows
    channels: int
    taps: int
    weights: Rows  # a row for each tap, and then the bias
    state: State  # a piece is [taps - 1, CHANNELS]: the latest inputs, oldest first


def count_convolve_tasks(op: Convolve, batch: Batch, rows: int) -> int:
    return batch.counts[CHUNKS] * op.state.pieces


@in_tasks(count_convolve_tasks)
def convolve(op: Convolve, batch: Batch, rows: int, task: int, thread: int) -> None:
    """Takes one piece's channels through one chunk, and keeps their latest inputs for the next."""
    chunk, piece = divmod(task, op.state.pieces)
    first = batch.chunks[chunk]
    count = batch.chunks[chunk + 1] - first
    start = piece * CHANNELS
    width = min(CHANNELS, op.channels - start)
    kept = op.taps - 1
    history = Rows(_piece(op.state, batch, first, piece), CHANNELS)
    source = Rows(row_of(op.source, first)[start:], op.source.stride)
    for token in range(count):
        target = row_of(op.target, first + token)[start:]
        sums = row_of(op.weights, op.taps)[start:]
        for tap in range(op.taps):
            inputs = row_of(history, token + tap) if token + tap < kept else row_of(source, token + tap - kept)
            weights = row_of(op.weights, tap)[start:]
            for i in range(0, width, LANES):
                store(target, i, multiply_add(load(inputs, i), load(weights, i), load(sums, i)))
            sums = target
    for age in range(kept):
        inputs = row_of(history, count + age) if count + age < kept else row_of(source, count + age - kept)
        for i in range(0, width, LANES):
            store(row_of(history, age), i, load(inputs, i))


class DeltaRule(NamedTuple):
    """Applies the gated delta rule: each token decays a head's matrix, writes its value there, and reads it."""

    qkv: Rows
    decays_and_strengths: Rows
    target: Rows
    key_heads: int
    key_size: int
    value_size: int
    rates: Floats  # [head]
    decay_bias: Floats
    state: State  # a piece is a value head's matrix, as [strip, key_size, STRIP]
    scratch: Rows  # for each thread, STRIP words and then FACTORS for each token


def count_delta_rule_tasks(op: DeltaRule, batch: Batch, rows: int) -> int:
    return batch.counts[CHUNKS] * op.state.pieces


@in_tasks(count_delta_rule_tasks)
def delta_rule(op: DeltaRule, batch: Batch, rows: int, task: int, thread: int) -> None:
    """Takes one value head's matrix through one chunk.

    A column of the matrix never meets another, so each strip can go through all the tokens before the next.
    """
    chunk, head = divmod(task, op.state.pieces)
    first = batch.chunks[chunk]
    count = batch.chunks[chunk + 1] - first
    matrix = _piece(op.state, batch, first, head)
    query = head // (op.state.pieces // op.key_heads) * op.key_size
    key = query + op.key_heads * op.key_size
    value = 2 * op.key_heads * op.key_size + head * op.value_size
    results = row_of(op.scratch, thread)
    factors = Rows(results[STRIP:], FACTORS)
    for token in range(count):
        qkv = row_of(op.qkv, first + token)
        _write_factors(
            op, qkv[query:], qkv[key:], row_of(op.decays_and_strengths, first + token), head, row_of(factors, token)
        )
    for column in range(0, op.value_size, STRIP):
        strip = matrix[column * op.key_size :]
        for token in range(count):
            qkv = row_of(op.qkv, first + token)
            _advance(
                strip,
                op.key_size,
                qkv[query:],
                qkv[key:],
                qkv[value + column :],
                row_of(factors, token),
                results,
                token == 0,
            )
            target = row_of(op.target, first + token)[head * op.value_size + column :]
            for i in range(min(STRIP, op.value_size - column)):  # the next head's columns are another task's
                target[i] = results[i]


@kernel
def _write_factors(op: DeltaRule, query: Floats, key: Floats, gates: Floats, head: int, factors: Floats) -> None:
    """Computes one token's FACTORS, which are the same for every strip of a head."""
    query_scale = 1 / math.sqrt((_dot(query, query, op.key_size) + _EPSILON) * op.key_size)
    key_scale = 1 / math.sqrt(_dot(key, key, op.key_size) + _EPSILON)
    step = gates[head] + op.decay_bias[head]
    softplus = max(step, np.float32(0)) + math.log1p(math.exp(-abs(step)))
    factors[_DECAY] = math.exp(-op.rates[head] * softplus)
    factors[_STRENGTH] = key_scale / (1 + math.exp(-gates[op.state.pieces + head]))
    factors[_KEY_READ] = factors[_DECAY] * key_scale
    factors[_QUERY_READ] = factors[_DECAY] * query_scale
    factors[_OVERLAP] = _dot(query, key, op.key_size) * query_scale


@kernel
def _dot(a: Floats, b: Floats, size: int) -> float:
    total = splat(0)
    for i in range(0, size, LANES):
        total += keep_lanes(load(a, i) * load(b, i), 0, size - i, 0)
    return lane_sum(total)


@kernel
def _advance(
    strip: Floats, size: int, query: Floats, key: Floats, values: Floats, factors: Floats, results: Floats, fetch: bool
) -> None:
    """Takes one strip through one token, and leaves the token's outputs in `results`.

    One pass reads the old matrix with both the key and the query, and a second one writes the new matrix.
    """
    # What the key (k) and the query (q) read from each of the strip's four vectors of columns.
    k0 = k1 = k2 = k3 = q0 = q1 = q2 = q3 = splat(0)
    for i in range(size):
        k, q = splat(key[i]), splat(query[i])
        a, b, c, d = _load_four(strip[i * STRIP :])
        k0, k1, k2, k3 = multiply_add(k, a, k0), multiply_add(k, b, k1), multiply_add(k, c, k2), multiply_add(k, d, k3)
        q0, q1, q2, q3 = multiply_add(q, a, q0), multiply_add(q, b, q1), multiply_add(q, c, q2), multiply_add(q, d, q3)
    # From here on, k0 to k3 are what the key writes.
    k0 = _correction(values, factors, results, 0, k0, q0)
    k1 = _correction(values, factors, results, LANES, k1, q1)
    k2 = _correction(values, factors, results, 2 * LANES, k2, q2)
    k3 = _correction(values, factors, results, 3 * LANES, k3, q3)
    decay = splat(factors[_DECAY])
    for i in range(size):
        row = strip[i * STRIP :]
        if fetch:  # the next strip
            for line in range(0, STRIP, CACHE_WORDS):
                prefetch_to_l2(row, size * STRIP + line)
        k = splat(key[i])
        a, b, c, d = _load_four(row)
        store(row, 0, multiply_add(k, k0, a * decay))
        store(row, LANES, multiply_add(k, k1, b * decay))
        store(row, 2 * LANES, multiply_add(k, k2, c * decay))
        store(row, 3 * LANES, multiply_add(k, k3, d * decay))


@kernel
def _load_four(row: Floats) -> tuple[Vector, Vector, Vector, Vector]:
    return load(row, 0), load(row, LANES), load(row, 2 * LANES), load(row, 3 * LANES)


@kernel
def _correction(values: Floats, factors: Floats, results: Floats, at: int, by_key: Vector, by_query: Vector) -> Vector:
    """Returns what the unscaled key writes to these columns.

    It also leaves in `results` what the query will read from them after that.
    """
    correction = (load(values, at) - by_key * splat(factors[_KEY_READ])) * splat(factors[_STRENGTH])
    store(results, at, multiply_add(correction, splat(factors[_OVERLAP]), by_query * splat(factors[_QUERY_READ])))
    return correction


class Record(NamedTuple):
    """Keeps the rows of the chunks that have guesses. drafting/states.py says what for."""

    source: Rows
    target: Rows  # of the same stride, with `lane_rows` for each lane
    spans: Ints  # [lane, 2]: the first row of its chunk, and how many it has; the lanes in use come first
    lanes: int
    lane_rows: int


def count_record_tasks(op: Record, batch: Batch, rows: int) -> int:
    return 1 if op.spans[1] else 0


@in_tasks(count_record_tasks)
def record(op: Record, batch: Batch, rows: int, task: int, thread: int) -> None:
    for lane in range(op.lanes):
        source = row_of(op.source, op.spans[2 * lane])
        target = row_of(op.target, lane * op.lane_rows)
        for i in range(0, op.spans[2 * lane + 1] * op.source.stride, LANES):
            store(target, i, load(source, i))
