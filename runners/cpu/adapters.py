"""Packs an Adapter for the kernels of ops/lora.py."""

from collections.abc import Sequence

import numpy as np

from kobento.runners.adapter import Adapter, Update, Updates, key_of, new_version
from kobento.runners.base import Logits, StepLimits
from kobento.runners.batch import TOKENS, BatchBuffer
from kobento.runners.cpu.builder import Builder, Product
from kobento.runners.cpu.ops.lora import PackedUpdate
from kobento.runners.cpu.packing.repack import Layout, keep_nothing, pack_all
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.cpu.tiles.grouped import UNIT
from kobento.runners.models.config import Head, Linear
from kobento.runners.models.forward import logits_of
from kobento.runners.native.memory import Floats, Ints, Struct, aligned_floats
from kobento.runners.native.simd import LANES
from kobento.runners.weights.floats import Array, converted
from kobento.runners.weights.groups import Coding, Storage
from kobento.runners.weights.source import Weight, WeightSource


class PackedUpdates:
    """An adapter's updates to each of some products, in the form that the kernels read."""

    def __init__(self, updates: Updates, products: Sequence[Product]) -> None:
        self._updates = [_packed_update(updates, product) for product in products]
        # The kernels find a product's update in this table, by the number of its Slot.
        self._table = np.array([update.address if update else 0 for update in self._updates], np.int64)
        self.address: int = self._table.ctypes.data


class PackedAdapter(PackedUpdates):
    """All that an adapter changes in a language model."""

    def __init__(self, adapter: Adapter, products: Sequence[Product], head: Head, precision: str, threads: int) -> None:
        super().__init__(adapter.updates, products)
        self.version = new_version()
        self.vocab_size = adapter.vocab_size
        self.embedding = adapter.embedding
        self.head = OwnHead(adapter, head, precision, threads) if len(adapter.head_rows.ids) else None


class OwnHead:
    """A small program that computes the logits of the tokens whose head rows the adapter has saved."""

    def __init__(self, adapter: Adapter, head: Head, precision: str, threads: int) -> None:
        self.ids = adapter.head_rows.ids
        values = adapter.head_rows.values
        dtype = "bfloat16" if precision == "bfloat16" else "float32"
        buffer = BatchBuffer(StepLimits.for_threads(threads), vocab_size=1, context=1, block_count=1)
        self._batch = buffer.batch
        assert head.output
        output = Linear(Weight("head", values.shape), scale=head.output.scale)
        storage = {output.weight: "int8"} if precision.startswith("int") else {}
        source = WeightSource.of_arrays({"head": values})
        builder = Builder(source, dtype, storage, pool=None, buffer=buffer, context=1, threads=threads)
        inputs = builder.buffer("inputs", values.shape[1])
        self._inputs = inputs.as_array()
        self._logits = logits_of(inputs, output, head.soft_cap, builder).as_array()
        self._program = AssembledProgram(builder.operations(), self._batch, threads)

    def logits(self, inputs: Floats, threads: ThreadPool) -> Logits:
        """Returns [row, saved token] logits for the inputs of the model's head."""
        self._inputs[: len(inputs)] = inputs
        self._batch.counts[TOKENS] = len(inputs)
        threads.run(self._program)
        return self._logits[: len(inputs)]


def _packed_update(all_updates: Updates, product: Product) -> Struct | None:
    """Returns the adapter's PackedUpdate for a product, or None if it changes none of the product's linears."""
    layout = product.layout
    updates: list[tuple[str, int, Update]] = []  # the stored matrix's name, the first column, and the update
    for linear, start in zip(product.linears, layout.starts, strict=False):
        if update := all_updates[key_of(linear)]:
            updates.append((linear.weight.parameter, start, update))
    if not updates:
        return None

    downs = {name: update.down for name, _, update in updates}  # the parts of one stored matrix share theirs
    storage: Storage = layout.storage
    if isinstance(storage, Coding):  # `down` gets 8 bits, in the format that takes the product's encoded inputs
        storage = "int8" if storage.rotated else Coding(bits=8, group=UNIT)
    stacked = Layout(tuple(Weight(name, down.shape) for name, down in downs.items()), storage)
    down = pack_all([stacked], WeightSource.of_arrays(downs), "float32", keep_nothing)[stacked]
    *rank_starts, rank = stacked.starts
    rank_start_of = dict(zip(downs, rank_starts, strict=True))

    up = np.zeros((layout.columns, rank + rank % 2), np.float32)  # two bfloat16 values fill a word
    affine = any(update.scales is not None or update.shifts is not None for _, _, update in updates)
    affine_columns = layout.columns if affine else 0
    scales = np.ones(affine_columns, np.float32)
    shifts = np.zeros(affine_columns, np.float32)
    for name, start, update in updates:
        columns = slice(start, start + len(update.up))
        ranks = slice(rank_start_of[name], rank_start_of[name] + len(update.down))
        up[columns, ranks] = update.up
        scales[columns] = 1 if update.scales is None else update.scales
        shifts[columns] = 0 if update.shifts is None else update.shifts
    up_lines, spans = _nonzero_lines(converted(up, "float32" if storage == "float32" else "bfloat16"))
    return Struct(
        PackedUpdate(
            down=down,
            down_strips=-(-rank // LANES),
            up=up_lines,
            spans=spans,
            affine=affine,
            scales=scales,
            shifts=shifts,
        )
    )


def _nonzero_lines(up: Array) -> tuple[Floats, Ints]:
    """Returns a PackedUpdate's `up` and `spans`: each strip's lines, from its first nonzero one to its last.

    Many lines are zero, since a strip of queries has no use for the ranks of the keys and values.
    """
    strips = up.view(np.int32).reshape(len(up) // LANES, LANES, -1).transpose(0, 2, 1)  # [strip, line, LANES]
    used: Array = np.count_nonzero(strips, axis=2) > 0
    from_first_used = np.logical_or.accumulate(used, axis=1)
    up_to_last_used = np.logical_or.accumulate(used[:, ::-1], axis=1)[:, ::-1]
    kept = from_first_used & up_to_last_used
    counts = kept.sum(axis=1)
    first_lines = kept.argmax(axis=1)
    words = aligned_floats(counts.sum() * LANES)
    words.view(np.int32)[:] = strips[kept].ravel()
    first_words = (counts.cumsum() - counts) * LANES
    spans = np.stack([first_words, first_lines, first_lines + counts], axis=1).astype(np.int64)
    return words, spans
