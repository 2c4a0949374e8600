"""Draws the tokens of many rows of logits at once, on a runner's threads. Each row is one task."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kobento.runners.base import StepLimits
from kobento.runners.batch import OUTPUTS, Batch, BatchBuffer
from kobento.runners.cpu.operations import in_tasks
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.native.draw import DRAW, PADDING
from kobento.runners.native.entry_points import EntryPoint, caller
from kobento.runners.native.memory import Floats, Ints, Rows, Struct, aligned_floats, reader, row_of


class Draw(NamedTuple):
    """One row's arguments, which mean what they do in native/draw.py."""

    logits: Floats
    size: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    chance: float


class DrawTokens(NamedTuple):
    """Writes the token of each Draw, or NOT_FINITE, to `tokens`."""

    draws: Ints  # [row]: their addresses
    tokens: Ints  # [row]
    draw: EntryPoint
    weights: Rows  # scratch, with a row for each thread
    ids: Ints  # scratch of the same shape


_read_draw = reader(Draw)
_call_draw = caller(int, Floats, int, Floats, Ints, float, int, float, float, float)


def count_draws(op: DrawTokens, batch: Batch, rows: int) -> int:
    return rows


@in_tasks(count_draws)
def draw_tokens(op: DrawTokens, batch: Batch, rows: int, task: int, thread: int) -> None:
    logits, size, temperature, top_k, top_p, min_p, chance = _read_draw(op.draws[task])
    weights = row_of(op.weights, thread)
    ids = op.ids[thread * op.weights.stride :]
    op.tokens[task] = _call_draw(op.draw, logits, size, weights, ids, temperature, top_k, top_p, min_p, chance)


class SharedDrawer:
    """Has a pool's threads draw for up to a step's sequences, from rows of at most `vocab_size` logits."""

    def __init__(self, pool: ThreadPool, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._pool = pool
        self._batch = BatchBuffer(StepLimits(), vocab_size=1, context=1, block_count=1).batch
        stride = vocab_size + PADDING
        self._op = DrawTokens(
            draws=np.zeros(StepLimits.sequences, np.int64),
            tokens=np.zeros(StepLimits.sequences, np.int64),
            draw=DRAW,
            weights=Rows(aligned_floats(pool.threads * stride), stride),
            ids=np.zeros(pool.threads * stride, np.int64),
        )
        self._program = AssembledProgram([(self._op, OUTPUTS)], self._batch)

    def tokens(self, draws: Sequence[Draw]) -> list[int]:
        """Returns the token of each draw, or NOT_FINITE."""
        if any(draw.size > self.vocab_size for draw in draws):
            raise ValueError("a row of logits is longer than the vocabulary")
        structs = [Struct(draw) for draw in draws]
        self._op.draws[: len(draws)] = [struct.address for struct in structs]
        self._batch.counts[OUTPUTS] = len(draws)
        self._pool.run(self._program, release_gil=False)
        return self._op.tokens[: len(draws)].tolist()
