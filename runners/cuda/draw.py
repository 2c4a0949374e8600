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

    size: int  # of the row's vocabulary
    temperature: float  # if this and `chance` are 0, the first token with the highest logit is drawn
    top_k: int  # 0 turns it off
    top_p: float
    min_p: float
    chance: float  # the random number, from 0 to 1


_SETTINGS = tl.constexpr(len(Draw._fields))
_COLDEST = tl.constexpr(COLDEST)
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_SEGMENT = tl.constexpr(64)  # tokens in a segment
_TILE = tl.constexpr(64)  # segments that are read together
_LIGHTEST = tl.constexpr(0x0200_0000)  # the bits of about 1e-37
_ABOVE_ONE = tl.constexpr(0x3F80_0001)  # the bits of the next float32 after 1


@triton.jit
def _summarise(logits, settings, highs, masses, stride, SEGMENTS: tl.constexpr):
    """Stores each segment's highest logit and its mass.

    A segment's mass is the sum of its weights, if its own best weighed 1. A NaN counts as infinite.
    """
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
    """Returns the tokens' probabilities before they are normalised, scaled so that the logit `best` weighs 1."""
    return tl.exp(tl.where(x == best, 0.0, x - best) / tl.maximum(temperature, _COLDEST))


@triton.jit
def _candidates(row, start, threshold):
    """Returns the tokens of one tile of the chosen segments, in order, and their weights.

    A weight below the threshold becomes 0.
    """
    logits, size, chosen, count, best, temperature = row
    index = start * _SEGMENT + tl.arange(0, _TILE * _SEGMENT)
    token = tl.load(chosen + index // _SEGMENT, mask=index < count * _SEGMENT, other=0) * _SEGMENT + index % _SEGMENT
    x = tl.load(logits + token, mask=(index < count * _SEGMENT) & (token < size), other=float("-inf"))
    weights = _weights(x, best, temperature)
    return token, tl.where(weights.to(tl.int32, bitcast=True) >= threshold, weights, 0.0)


@triton.jit
def _measure(row, threshold):
    """Returns how many weights reach the threshold, and their sum."""
    number, mass = 0.0, 0.0
    for start in range(0, row[3], _TILE):
        _, weights = _candidates(row, start, threshold)
        number += tl.sum((weights > 0).to(tl.float32))
        mass += tl.sum(weights)
    return number, mass


@triton.jit
def _heaviest(row, enough, needed, BY_MASS: tl.constexpr):
    """Returns the threshold that keeps the fewest weights whose number, or sum, reaches `needed`.

    Weights that tie with those are kept too. The search starts from `enough`, a threshold that keeps enough of them.
    """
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
    """Draws the tokens. A program takes one row: it chooses the segments, applies the filters, and picks a token."""
    own_settings = settings + tl.program_id(0) * _SETTINGS  # the fields of a Draw
    size, temperature, top_k = tl.load(own_settings).to(tl.int32), tl.load(own_settings + 1), tl.load(own_settings + 2)
    top_p, min_p, chance = tl.load(own_settings + 3), tl.load(own_settings + 4), tl.load(own_settings + 5)
    segment, first = tl.arange(0, SEGMENTS), tl.program_id(0) * SEGMENTS
    high = tl.load(highs + first + segment)
    best = tl.max(high)
    token = size * 0 + _NOT_FINITE
    if tl.abs(best) < float("inf"):
        top_weights = _weights(high, best, temperature)
        total = tl.sum(top_weights * tl.load(masses + first + segment))
        # All tokens that are lighter than this weigh less together than top-p leaves out.
        threshold = tl.maximum(((1 - top_p) * total / size).to(tl.int32, bitcast=True), _LIGHTEST)
        if top_k > 0:  # raise it to just below the best weight of the k-th best segment, or to that weight
            threshold = threshold * 0 + _LIGHTEST
            for bit in range(29, 17, -1):
                raised = threshold + (1 << bit)
                is_enough = tl.sum((top_weights.to(tl.int32, bitcast=True) >= raised).to(tl.float32)) >= top_k
                threshold = tl.where(is_enough, raised, threshold)
        is_chosen = (top_weights.to(tl.int32, bitcast=True) >= threshold).to(tl.int32)
        tl.store(chosen + first + tl.cumsum(is_chosen, 0) - 1, segment, mask=is_chosen > 0)
        tl.debug_barrier()
        # What `_candidates` needs. row[3] is the number of chosen segments.
        row = logits + tl.program_id(0) * stride, size, chosen + first, tl.sum(is_chosen), best, temperature

        if top_k > 0:
            threshold = _heaviest(row, threshold, top_k, False)
            _, total = _measure(row, threshold)
        if top_p < 1:
            threshold = _heaviest(row, threshold, tl.maximum(top_p * total, 1.0), True)
        threshold = tl.maximum(threshold, min_p.to(tl.int32, bitcast=True))
        _, total = _measure(row, threshold)
        passed = total * 0
        for start in range(0, row[3], _TILE):  # find the last token whose predecessors have not passed the chance
            ids, weights = _candidates(row, start, threshold)
            is_reached = (weights > 0) & (passed + (tl.cumsum(weights, 0) - weights) <= chance * total)
            token = tl.maximum(token, tl.max(tl.where(is_reached, ids, -1)))
            passed += tl.sum(weights)
    tl.store(tokens + tl.program_id(0), token)


def draw(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """Returns a token for each row of the logits, or NOT_FINITE. `settings` has a Draw for each row."""
    rows, width = logits.shape
    segments = max(_TILE.value, triton.next_power_of_2(triton.cdiv(width, _SEGMENT.value)))
    highs, masses = logits.new_empty(2, rows, segments)
    chosen = logits.new_empty(rows, segments, dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    _summarise[rows, segments // _TILE.value](logits, settings, highs, masses, logits.stride(0), segments)
    _draw[(rows,)](logits, settings, highs, masses, chosen, tokens, logits.stride(0), segments, num_warps=8)
    return tokens
