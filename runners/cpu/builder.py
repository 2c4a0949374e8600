"""The CPU back end of models/forward.py. It computes nothing: it writes each operation down, with its buffers."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from kobento.runners.base import MAX_BATCH_OUTPUTS, MAX_BATCH_TOKENS
from kobento.runners.batch import OUTPUTS, TOKENS
from kobento.runners.cpu.activations import ACTIVATIONS, SCALE, SOFT_CAP, Activate
from kobento.runners.cpu.attention import Attend, LayerCache, StoreKV, scratch_words
from kobento.runners.cpu.encoding import Encode
from kobento.runners.cpu.hadamard import HADAMARD_BLOCK, hadamard_of, padded
from kobento.runners.cpu.lora import Amend, Shrink, Slot
from kobento.runners.cpu.matmul import UNGATED, Embed, Matmul
from kobento.runners.cpu.quantizing import Quantize
from kobento.runners.cpu.repack import FORMATS, Keep, Layout, pack_all
from kobento.runners.cpu.rowwise import Angles, Normalize, Rope, Select
from kobento.runners.cpu.tile import BFLOAT16, FLOAT32, INT8, PANEL, STEP_LINES
from kobento.runners.models import config
from kobento.runners.models.config import Activation, Attention, Linear, Norm
from kobento.runners.native.memory import Floats, Rows, aligned_floats
from kobento.runners.native.narrow import HAS_BFLOAT16_DOT
from kobento.runners.weights.floats import Array, rounded
from kobento.runners.weights.lora import MAX_RANK
from kobento.runners.weights.source import Weight, WeightSource

TASK_WORDS = 1 << 18  # at most this much of a matrix in one task, so that a late thread still finds work
ROW_SLACK = 48  # words: a loop may run a panel past a row's end, and a tile's rows stay out of one cache set


@dataclass(eq=False)
class Buffer:
    """A row for each token. Once the forward pass has dropped it, a later operation may write to its memory."""

    rows: Rows
    width: int
    encoded: bool = False  # the tile can take it as it is

    def columns(self, start: int) -> Rows:
        return Rows(self.rows.data[start:], self.rows.stride)

    def as_array(self) -> Floats:
        return self.rows.data.reshape(-1, self.rows.stride)[:, : self.width]


class Product(NamedTuple):
    """What an adapter must know of a Matmul."""

    layout: Layout
    linears: Sequence[Linear]
    inputs: Floats  # before they are encoded. Only the last product's outlast a step.


class Builder:
    def __init__(
        self, source: WeightSource, dtype: str, precision: str, kv: dict[int, LayerCache], context: int, threads: int
    ) -> None:
        """The weights are read as `dtype`, and packed in `precision`."""
        self.lookups: list[tuple[Array, Floats]] = []  # before each step, Python copies its tokens' rows of these
        self.products: list[Product] = []  # by their slots' numbers
        self.adapters = np.zeros((2, MAX_BATCH_TOKENS), np.int64)  # Slot's, for TOKENS and for OUTPUTS
        self._source = source
        self._dtype = dtype
        self._format = FORMATS[precision]
        self._kv = kv
        self._context = context
        self._threads = threads
        self._operations: list[tuple[Any, int]] = []
        self._over = TOKENS  # what the next operations' rows are
        self._memory: dict[object, Rows] = {}
        self._in_use: weakref.WeakValueDictionary[object, Buffer] = weakref.WeakValueDictionary()
        self._angles: dict[config.Rope, Buffer] = {}
        self._shrunk = self.buffer("shrunk", 3 * MAX_RANK)

    def operations(self, keep: Keep = lambda *_: None) -> list[tuple[Any, int]]:
        """Each with what it ranges over. Until now, a Layout has stood in for each matrix."""
        layouts: list[Any] = [op.matrix for op, _ in self._operations if isinstance(op, Matmul | Embed)]
        packed: dict[Any, Any] = pack_all(layouts, self._source, self._dtype, keep)
        return [
            (op._replace(matrix=packed[op.matrix]) if isinstance(op, Matmul | Embed) else op, over)
            for op, over in self._operations
        ]

    def buffer(self, purpose: str, width: int, encoded: bool = False, rows: int = 0) -> Buffer:
        """Layers reuse the same few, which keeps them in the CPU's cache. One purpose keeps its padding as it is."""
        key = next(key for slot in count() if (key := (purpose, width, self._over, slot)) not in self._in_use)
        if key not in self._memory:
            stride = padded(width) + ROW_SLACK
            rows = rows or (MAX_BATCH_TOKENS if self._over == TOKENS else MAX_BATCH_OUTPUTS)
            self._memory[key] = Rows(aligned_floats(rows * stride), stride)
        buffer = self._in_use[key] = Buffer(self._memory[key], width, encoded)
        return buffer

    def embed(self, table: Weight) -> Buffer:
        stream = self.buffer("stream", table.shape[1])
        rows = self.buffer("rotated", stream.width) if self._format == INT8 else stream
        self._emit(Embed(_pending(Layout((table,), self._format)), rows.rows, by_position=False))
        if self._format == INT8:
            self._emit(hadamard_of(rows.rows, stream.rows, stream.width))
        self.amendments = self.buffer("amendments", stream.width)
        self.changes = np.zeros(MAX_BATCH_TOKENS, np.int64)
        self._emit(Amend(stream.rows, stream.width, self.changes, self.amendments.rows))
        return stream

    def look_up(self, table: Weight) -> Buffer:
        target = self.buffer("looked up", table.shape[1])
        self.lookups.append((self._source[table], target.as_array()))
        return target

    def add_positions(self, x: Buffer, table: Weight) -> Buffer:
        self._emit(Embed(_pending(Layout((table,), FORMATS[self._dtype])), x.rows, by_position=True))
        return x

    def scale(self, x: Buffer, factor: float) -> Buffer:
        self._emit(Activate(x.rows, x.width, SCALE, factor, False, x.rows))
        return x

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        self._emit(Activate(x.rows, x.width, SOFT_CAP, cap, False, x.rows))
        return x

    def activate(self, x: Buffer, activation: Activation, times: Buffer | None = None, start: int = 0) -> Buffer:
        self._emit(
            Activate(x.rows, x.width, ACTIVATIONS[activation], 0, times is not None, (times or x).columns(start))
        )
        return x

    def normalize(self, x: Buffer, norm: Norm, add_to: Buffer | None = None) -> Buffer:
        target = add_to or self.buffer("normalised", x.width)
        self._normalize(x.rows, target.rows, x.width, norm, accumulate=add_to is not None)
        return target

    def project(self, x: Buffer, linears: Sequence[Linear], add_to: Buffer | None = None) -> Buffer:
        target = add_to or self.buffer("projected", sum(linear.outputs for linear in linears))
        self._multiply(x, linears, target, accumulate=add_to is not None)
        return target

    def gate(self, x: Buffer, gate: Linear, up: Linear, activation: Activation) -> Buffer:
        """Neither product is stored: in a prefill they would overflow L2."""
        target = self.buffer("gated", up.outputs, encoded=self._format != INT8)
        self._multiply(x, [gate, up], target, gate=ACTIVATIONS[activation])
        return target

    def rope_and_store_kv(self, qkv: Buffer, attention: Attention, layer: int) -> Buffer:
        widths = [linear.outputs for linear in attention.qkv]
        parts = [qkv.columns(sum(widths[:index])) for index in range(len(widths))]
        for rows, width, norm in zip(parts, widths, attention.norms, strict=False):
            self._normalize(rows, rows, width, norm)
        if rope := attention.rope:
            size = attention.head_size
            self._emit(Rope(qkv.rows, sum(widths[:2]) // size, size, rope.pairs, self._angles_of(rope)))
        if attention.kv_layer is None:
            self._emit(StoreKV(parts[1], parts[2], self._kv[layer]))
        return qkv

    def attend(self, queries: Buffer, attention: Attention, kv_layer: int) -> Buffer:
        cache = self._kv[kv_layer]
        group = attention.heads // attention.kv_heads
        target = self.buffer("attended", attention.heads * attention.head_size)
        scratch = self.buffer("scratch", scratch_words(group, cache.padded_size, self._context), rows=self._threads)
        scoring = attention.scale, attention.soft_cap or 0, min(attention.window or self._context, self._context)
        self._emit(Attend(queries.rows, target.rows, cache, group, *scoring, scratch.rows))
        return target

    def keep_outputs(self, x: Buffer) -> Buffer:
        """From here on, no buffer is one of the tokens', which another thread may still be reading."""
        self._over = OUTPUTS
        target = self.buffer("outputs", x.width)
        self._emit(Select(x.rows, target.rows, x.width))
        return target

    def _emit(self, operation: Any) -> None:
        self._operations.append((operation, self._over))

    def _vector(self, weight: Weight | None, size: int, fill: float = 0) -> Floats:
        if weight is None:
            return np.full(size, fill, np.float32)
        return rounded(self._source[weight], self._dtype).copy()

    def _normalize(self, source: Rows, target: Rows, width: int, norm: Norm, accumulate: bool = False) -> None:
        weight = self._vector(norm.weight, norm.size, 1) + np.float32(norm.offset)
        bias = self._vector(norm.bias, norm.size)
        runs = width // norm.size
        self._emit(Normalize(source, target, runs, norm.size, weight, bias, norm.epsilon, norm.centered, accumulate))

    def _angles_of(self, rope: config.Rope) -> Rows:
        """A step computes each set of angles once."""
        if rope not in self._angles:
            self._angles[rope] = self.buffer("angles", 2 * rope.pairs)
            frequencies = np.array(rope.frequencies + (rope.long_frequencies or rope.frequencies), np.float32)
            self._emit(Angles(frequencies, rope.pairs, rope.scale, self._angles[rope].rows))
        return self._angles[rope].rows

    def _multiply(
        self, x: Buffer, linears: Sequence[Linear], target: Buffer, *, accumulate: bool = False, gate: int = UNGATED
    ) -> None:
        layout = Layout(tuple(linear.weight for linear in linears), self._format, gated=gate != UNGATED)
        (scale,) = {linear.scale for linear in linears}
        bias = np.zeros(layout.columns, np.float32)
        for start, linear in zip(layout.starts, linears, strict=False):
            bias[start : start + linear.outputs] = self._vector(linear.bias, linear.outputs)
        threads = self._threads
        parts = min(layout.columns // PANEL, threads * -(-layout.columns * layout.lines // (TASK_WORDS * threads)))
        source = self._encoded(x).rows
        slot = Slot(self.adapters[self._over], len(self.products), self._shrunk.rows)
        self.products.append(Product(layout, linears, x.as_array()))
        self._emit(Shrink(source, self._format, layout.lines, slot))
        self._emit(Matmul(source, target.rows, _pending(layout), bias, scale, accumulate, gate, parts, threads, slot))

    def _encoded(self, x: Buffer) -> Buffer:
        """As the format's tile takes it."""
        needs_padding = x.width % (HADAMARD_BLOCK if self._format == INT8 else STEP_LINES * self._format)
        if x.encoded or not (needs_padding or self._format == INT8 or (self._format == BFLOAT16 and HAS_BFLOAT16_DOT)):
            return x
        target = self.buffer("encoded", x.width, encoded=True)
        if self._format != INT8:
            self._emit(Encode(x.rows, target.rows, x.width, self._format))
            return target
        if needs_padding:
            self._emit(Encode(x.rows, (x := self.buffer("padded", x.width)).rows, x.width, FLOAT32))
        self._emit(hadamard_of(x.rows, target.rows, x.width))
        self._emit(Quantize(target.rows, padded(x.width)))
        return target


def _pending(layout: Layout) -> Any:
    return layout
