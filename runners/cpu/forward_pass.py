"""Runs the operations that a builder has written down, for a step's chunks and their adapters."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from kobento.runners.base import Chunk, Logits, by_adapter
from kobento.runners.batch import OUTPUTS, TOKENS, Batch, tile_rows
from kobento.runners.cpu.adapters import PackedAdapter
from kobento.runners.cpu.builder import Builder
from kobento.runners.cpu.ops.lora import ADDED_TO, FOR_ADAPTERS, REPLACED, UNCHANGED
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.weights.floats import Array
from kobento.runners.weights.source import Weight

LookUp = Callable[[Weight, list[int]], Array]  # returns the tokens' rows of a Lookup's table


class ForwardPass:
    """A pass is the program of a model, or of its 4-bit copy, with the buffer in which it leaves its logits."""

    def __init__(
        self, builder: Builder, operations: list[tuple[Any, int]], logits: Logits, batch: Batch, look_up: LookUp
    ) -> None:
        self.builder = builder
        self.logits = logits
        self.look_up = look_up
        self.operations = [(op, over) for op, over in operations if not isinstance(op, FOR_ADAPTERS)]
        self._all_operations = operations
        self._batch = batch
        self._program = AssembledProgram(self.operations, batch, builder.threads)
        self._adapted_program: AssembledProgram | None = None

    def adapted_program(self) -> AssembledProgram:
        """Returns the program for steps with adapters. A row without one gets the same bits as from the plain one."""
        if not self._adapted_program:
            self._adapted_program = AssembledProgram(self._all_operations, self._batch, self.builder.threads)
        return self._adapted_program

    def run(self, chunks: Sequence[Chunk], tokens: list[int], threads: ThreadPool) -> Logits:
        """Returns the logits of the chunks, with which the batch has been filled. `tokens` are those of its rows."""
        for table, target in self.builder.lookups:
            target[: len(tokens)] = self.look_up(table, tokens)
        if "tiles" in self.builder.given_rows:
            self.builder.in_tiles[:] = 0
            for run, rows in tile_rows(chunks):
                self.builder.in_tiles[run] = 1
                self.builder.given_rows["tiles"][run] = rows
        if any(chunk.adapter for chunk in chunks):
            return self._run_with_adapters(chunks, threads)
        threads.run(self._program)
        return self.logits[: self._batch.counts[OUTPUTS]]

    def _run_with_adapters(self, chunks: Sequence[Chunk], threads: ThreadPool) -> Logits:
        builder = self.builder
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
            threads.run(self.adapted_program())
        finally:  # no address may outlive its adapter
            builder.adapters[:] = 0
            builder.changes[:] = UNCHANGED
        logits = self.logits[: self._batch.counts[OUTPUTS]]
        vocab_size = max((head.ids[-1] + 1 for head, _ in own_heads), default=0)
        added_tokens = vocab_size - logits.shape[1]
        if added_tokens > 0:
            logits = np.pad(logits, [(0, 0), (0, added_tokens)])
        for head, outputs in own_heads:
            logits[outputs, head.ids] = head.logits(builder.products[-1].inputs[outputs], threads)
        return logits
