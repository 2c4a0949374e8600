"""A step's chunks as the kernels see them: one row for each token, all sequences end to end."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kobento.runners.base import BLOCK_SIZE, Chunk, StepLimits, blocks_for
from kobento.runners.models.config import Embedding
from kobento.runners.native.memory import Ints
from kobento.runners.picture_tiles import Floats, coordinates_of, rows_within

# These are the indices of Batch.counts. An operation runs over the rows of one of the first three. ROUTED has a row for
# each token and each expert that it has chosen, so the kernels count it during the step.
TOKENS, OUTPUTS, ROUTED, QUERY_GROUPS, CHUNKS, TABLE_ENTRIES = range(6)


class Batch(NamedTuple):
    """A step, as one table of named columns. Those of TOKEN_COLUMNS have a row for each token."""

    counts: Ints
    tokens: Ints
    positions: Ints
    past_rope_boundary: Ints  # 1 if its sequence takes LongRoPE's second set of frequencies
    table_starts: Ints  # where its sequence's blocks start in `tables`; those of its state go backwards from there
    lengths: Ints  # for an encoder: the length of its sequence
    types: Ints  # for an encoder: which text of a pair it is in
    ordinals: Ints  # for an encoder that doesn't count its padding: its row in the table of positions
    coordinates: Ints  # [3, row]: for a RoPE with axes; in a sequence without pictures, each is its position
    tables: Ints  # the blocks of every chunk, end to end
    query_groups: Ints  # group g is rows query_groups[g] to query_groups[g + 1]
    output_rows: Ints  # [output]: the rows whose logits are wanted
    chunks: Ints  # chunk c is rows chunks[c] to chunks[c + 1]


TOKEN_COLUMNS = ("tokens", "positions", "past_rope_boundary", "table_starts", "lengths", "types", "ordinals")


class BatchBuffer:
    """The owner of a Batch's arrays. The kernels check nothing, so every index is checked here."""

    def __init__(
        self, limits: StepLimits, vocab_size: int, context: int, block_count: int, state_blocks: int = 0
    ) -> None:
        self.limits = limits
        self._vocab_size = vocab_size
        self._context = context
        self._block_count = block_count
        self._state_blocks = state_blocks
        sizes = dict.fromkeys(TOKEN_COLUMNS, limits.rows) | {
            "counts": TABLE_ENTRIES + 1,
            "tables": limits.sequences * (state_blocks + blocks_for(context)),
            "query_groups": limits.rows + 1,
            "output_rows": limits.outputs,
            "chunks": limits.sequences + 1,
        }
        columns = {name: np.zeros(size, np.int64) for name, size in sizes.items()}
        self.batch = Batch(coordinates=np.zeros((3, limits.rows), np.int64), **columns)

    def fill(self, chunks: Sequence[Chunk]) -> list[int]:
        """Writes the chunks into the batch, and returns the token of each row."""
        columns: dict[str, list[int]] = defaultdict(list)
        for chunk in chunks:
            self._append(chunk, columns)
        self._check(columns)

        rows = len(columns["tokens"])
        counts = self.batch.counts
        counts[TOKENS] = rows
        counts[OUTPUTS] = len(columns["output_rows"])
        counts[ROUTED] = 0
        counts[QUERY_GROUPS] = len(columns["query_groups"])
        counts[CHUNKS] = len(chunks)
        counts[TABLE_ENTRIES] = len(columns["tables"])
        columns["query_groups"].append(rows)  # the end of the last one
        columns["chunks"].append(rows)
        for name, values in columns.items():
            getattr(self.batch, name)[: len(values)] = values
        self.batch.coordinates[:, :rows] = self.batch.positions[:rows]
        for chunk, first_row in zip(chunks, columns["chunks"], strict=False):
            if chunk.tiles:
                own_rows = slice(first_row, first_row + len(chunk.tokens))
                self.batch.coordinates[:, own_rows] = coordinates_of(chunk.tiles, chunk.start, chunk.stop)
        return columns["tokens"]

    def _append(self, chunk: Chunk, columns: dict[str, list[int]]) -> None:
        first_row = len(columns["tokens"])
        count = len(chunk.tokens)
        stop = chunk.start + count
        seen = len(chunk.whole) or stop  # how many keys it may read
        if not 0 <= chunk.start < stop <= seen <= min(self._context, len(chunk.blocks) * BLOCK_SIZE):
            raise ValueError(f"positions {chunk.start} to {stop} are outside the context or the chunk's blocks")
        if len(chunk.state) != self._state_blocks:
            raise ValueError("a part of the recurrent state is outside the chunk's blocks")
        columns["chunks"].append(first_row)
        columns["query_groups"] += range(first_row, first_row + count, _even_share(count, self.limits.query_group))
        columns["tokens"] += chunk.tokens
        columns["positions"] += range(chunk.start, stop)
        columns["past_rope_boundary"] += [chunk.past_rope_boundary] * count
        columns["tables"] += reversed(chunk.state)
        columns["table_starts"] += [len(columns["tables"])] * count
        columns["tables"] += chunk.blocks[: blocks_for(seen)]
        outputs = min(chunk.outputs, count)
        first_output = first_row if self.limits.bidirectional else first_row + count - outputs
        columns["output_rows"] += range(first_output, first_output + outputs)

    def _check(self, columns: dict[str, list[int]]) -> None:
        """Raises ValueError if the step is too large, or names a token or a block that doesn't exist."""
        limits = self.limits
        tokens = columns["tokens"]
        tables = columns["tables"]
        chunks = len(columns["chunks"])
        outputs = len(columns["output_rows"])
        if len(tokens) > limits.rows or chunks > limits.sequences or outputs > limits.outputs:
            raise ValueError(f"{len(tokens)} tokens in {chunks} chunks are too many for one step")
        if min(tokens) < 0 or max(tokens) >= self._vocab_size:
            raise ValueError("a token id is outside the vocabulary")
        if min(tables) < 0 or max(tables) >= self._block_count:
            raise ValueError("a block is outside the pool")

    def fill_for_encoder(self, chunks: Sequence[Chunk], embedding: Embedding) -> None:
        """Writes the columns that only an encoder has. The same chunks must have gone through `fill`."""
        batch = self.batch
        for index, chunk in enumerate(chunks):
            if chunk.start and not chunk.whole:
                raise ValueError("an encoder's chunk comes without the rest of its sequence")
            whole = chunk.whole or chunk.tokens
            own = slice(chunk.start, chunk.start + len(chunk.tokens))
            rows = slice(batch.chunks[index], batch.chunks[index + 1])
            batch.lengths[rows] = len(whole)
            if embedding.types:
                if not set(chunk.types[own]) <= set(range(embedding.types.shape[0])):
                    raise ValueError("a token has a type that the model lacks")
                batch.types[rows] = chunk.types[own] or 0
            if embedding.padding is not None:  # padding tokens take row 0, and the others are numbered from 1
                is_counted = np.array(whole[: own.stop]) != embedding.padding
                batch.ordinals[rows] = (is_counted.cumsum() * is_counted)[own]


def tile_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[slice, Floats]]:
    """Yields each run of a step's rows that belongs to a picture's tile, with what replaces their embeddings."""
    first_row = 0
    for chunk in chunks:
        for run, rows in rows_within(chunk.tiles, chunk.start, chunk.stop):
            yield slice(first_row + run.start, first_row + run.stop), rows
        first_row += len(chunk.tokens)


def _even_share(count: int, most: int) -> int:
    """Returns the size that cuts `count` tokens evenly into the fewest groups of at most `most`.

    20 tokens are two groups of 10, since groups of 16 and 4 would leave a thread waiting.
    """
    return math.ceil(count / math.ceil(count / most))
