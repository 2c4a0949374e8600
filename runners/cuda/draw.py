"""Draws the tokens that native/draw.py would, for all rows in two launches, without sorting the vocabulary.

The first kernel finds the highest logit of each segment of the vocabulary. With top-k or top-p, few segments can hold
a token that is kept, and the second kernel reads only those. Each filter is a threshold on the weights, which it finds
by bisecting their bits: for positive floats, those are in the same order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kobento.runners.native.draw import COLDEST, NOT_FINITE


class Draw(NamedTuple):
    """A row's settings, which reach the kernels as float32."""

    size: int  # of its vocabulary
    temperature: float  # with 0 and a chance of 0, it takes the first of the best
    top_k: int  # 0 turns it off
    top_p: float
    min_p: float
    chance: float


_SETTINGS, _COLDEST, _NOT_FINITE = map(tl.constexpr, (len(Draw._fields), COLDEST, NOT_FINITE))
_SEGMENT, _TILE = tl.constexpr(64), tl.constexpr(64)  # tokens in a segment, and segments that are read together
_LIGHTEST, _ABOVE_ONE = tl.constexpr(0x0200_0000), tl.constexpr(0x3F80_0001)  # the bits of 1e-37, and of 1 and a bit


@triton.jit
def _survey(logits, settings, highs, masses, stride, SEGMENTS: tl.constexpr):
    """A segment's mass is the sum of its weights, if its own best weighed 1. A NaN counts as infinite."""
    row = tl.program_id(0)
    size, temperature = tl.load(settings + row * _SETTINGS).to(tl.int32), tl.load(settings + row * _SETTINGS + 1)
    segment = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    token = segment[:, None] * _SEGMENT + tl.arange(0, _SEGMENT)[None, :]
    x = tl.load(logits + row * stride + token, mask=token < size, other=float("-inf"))
    high = tl.max(tl.where(x == x, x, float("inf")), 1)
    tl.store(highs + row * SEGMENTS + segment, high)
    tl.store(masses + row * SEGMENTS + segment, tl.sum(_weights(x, high[:, None], temperature), 1))


@triton.jit
def _weights(x, best, temperature):
    return tl.exp(tl.where(x == best, 0.0, x - best) / tl.maximum(temperature, _COLDEST))


@triton.jit
def _candidates(row, start, threshold):
    """Of a tile of the chosen segments, in order: the tokens, and the weights that reach the threshold."""
    logits, size, chosen, count, best, temperature = row
    index = start * _SEGMENT + tl.arange(0, _TILE * _SEGMENT)
    token = tl.load(chosen + index // _SEGMENT, mask=index < count * _SEGMENT, other=0) * _SEGMENT + index % _SEGMENT
    x = tl.load(logits + token, mask=(index < count * _SEGMENT) & (token < size), other=float("-inf"))
    weights = _weights(x, best, temperature)
    return token, tl.where(weights.to(tl.int32, bitcast=True) >= threshold, weights, 0.0)


@triton.jit
def _measure(row, threshold):
    """How many weights reach the threshold, and their sum."""
    number, mass = 0.0, 0.0
    for start in range(0, row[3], _TILE):
        _, weights = _candidates(row, start, threshold)
        number += tl.sum((weights > 0).to(tl.float32))
        mass += tl.sum(weights)
    return number, mass


@triton.jit
def _heaviest(row, enough, needed, BY_MASS: tl.constexpr):
    """The threshold for the fewest weights whose number, or sum, reaches `needed`. Those that tie with them stay."""
    too_high = enough * 0 + _ABOVE_ONE
    most, _ = _measure(row, enough)
    fewest = most * 0
    while (too_high - enough > 1) & (most - fewest > 1):
        middle = enough + (too_high - enough) // 2
        number, mass = _measure(row, middle)
        if (mass if BY_MASS else number) < needed:
            too_high, fewest = middle, number
        else:
            enough, most = middle, number
    return enough


@triton.jit
def _draw(logits, settings, highs, masses, chosen, tokens, stride, SEGMENTS: tl.constexpr):
    own = settings + tl.program_id(0) * _SETTINGS
    size, temperature, top_k = tl.load(own).to(tl.int32), tl.load(own + 1), tl.load(own + 2)
    top_p, min_p, chance = tl.load(own + 3), tl.load(own + 4), tl.load(own + 5)
    segment, first = tl.arange(0, SEGMENTS), tl.program_id(0) * SEGMENTS
    high = tl.load(highs + first + segment)
    best = tl.max(high)
    token = size * 0 + _NOT_FINITE
    if tl.abs(best) < float("inf"):
        tops = _weights(high, best, temperature)
        total = tl.sum(tops * tl.load(masses + first + segment))
        # All that are lighter than this weigh less together than top-p leaves out.
        threshold = tl.maximum(((1 - top_p) * total / size).to(tl.int32, bitcast=True), _LIGHTEST)
        if top_k > 0:  # near enough to the best of the k-th segment, and not above it
            threshold = threshold * 0 + _LIGHTEST
            for bit in range(29, 17, -1):
                raised = threshold + (1 << bit)
                is_enough = tl.sum((tops.to(tl.int32, bitcast=True) >= raised).to(tl.float32)) >= top_k
                threshold = tl.where(is_enough, raised, threshold)
        is_chosen = (tops.to(tl.int32, bitcast=True) >= threshold).to(tl.int32)
        tl.store(chosen + first + tl.cumsum(is_chosen, 0) - 1, segment, mask=is_chosen > 0)
        tl.debug_barrier()
        row = logits + tl.program_id(0) * stride, size, chosen + first, tl.sum(is_chosen), best, temperature

        if top_k > 0:
            threshold = _heaviest(row, threshold, top_k, False)
            _, total = _measure(row, threshold)
        if top_p < 1:
            threshold = _heaviest(row, threshold, tl.maximum(top_p * total, 1.0), True)
        threshold = tl.maximum(threshold, min_p.to(tl.int32, bitcast=True))
        _, total = _measure(row, threshold)
        passed = total * 0
        for start in range(0, row[3], _TILE):  # to the last token whose predecessors have not passed the chance
            ids, weights = _candidates(row, start, threshold)
            is_reached = (weights > 0) & (passed + (tl.cumsum(weights, 0) - weights) <= chance * total)
            token = tl.maximum(token, tl.max(tl.where(is_reached, ids, -1)))
            passed += tl.sum(weights)
    tl.store(tokens + tl.program_id(0), token)


def draw(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """A token for each row, or NOT_FINITE. `settings` has a Draw for each."""
    (rows, width) = logits.shape
    segments = max(_TILE.value, triton.next_power_of_2(triton.cdiv(width, _SEGMENT.value)))
    highs, masses = logits.new_empty(2, rows, segments)
    chosen, tokens = logits.new_empty(rows, segments, dtype=torch.int32), logits.new_empty(rows, dtype=torch.int64)
    _survey[rows, segments // _TILE.value](logits, settings, highs, masses, logits.stride(0), segments)
    _draw[(rows,)](logits, settings, highs, masses, chosen, tokens, logits.stride(0), segments, num_warps=8)
    return tokens
