"""Lets a recurrent state take back wrong guesses exactly.

A chunk with guesses runs on a spare copy of its sequence's state, and the inputs of its recurrent operations are
recorded. Those operations alone are then run again on the real state, for the tokens that were kept. They are the same
kernels on the same inputs, so the state gets the same bits as if nothing had been guessed.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kobento.runners.base import GUESSING_SEQUENCES, MOST_GUESSES, Chunk
from kobento.runners.batch import BatchBuffer
from kobento.runners.cpu.kv_pool import KVPool
from kobento.runners.cpu.ops.recurrence import Convolve, DeltaRule, Record
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.native.memory import Rows, aligned_floats

Operations = list[tuple[Any, int]]

_CHUNK_ROWS = 1 + MOST_GUESSES
_INPUTS = {Convolve: ("source",), DeltaRule: ("qkv", "decays_and_strengths")}  # the fields that are recorded


class SpareStates:
    """Each guessing sequence gets a lane, which is a spare state and some rows of the records."""

    def __init__(self, pool: KVPool, buffer: BatchBuffer) -> None:
        self._pool = pool
        self._buffer = buffer
        self._lanes: dict[int, int] = {}  # by the sequence's id
        self._spans = np.zeros((GUESSING_SEQUENCES, 2), np.int64)  # as in Record
        self._replays: list[Operations] = [[] for _ in range(GUESSING_SEQUENCES)]
        self._programs: list[AssembledProgram] = []

    def recording(self, operations: Operations) -> Operations:
        """Returns the model's operations, with a Record of each input before each recurrent one."""
        with_records = []
        for op, over in operations:
            records = {name: self._record_of(getattr(op, name)) for name in _INPUTS.get(type(op), ())}
            with_records += [(record, over) for record in records.values()]
            with_records.append((op, over))
            if records:
                for lane, replay in enumerate(self._replays):
                    inputs = {name: _rows_of_lane(record.target, lane) for name, record in records.items()}
                    replay.append((op._replace(**inputs), over))
        self._programs = [AssembledProgram(replay, self._buffer.batch) for replay in self._replays if replay]
        return with_records

    def _record_of(self, source: Rows) -> Record:
        target = Rows(aligned_floats(GUESSING_SEQUENCES * _CHUNK_ROWS * source.stride), source.stride)
        return Record(source, target, spans=self._spans, lanes=GUESSING_SEQUENCES, lane_rows=_CHUNK_ROWS)

    def branch(self, chunks: Sequence[Chunk]) -> None:
        """Gives these chunks' sequences the lanes, each with a copy of its state."""
        self._lanes = {}
        for lane, chunk in enumerate(chunk for chunk in chunks if chunk.state):
            if lane >= GUESSING_SEQUENCES or len(chunk.tokens) > _CHUNK_ROWS:
                raise ValueError("a step has too many guesses")
            self._lanes[chunk.sequence_id] = lane
            for block, spare in zip(chunk.state, self._pool.spare_states[lane], strict=True):
                self._pool.blocks[spare] = self._pool.blocks[block]

    def redirect(self, chunks: Sequence[Chunk]) -> None:
        """Changes the batch, which has just been filled with these chunks, so that those with a lane run there."""
        self._spans[:] = 0
        if not self._lanes:
            return
        batch = self._buffer.batch
        for index, chunk in enumerate(chunks):
            lane = self._lanes.get(chunk.sequence_id)
            if lane is not None:
                first_row = batch.chunks[index]
                end = batch.table_starts[first_row]
                batch.tables[end - len(chunk.state) : end] = self._pool.spare_states[lane][::-1]
                self._spans[lane] = first_row, len(chunk.tokens)

    def advance(self, chunk: Chunk, count: int, threads: ThreadPool) -> None:
        """Takes the real state through the first `count` tokens of a chunk that has just run in a lane."""
        self._buffer.fill([replace(chunk, tokens=[0] * count, outputs=0)])
        threads.run(self._programs[self._lanes[chunk.sequence_id]])


def _rows_of_lane(records: Rows, lane: int) -> Rows:
    return Rows(records.data[lane * _CHUNK_ROWS * records.stride :], records.stride)
