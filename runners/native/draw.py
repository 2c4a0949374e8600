"""Draws a token from logits without sorting them.

Top-k and top-p each keep the weights at or above some threshold, which is found by bisection. The candidates
are the first `count` of `weights` and `ids`, always in id order, followed by zeros to a whole vector.
"""

import numpy as np

from kobento.runners.native.entry_points import EntryPoint, python_function
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Floats, Ints
from kobento.runners.native.simd import (
    LANES,
    all_less,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    where_less,
)

Float32 = float | np.float32

NOT_FINITE = -1  # what `draw` returns instead of a token
PADDING = LANES  # how much longer than the logits its scratch must be
COLDEST = 1e-30  # the lowest temperature that isn't greedy

_LIGHTEST = 1e-37  # `exp` gives 0 for anything less
_LOWEST = -3e38  # only a token that is forbidden is lower


def draw(
    logits: Floats,
    scratch: Floats,
    ids: Ints,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    chance: float,
) -> int:
    """Returns the id of the token that is drawn, or NOT_FINITE if a logit is NaN or the highest is not finite.

    `chance` is a random number from 0 to 1. `scratch` and `ids` are overwritten.
    """
    arrays = logits.ctypes.data, len(logits), scratch.ctypes.data, ids.ctypes.data
    return python_function(DRAW, release_gil=False)(*arrays, temperature, top_k, top_p, min_p, chance)


def _draw(
    row: Floats,
    size: int,
    weights: Floats,
    kept: Ints,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    chance: float,
) -> int:
    floor = _floor_of_best(row, size, 1 if temperature == 0 else top_k)
    count = _gather(row, size, floor, weights, kept)
    store(weights, count, splat(-np.inf))
    best = _highest(weights, count)
    not_a_number = False
    for i in range(count):
        not_a_number |= weights[i] != weights[i]
    if not_a_number or not np.isfinite(best):
        return NOT_FINITE
    if temperature == 0:
        return kept[_first_at(weights, best)]

    sharpness = splat(1 / max(temperature, COLDEST))
    for i in range(0, count, LANES):
        store(weights, i, exp((load(weights, i) - splat(best)) * sharpness))  # the best weighs exactly 1
    store(weights, count, splat(0))
    if 0 < top_k < count:
        count = _keep_heaviest(weights, kept, count, top_k, False)
    if top_p < 1:
        count = _keep_heaviest(weights, kept, count, max(top_p * _measure(weights, count, 0)[1], 1), True)
    if min_p > 0:
        count = _keep_from(weights, kept, count, np.float32(min_p))
    return kept[_pick(weights, count, chance)]


DRAW = EntryPoint(_draw)


@kernel
def _floor_of_best(row: Floats, count: int, top_k: int) -> float:
    """Returns a value that is at most the k-th highest logit.

    It takes one pass: the value is the lowest of the maxima of k or more separate groups.
    """
    segments = (top_k + LANES - 1) // LANES
    length = count // max(1, segments) // LANES * LANES
    if top_k == 0 or length == 0:
        return _LOWEST
    floor = np.inf
    for segment in range(segments):
        highest = splat(-np.inf)
        for i in range(segment * length, (segment + 1) * length, LANES):
            highest = where_less(highest, load(row, i), load(row, i), highest)
        floor = min(floor, -lane_max(splat(0) - highest))
    return max(floor, _LOWEST)


@kernel
def _gather(row: Floats, count: int, floor: float, logits: Floats, ids: Ints) -> int:
    """Copies the logits that are not below the floor, any NaN included, with their ids. Returns how many there are."""
    kept = 0
    for start in range(0, count, LANES):
        if start + LANES > count or not all_less(load(row, start), splat(floor)):
            for i in range(start, min(start + LANES, count)):
                logits[kept] = row[i]
                ids[kept] = i
                kept += not row[i] < floor  # with no branch to mispredict
    return kept


@kernel
def _highest(values: Floats, count: int) -> float:
    highest = splat(-np.inf)
    for i in range(0, count, LANES):
        highest = maximum(load(values, i), highest)
    return lane_max(highest)


@kernel
def _first_at(values: Floats, wanted: float) -> int:
    """Returns the index of the first value that equals `wanted`. There must be one."""
    index = 0
    while values[index] != wanted:
        index += 1
    return index


@kernel
def _measure(weights: Floats, count: int, threshold: Float32) -> tuple[float, float]:
    """Returns how many weights are at or above the threshold, and their sum."""
    number = splat(0)
    mass = splat(0)
    for i in range(0, count, LANES):
        weight = load(weights, i)
        number += where_less(weight, splat(threshold), splat(0), splat(1))
        mass += where_less(weight, splat(threshold), splat(0), weight)
    return lane_sum(number), lane_sum(mass)


@kernel
def _keep_from(weights: Floats, ids: Ints, count: int, threshold: Float32) -> int:
    """Keeps only the candidates whose weights are at or above the threshold, and returns how many there are."""
    kept = 0
    for start in range(0, count, LANES):
        if not all_less(load(weights, start), splat(threshold)):
            for i in range(start, min(start + LANES, count)):
                weight = weights[i]
                weights[kept] = weight
                ids[kept] = ids[i]
                kept += weight >= threshold  # with no branch to mispredict
    store(weights, kept, splat(0))
    return kept


@kernel
def _keep_heaviest(weights: Floats, ids: Ints, count: int, needed: float, by_mass: bool) -> int:
    """Keeps the fewest of the heaviest candidates whose number, or sum, reaches `needed`, and returns their count.

    Those that tie with the last one stay.
    """
    enough = np.float32(_LIGHTEST)  # a threshold that keeps enough
    too_high = np.float32(2)  # and one that doesn't
    while True:
        middle = np.float32(np.sqrt(np.float64(enough) * too_high))
        if not enough < middle < too_high:
            return _keep_from(weights, ids, count, enough)
        number, mass = _measure(weights, count, middle)
        if (mass if by_mass else number) < needed:
            too_high = middle
        else:
            enough = middle
            if number < count // 8:  # later passes are shorter
                count = _keep_from(weights, ids, count, enough)


@kernel
def _pick(weights: Floats, count: int, chance: float) -> int:
    """Returns the index of the candidate at which the running sum of weights passes `chance` of their total."""
    total = 0.0
    for i in range(count):
        total += weights[i]
    passed = np.float64(weights[0])
    index = 0
    while passed <= chance * total and passed < total:
        index += 1
        passed += weights[index]
    return index
