"""Packs a checkpoint's matrices into the strips that tiles/matrix.py describes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product

import numpy as np

from kobento.runners.cpu.ops.hadamard import HADAMARD_BLOCK, rotated_weights
from kobento.runners.cpu.packing.carried import QuantisedRows
from kobento.runners.cpu.packing.fitting import FIT_UNITS, fitted
from kobento.runners.cpu.tiles.gridded import GRIDS_IN_A_LINE, gridded_words
from kobento.runners.cpu.tiles.grouped import UNIT, UNIT_LINES, unit_words
from kobento.runners.cpu.tiles.matrix import Matrix, tile_of
from kobento.runners.cpu.tiles.quantising import quantised_weights
from kobento.runners.cpu.tiles.tile import BFLOAT16, FLOAT16, FLOAT32, GROUPED, INT8, PANEL, STEP_LINES
from kobento.runners.files.cache import Bytes
from kobento.runners.native import amx
from kobento.runners.native.entry_points import EntryPoint
from kobento.runners.native.memory import CACHE_WORDS, Floats, aligned_floats
from kobento.runners.native.narrow import HAS_INT8_DOT
from kobento.runners.native.simd import LANES
from kobento.runners.weights.floats import DTYPES, Array, converted, widened
from kobento.runners.weights.groups import Coding, Groups, Storage, is_rotated
from kobento.runners.weights.source import StoredRows, Weight, WeightSource

SLAB_VALUES = 1 << 18  # about so many values are packed at a time
_SMALLEST_FACTOR = 1e-25  # keeps a row of zeros from having a unit of 0

_FORMATS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16, "int8": INT8}

# A cache of packed weights. It takes a size and a function that fills so many bytes. It returns the filled bytes, which
# may be from an earlier start, or None if it can't keep them.
Keep = Callable[[int, Callable[[Bytes], None]], Bytes | None]


def keep_nothing(size: int, fill: Callable[[Bytes], None]) -> None:
    """Stands in for a cache of packed weights where there is none."""


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def whole_panels(width: int) -> int:
    """Returns the width, rounded up to a multiple of PANEL."""
    return _rounded_up(width, PANEL)


def format_of(storage: Storage) -> int:
    """Returns the format of the tile that reads this storage."""
    if isinstance(storage, str):
        return _FORMATS[storage]
    return INT8 if storage.rotated else GROUPED


def _coding_of(storage: Storage) -> Coding:
    return Coding(bits=0, group=0) if isinstance(storage, str) else storage


def entry_points_for(storage: Storage) -> list[EntryPoint]:
    """Returns what must be compiled for matrices to be packed and multiplied in this storage."""
    tile, _ = tile_of(format_of(storage), _coding_of(storage))
    is_fitted = isinstance(storage, Coding) and storage.rotated  # a GGUF file's own codes never are
    return [FIT_UNITS, tile] if is_fitted else [tile]


def _values_per_word(storage: Storage) -> int:
    return 4 // DTYPES[storage].itemsize if isinstance(storage, str) else 4


def padded_inputs(width: int, storage: Storage) -> int:
    """Returns the width to which the storage's tile needs a row of inputs padded."""
    if is_rotated(storage):
        return _rounded_up(width, HADAMARD_BLOCK)
    if isinstance(storage, Coding):
        return _rounded_up(width, UNIT)
    lines = amx.BLOCK if amx.HAS_AMX and storage == "bfloat16" else STEP_LINES
    return _rounded_up(width, lines * _values_per_word(storage))


