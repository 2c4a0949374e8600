"""Finds the codes and steps that bring a group of weights closest to its values. It needs no sample of inputs."""

import numpy as np

from kobento.runners.native.entry_points import EntryPoint, python_function
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Floats
from kobento.runners.native.simd import (
    LANES,
    ROUNDER,
    Vector,
    load,
    magnitude,
    maximum,
    multiply_add,
    splat,
    store,
    where_less,
)
from kobento.runners.weights.groups import Coding, Groups

# A group's largest value is tried at these multiples of the lowest level. Above 1 it is clipped, for a finer step.
_STRETCHES = tuple(np.linspace(0.84, 1.2, 19).tolist())
_SMALLEST_FACTOR = 1e-25  # keeps a row of zeros from having a unit of 0


def fitted(values: Floats, coding: Coding) -> Groups:
    """Returns the codes and steps for `values`, which has a multiple of LANES rows.

    The steps are whole numbers of their row's unit already.
    """
    rows = len(values)
    columns = np.ascontiguousarray(values.reshape(-1, LANES, values.shape[1]).transpose(0, 2, 1))
    steps = np.empty((rows // LANES, values.shape[1] // coding.group, LANES), np.float32)
    zero = 1 << (coding.bits - 1)  # the code that stands for 0
    find_steps = python_function(FIND_STEPS, release_gil=True)
    find_steps(columns.ctypes.data, steps.ctypes.data, steps.size // LANES, coding.group, zero)
    integers, units = in_units(steps.transpose(0, 2, 1).reshape(rows, -1, 1), coding)
    steps = integers * units[:, None, None]
    with np.errstate(invalid="ignore"):  # a NaN lives on in its row's unit
        per_step = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
        codes = values.reshape(rows, -1, coding.group) * per_step
        codes += np.float32(zero + 0.5)  # the cast rounds down
        return Groups(codes.clip(0, 2 * zero - 1, out=codes).astype(np.uint8), steps)


def in_units(factors: Floats, coding: Coding) -> tuple[Floats, Floats]:
    """Returns the factors as whole numbers that fit the coding, and the unit of each row's numbers."""
    largest_integer = 2 ** (8 * coding.factor_bytes - 1) - 1
    units = np.maximum(np.abs(factors).max(axis=(1, 2)), _SMALLEST_FACTOR) / np.float32(largest_integer)
    with np.errstate(invalid="ignore"):
        return np.rint(factors / units[:, None, None]), units


def _find_steps(values: Floats, steps: Floats, count: int, group: int, zero: int) -> None:
    """Writes the best [count, LANES] steps for [count, group, LANES] values."""
    for index in range(count):
        store(steps, index * LANES, _best_step(values[index * group * LANES :], group, zero))


FIND_STEPS = EntryPoint(_find_steps)


@kernel
def _best_step(values: Floats, group: int, zero: int) -> Vector:
    """Returns the step with the least squared error for each lane's group, of those that _STRETCHES gives.

    There is one level more below zero than above it, so a step's sign turns that side to the largest value.
    """
    extreme = splat(1e-30)
    poison = best = best_gain = splat(0)
    for i in range(0, group * LANES, LANES):
        extreme = where_less(magnitude(extreme), magnitude(load(values, i)), load(values, i), extreme)
        poison = multiply_add(load(values, i), splat(0), poison)  # NaN for a NaN or Inf
    for stretch in _STRETCHES:
        per_step = splat(-zero * stretch) / extreme
        cross = squares = splat(0)
        for i in range(0, group * LANES, LANES):
            level = maximum(multiply_add(load(values, i), per_step, splat(ROUNDER)) - splat(ROUNDER), splat(-zero))
            level = where_less(level, splat(zero - 1), level, splat(zero - 1))
            cross, squares = multiply_add(level, load(values, i), cross), multiply_add(level, level, squares)
        step = cross / maximum(squares, splat(1))  # by least squares, which takes step * cross off the squared error
        best = where_less(best_gain, step * cross, step, best)
        best_gain = maximum(step * cross, best_gain)
    return best + poison
