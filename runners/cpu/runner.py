"""Puts the fused decoder behind the Runner protocol."""

from collections.abc import Callable, Sequence
from pathlib import Path

from kobento.runners.adapter import Adapter
from kobento.runners.base import LONGEST_WHOLE, Chunk, Logits, StepLimits
from kobento.runners.batch import BatchBuffer
from kobento.runners.cpu.adapters import PackedAdapter
from kobento.runners.cpu.builder import Builder
from kobento.runners.cpu.drafting.copy import Activity, copy_of
from kobento.runners.cpu.drafting.guesser import Original
from kobento.runners.cpu.drafting.states import SpareStates
from kobento.runners.cpu.encoder_passes import EncoderPasses
from kobento.runners.cpu.forward_pass import ForwardPass
from kobento.runners.cpu.kv_pool import KVPool
from kobento.runners.cpu.packing.carried import QuantisedRows
from kobento.runners.cpu.packing.repack import write_quantised
from kobento.runners.cpu.thread_pool import TAKE_PART, ThreadPool
from kobento.runners.cpu.tiles.tile import FLOAT32, INT16
from kobento.runners.files.cache import Bytes
from kobento.runners.loading.plan import QUANTISED, LoadPlan
from kobento.runners.models.config import ModelConfig
from kobento.runners.models.forward import forward
from kobento.runners.native.entry_points import start_compiling
from kobento.runners.native.target import INSTRUCTION_SET
from kobento.runners.weights.floats import Array, rounded
from kobento.runners.weights.source import Weight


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
    config = plan.description.config
    weights = plan.description.weights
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
    takes_tiles = True

    def __init__(self, config: ModelConfig, plan: LoadPlan, context: int) -> None:
        assert plan.description
        options = plan.options
        precision = plan.precision
        self.limits = plan.step_limits(StepLimits.for_threads(options.threads), context, LONGEST_WHOLE)
        pool = kv_pool_for(config, plan, context, options.kv_bytes)
        self.block_count = pool.block_count
        self.state_blocks = pool.state_blocks
        self.kv_bytes_per_token: int | None = pool.kv_bytes_per_token
        self.rope_boundary = config.rope_boundary
        self._blocks = pool.blocks

        def keep(size: int, fill: Callable[[Bytes], None]) -> Bytes | None:
            return plan.cache.mapped((precision, plan.dtype, INSTRUCTION_SET), size, fill)

        weights = plan.description.weights
        self.buffer = BatchBuffer(self.limits, config.vocab_size, context, self.block_count, self.state_blocks)
        builder = Builder(weights, plan.dtype, plan.storage, pool, self.buffer, context, options.threads)
        logits = forward(config, builder).as_array()
        start_compiling([*builder.entry_points(), TAKE_PART])  # while the weights are packed
        tables = {lookup.table: plan.cache.own_copy(weights, lookup.table) for lookup in builder.lookups}

        def look_up(table: Weight, tokens: list[int]) -> Array:
            return rounded(weights.decoded(table, tables[table][tokens]), plan.dtype)

        self._tables = tables
        self._head = config.head
        self._precision = precision
        self._threads = options.threads
        carried = plan.cache.carried(_quantised_name(plan))
        self._states = SpareStates(pool, self.buffer)
        operations = self._states.recording(builder.operations(keep, QuantisedRows(carried) if carried else None))
        self._pass = ForwardPass(builder, operations, logits, self.buffer.batch, look_up)
        self.operations = self._pass.operations
        self.thread_pool = ThreadPool(options.threads)
        self._activity = Activity()
        original = Original(plan, config, self._pass, pool, self.buffer, self._states, self.thread_pool)
        self.draft_copy = copy_of(original, self._activity)
        self._encoder: EncoderPasses | None = None
        if config.is_encoder:
            self._encoder = EncoderPasses(config, builder, operations, logits, self.buffer, pool.kept, self.thread_pool)

    def attach(self, adapter: Adapter) -> PackedAdapter:
        """Packs an adapter. The first call also assembles the program for steps with adapters."""
        self._pass.adapted_program()  # here, and not on the compute thread
        return PackedAdapter(adapter, self._pass.builder.products, self._head, self._precision, self._threads)

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        if self._encoder:
            return self._encoder.forward(chunks)
        tokens = self.buffer.fill([chunk.within(self._pass.logits.shape[1]) for chunk in chunks])
        if self.state_blocks:
            self._states.branch([chunk for chunk in chunks if chunk.guesses])
            self._states.redirect(chunks)
        with self._activity.step(len(chunks)):
            return self._pass.run(chunks, tokens, self.thread_pool)

    def advance_state(self, chunk: Chunk, count: int) -> None:
        self._states.advance(chunk, count, self.thread_pool)

    def copy_block(self, source: int, target: int) -> None:
        self._blocks[target] = self._blocks[source]

    def release(self, sequence_id: int) -> None:
        """Forgets how far an encoder has come with a long text. All other state is in a sequence's blocks."""
        if self._encoder:
            self._encoder.release(sequence_id)

    def park(self) -> None:
        """Does nothing, since the model is in host memory already."""
