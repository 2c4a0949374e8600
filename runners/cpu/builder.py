"""The CPU back end of models/forward.py. It computes nothing: it writes each operation down, with its buffers."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np

from kobento.runners.batch import OUTPUTS, ROUTED, TOKENS, BatchBuffer
from kobento.runners.cpu.buffers import Buffer, Buffers
from kobento.runners.cpu.kv_pool import KVPool
from kobento.runners.cpu.operations import entry_points_of
from kobento.runners.cpu.ops.activations import ACTIVATIONS, SCALE, SOFT_CAP, Activate
from kobento.runners.cpu.ops.attention import RECORD_WORDS, STRETCH, Attend, scratch_words
from kobento.runners.cpu.ops.encoding import Encode
from kobento.runners.cpu.ops.experts import GROUP_FIELDS, Combine, ExpertMatmul, Route
from kobento.runners.cpu.ops.hadamard import hadamard_of, padded
from kobento.runners.cpu.ops.head_factors import LengthenQueries, WeighHeads
from kobento.runners.cpu.ops.kv_pages import StoreKV
from kobento.runners.cpu.ops.lora import FOR_ADAPTERS, Amend, Shrink, Slot
from kobento.runners.cpu.ops.matmul import NO_ACTIVATION, Embed, Matmul
from kobento.runners.cpu.ops.recurrence import FACTORS, STRIP, Convolve, DeltaRule
from kobento.runners.cpu.ops.rowwise import Angles, Clamp, Normalise, Replace, Rope, Select
from kobento.runners.cpu.ops.split_attention import PHASES, AttendInStretches
from kobento.runners.cpu.packing.carried import QuantisedRows
from kobento.runners.cpu.packing.repack import (
    Keep,
    Layout,
    entry_points_for,
    format_of,
    keep_nothing,
    pack_all,
    padded_inputs,
)
from kobento.runners.cpu.tiles.grouped import QuantiseGroups
from kobento.runners.cpu.tiles.matrix import Matrix
from kobento.runners.cpu.tiles.quantising import Quantise
from kobento.runners.cpu.tiles.tile import BFLOAT16, FLOAT32, GROUPED, INT8, PANEL
from kobento.runners.models import config
from kobento.runners.models.config import MLP, Activation, Attention, Convolution, Experts, GatedDelta, Linear, Norm
from kobento.runners.models.forward import Given, Index
from kobento.runners.native.entry_points import EntryPoint
from kobento.runners.native.memory import Floats, Ints, Rows, aligned_floats
from kobento.runners.native.narrow import HAS_BFLOAT16_DOT
from kobento.runners.native.simd import LANES
from kobento.runners.weights.floats import rounded
from kobento.runners.weights.groups import Storage, is_rotated
from kobento.runners.weights.lora import MAX_RANK
from kobento.runners.weights.source import Weight, WeightSource

TASK_WORDS = 1 << 18  # at most this much of a matrix in one task, so that a late thread still finds work


class Product(NamedTuple):
    """A Product holds what an adapter must know of a Matmul."""

    layout: Layout
    linears: Sequence[Linear]
    inputs: Floats  # before they are encoded; after a step, only the last product's are still there


class Lookup(NamedTuple):
    """A table that is not packed. Before each step, Python copies the rows of the step's tokens to `target`."""

    table: Weight
    target: Floats


class Pause(NamedTuple):
    """A pause is a place among an encoder's operations where each token needs something of all the others."""

    operations: int  # how many come before it
    kept: list[Floats]  # the earlier operations' results that the later ones read, apart from keys and values