@dataclass(frozen=True)
class Layout:
    """A Layout is a matrix that is still to be packed: the outputs of some weights, side by side."""

    weights: tuple[Weight, ...]
    storage: Storage
    gated: bool = False  # the gate and the up projection are padded so that each has one strip of every panel

    @property
    def starts(self) -> list[int]:
        """Lists each weight's first column, and then the end of the last."""
        widths = (_rounded_up(weight.shape[0], LANES if self.gated else 1) for weight in self.weights)
        return list(accumulate(widths, initial=0))

    @property
    def columns(self) -> int:
        return whole_panels(self.starts[-1])

    @property
    def inputs(self) -> int:
        return padded_inputs(self.weights[0].shape[1], self.storage)

    @property
    def strip_words(self) -> int:
        if isinstance(self.storage, str):
            return self.inputs // _values_per_word(self.storage) * LANES
        if self.storage.rotated:
            return gridded_words(self.storage.bits, self.inputs // UNIT)
        return self.inputs // UNIT * unit_words(self.storage)

    @property
    def words(self) -> int:
        """Counts the words of the strips and of any scales after them, in whole cache lines."""
        scales = 0 if format_of(self.storage) in (FLOAT32, BFLOAT16) else self.columns
        return _rounded_up(self.columns // LANES * self.strip_words + scales, CACHE_WORDS)

    def matrix(self, words: Array) -> Matrix:
        """Returns the Matrix of this layout that lies at the start of `words`."""
        scales_start = self.columns // LANES * self.strip_words
        tile, tile_rows = tile_of(format_of(self.storage), _coding_of(self.storage))
        return Matrix(
            words=words[:scales_start],
            scales=words[scales_start : self.words],
            panels=self.columns // PANEL,
            lines=self.inputs // _values_per_word(self.storage),
            strip_words=self.strip_words,
            format=format_of(self.storage),
            coding=_coding_of(self.storage),
            tile=tile,
            tile_rows=tile_rows,
        )


def pack_all(
    layouts: Iterable[Layout], source: WeightSource, dtype: str, keep: Keep, carried: QuantisedRows | None = None
) -> dict[Layout, Matrix]:
    """Packs the layouts into one run of memory, in the order of their use, and returns each one's matrix.

    Weights that it quantises are first rounded to `dtype`, unless they are `carried` in that form already.
    """
    layouts = list(dict.fromkeys(layouts))  # tied weights are packed once
    *starts, total_words = accumulate((layout.words for layout in layouts), initial=0)

    def matrices(memory: Bytes) -> dict[Layout, Matrix]:
        words = memory.view(np.float32)
        return {layout: layout.matrix(words[start:]) for layout, start in zip(layouts, starts, strict=True)}

    def fill(memory: Bytes) -> None:
        for layout, matrix in matrices(memory).items():
            _pack(layout, source, dtype, matrix, carried)

    memory = keep(4 * total_words, fill)
    if memory is None:
        memory = aligned_floats(total_words).view(np.uint8)
        fill(memory)
    return matrices(memory)


def _pack(layout: Layout, source: WeightSource, dtype: str, matrix: Matrix, carried: QuantisedRows | None) -> None:
    strips = matrix.words.view(np.uint32).reshape(-1, matrix.strip_words)
    for slab in _slabs(layout, source, dtype):
        words, scales = _packed(slab, carried)
        first_strip = slab.first // LANES
        strips[first_strip : first_strip + len(words)] = words
        if scales is not None:
            matrix.scales[slab.first : slab.first + slab.count] = scales


def write_quantised(layouts: Iterable[Layout], source: WeightSource, dtype: str, target: QuantisedRows) -> None:
    """Writes the codes and factors that packing would find. It takes the same slabs, so they are the same bits."""
    for layout in dict.fromkeys(layouts):
        if not is_rotated(layout.storage):  # only int8 and int4 are carried, and both are rotated
            continue
        # int8 has one form for the CPUs without a dot instruction, and another for those with one.
        forms = [False, True] if layout.storage == "int8" else [False]
        for slab, for_dots in product(_slabs(layout, source, dtype), forms):
            arrays = slab.quantised(for_dots)
            for weight, place, rows in slab.pieces():
                target.write(weight, layout.storage, for_dots, rows, [array[place] for array in arrays])


@dataclass(frozen=True)
class _Slab:
    """A slab is some of a layout's columns, read as rows that are padded with zeros."""

    layout: Layout
    source: WeightSource
    stored: dict[Weight, StoredRows]  # of each of the layout's weights
    dtype: str  # to which values are rounded before they are quantised
    first: int
    count: int

    def pieces(self) -> Iterator[tuple[Weight, slice, slice]]:
        """Yields each weight that has columns in the slab, with their place in the slab and among its own rows."""
        for start, weight in zip(self.layout.starts[:-1], self.layout.weights, strict=True):
            begin = max(start, self.first)
            end = min(start + weight.shape[0], self.first + self.count)
            if begin < end:
                yield weight, slice(begin - self.first, end - self.first), slice(begin - start, end - start)

    def values(self, dtype: str) -> Array:
        values = np.zeros((self.count, self.layout.inputs), DTYPES[dtype])
        for weight, place, rows in self.pieces():
            values[place, : weight.shape[1]] = converted(self.source.decoded(weight, self.stored[weight][rows]), dtype)
        return values

    def quantised(self, for_dots: bool) -> Sequence[Array]:
        """Returns the codes and the factors that bring the slab's values closest."""
        values = widened(self.values(self.dtype))
        storage = self.layout.storage
        if not isinstance(storage, Coding):
            return quantised_weights(rotated_weights(values), for_dots)
        if storage.rotated:
            return fitted(rotated_weights(values), storage.bits)
        return _in_groups(values, storage)

    def codes_and_factors(self, carried: QuantisedRows | None) -> Sequence[Array]:
        """Returns the slab's codes and factors: from a Bento or a quantised file, or else by quantising its values."""
        if not (carried or self.source.tensors[self.layout.weights[0].name].decoder):
            return self.quantised(HAS_INT8_DOT)
        wholes: list[Array] = []
        for weight, place, rows in self.pieces():
            parts: Sequence[Array]
            if carried:
                parts = carried.read(weight, self.layout.storage, HAS_INT8_DOT, rows)
            else:
                decoder = self.source.tensors[weight.name].decoder
                assert decoder
                parts = decoder.groups(np.asarray(self.stored[weight][rows]))
            if not wholes:
                wholes = [np.zeros((self.count, *part.shape[1:]), part.dtype) for part in parts]
            for whole, part in zip(wholes, parts, strict=True):
                whole[place] = part
        return wholes


def _in_groups(values: Floats, coding: Coding) -> Groups:
    """Quantises values in groups. It is for an adapter's matrix that takes the same inputs as one of a GGUF file."""
    groups = values.reshape(len(values), -1, coding.group)
    zero = 1 << (coding.bits - 1)
    steps = np.maximum(np.abs(groups).max(axis=2, keepdims=True), _SMALLEST_FACTOR) / np.float32(zero - 1)
    return Groups((np.rint(groups / steps) + zero).astype(np.uint8), steps)


def _slabs(layout: Layout, source: WeightSource, dtype: str) -> Iterator[_Slab]:
    """Yields a few panels' columns at a time, so that a large matrix is never in memory whole."""
    step = whole_panels(SLAB_VALUES // layout.inputs + 1)
    stored = {weight: source.stored(weight) for weight in layout.weights}
    for first in range(0, layout.columns, step):
        yield _Slab(layout, source, stored, dtype, first, count=min(step, layout.columns - first))


def _packed(slab: _Slab, carried: QuantisedRows | None) -> tuple[Array, Floats | None]:
    """Returns a slab's words as [strip, word], and its columns' scales if the storage has any."""
    storage = slab.layout.storage
    if isinstance(storage, Coding) and storage.rotated:
        units, row_scales = slab.codes_and_factors(carried)
        return _packed_grids(units, storage.bits), row_scales
    if isinstance(storage, Coding):
        return _packed_groups(Groups(*slab.codes_and_factors(carried)), storage)
    values: Array
    scales = None
    if storage == "int8":
        values, scales = slab.codes_and_factors(carried)
    elif storage == "float16":
        values, scales = _normal_halves(slab.values("float32"))
    else:
        values = slab.values(storage)
    return _by_strip(values.view(np.uint32)).reshape(slab.count // LANES, -1), scales


def _by_strip(rows: Array) -> Array:
    """Rearranges [row, ...] to [strip, ..., LANES]."""
    return np.ascontiguousarray(np.moveaxis(rows.reshape(-1, LANES, *rows.shape[1:]), 1, -1))


def _normal_halves(values: Floats) -> tuple[Array, Floats]:
    """Returns the rows as the 16-bit numbers that `load_float16` reads, and a scale for each row.

    A row is scaled by a power of two, so that its largest value has the highest exponent. Every float16 is then a
    normal number, and stays exact. A zero becomes 2^-31 of the row's largest.
    """
    largest = np.abs(values).max(axis=1)
    scales = np.ldexp(np.float32(1), np.frexp(largest)[1] - 1)
    bits = np.maximum(np.abs(values) / scales[:, None], np.float32(2**-31)).view(np.uint32)
    # Round away the 13 bits that float16 lacks, stay below 2, and keep 5 bits of exponent and 10 of mantissa.
    magnitudes = (np.minimum(bits + 0x1000, 0x3FFF_FFFF) >> 13) & 0x7FFF
    signs = np.signbit(values) * 0x8000
    halves = (magnitudes | signs).astype(np.uint16)
    # A row of zeros gets the scale 0. Adding `0 * largest` makes the scale NaN for a row that isn't finite.
    with np.errstate(invalid="ignore"):
        return halves, np.where(largest == 0, 0, scales + 0 * largest)


def _planes(codes: Array, bits: int) -> Array:
    """Returns [row, ...] codes as the [strip, unit, bits, LANES] planes that tiles/grouped.py describes."""
    words = np.ascontiguousarray(codes).reshape(len(codes), -1).view(np.uint32)
    lines = _by_strip(words.reshape(len(codes), -1, UNIT_LINES))  # [strip, unit, UNIT_LINES, LANES]
    planes = np.zeros((*lines.shape[:2], bits, LANES), np.uint32)
    done = 0  # bits of each code that are in a plane already
    for width in (4, 4, 2, 1):
        if done + width <= bits:
            mask = (2**width - 1) * 0x0101_0101  # the lowest `width` bits of each byte
            fields = (lines >> done) & mask
            fields_per_byte = 8 // width
            for field in range(fields_per_byte):
                planes[:, :, done : done + width] |= fields[:, :, field::fields_per_byte] << (field * width)
            done += width
    return planes


def _packed_grids(units: Array, bits: int) -> Array:
    """Returns the units that `fitted` gives as the [strip, word] that tiles/gridded.py describes."""
    count = units.shape[1]
    whole_lines = np.pad(units, ((0, 0), (0, -count % GRIDS_IN_A_LINE), (0, 0)))
    planes = _planes(whole_lines[..., :UNIT], bits)
    grids = _by_strip(whole_lines[..., UNIT]).reshape(len(planes), -1, GRIDS_IN_A_LINE * LANES).view(np.uint32)
    words = np.concatenate([grids, planes.reshape(*grids.shape[:2], -1)], axis=2)
    return words.reshape(len(planes), -1)[:, : gridded_words(bits, count)]


def _packed_groups(groups: Groups, coding: Coding) -> tuple[Array, Floats]:
    """Returns the groups as the [strip, word] that tiles/grouped.py describes, and the unit of each row's factors."""
    planes = _planes(groups.codes, coding.bits)
    largest_integer = 2 ** (8 * coding.factor_bytes - 1) - 1
    units = np.maximum(np.abs(groups.factors).max(axis=(1, 2)), _SMALLEST_FACTOR) / np.float32(largest_integer)
    with np.errstate(invalid="ignore"):  # a NaN lives on in its row's unit
        integers = np.nan_to_num(np.rint(groups.factors / units[:, None, None])).astype(f"i{coding.factor_bytes}")
    factors = _by_strip(integers.reshape(len(units), planes.shape[1], -1))
    parts = [part.reshape(*planes.shape[:2], -1).view(np.uint32) for part in (planes, factors)]
    return np.concatenate(parts, axis=2).reshape(len(planes), -1), units
