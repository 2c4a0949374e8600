"""These kernels pass over a row of logits, for the requests that ask for log-probabilities or have a grammar."""

import math

import numpy as np
from numpy.typing import NDArray

from kobento.runners.native.entry_points import EntryPoint, python_function
from kobento.runners.native.memory import Floats, Ints
from kobento.runners.native.simd import LANES, all_less, exp, lane_sum, load, splat


def rank(logits: Floats, best: Ints) -> float:
    """Fills `best`, which isn't empty, with the ids of the highest logits in order. Returns log(sum(exp(logits)))."""
    return python_function(RANK, release_gil=False)(logits.ctypes.data, len(logits), best.ctypes.data, len(best))


def _rank(row: Floats, count: int, best: Ints, wanted: int) -> float:
    found = 0
    whole = count // LANES * LANES
    lowest = -np.inf
    for start in range(0, count, LANES):
        if found < wanted or start == whole or not all_less(load(row, start), splat(lowest)):
            for token in range(start, min(start + LANES, count)):
                if found < wanted or row[token] > lowest:
                    found = min(found + 1, wanted)
                    place = found - 1
                    while place > 0 and row[best[place - 1]] < row[token]:
                        best[place] = best[place - 1]
                        place -= 1
                    best[place] = token
                    lowest = row[best[found - 1]]
    highest = row[best[0]]
    totals = splat(0)
    total = 0.0
    for start in range(0, whole, LANES):
        totals += exp(load(row, start) - splat(highest))
    for token in range(whole, count):
        total += math.exp(row[token] - highest)
    return highest + math.log(total + lane_sum(totals))


def forbid(logits: Floats, allowed: NDArray[np.uint8]) -> None:
    """Sets a logit to -inf where `allowed` is 0."""
    python_function(FORBID, release_gil=False)(logits.ctypes.data, len(logits), allowed.ctypes.data)


def _forbid(logits: Floats, count: int, allowed: NDArray[np.uint8]) -> None:
    for token in range(count):
        logits[token] = logits[token] if allowed[token] else -np.inf


RANK = EntryPoint(_rank)
FORBID = EntryPoint(_forbid)
