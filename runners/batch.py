"""A step's chunks as the kernels see them: one row for each token, all sequences end to end."""

import math
from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from kobento.runners.base import BLOCK_SIZE, Chunk, StepLimits, blocks_for
from kobento.runners.models.config import Encoder
from kobento.runners.native.memory import Ints

# Each indexes Batch.counts. The first three are what an operation's rows can be. A step itself counts ROUTED, which
# has a row for each token and each expert that it has chosen.
TOKENS, OUTPUTS, ROUTED, QUERY_GROUPS, CHUNKS, TABLE_ENTRIES = range(6)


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
    # Only for an encoder:
    lengths: Ints  # [row]: of its sequence
    types: Ints  # [row]: which text of a pair it is in
    ordinals: Ints  # [row]: its row in the table of positions


class BatchBuffer:
    """Owns a Batch's arrays. The kernels check nothing, so every index is checked here."""

    def __init__(
        self, limits: StepLimits, vocab_size: int, context: int, block_count: int, state_blocks: int = 0
    ) -> None:
        self.limits = limits
        self._vocab_size = vocab_size
        self._context = context
        self._block_count = block_count
        self._state_blocks = state_blocks
        sizes = {
            "counts": 6,
            "tables": limits.sequences * (state_blocks + blocks_for(context)),
            "query_groups": limits.rows + 1,
            "output_rows": limits.outputs,
            "chunks": limits.sequences + 1,
        }
        self.batch = Batch(*(np.zeros(sizes.get(name, limits.rows), np.int64) for name in Batch._fields))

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
        limits = self.limits
        for chunk in chunks:
            count = len(chunk.tokens)
            stop = chunk.start + len(chunk.tokens)
            if not 0 <= chunk.start < stop <= min(self._context, len(chunk.blocks) * BLOCK_SIZE):
                raise ValueError(f"positions {chunk.start} to {stop} are outside the context or the chunk's blocks")
            if len(chunk.state) != self._state_blocks:
                raise ValueError("a part of the recurrent state is outside the chunk's blocks")
            tables += reversed(chunk.state)
            query_groups += range(len(tokens), len(tokens) + count, _even_share(count, limits.query_group))
            tokens += chunk.tokens
            positions += range(chunk.start, stop)
            long += [chunk.long] * count
            table_starts += [len(tables)] * count
            tables += chunk.blocks[: blocks_for(stop)]
            outputs = min(chunk.outputs, count)
            first_output = bounds[-1] if limits.whole else len(tokens) - outputs
            output_rows += range(first_output, first_output + outputs)
            bounds.append(len(tokens))
        if len(tokens) > limits.rows or len(chunks) > limits.sequences or len(output_rows) > limits.outputs:
            raise ValueError(f"{len(tokens)} tokens in {len(chunks)} chunks are too many for one step")
        if min(tokens) < 0 or max(tokens) >= self._vocab_size:
            raise ValueError("a token id is outside the vocabulary")
        if min(tables) < 0 or max(tables) >= self._block_count:
            raise ValueError("a block is outside the pool")

        counts = [len(tokens), len(output_rows), 0, len(query_groups), len(chunks), len(tables)]
        query_groups.append(len(tokens))
        columns = counts, tokens, positions, long, table_starts, tables, query_groups, output_rows, bounds
        for array, values in zip(self.batch, columns, strict=False):
            array[: len(values)] = values
        return tokens

    def fill_for_encoder(self, chunks: Sequence[Chunk], encoder: Encoder) -> None:
        """After `fill`."""
        batch = self.batch
        for chunk, rows in zip(chunks, starmap(slice, pairwise(batch.chunks)), strict=False):
            if chunk.start or not set(chunk.types) <= set(range(encoder.types.shape[0])):
                raise ValueError("an encoder's chunk is not a whole sequence, or has a token type that the model lacks")
            batch.lengths[rows] = len(chunk.tokens)
            batch.types[rows] = chunk.types or 0
            counted = batch.tokens[rows] != encoder.padding
            batch.ordinals[rows] = batch.positions[rows] if encoder.padding is None else counted.cumsum() * counted


def _even_share(count: int, most: int) -> int:
    """20 tokens are two groups of 10, since groups of 16 and 4 would leave a thread waiting."""
    return math.ceil(count / math.ceil(count / most))