class Builder:
    """A Backend that records a model's operations. models/forward.py says what each of its operations means."""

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
        """Starts an empty list of operations.

        The weights are read as `dtype`, and stay in it unless `storage` lists them. A head alone needs no pool.
        """
        self.lookups: list[Lookup] = []
        self.given_rows: dict[str, Floats] = {}  # which the runner fills before a step, by their names
        self.in_tiles = np.zeros(buffer.limits.rows, np.int64)  # [row]: 1 if it takes its row of given_rows["tiles"]
        self.products: list[Product] = []  # by their slots' numbers
        self.pauses: list[Pause] = []  # one before each attention that looks both ways
        self.summary: Pause | None = None  # here the runner puts one row in the place of each sequence's rows
        self.adapters = np.zeros((2, buffer.limits.rows), np.int64)  # [TOKENS or OUTPUTS, row]: each Slot's `adapters`
        self._source = source
        self._dtype = dtype
        self._storage = storage
        self._kv = pool.layers if pool else {}
        self._states = pool.states if pool else {}
        self._batch = buffer.batch
        self._rows = buffer.limits.rows
        self._context = context
        self.threads = threads
        self._operations: list[tuple[Any, int]] = []
        self.layouts: list[Layout] = []
        self.matrices: dict[Layout, Matrix] = {}  # of the layouts that have been packed
        self.vectors: dict[Weight, Floats] = {}  # the small weights that have been read
        self._over = TOKENS  # what the next operations' rows are
        self._heights = {TOKENS: self._rows, OUTPUTS: buffer.limits.outputs}
        self._buffers = Buffers()
        self._angles: dict[config.Rope, Buffer] = {}
        self._biases: dict[config.RelativeBias, Rows] = {}
        self._shrunk = self.buffer("shrunk", 3 * MAX_RANK)  # a product may have queries, keys and values

    def operations(self, keep: Keep = keep_nothing, carried: QuantisedRows | None = None) -> list[tuple[Any, int]]:
        """Packs the weights, and returns each operation with what its rows are: TOKENS, OUTPUTS or ROUTED.

        Until this is called, a Layout stands in for each matrix.
        """
        unpacked = [layout for layout in self.layouts if layout not in self.matrices]
        self.matrices |= pack_all(unpacked, self._source, self._dtype, keep, carried)
        return [(_with_packed_matrix(op, self.matrices), over) for op, over in self._operations]

    @property
    def operation_count(self) -> int:
        return len(self._operations)

    def entry_points(self) -> list[EntryPoint]:
        """Returns what must be compiled for these operations, in a step without adapters."""
        needed = []
        for storage in dict.fromkeys(layout.storage for layout in self.layouts):
            needed += entry_points_for(storage)
        needed += [cache.tile for cache in self._kv.values()]
        for kind in dict.fromkeys(type(op) for op, _ in self._operations):
            if kind not in FOR_ADAPTERS:
                needed += entry_points_of(kind)
        return needed

    def buffer(self, purpose: str, width: int, encoded: bool = False, rows: int = 0) -> Buffer:
        """Returns a free buffer. Unless `rows` is given, it is as tall as the next operations can need."""
        return self._buffers.take((purpose, self._over), rows or self._heights[self._over], width, encoded)

    def embed(self, table: Weight) -> Buffer:
        stream = self.buffer("stream", table.shape[1])
        storage = self._storage_of(table)
        rows = self.buffer("rotated", stream.width) if is_rotated(storage) else stream
        matrix = self._pending(Layout((table,), storage))
        self._emit(Embed(matrix, rows.rows, entries=self._batch.tokens, accumulate=False))
        if is_rotated(storage):  # the rotation is its own inverse
            self._emit(hadamard_of(rows.rows, stream.rows, stream.width))
        # Before a step with adapters, the runner writes here what they do to each row's embedding.
        self.amendments = self.buffer("amendments", stream.width)
        self.changes = np.zeros(self._rows, np.int64)
        self._emit(Amend(stream.rows, stream.width, self.changes, self.amendments.rows))
        return stream

    def look_up(self, table: Weight) -> Buffer:
        target = self.buffer("looked up", table.shape[1])
        self.lookups.append(Lookup(table, target.as_array()))
        return target

    def given(self, name: Given | Literal["tiles"], width: int) -> Buffer:
        target = self.buffer(f"given {name}", width)
        self.given_rows[name] = target.as_array()
        return target

    def put_tiles(self, x: Buffer) -> Buffer:
        self._emit(Replace(self.given("tiles", x.width).rows, x.changed(), x.width, self.in_tiles))
        return x

    def add_rows(self, x: Buffer, table: Weight, by: Index) -> Buffer:
        matrix = self._pending(Layout((table,), self._dtype))
        self._emit(Embed(matrix, x.changed(), entries=getattr(self._batch, by), accumulate=True))
        return x

    def scale(self, x: Buffer, factor: float) -> Buffer:
        self._emit(Activate(x.changed(), x.width, SCALE, parameter=factor, gated=False, factors=x.rows))
        return x

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        self._emit(Activate(x.changed(), x.width, SOFT_CAP, parameter=cap, gated=False, factors=x.rows))
        return x

    def activate(self, x: Buffer, activation: Activation, times: Buffer | None = None, start: int = 0) -> Buffer:
        function = ACTIVATIONS[activation]
        gated = times is not None
        factors = (times or x).columns(start)
        self._emit(Activate(x.changed(), x.width, function, parameter=0, gated=gated, factors=factors))
        return x

    def normalise(self, x: Buffer, norm: Norm, add_to: Buffer | None = None) -> Buffer:
        target = add_to or self.buffer("normalised", x.width)
        self._emit_norm(x.rows, target.changed(), x.width, norm, accumulate=add_to is not None)
        return target

    def project(self, x: Buffer, linears: Sequence[Linear], add_to: Buffer | None = None) -> Buffer:
        target = add_to or self.buffer("projected", sum(linear.outputs for linear in linears))
        if linears[0].input_bounds:
            assert not add_to
            return self._project_within_bounds(x, linears, target)
        # Neighbours with the same storage are one product. Its padding spills into the next one's columns, which does
        # no harm, since those are written later.
        start = 0
        for _, alike in groupby(linears, lambda linear: self._storage_of(linear.weight)):
            run = list(alike)
            self._multiply(x, run, target.columns(start), accumulate=add_to is not None)
            start += sum(linear.outputs for linear in run)
        target.changed()  # forgets its encodings
        return target

    def expand(self, x: Buffer, mlp: MLP) -> Buffer:
        """Records all of an MLP but its output projection.

        Where it can, the product applies the activation itself: in a prefill, its stored results would overflow L2.
        """
        if mlp.gate and (mlp.up.input_bounds or self._storage_of(mlp.gate.weight) != self._storage_of(mlp.up.weight)):
            return self.activate(self.project(x, [mlp.gate]), mlp.activation, self.project(x, [mlp.up]))
        target, activation_fields = self._expanded(mlp)
        self._multiply(x, mlp.inputs, target.rows, **activation_fields)
        return target

    def rope_and_store_kv(self, qkv: Buffer, attention: Attention, layer: int) -> Buffer:
        widths = [linear.outputs for linear in attention.qkv]
        parts = [qkv.columns(sum(widths[:index])) for index in range(len(widths))]
        for rows, width, norm in zip(parts, widths, attention.norms, strict=False):
            self._emit_norm(rows, rows, width, norm)
        if rope := attention.rope:
            heads = sum(widths[:2]) // attention.head_size  # of the queries and of any keys
            self._emit(Rope(qkv.rows, heads, attention.head_size, rope.pairs, self._angles_of(rope)))
        if attention.kv_layer is None:
            self._emit(StoreKV(keys=parts[1], values=parts[2], cache=self._kv[layer]))
        return qkv

    def lengthen_queries(self, queries: Buffer, attention: Attention, growth: config.QueryGrowth) -> Buffer:
        self._emit(LengthenQueries(queries.changed(), attention.qkv[0].outputs, growth.rate, growth.period))
        return queries

    def await_keys(self, stream: Buffer, queries: Buffer, attention: Attention) -> None:
        stream.changed()  # forgets its encodings, which a pause doesn't keep
        angles = [buffer.as_array() for buffer in self._angles.values()]
        kept = [stream.as_array(), queries.as_array()[:, : attention.qkv[0].outputs], *angles]
        self.pauses.append(Pause(len(self._operations), kept))

    def attend(self, queries: Buffer, attention: Attention, kv_layer: int) -> Buffer:
        cache = self._kv[kv_layer]
        group = attention.heads // attention.kv_heads
        target = self.buffer("attended", attention.heads * attention.head_size)
        scratch = self.buffer("scratch", scratch_words(group, cache.padded_size), rows=self.threads)
        window = min(attention.window or self._context, self._context)
        can_be_split = window > STRETCH and not attention.bidirectional and not attention.bias
        split_among = self.threads if can_be_split else 1
        self._emit(
            Attend(
                queries=queries.rows,
                target=target.rows,
                cache=cache,
                gqa_group_size=group,
                scale=attention.scale,
                cap=attention.soft_cap or 0,
                window=window,
                bidirectional=attention.bidirectional,
                bias=self._bias_of(attention.bias) if attention.bias else scratch.rows,
                bias_origin=self._context + LANES if attention.bias else 0,
                scratch=scratch.rows,
                split_among=split_among,
            )
        )
        if split_among > 1:
            unsplit, _ = self._operations[-1]
            for phase in PHASES:
                self._emit(AttendInStretches(unsplit, phase, self._records))
        return target

    def weigh_heads(self, x: Buffer, shares: Buffer) -> Buffer:
        self._emit(WeighHeads(x.changed(), shares.width, x.width // shares.width, shares.rows))
        return x

    def convolve(self, x: Buffer, convolution: Convolution) -> Buffer:
        target = self.buffer("convolved", x.width)
        weights = np.zeros((convolution.taps + 1, padded(x.width)), np.float32)
        weights[:-1, : x.width] = self._vector(convolution.weight, x.width)[:, 0].T
        weights[-1, : x.width] = self._vector(convolution.bias, x.width)
        self._emit(
            Convolve(
                source=x.rows,
                target=target.rows,
                channels=x.width,
                taps=convolution.taps,
                weights=Rows(weights.ravel(), padded(x.width)),
                state=self._states[convolution],
            )
        )
        return target

    def apply_delta_rule(self, qkv: Buffer, decays_and_strengths: Buffer, delta: GatedDelta) -> Buffer:
        target = self.buffer("recalled", delta.value_heads * delta.value_size)
        scratch = self.buffer("factors", STRIP + FACTORS * self._rows, rows=self.threads)
        log_rates = self._vector(delta.log_rates, delta.value_heads)
        decay_bias = self._vector(delta.decay_bias, delta.value_heads)
        self._emit(
            DeltaRule(
                qkv=qkv.rows,
                decays_and_strengths=decays_and_strengths.rows,
                target=target.rows,
                key_heads=delta.key_heads,
                key_size=delta.key_size,
                value_size=delta.value_size,
                rates=np.exp(log_rates),
                decay_bias=decay_bias,
                state=self._states[delta],
                scratch=scratch.rows,
            )
        )
        return target

    def mix_experts(self, x: Buffer, scores: Buffer, experts: Experts, add_to: Buffer) -> Buffer:
        mlps = experts.experts
        routed_rows = self._rows * experts.chosen
        self._heights[ROUTED] = routed_rows
        places = np.zeros(routed_rows, np.int64)
        origins = np.zeros(routed_rows, np.int64)
        groups = np.zeros(1 + GROUP_FIELDS * len(mlps), np.int64)
        shares = self.buffer("shares", experts.chosen)
        encoded = self._encoded(x, self._storage_of(mlps[0].up.weight))
        self._emit(
            Route(
                scores=scores.rows,
                experts=len(mlps),
                chosen=experts.chosen,
                renormalised=experts.renormalised,
                shares=shares.rows,
                places=places,
                origins=origins,
                groups=groups,
                cursors=np.zeros(len(mlps), np.int64),
            )
        )

        over_before = self._over
        self._over = ROUTED
        inputs = self.buffer("routed", x.width, encoded=True)
        encoded_width = padded(x.width) + 2  # an INT8 row ends with two factors, as tiles/quantising.py says
        self._emit(Select(encoded.rows, inputs.rows, encoded_width, origins))
        expanded, activation_fields = self._expanded(mlps[0])
        self._multiply_by_experts(inputs, [mlp.inputs for mlp in mlps], expanded, groups, **activation_fields)
        outputs = self.buffer("projected", x.width)
        self._multiply_by_experts(expanded, [[mlp.output] for mlp in mlps], outputs, groups)

        self._over = over_before
        self._emit(
            Combine(outputs.rows, add_to.changed(), x.width, chosen=experts.chosen, shares=shares.rows, places=places)
        )
        return add_to

    def add_weighted(self, x: Buffer, shares: Buffer, add_to: Buffer) -> Buffer:
        places = np.arange(self._rows)
        self._emit(Combine(x.rows, add_to.changed(), x.width, chosen=1, shares=shares.rows, places=places))
        return add_to

    def keep_outputs(self, x: Buffer) -> Buffer:
        """Copies the rows whose logits are wanted, and makes the later operations range over those.

        Those get buffers of their own, since another thread may still be reading one that has all the tokens' rows.
        """
        self._over = OUTPUTS
        target = self.buffer("outputs", x.width)
        self._emit(Select(x.rows, target.rows, x.width, self._batch.output_rows))
        return target

    def summarise(self, x: Buffer, summary: config.Summary) -> Buffer:
        x.changed()  # forgets its encodings, since the runner writes to it
        self.summary = Pause(len(self._operations), [x.as_array()])
        return x

    def _project_within_bounds(self, x: Buffer, linears: Sequence[Linear], target: Buffer) -> Buffer:
        """Records projections that clamp their inputs and outputs. Those with the same bounds share their inputs."""
        inputs: dict[config.Bounds, Buffer] = {}
        start = 0
        for linear in linears:
            assert linear.input_bounds and linear.output_bounds
            if linear.input_bounds not in inputs:
                inputs[linear.input_bounds] = self.buffer("clamped", x.width)
                self._emit(Clamp(x.rows, inputs[linear.input_bounds].rows, x.width, *linear.input_bounds))
            outputs = target.columns(start)
            self._multiply(inputs[linear.input_bounds], [linear], outputs)
            self._emit(Clamp(outputs, outputs, linear.outputs, *linear.output_bounds))
            start += linear.outputs
        target.changed()  # forgets its encodings
        return target

    @cached_property
    def _records(self) -> Rows:
        """The memory of every layer's split attention. It is no buffer, since AMX gives each of those spare rows."""
        return Rows(aligned_floats(RECORD_WORDS), RECORD_WORDS)

    def _pending(self, layout: Layout) -> Any:
        """Notes a layout for packing, and returns it to stand in for its matrix."""
        self.layouts.append(layout)
        return layout

    def _emit(self, operation: Any) -> None:
        self._operations.append((operation, self._over))

    def _vector(self, weight: Weight | None, size: int, fill: float = 0) -> Floats:
        """Returns a small weight as float32, rounded to the dtype. A missing one is `size` copies of `fill`."""
        if weight is None:
            return np.full(size, fill, np.float32)
        self.vectors[weight] = rounded(self._source[weight], self._dtype).copy()
        return self.vectors[weight]

    def _emit_norm(self, source: Rows, target: Rows, width: int, norm: Norm, accumulate: bool = False) -> None:
        weight = self._vector(norm.weight, norm.size, fill=1) + np.float32(norm.offset)
        bias = self._vector(norm.bias, norm.size)
        self._emit(
            Normalise(
                source=source,
                target=target,
                heads=width // norm.size,
                width=norm.size,
                weight=weight,
                bias=bias,
                epsilon=norm.epsilon,
                centred=norm.centred,
                accumulate=accumulate,
            )
        )

    def _angles_of(self, rope: config.Rope) -> Rows:
        """Returns the rows that hold a RoPE's cosines and sines. A step computes each set of angles once."""
        if rope not in self._angles:
            self._angles[rope] = self.buffer("angles", 2 * rope.pairs)
            frequencies = np.array(rope.frequencies + (rope.long_frequencies or rope.frequencies), np.float32)
            coordinates = self._batch.coordinates if rope.axes else self._batch.positions
            offsets = self._rows * np.array(rope.axes or [0] * rope.pairs, np.int64)
            self._emit(Angles(frequencies, rope.pairs, coordinates, offsets, rope.scale, self._angles[rope].rows))
        return self._angles[rope].rows

    def _bias_of(self, bias: config.RelativeBias) -> Rows:
        """Returns each head's bias for every distance within the context, and for a vector's length more each way."""
        if bias not in self._biases:
            distances = np.arange(-self._context - LANES, self._context + LANES)
            buckets = np.array(bias.buckets)[distances.clip(-bias.reach, bias.reach) + bias.reach]
            by_head = rounded(self._source[bias.table], self._dtype)[buckets].T
            self._biases[bias] = Rows(by_head.flatten(), len(distances))
        return self._biases[bias]

    def _storage_of(self, weight: Weight) -> Storage:
        return self._storage.get(weight, self._dtype)

    def _expanded(self, mlp: MLP) -> tuple[Buffer, dict[str, Any]]:
        """Returns the target of an MLP's first product, and the fields that make its Matmul apply the activation.

        The product encodes its own rows for the next one, unless that is quantised.
        """
        format = format_of(self._storage_of(mlp.output.weight))
        target = self.buffer(f"expanded for {format}", mlp.up.outputs, encoded=format not in (INT8, GROUPED))
        return target, {"activation": ACTIVATIONS[mlp.activation], "gated": bool(mlp.gate), "target_format": format}

    def _multiply(self, x: Buffer, linears: Sequence[Linear], target: Rows, **overrides: Any) -> None:
        """Records a product that adapters may change. `overrides` replaces any of Matmul's fields."""
        slot = Slot(self.adapters[self._over], number=len(self.products), shrunk=self._shrunk.rows)
        layout = self._layout(linears, overrides.get("gated", False))
        product = self._matmul(x, linears, layout, target, slot)._replace(**overrides)
        self.products.append(Product(layout, linears, x.as_array()))
        self._emit(Shrink(product.source, slot))
        self._emit(product)

    def _multiply_by_experts(
        self, x: Buffer, experts: Sequence[Sequence[Linear]], target: Buffer, groups: Ints, **overrides: Any
    ) -> None:
        """Records the product of each routed row with its expert's matrix.

        The experts' matrices are packed one after another. No adapter changes them.
        """
        layouts = [self._layout(linears, overrides.get("gated", False)) for linears in experts]
        no_adapters = np.zeros(self._heights[ROUTED], np.int64)
        slot = Slot(no_adapters, number=0, shrunk=self._shrunk.rows)
        product = self._matmul(x, experts[0], layouts[0], target.rows, slot)._replace(**overrides)
        self._emit(ExpertMatmul(first=product, stride=layouts[0].words, groups=groups))

    def _layout(self, linears: Sequence[Linear], gated: bool) -> Any:
        """Returns the pending layout that has the linears' outputs side by side."""
        weights = tuple(linear.weight for linear in linears)
        return self._pending(Layout(weights, self._storage_of(weights[0]), gated))

    def _matmul(self, x: Buffer, linears: Sequence[Linear], layout: Any, target: Rows, slot: Slot) -> Matmul:
        """Returns a Matmul with no activation, and records any operations that encode its inputs."""
        (scale,) = {linear.scale for linear in linears}
        bias = np.zeros(layout.columns, np.float32)
        for start, linear in zip(layout.starts, linears, strict=False):
            bias[start : start + linear.outputs] = self._vector(linear.bias, linear.outputs)
        # Among many threads some are always late, and the others can even that out only if the tasks are small.
        tasks_per_thread = max(-(-layout.words // (TASK_WORDS * self.threads)), self.threads // 2)
        panels = layout.columns // PANEL
        return Matmul(
            source=self._encoded(x, layout.storage).rows,
            target=target,
            matrix=layout,
            bias=bias,
            scale=scale,
            accumulate=False,
            activation=NO_ACTIVATION,
            gated=False,
            target_format=FLOAT32,
            parts=min(panels, self.threads * tasks_per_thread),
            threads=self.threads,
            slot=slot,
        )

    def _encoded(self, x: Buffer, storage: Storage) -> Buffer:
        """Returns the rows as the storage's tile takes them. Successive products of the same rows share the result."""
        format = format_of(storage)
        width = padded_inputs(x.width, storage)
        needs_padding = width > x.width
        is_quantised = format in (INT8, GROUPED)
        is_narrowed = format == BFLOAT16 and HAS_BFLOAT16_DOT
        if x.encoded or not (needs_padding or is_quantised or is_narrowed):
            return x
        if format in x.encodings:
            return x.encodings[format]

        target = self.buffer("encoded", x.width, encoded=True)
        x.encodings[format] = target
        if not is_quantised:
            self._emit(Encode(x.rows, target.rows, x.width, format))
            return target

        source = x
        if needs_padding:
            source = self.buffer("padded", x.width)
            self._emit(Encode(x.rows, source.rows, x.width, FLOAT32))
        if format == INT8:
            self._emit(hadamard_of(source.rows, target.rows, x.width))
            self._emit(Quantise(target.rows, width))
        else:
            self._emit(QuantiseGroups(source.rows, target.rows, width))
        return target


def _with_packed_matrix(op: Any, packed: Mapping[Any, Any]) -> Any:
    """Returns the operation with its packed matrix in place of any Layout.

    It is not a closure: one that calls itself is a cycle, which would hold the weights after their model is unloaded.
    """
    if isinstance(op, ExpertMatmul):
        return op._replace(first=_with_packed_matrix(op.first, packed))
    if isinstance(op, Matmul | Embed):
        return op._replace(matrix=packed[op.matrix])
    return op
