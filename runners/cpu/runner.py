"""The fused decoder behind the Runner protocol."""

from collections.abc import Callable, Sequence

from kobento.runners.base import Chunk, Logits
from kobento.runners.batch import OUTPUTS, BatchBuffer
from kobento.runners.cache import Bytes
from kobento.runners.checkpoint import Checkpoint
from kobento.runners.cpu.builder import Builder
from kobento.runners.cpu.instructions import AssembledProgram
from kobento.runners.cpu.kv_pool import KVPool
from kobento.runners.cpu.thread_pool import shared_thread_pool
from kobento.runners.cpu.tile import BFLOAT16, FLOAT32
from kobento.runners.models.config import ModelConfig
from kobento.runners.models.forward import forward
from kobento.runners.native.jit import CPU_FEATURES
from kobento.runners.weights.floats import rounded


class FusedRunner:
    name = "fused"
    device = "cpu"
    paged = True
    exact = True

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, context: int) -> None:
        assert checkpoint.description
        options = checkpoint.options
        precision = checkpoint.precision
        pool = KVPool(config.kv_layers, FLOAT32 if precision == "float32" else BFLOAT16, context, options.kv_bytes)
        self.block_count = pool.block_count
        self.kv_bytes_per_token: int | None = pool.kv_bytes_per_token
        self.rope_boundary = config.rope_boundary
        self._blocks = pool.blocks

        def keep(size: int, fill: Callable[[Bytes], None]) -> Bytes | None:
            name = checkpoint.folder.resolve(), precision, checkpoint.dtype, sorted(CPU_FEATURES)
            return options.cache.mapped(name, checkpoint.files, size, fill) if options.cache else None

        weights = checkpoint.description.weights
        builder = Builder(weights, checkpoint.dtype, precision, pool.layers, context, options.threads)
        self._logits = forward(config, builder).as_array()
        self._dtype = checkpoint.dtype
        self._lookups = builder.lookups
        self.operations = builder.operations(keep)
        self.buffer = BatchBuffer(config.vocab_size, context, self.block_count)
        self._program = AssembledProgram(self.operations, self.buffer.batch)
        self._thread_pool = shared_thread_pool(options.threads)

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        tokens = self.buffer.fill(chunks)
        for table, rows in self._lookups:
            rows[: len(tokens)] = rounded(table[tokens], self._dtype)
        self._thread_pool.run(self._program)
        return self._logits[: self.buffer.batch.counts[OUTPUTS]]

    def copy_block(self, source: int, target: int) -> None:
        self._blocks[target] = self._blocks[source]

    def release(self, sequence_id: int) -> None:
        """All of a sequence's state is in its blocks."""

    def park(self) -> None:
        """It is in host memory already."""
