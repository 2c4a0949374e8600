"""The fused decoder behind the Runner protocol."""

from collections.abc import Sequence
from typing import Any

import torch

from kobento.runners.base import Chunk, Logits, RunnerOptions
from kobento.runners.batch import OUTPUTS, BatchBuffer
from kobento.runners.cpu.decoder import Decoder
from kobento.runners.cpu.instructions import AssembledProgram
from kobento.runners.cpu.thread_pool import shared_thread_pool


class FusedRunner:
    name = "fused"
    device = "cpu"
    paged = True
    exact = True

    def __init__(self, hf_model: Any, precision: torch.dtype, context: int, options: RunnerOptions) -> None:
        """Uses up the weights of `hf_model`."""
        vocab_size = hf_model.config.vocab_size
        decoder = Decoder(hf_model, precision, context, options)
        self.block_count = decoder.kv_pool.block_count
        self.kv_bytes_per_token: int | None = decoder.kv_pool.kv_bytes_per_token
        self._buffer = BatchBuffer(vocab_size, context, self.block_count)
        self._prologue = decoder.prologue
        self._blocks = decoder.kv_pool.blocks
        self._program = AssembledProgram(decoder.operations, self._buffer.batch)
        self._logits = decoder.logits.data.reshape(-1, decoder.logits.stride)[:, :vocab_size]
        self._thread_pool = shared_thread_pool(options.threads)

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        self._prologue(self._buffer.fill(chunks))
        self._thread_pool.run(self._program)
        return self._logits[: self._buffer.batch.counts[OUTPUTS]]

    def copy_block(self, source: int, target: int) -> None:
        self._blocks[target] = self._blocks[source]

    def release(self, sequence_id: int) -> None:
        """All of a sequence's state is in its blocks."""

    def park(self) -> None:
        """It is in host memory already."""
