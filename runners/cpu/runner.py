"""Puts the fused decoder behind the Runner protocol."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from kobento.runners.adapter import Adapter
from kobento.runners.base import LONGEST_WHOLE, Chunk, Logits, StepLimits, by_adapter
from kobento.runners.batch import OUTPUTS, TOKENS, BatchBuffer
from kobento.runners.cpu.adapters import PackedAdapter
from kobento.runners.cpu.builder import Builder
from kobento.runners.cpu.encoder_passes import EncoderPasses
from kobento.runners.cpu.kv_pool import KVPool
from kobento.runners.cpu.ops.lora import ADDED_TO, FOR_ADAPTERS, REPLACED, UNCHANGED
from kobento.runners.cpu.packing.carried import QuantisedRows
from kobento.runners.cpu.packing.repack import write_quantised
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.thread_pool import TAKE_PART, ThreadPool
from kobento.runners.cpu.tiles.tile import FLOAT32, INT16
from kobento.runners.files.cache import Bytes
from kobento.runners.loading.plan import QUANTISED, LoadPlan
from kobento.runners.models.config import ModelConfig
from kobento.runners.models.forward import forward
from kobento.runners.native.entry_points import start_compiling
from kobento.runners.native.target import INSTRUCTION_SET
from kobento.runners.weights.floats import rounded


def kv_format_of(plan: LoadPlan) -> int:
    return FLOAT32 if plan.precision == "float32" else INT16


def kv_pool_for(config: ModelConfig, plan: LoadPlan, context: int, budget_bytes: int) -> KVPool:
    return KVPool(config, kv_format_of(plan), context, StepLimits.sequences, budget_bytes)


def _quantised_name(plan: LoadPlan) -> str:
    return f"{plan.precision}-from-{plan.dtype}"


def write_quantised_weights(plan: LoadPlan, prepared: Path) -> None:
    """Puts a model's quantised weights in a Bento's folder of prepared things, if it is to be quantised."""
    if not plan.description or plan.precision not in QUANTISED:
        return
    config, weights = plan.description.config, plan.description.weights
    pool = kv_pool_for(config, plan, context=1, budget_bytes=0)
    buffer = BatchBuffer(StepLimits(), config.vocab_size, context=1, block_count=1)
    builder = Builder(weights, plan.dtype, plan.storage, pool, buffer, context=1, threads=1)
    forward(config, builder)
    target = QuantisedRows(plan.cache.place_in(prepared, _quantised_name(plan)))
    write_quantised(builder.layouts, weights, plan.dtype, target)


class FusedRunner:
    """The runner that computes each step with Kobento's own kernels, in one call without the GIL."""

    name = "fused"
    device = "cpu"
    paged = True
    exact = True
    runs_ahead = False

    def __init__(self, config: ModelConfig, plan: LoadPlan, context: int) -> None:
        assert plan.description
        options = plan.options
        precision = plan.precision
        self.limits = plan.step_limits(StepLimits(), context, LONGEST_WHOLE)
        pool = kv_pool_for(config, plan, context, options.kv_bytes)
        self.block_count = pool.block_count
        self.state_blocks = pool.state_blocks
        self.kv_bytes_per_token: int | None = pool.kv_bytes_per_token
        self.rope_boundary = config.rope_boundary
        self._blocks = pool.blocks

        def keep(size: int, fill: Callable[[Bytes], None]) -> Bytes | None:
            return plan.cache.mapped((precision, plan.dtype, INSTRUCTION_SET), size, fill)

        weights = plan.description.weights
        self._weights = weights
        self.buffer = BatchBuffer(self.limits, config.vocab_size, context, self.block_count, self.state_blocks)
        builder = Builder(weights, plan.dtype, plan.storage, pool, self.buffer, context, options.threads)
        self._logits = forward(config, builder).as_array()
        start_compiling([*builder.entry_points(), TAKE_PART])  # while the weights are packed
        self._dtype = plan.dtype
        self._builder = builder
        self._tables = {lookup.table: plan.cache.own_copy(weights, lookup.table) for lookup in builder.lookups}
        self._head = config.head
        self._precision = precision
        self._threads = options.threads
        carried = plan.cache.carried(_quantised_name(plan))
        self._all_operations = builder.operations(keep, QuantisedRows(carried) if carried else None)
        self.operations = [(op, over) for op, over in self._all_operations if not isinstance(op, FOR_ADAPTERS)]
        self._program = AssembledProgram(self.operations, self.buffer.batch)
        self._adapted_program: AssembledProgram | None = None
        self._thread_pool = ThreadPool(options.threads)
        self._encoder: EncoderPasses | None = None
        if config.is_encoder:
            self._encoder = EncoderPasses(
                config, builder, self._all_operations, self._logits, self.buffer, pool.kept, self._thread_pool
            )

    def attach(self, adapter: Adapter) -> PackedAdapter:
        """Packs an adapter. The first one also brings the program for steps with adapters.

        A row without an adapter gets the same bits from that program as from the plain one.
        """
        self._adapted_program = self._adapted_program or AssembledProgram(self._all_operations, self.buffer.batch)
        return PackedAdapter(adapter, self._builder.products, self._head, self._precision, self._threads)

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        if self._encoder:
            return self._encoder.forward(chunks)
        if any(chunk.adapter for chunk in chunks):
            return self._forward_with_adapters(chunks)
        tokens = self.buffer.fill(chunks)
        return self._run(self._program, tokens)

    def _run(self, program: AssembledProgram, tokens: list[int]) -> Logits:
        """Copies the tokens' rows of any Lookups, runs a program on the filled batch, and returns its logits."""
        for table, target in self._builder.lookups:
            stored_rows = self._tables[table][tokens]
            target[: len(tokens)] = rounded(self._weights.decoded(table, stored_rows), self._dtype)
        self._thread_pool.run(program)
        return self._logits[: self.buffer.batch.counts[OUTPUTS]]

    def _forward_with_adapters(self, chunks: Sequence[Chunk]) -> Logits:
        assert self._adapted_program
        builder = self._builder
        tokens = self.buffer.fill([chunk.within(self._logits.shape[1]) for chunk in chunks])
        own_heads = []
        try:
            for attached, rows, outputs, given_tokens in by_adapter(chunks):
                adapter = cast(PackedAdapter | None, attached)
                if not adapter:
                    continue
                builder.adapters[TOKENS, rows] = adapter.address
                builder.adapters[OUTPUTS, outputs] = adapter.address
                if adapter.embedding:
                    keeps_base_row, amendments = adapter.embedding.of(given_tokens)
                    builder.amendments.as_array()[rows] = amendments
                    builder.changes[rows] = np.where(keeps_base_row, ADDED_TO, REPLACED)
                if adapter.head and outputs.start < outputs.stop:
                    own_heads.append((adapter.head, outputs))
            logits = self._run(self._adapted_program, tokens)
        finally:  # no address may outlive its adapter
            builder.adapters[:] = 0
            builder.changes[:] = UNCHANGED
        vocab_size = max((head.ids[-1] + 1 for head, _ in own_heads), default=0)
        added_tokens = vocab_size - logits.shape[1]
        if added_tokens > 0:
            logits = np.pad(logits, [(0, 0), (0, added_tokens)])
        for head, outputs in own_heads:
            logits[outputs, head.ids] = head.logits(builder.products[-1].inputs[outputs], self._thread_pool)
        return logits

    def copy_block(self, source: int, target: int) -> None:
        self._blocks[target] = self._blocks[source]

    def release(self, sequence_id: int) -> None:
        """Forgets how far an encoder has come with a long text. All other state is in a sequence's blocks."""
        if self._encoder:
            self._encoder.release(sequence_id)

    def park(self) -> None:
        """Does nothing, since the model is in host memory already."""
