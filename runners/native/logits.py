"""These kernels pass over a row of logits, for the requests that ask for log-probabilities or have a grammar."""

import math

import numpy as np
from numpy.typing import NDArray

from kobento.runners.native.jit import entry_point
from kobento.runners.native.memory import Floats, Ints, floats_at
from kobento.runners.native.simd import LANES, all_less, exp, lane_sum, load, splat


@entry_point(release_gil=False)
def rank(logits: Floats, best: Ints) -> float:
    """Fills `best`, which isn't empty, with the ids of the highest logits in order. Returns log(sum(exp(logits)))."""
    row = floats_at(logits.ctypes.data)
    count = len(logits)
    found = 0
    whole = count // LANES * LANES
    lowest = -np.inf
    for start in range(0, count, LANES):
        if found < len(best) or start == whole or not all_less(load(row, start), splat(lowest)):
            for token in range(start, min(start + LANES, count)):
                if found < len(best) or row[token] > lowest:
                    found = min(found + 1, len(best))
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


@entry_point(release_gil=False)
def forbid(logits: Floats, allowed: NDArray[np.uint8]) -> None:
    """Sets a logit to -inf where `allowed` is 0."""
    for token in range(len(logits)):
        logits[token] = logits[token] if allowed[token] else -np.inf
