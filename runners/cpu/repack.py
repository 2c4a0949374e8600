"""A checkpoint's matrices, to the strips that matmul.py describes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from kobento.runners.cache import Bytes
from kobento.runners.cpu.hadamard import HADAMARD_BLOCK, rotated_weights
from kobento.runners.cpu.matmul import Matrix
from kobento.runners.cpu.quantizing import quantized_weights
from kobento.runners.cpu.tile import BFLOAT16, FLOAT32, INT8, PANEL, STEP_LINES
from kobento.runners.native.memory import CACHE_WORDS, aligned_floats
from kobento.runners.native.simd import LANES
from kobento.runners.weights.floats import DTYPES, Array, converted, widened
from kobento.runners.weights.source import Weight, WeightSource

SLAB_VALUES = 1 << 20  # that are packed at a time

FORMATS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "int8": INT8}

# Given a size and a function that fills so many bytes, those bytes from an earlier start, or None.
Keep = Callable[[int, Callable[[Bytes], None]], Bytes | None]


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def whole_panels(width: int) -> int:
    return _rounded_up(width, PANEL)


@dataclass(frozen=True)
class Layout:
    """A matrix that is still to be packed: the outputs of some weights, side by side."""

    weights: tuple[Weight, ...]
    format: int
    gated: bool = False  # each of the two is padded so that it has one strip of every panel

    @property
    def starts(self) -> list[int]:
        """Each weight's first column, and then the end."""
        widths = (_rounded_up(weight.shape[0], LANES if self.gated else 1) for weight in self.weights)
        return list(accumulate(widths, initial=0))

    @property
    def columns(self) -> int:
        return whole_panels(self.starts[-1])

    @property
    def lines(self) -> int:
        multiple = HADAMARD_BLOCK if self.format == INT8 else STEP_LINES * self.format
        return _rounded_up(self.weights[0].shape[1], multiple) // self.format

    @property
    def words(self) -> int:
        """Its strips, and then any scales."""
        return _rounded_up(self.columns * (self.lines + (self.format == INT8)), CACHE_WORDS)

    def matrix(self, words: Array) -> Matrix:
        strips = self.columns * self.lines
        return Matrix(words[:strips], self.columns // PANEL, self.lines, self.format, words[strips : self.words])


def pack_all(layouts: Iterable[Layout], source: WeightSource, dtype: str, keep: Keep) -> dict[Layout, Matrix]:
    """In one run of memory, in the order of their use. INT8 is made from the weights as `dtype` has them."""
    layouts = list(dict.fromkeys(layouts))  # tied weights are packed once
    *starts, count = accumulate((layout.words for layout in layouts), initial=0)

    def matrices(memory: Bytes) -> dict[Layout, Matrix]:
        words = memory.view(np.float32)
        return {layout: layout.matrix(words[start:]) for layout, start in zip(layouts, starts, strict=True)}

    def fill(memory: Bytes) -> None:
        for layout, matrix in matrices(memory).items():
            _pack(_slabs(layout, source, dtype), matrix)

    if (memory := keep(4 * count, fill)) is None:
        fill(memory := aligned_floats(count).view(np.uint8))
    return matrices(memory)


def _slabs(layout: Layout, source: WeightSource, dtype: str) -> Iterator[tuple[int, Array]]:
    """A few panels' columns at a time, as rows that are padded with zeros."""
    arrays = [source[weight] for weight in layout.weights]
    step = whole_panels(SLAB_VALUES // layout.lines // layout.format + 1)
    for first in range(0, layout.columns, step):
        slab = np.zeros((min(step, layout.columns - first), layout.lines * layout.format), DTYPES[dtype])
        for start, array in zip(layout.starts, arrays, strict=False):
            rows = array[max(0, first - start) : max(0, first + step - start)]
            slab[max(0, start - first) :][: len(rows), : rows.shape[1]] = converted(rows, dtype)
        yield first, slab


def _pack(slabs: Iterator[tuple[int, Array]], matrix: Matrix) -> None:
    strips = matrix.words.view(np.int32).reshape(-1, matrix.lines, LANES)
    for first, values in slabs:
        if matrix.format == INT8:
            values, matrix.scales[first : first + len(values)] = quantized_weights(rotated_weights(widened(values)))
        words = values.view(np.int32).reshape(-1, LANES, matrix.lines)
        strips[first // LANES :][: len(words)] = words.transpose(0, 2, 1)
