"""The CPU back end of models/forward.py. It computes nothing: it writes each operation down, with its buffers."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from kobento.runners.batch import OUTPUTS, ROUTED, TOKENS, BatchBuffer
from kobento.runners.cpu.buffers import Buffer, Buffers
from kobento.runners.cpu.kv_pool import KVPool
from kobento.runners.cpu.ops.activations import ACTIVATIONS, SCALE, SOFT_CAP, Activate
from kobento.runners.cpu.ops.attention import Attend, scratch_words
from kobento.runners.cpu.ops.encoding import Encode
from kobento.runners.cpu.ops.experts import Combine, ExpertMatmul, Route
from kobento.runners.cpu.ops.hadamard import hadamard_of, padded
from kobento.runners.cpu.ops.kv_pages import StoreKV
from kobento.runners.cpu.ops.lora import Amend, Shrink, Slot
from kobento.runners.cpu.ops.matmul import NO_ACTIVATION, Embed, Matmul
from kobento.runners.cpu.ops.recurrence import FACTORS, STRIP, Convolve, DeltaRule
from kobento.runners.cpu.ops.rowwise import Angles, Normalize, Rope, Select
from kobento.runners.cpu.packing.repack import Keep, Layout, format_of, pack_all, padded_inputs
from kobento.runners.cpu.tiles.grouped import QuantiseGroups
from kobento.runners.cpu.tiles.quantising import Quantise
from kobento.runners.cpu.tiles.tile import BFLOAT16, FLOAT32, GROUPED, INT8, PANEL
from kobento.runners.models import config
from kobento.runners.models.config import MLP, Activation, Attention, Convolution, Experts, GatedDelta, Linear, Norm
from kobento.runners.models.forward import Index
from kobento.runners.native.memory import Floats, Ints, Rows
from kobento.runners.native.narrow import HAS_BFLOAT16_DOT
from kobento.runners.weights.floats import rounded
from kobento.runners.weights.groups import Storage, is_rotated
from kobento.runners.weights.lora import MAX_RANK
from kobento.runners.weights.source import Weight, WeightSource

TASK_WORDS = 1 << 18  # at most this much of a matrix in one task, so that a late thread still finds work


class Product(NamedTuple):
    """What an adapter must know of a Matmul."""

    layout: Layout
    linears: Sequence[Linear]
    inputs: Floats  # before they are encoded. Only the last product's outlast a step.


class Lookup(NamedTuple):
    """Before each step, Python copies its tokens' rows."""

    table: Weight
    target: Floats


