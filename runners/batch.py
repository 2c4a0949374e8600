"""A step's chunks as the kernels see them: one row for each token, all sequences end to end."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kobento.runners.base import BLOCK_SIZE, MAX_BATCH_OUTPUTS, MAX_BATCH_SEQUENCES, MAX_BATCH_TOKENS, Chunk, blocks_for
from kobento.runners.native.memory import Ints

# Each indexes Batch.counts. The first three are what an operation's rows can be. A step itself counts ROUTED, which
# has a row for each token and each expert that it has chosen.
TOKENS, OUTPUTS, ROUTED, QUERY_GROUPS, CHUNKS, TABLE_ENTRIES = range(6)

QUERY_GROUP = 16  # at most this many neighbouring tokens of a sequence attend in one pass over its keys


class Batch(NamedTuple):
    counts: Ints
    tokens: Ints  # [row]
    positions: Ints  # [row]
    long: Ints  # [row]: 1 if its sequence takes LongRoPE's second set of frequencies
    table_starts: (
        Ints  # [row]: where its sequence's blocks start in `tables`; those of its state go backwards from there
    )
    tables: Ints
    query_groups: Ints  # group g is rows query_groups[g] to query_groups[g + 1]
    output_rows: Ints  # [output]: the rows whose logits are wanted
    chunks: Ints  # chunk c is rows chunks[c] to chunks[c + 1]


class BatchBuffer:
    """Owns a Batch's arrays. The kernels check nothing, so every index is checked here."""

    def __init__(self, vocab_size: int, context: int, block_count: int, state_blocks: int = 0) -> None:
        self._vocab_size = vocab_size
        self._context = context
        self._block_count = block_count
        self._state_blocks = state_blocks
        self.batch = Batch(
            counts=np.zeros(6, np.int64),
            tokens=np.zeros(MAX_BATCH_TOKENS, np.int64),
            positions=np.zeros(MAX_BATCH_TOKENS, np.int64),
            long=np.zeros(MAX_BATCH_TOKENS, np.int64),
            table_starts=np.zeros(MAX_BATCH_TOKENS, np.int64),
            tables=np.zeros(MAX_BATCH_SEQUENCES * (state_blocks + blocks_for(context)), np.int64),
            query_groups=np.zeros(MAX_BATCH_TOKENS + 1, np.int64),
            output_rows=np.zeros(MAX_BATCH_OUTPUTS, np.int64),
            chunks=np.zeros(MAX_BATCH_SEQUENCES + 1, np.int64),
        )

    def fill(self, chunks: Sequence[Chunk]) -> list[int]:
        """Returns the token of each row."""
        tokens: list[int] = []
        positions: list[int] = []
        long: list[int] = []
        table_starts: list[int] = []
        tables: list[int] = []
        query_groups: list[int] = []
        output_rows: list[int] = []
        bounds = [0]
        for chunk in chunks:
            count = len(chunk.tokens)
            stop = chunk.start + len(chunk.tokens)
            if not 0 <= chunk.start < stop <= min(self._context, len(chunk.blocks) * BLOCK_SIZE):
                raise ValueError(f"positions {chunk.start} to {stop} are outside the context or the chunk's blocks")
            if len(chunk.state) != self._state_blocks:
                raise ValueError("a part of the recurrent state is outside the chunk's blocks")
            tables += reversed(chunk.state)
            query_groups += range(len(tokens), len(tokens) + count, _even_share(count))
            tokens += chunk.tokens
            positions += range(chunk.start, stop)
            long += [chunk.long] * count
            table_starts += [len(tables)] * count
            tables += chunk.blocks[: blocks_for(stop)]
            output_rows += range(len(tokens) - min(chunk.outputs, count), len(tokens))
            bounds.append(len(tokens))
        if len(tokens) > MAX_BATCH_TOKENS or len(chunks) > MAX_BATCH_SEQUENCES or len(output_rows) > MAX_BATCH_OUTPUTS:
            raise ValueError(f"{len(tokens)} tokens in {len(chunks)} chunks are too many for one step")
        if min(tokens) < 0 or max(tokens) >= self._vocab_size:
            raise ValueError("a token id is outside the vocabulary")
        if min(tables) < 0 or max(tables) >= self._block_count:
            raise ValueError("a block is outside the pool")

        counts = [len(tokens), len(output_rows), 0, len(query_groups), len(chunks), len(tables)]
        query_groups.append(len(tokens))
        columns = counts, tokens, positions, long, table_starts, tables, query_groups, output_rows, bounds
        for array, values in zip(self.batch, columns, strict=True):
            array[: len(values)] = values
        return tokens


def _even_share(count: int) -> int:
    """20 tokens are two groups of 10, since groups of 16 and 4 would leave a thread waiting."""
    return math.ceil(count / math.ceil(count / QUERY_GROUP))
