"""Finds the grids and codes that bring int4's weights closest to their values. It needs no sample of inputs.

tiles/gridded.py says what a grid is.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kobento.runners.cpu.tiles.gridded import shift_size
from kobento.runners.cpu.tiles.grouped import UNIT
from kobento.runners.cpu.tiles.quantising import row_scales
from kobento.runners.native.entry_points import EntryPoint, python_function
from kobento.runners.native.language import kernel
from kobento.runners.native.memory import Floats
from kobento.runners.native.simd import LANES, ROUNDER, Vector, load, maximum, multiply_add, splat, store, where_less

# The grids that are tried lie around the one that spans this share of a unit's range. More gain under 2% of the error.
_SPAN = 0.97
_STEP_CHANGES = (-0.5, 0.5)
_SHIFT_CHANGES = (-1.5, -0.5, 0.5, 1.5)


class Fitted(NamedTuple):
    """These are some rows of a matrix on their grids."""

    units: NDArray[np.uint8]  # [row, unit, UNIT + 1]: the codes, and then the byte that names their grid
    scales: Floats  # [row]


def fitted(values: Floats, bits: int) -> Fitted:
    """Returns the codes, grids and scales for `values`, which has a multiple of LANES rows.

    A value moves outwards by at most half the largest step. The scales leave room for that, on every CPU.
    """
    rows = len(values)
    scales = row_scales(values, for_dots=False, step=256 >> bits)
    with np.errstate(invalid="ignore"):  # a NaN lives on in its row's scale
        strips = (values / scales[:, None]).reshape(-1, LANES, values.shape[1])
        columns = np.ascontiguousarray(strips.transpose(0, 2, 1))
        units = np.empty((rows // LANES, values.shape[1] // UNIT, UNIT + 1, LANES), np.float32)
        fit = python_function(FIT_UNITS, release_gil=True)
        fit(columns.ctypes.data, units.ctypes.data, columns.size // (UNIT * LANES), bits)
        return Fitted(np.moveaxis(units.astype(np.uint8), -1, 1).reshape(rows, -1, UNIT + 1), scales)


def _fit_units(values: Floats, units: Floats, count: int, bits: int) -> None:
    """Writes [count, UNIT + 1, LANES] codes and grids for [count, UNIT, LANES] values."""
    middle = 1 << (bits - 1)
    for index in range(count):
        source, target = values[index * UNIT * LANES :], units[index * (UNIT + 1) * LANES :]
        step, shift = _best_grid(source, bits)
        offset, per_step = shift * splat(shift_size(bits)), splat(1) / step
        for i in range(0, UNIT * LANES, LANES):
            store(target, i, _nearest((load(source, i) - offset) * per_step, -middle, middle - 1) + splat(middle))
        store(target, UNIT * LANES, multiply_add(step - splat(1), splat(1 << bits), shift + splat(middle)))


FIT_UNITS = EntryPoint(_fit_units)


@kernel
def _minimum(a: Vector, b: Vector) -> Vector:
    return where_less(a, b, a, b)


@kernel
def _nearest(values: Vector, lowest: int, highest: int) -> Vector:
    """Returns the nearest whole numbers from `lowest` to `highest`."""
    return _minimum(maximum(values + splat(ROUNDER) - splat(ROUNDER), splat(lowest)), splat(highest))


@kernel
def _best_grid(values: Floats, bits: int) -> tuple[Vector, Vector]:
    """Returns the step and the signed shift with the least squared error for each lane's unit, of those tried."""
    middle = 1 << (bits - 1)
    low = high = load(values, 0)
    for i in range(LANES, UNIT * LANES, LANES):
        low, high = _minimum(load(values, i), low), maximum(load(values, i), high)
    # A grid can't be shifted further than this. To reach values that all lie beyond, it needs a larger step.
    furthest = splat((middle - 1) * shift_size(bits))
    low, high = _minimum(low, furthest + furthest - high), maximum(high, splat(0) - furthest - furthest - low)
    best_step, best_shift, least_error = splat(1), splat(0), splat(math.inf)
    for step_change in _STEP_CHANGES:
        step = _nearest((high - low) * splat(_SPAN / (2 * middle - 1)) + splat(step_change), 1, 256 >> bits)
        per_step = splat(1) / step
        centred = (high + low + step) * splat(0.5 / shift_size(bits))  # a grid has one level more below its middle
        for shift_change in _SHIFT_CHANGES:
            shift = _nearest(centred + splat(shift_change), -middle, middle - 1)
            start = shift * splat(-shift_size(bits)) * per_step
            squares = splat(0)
            for i in range(0, UNIT * LANES, LANES):
                in_steps = multiply_add(load(values, i), per_step, start)
                miss = in_steps - _nearest(in_steps, -middle, middle - 1)
                squares = multiply_add(miss, miss, squares)
            error = squares * step * step
            best_step = where_less(error, least_error, step, best_step)
            best_shift = where_less(error, least_error, shift, best_shift)
            least_error = _minimum(error, least_error)
    return best_step, best_shift
