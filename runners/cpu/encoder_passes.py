"""Runs an encoder's passes, so that no step takes long however long a text is.

Short texts go through all the operations together. A long one can't go a chunk at a time as a prompt does, since its
first token needs the keys of its last. So the operations are cut into stages, each of which starts at a layer's
attention, and all its tokens go through one stage, a piece at a time, before any goes through the next. Between stages
their rows lie in the text's own blocks. The operations are the same either way, and so are the bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from kobento.runners.base import BLOCK_SIZE, Chunk, Logits
from kobento.runners.batch import OUTPUTS, BatchBuffer
from kobento.runners.cpu.builder import Builder, Pause
from kobento.runners.cpu.ops.lora import FOR_ADAPTERS
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.models.config import ModelConfig, Summary
from kobento.runners.native.memory import Floats

GiveInputs = Callable[[Chunk], None]  # writes the rows that a tower's first stage is given for a piece of its tile


class _Stage(NamedTuple):
    program: AssembledProgram
    reads: list[Floats]  # the buffers that must have a piece's rows before it runs
    writes: list[Floats]  # those that have them afterwards


@dataclass
class _Progress:
    """This is how far the pass over a long text has come."""

    done: int = 0  # rows, counted through one stage after another
    outputs: list[Floats] = field(default_factory=list)


class EncoderPasses:
    """This takes an encoder's steps, with the operations that a Builder has recorded."""

    def __init__(
        self,
        config: ModelConfig,
        builder: Builder,
        operations: list[tuple[Any, int]],
        results: Floats,
        buffer: BatchBuffer,
        kept: Floats,
        thread_pool: ThreadPool,
    ) -> None:
        """`results` is where the last operation writes, and `kept` is the pool's room for paused rows."""

        def program(start: int, stop: int) -> AssembledProgram:
            for_text = not config.embedding.patches  # a text's encoder has any adapter merged in, and a tower hasn't
            used = [
                (op, over) for op, over in operations[start:stop] if not (for_text and isinstance(op, FOR_ADAPTERS))
            ]
            return AssembledProgram(used, buffer.batch, builder.threads)

        self._embedding = config.embedding
        self._summary = config.head.summary
        self._results = results
        self._buffer = buffer
        self._kept = kept
        self._thread_pool = thread_pool
        end = builder.summary.operations if builder.summary else len(operations)
        self._rows = builder.summary.kept[0] if builder.summary else results  # what the body gives for each token
        self._body = program(0, end)
        self._head = program(end, len(operations))
        self._stages: list[_Stage] = []
        if kept.size:  # otherwise the context has no room for a long text
            for before, after in pairwise([Pause(0, []), *builder.pauses, Pause(end, [])]):
                self._stages.append(_Stage(program(before.operations, after.operations), before.kept, after.kept))
        self._progress: dict[int, _Progress] = {}  # by the sequence's id

    def forward(self, chunks: Sequence[Chunk], give_inputs: GiveInputs | None = None) -> Logits:
        short = [replace(chunk, outputs=self._rows_needed(chunk)) for chunk in chunks if not chunk.whole]
        if short:
            self._fill(short)
            self._thread_pool.run(self._body)
        rows = self._rows[: sum(chunk.outputs for chunk in short)]
        if len(short) == len(chunks) and not self._summary:
            return rows

        of_short = iter(np.split(rows.copy(), np.cumsum([chunk.outputs for chunk in short])))
        outputs = [self._results[:0]]
        for chunk in chunks:
            if chunk.whole:
                self._advance(chunk, give_inputs)
                if not chunk.outputs:  # its pass is not over yet
                    continue
                rows = np.concatenate(self._progress[chunk.sequence_id].outputs)
            else:
                rows = next(of_short)
            if self._summary:
                rows = self._scores(_summarised(rows, chunk.whole or chunk.tokens, self._summary))
            outputs.append(rows[: chunk.outputs])
        return np.concatenate(outputs)

    def release(self, sequence_id: int) -> None:
        self._progress.pop(sequence_id, None)

    def _rows_needed(self, chunk: Chunk) -> int:
        return len(chunk.tokens) if self._summary else chunk.outputs

    def _fill(self, chunks: Sequence[Chunk]) -> None:
        self._buffer.fill(chunks)
        self._buffer.fill_for_encoder(chunks, self._embedding)

    def _scores(self, row: Floats) -> Logits:
        """Takes a text's summary through the rest of the head."""
        self._rows[0] = row
        self._buffer.batch.counts[OUTPUTS] = 1
        self._thread_pool.run(self._head)
        return self._results[:1].copy()

    def _advance(self, chunk: Chunk, give_inputs: GiveInputs | None) -> None:
        """Takes a long text's pass to the end of the chunk's share. A step that is run again repeats none of it."""
        progress = self._progress.setdefault(chunk.sequence_id, _Progress())
        length = len(chunk.whole)
        goal = (chunk.start + len(chunk.tokens)) * len(self._stages)
        while progress.done < goal:
            number, start = divmod(progress.done, length)
            left = min(length - start, goal - progress.done)
            count = left if left <= self._buffer.limits.rows else self._buffer.limits.tokens
            is_last = number == len(self._stages) - 1
            tokens = list(chunk.whole[start : start + count])
            piece = replace(chunk, tokens=tokens, start=start, outputs=count if is_last else 0)
            self._take_through(self._stages[number], piece, give_inputs if number == 0 else None)
            if is_last:
                progress.outputs.append(self._rows[:count].copy())
            progress.done += count

    def _take_through(self, stage: _Stage, piece: Chunk, give_inputs: GiveInputs | None) -> None:
        """Takes a piece of a text through a stage, out of its blocks and back into them."""
        count = len(piece.tokens)
        numbers, places = np.divmod(np.arange(piece.start, piece.start + count), BLOCK_SIZE)
        blocks = np.array(piece.blocks)[numbers]
        for rows, columns in _side_by_side(stage.reads):
            rows[:count] = self._kept[blocks, places, columns]
        self._fill([piece])
        if give_inputs:
            give_inputs(piece)
        self._thread_pool.run(stage.program)
        for rows, columns in _side_by_side(stage.writes):
            self._kept[blocks, places, columns] = rows[:count]


def _side_by_side(buffers: list[Floats]) -> list[tuple[Floats, slice]]:
    """Returns each buffer with the columns that it has among the kept rows."""
    placed = []
    start = 0
    for rows in buffers:
        placed.append((rows, slice(start, start + rows.shape[1])))
        start += rows.shape[1]
    return placed


def _summarised(rows: Floats, tokens: Sequence[int], summary: Summary) -> Floats:
    if summary.kind == "mean":
        return rows.mean(axis=0)
    last = max((index for index, token in enumerate(tokens) if token != summary.padding), default=0)
    return rows[last]
