"""Runs a model's tower on the CPU's kernels, one tile at a time and a share of its pass in each step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kobento.runners.adapter import Updates
from kobento.runners.base import LONGEST_WHOLE, Chunk, StepLimits, blocks_for
from kobento.runners.batch import OUTPUTS, BatchBuffer
from kobento.runners.cpu.adapters import PackedUpdates
from kobento.runners.cpu.builder import Builder
from kobento.runners.cpu.encoder_passes import EncoderPasses
from kobento.runners.cpu.kv_pool import KVPool
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.runner import kv_format_of
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.files.cache import Bytes
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.models.forward import forward, pooled
from kobento.runners.models.storage import linears_in
from kobento.runners.native.entry_points import start_compiling
from kobento.runners.native.target import INSTRUCTION_SET
from kobento.runners.picture_tiles import Floats, Tile, patch_coordinates
from kobento.runners.vision.positions import PositionTable
from kobento.runners.vision.towers import Connector

_UNLIMITED_BYTES = 1 << 62  # the pool is sized for the largest tile, and costs only what a tile has touched


@dataclass
class _Pass:
    """This is the tile that the tower is computing."""

    tile: Tile
    adapter: PackedUpdates | None
    coordinates: Any  # [the row or the column, patch]
    positions: Floats  # [patch, width]
    done: int = 0  # patches' worth of the whole pass


class FusedTower:
    """A tower has its own threads and memory. After its check, only its model's compute thread runs it."""

    def __init__(self, plan: LoadPlan) -> None:
        assert plan.description and plan.description.tower
        tower = plan.description.tower
        weights = plan.description.weights
        threads = plan.options.threads
        dtype = "float32" if plan.dtype == "float16" else plan.dtype  # which only a GPU's plan has
        context = max(tower.encoder.context, LONGEST_WHOLE + 1)  # so that its pass can pause
        self._connector = tower.connector
        self._table = PositionTable(tower, weights, dtype)
        self._current: _Pass | None = None

        pool = KVPool(tower.encoder, kv_format_of(plan), context, sequences=1, budget_bytes=_UNLIMITED_BYTES)
        limits = StepLimits.for_threads(threads).for_encoder(longest_whole=0)
        self._buffer = BatchBuffer(limits, vocab_size=1, context=context, block_count=pool.block_count)
        storage = plan.tower_storage
        builder = Builder(weights, dtype, storage, pool, self._buffer, context, threads)
        self._builder = builder
        patch_rows = forward(tower.encoder, builder).as_array()
        encoder_operations = builder.operation_count
        self._connector_inputs, self._connector_outputs = _record_connector(tower.connector, builder)
        start_compiling(builder.entry_points())

        def keep(size: int, fill: Callable[[Bytes], None]) -> Bytes | None:
            return plan.cache.mapped(("tower", plan.precision, dtype, INSTRUCTION_SET), size, fill)

        operations = builder.operations(keep)
        self._threads = ThreadPool(threads)
        self._passes = EncoderPasses(
            tower.encoder, builder, operations[:encoder_operations], patch_rows, self._buffer, pool.kept, self._threads
        )
        self._connect = AssembledProgram(operations[encoder_operations:], self._buffer.batch, threads)
        self._tokens_for_a_patch = _work_of(tower.encoder.layers) / _work_of(plan.description.config.layers)

    def attach(self, updates: Updates) -> PackedUpdates | None:
        """Packs an adapter's changes to the tower, if it has any."""
        return PackedUpdates(updates, self._builder.products) if any(updates.values()) else None

    def cost_of(self, tile: Tile) -> int:
        """Returns how many of the language model's tokens take about as long as the tile."""
        return math.ceil(tile.tokens * self._connector.merge**2 * self._tokens_for_a_patch)

    def begin(self, tile: Tile, adapter: PackedUpdates | None) -> None:
        """Starts on a tile, and drops the pass over any other."""
        rows, columns = patch_coordinates(tile, self._connector.merge)
        self.drop()
        self._current = _Pass(tile, adapter, np.stack([rows, columns]), self._table.of(rows, columns))

    def drop(self) -> None:
        self._current = None
        self._passes.release(sequence_id=0)

    def advance(self, tokens: int) -> int:
        """Works on the tile for about as long as so many of the language model's tokens take.

        If that finishes the tile, it returns how many of those are left.
        """
        current = self._current
        assert current
        length = len(current.tile.patches)
        count = min(length - current.done, math.ceil(tokens / self._tokens_for_a_patch))
        is_last = current.done + count == length
        share = Chunk(
            sequence_id=0,
            tokens=[0] * count,
            start=current.done,
            blocks=list(range(blocks_for(length))),
            outputs=length if is_last else 0,
            whole=[0] * length,
        )
        self._builder.adapters[:] = current.adapter.address if current.adapter else 0
        patch_rows = self._passes.forward([share], self._fill)
        current.done += count
        if not is_last:
            return 0
        current.tile.finish(self._connected(patch_rows))
        self.drop()
        return max(0, tokens - math.ceil(count * self._tokens_for_a_patch))

    def _fill(self, piece: Chunk) -> None:
        """Gives the first stage of a pass its patches, with their positions."""
        current = self._current
        assert current
        count = len(piece.tokens)
        patches = slice(piece.start, piece.start + count)
        factors, shifts = current.tile.scaling
        given = self._builder.given_rows
        given["patches"][:count] = current.tile.patches[patches] * factors + shifts
        given["positions"][:count] = current.positions[patches]
        self._buffer.batch.coordinates[1:, :count] = current.coordinates[:, patches]

    def _connected(self, patch_rows: Floats) -> Floats:
        """Returns the language model's rows for the rows of a tile's patches."""
        connector = self._connector
        squares = patch_rows.reshape(-1, connector.merge**2, patch_rows.shape[1])
        if connector.mean_scale:
            merged = squares.mean(axis=1) * np.float32(connector.mean_scale)
        else:
            merged = squares.reshape(len(squares), -1)
        outputs = []
        most = self._buffer.limits.outputs
        for start in range(0, len(merged), most):
            piece = merged[start : start + most]
            self._connector_inputs[: len(piece)] = piece
            self._buffer.batch.counts[OUTPUTS] = len(piece)
            self._threads.run(self._connect)
            outputs.append(self._connector_outputs[: len(piece)].copy())
        return np.concatenate(outputs)


def _record_connector(connector: Connector, builder: Builder) -> tuple[Floats, Floats]:
    """Records the connector's operations, and returns their input and their output."""
    first = connector.hidden.dense if connector.hidden else connector.output
    inputs = builder.buffer("merged", first.weight.shape[1])
    x = inputs
    if connector.norm:
        x = builder.normalise(x, connector.norm)
    if connector.hidden:
        x = pooled(x, connector.hidden, builder)
    return inputs.as_array(), builder.project(x, [connector.output]).as_array()


def _work_of(layers: Sequence[object]) -> int:
    """Returns the number of weights that every token meets in these layers."""
    return sum(math.prod(linear.weight.shape) for linear in linears_in(layers, routed=False))