class Builder:
    def __init__(
        self,
        source: WeightSource,
        dtype: str,
        storage: Mapping[Weight, Storage],
        pool: KVPool | None,
        buffer: BatchBuffer,
        context: int,
        threads: int,
    ) -> None:
        """The weights are read as `dtype`, and stay in it unless `storage` lists them. A head alone needs no pool."""
        self.lookups: list[Lookup] = []
        self.products: list[Product] = []  # by their slots' numbers
        self.adapters = np.zeros((2, buffer.limits.rows), np.int64)  # Slot's, for TOKENS and for OUTPUTS
        self._source = source
        self._dtype = dtype
        self._storage = storage
        self._kv = pool.layers if pool else {}
        self._states = pool.states if pool else {}
        self._batch = buffer.batch
        self._rows = buffer.limits.rows
        self._context = context
        self._threads = threads
        self._operations: list[tuple[Any, int]] = []
        self._layouts: list[Layout] = []
        self._over = TOKENS  # what the next operations' rows are
        self._heights = {TOKENS: self._rows, OUTPUTS: buffer.limits.outputs}
        self._buffers = Buffers()
        self._angles: dict[config.Rope, Buffer] = {}
        self._shrunk = self.buffer("shrunk", 3 * MAX_RANK)

    def operations(self, keep: Keep = lambda *_: None) -> list[tuple[Any, int]]:
        """Each with what it ranges over. Until now, a Layout has stood in for each matrix."""
        packed: dict[Any, Any] = pack_all(self._layouts, self._source, self._dtype, keep)
        return [(_completed(op, packed), over) for op, over in self._operations]

    def buffer(self, purpose: str, width: int, encoded: bool = False, rows: int = 0) -> Buffer:
        return self._buffers.take((purpose, self._over), rows or self._heights[self._over], width, encoded)

    def embed(self, table: Weight) -> Buffer:
        stream = self.buffer("stream", table.shape[1])
        storage = self._storage_of(table)
        rows = self.buffer("rotated", stream.width) if is_rotated(storage) else stream
        self._emit(Embed(self._pending(Layout((table,), storage)), rows.rows, self._batch.tokens, accumulate=False))
        if is_rotated(storage):
            self._emit(hadamard_of(rows.rows, stream.rows, stream.width))
        self.amendments = self.buffer("amendments", stream.width)
        self.changes = np.zeros(self._rows, np.int64)
        self._emit(Amend(stream.rows, stream.width, self.changes, self.amendments.rows))
        return stream

    def look_up(self, table: Weight) -> Buffer:
        target = self.buffer("looked up", table.shape[1])
        self.lookups.append(Lookup(table, target.as_array()))
        return target

    def add_rows(self, x: Buffer, table: Weight, by: Index) -> Buffer:
        self._emit(
            Embed(self._pending(Layout((table,), self._dtype)), x.changed(), getattr(self._batch, by), accumulate=True)
        )
        return x

    def scale(self, x: Buffer, factor: float) -> Buffer:
        self._emit(Activate(x.changed(), x.width, SCALE, factor, False, x.rows))
        return x

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        self._emit(Activate(x.changed(), x.width, SOFT_CAP, cap, False, x.rows))
        return x

    def activate(self, x: Buffer, activation: Activation, times: Buffer | None = None, start: int = 0) -> Buffer:
        self._emit(
            Activate(x.changed(), x.width, ACTIVATIONS[activation], 0, times is not None, (times or x).columns(start))
        )
        return x

    def normalize(self, x: Buffer, norm: Norm, add_to: Buffer | None = None) -> Buffer:
        target = add_to or self.buffer("normalised", x.width)
        self._normalize(x.rows, target.changed(), x.width, norm, accumulate=add_to is not None)
        return target

    def project(self, x: Buffer, linears: Sequence[Linear], add_to: Buffer | None = None) -> Buffer:
        target = add_to or self.buffer("projected", sum(linear.outputs for linear in linears))
        start = 0
        for _, alike in groupby(linears, lambda linear: self._storage_of(linear.weight)):
            run = list(alike)  # its padding runs into the next one's columns, which are written later
            self._multiply(x, run, target.columns(start), accumulate=add_to is not None)
            start += sum(linear.outputs for linear in run)
        target.changed()
        return target

    def expand(self, x: Buffer, mlp: MLP) -> Buffer:
        """No product is stored before its activation, if it can be helped: in a prefill it would overflow L2."""
        if mlp.gate and self._storage_of(mlp.gate.weight) != self._storage_of(mlp.up.weight):
            return self.activate(self.project(x, [mlp.gate]), mlp.activation, self.project(x, [mlp.up]))
        target, activating = self._expanded(mlp)
        self._multiply(x, mlp.inputs, target.rows, **activating)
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
        scratch = self.buffer("scratch", scratch_words(group, cache.padded_size), rows=self._threads)
        scoring = attention.scale, attention.soft_cap or 0, min(attention.window or self._context, self._context)
        self._emit(Attend(queries.rows, target.rows, cache, group, *scoring, attention.bidirectional, scratch.rows))
        return target

    def convolve(self, x: Buffer, convolution: Convolution) -> Buffer:
        target = self.buffer("convolved", x.width)
        weights = np.zeros((convolution.taps + 1, padded(x.width)), np.float32)
        weights[:-1, : x.width] = self._vector(convolution.weight, x.width)[:, 0].T
        weights[-1, : x.width] = self._vector(convolution.bias, x.width)
        rows = Rows(weights.ravel(), padded(x.width))
        self._emit(Convolve(x.rows, target.rows, x.width, convolution.taps, rows, self._states[convolution]))
        return target

    def apply_delta_rule(self, qkv: Buffer, decays_and_strengths: Buffer, delta: GatedDelta) -> Buffer:
        target = self.buffer("recalled", delta.value_heads * delta.value_size)
        scratch = self.buffer("factors", STRIP + FACTORS * self._rows, rows=self._threads)
        rows = qkv.rows, decays_and_strengths.rows, target.rows
        sizes = delta.key_heads, delta.key_size, delta.value_size
        log_rates, bias = (self._vector(weight, delta.value_heads) for weight in (delta.log_rates, delta.decay_bias))
        self._emit(DeltaRule(*rows, *sizes, np.exp(log_rates), bias, self._states[delta], scratch.rows))
        return target

    def mix_experts(self, x: Buffer, scores: Buffer, experts: Experts, add_to: Buffer) -> Buffer:
        over = self._over
        mlps = experts.experts
        visits = self._heights[ROUTED] = self._rows * experts.chosen
        places, origins, groups, cursors = (
            np.zeros(n, np.int64) for n in (visits, visits, 1 + 3 * len(mlps), len(mlps))
        )
        shares = self.buffer("shares", experts.chosen)
        encoded = self._encoded(x, self._storage_of(mlps[0].up.weight))
        rule = len(mlps), experts.chosen, experts.renormalized
        self._emit(Route(scores.rows, *rule, shares.rows, places, origins, groups, cursors))
        self._over = ROUTED
        inputs = self.buffer("routed", x.width, encoded=True)
        self._emit(Select(encoded.rows, inputs.rows, padded(x.width) + 2, origins))
        expanded, activating = self._expanded(mlps[0])
        self._multiply_by_experts(inputs, [mlp.inputs for mlp in mlps], expanded, groups, **activating)
        outputs = self.buffer("projected", x.width)
        self._multiply_by_experts(expanded, [[mlp.output] for mlp in mlps], outputs, groups)
        self._over = over
        self._emit(Combine(outputs.rows, add_to.changed(), x.width, experts.chosen, shares.rows, places))
        return add_to

    def add_weighted(self, x: Buffer, shares: Buffer, add_to: Buffer) -> Buffer:
        self._emit(Combine(x.rows, add_to.changed(), x.width, 1, shares.rows, np.arange(self._rows)))
        return add_to

    def keep_outputs(self, x: Buffer) -> Buffer:
        """From here on, no buffer is one of the tokens', which another thread may still be reading."""
        self._over = OUTPUTS
        target = self.buffer("outputs", x.width)
        self._emit(Select(x.rows, target.rows, x.width, self._batch.output_rows))
        return target

    def _pending(self, layout: Layout) -> Any:
        self._layouts.append(layout)
        return layout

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

    def _storage_of(self, weight: Weight) -> Storage:
        return self._storage.get(weight, self._dtype)

    def _expanded(self, mlp: MLP) -> tuple[Buffer, dict[str, Any]]:
        """The product's target and fields. It encodes its own rows for the next one, unless that is quantised."""
        format = format_of(self._storage_of(mlp.output.weight))
        target = self.buffer(f"expanded for {format}", mlp.up.outputs, encoded=format not in (INT8, GROUPED))
        return target, {"activation": ACTIVATIONS[mlp.activation], "gated": bool(mlp.gate), "target_format": format}

    def _multiply(self, x: Buffer, linears: Sequence[Linear], target: Rows, **more: Any) -> None:
        """`more` replaces any of Matmul's fields."""
        slot = Slot(self.adapters[self._over], len(self.products), self._shrunk.rows)
        layout = self._layout(linears, more.get("gated", False))
        product = self._matmul(x, linears, layout, target, slot)._replace(**more)
        self.products.append(Product(layout, linears, x.as_array()))
        self._emit(Shrink(product.source, slot))
        self._emit(product)

    def _multiply_by_experts(
        self, x: Buffer, experts: Sequence[Sequence[Linear]], target: Buffer, groups: Ints, **more: Any
    ) -> None:
        """Their matrices are packed one after another. No adapter changes them."""
        first, *_ = (self._layout(linears, more.get("gated", False)) for linears in experts)
        slot = Slot(np.zeros(self._heights[ROUTED], np.int64), 0, self._shrunk.rows)
        product = self._matmul(x, experts[0], first, target.rows, slot)._replace(**more)
        self._emit(ExpertMatmul(product, first.words, groups))

    def _layout(self, linears: Sequence[Linear], gated: bool) -> Any:
        weights = tuple(linear.weight for linear in linears)
        return self._pending(Layout(weights, self._storage_of(weights[0]), gated))

    def _matmul(self, x: Buffer, linears: Sequence[Linear], layout: Any, target: Rows, slot: Slot) -> Matmul:
        (scale,) = {linear.scale for linear in linears}
        bias = np.zeros(layout.columns, np.float32)
        for start, linear in zip(layout.starts, linears, strict=False):
            bias[start : start + linear.outputs] = self._vector(linear.bias, linear.outputs)
        threads = self._threads
        parts = min(layout.columns // PANEL, threads * -(-layout.words // (TASK_WORDS * threads)))
        source = self._encoded(x, layout.storage).rows
        return Matmul(source, target, layout, bias, scale, False, NO_ACTIVATION, False, FLOAT32, parts, threads, slot)

    def _encoded(self, x: Buffer, storage: Storage) -> Buffer:
        """As the storage's tile takes it. Products that follow each other on the same rows share that."""
        format = format_of(storage)
        width = padded_inputs(x.width, storage)
        is_quantised = format in (INT8, GROUPED)
        if x.encoded or not (width > x.width or is_quantised or (format == BFLOAT16 and HAS_BFLOAT16_DOT)):
            return x
        if (known := x.encodings.get((format, is_rotated(storage)))) is not None:
            return known
        target = x.encodings[format, is_rotated(storage)] = self.buffer("encoded", x.width, encoded=True)
        if not is_quantised:
            self._emit(Encode(x.rows, target.rows, x.width, format))
            return target
        if width > x.width:
            self._emit(Encode(x.rows, (x := self.buffer("padded", x.width)).rows, x.width, FLOAT32))
        if is_rotated(storage):
            self._emit(hadamard_of(x.rows, (x := target).rows, x.width))
        self._emit(Quantise(target.rows, width) if format == INT8 else QuantiseGroups(x.rows, target.rows, width))
        return target


def _completed(op: Any, packed: Mapping[Any, Any]) -> Any:
    """Not a closure: one that calls itself is a cycle, which would hold the weights after their model is unloaded."""
    if isinstance(op, ExpertMatmul):
        return op._replace(first=_completed(op.first, packed))
    return op._replace(matrix=packed[op.matrix]) if isinstance(op, Matmul | Embed) else op
