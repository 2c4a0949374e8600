"""Snapshots of a recurrent state, in the prefix cache.

Keys and values can be reused up to any token, but a state only at the very length that it had. It is also as large as
the keys and values of a thousand tokens or more. So it is kept only where a later prompt is likely to go on from.
"""

from collections.abc import Iterator

from kobento.engine.scheduling.block_pool import BlockContent, BlockPool
from kobento.engine.scheduling.sequences import Sequence
from kobento.runners.base import BLOCK_SIZE

# A prompt may end with a few tokens, such as `<think>`, that the next turn's prompt no longer has there.
BEFORE_THE_END = 8
# Two questions may begin with the same few words by chance, and a third one won't.
BEFORE_A_PARTING = 32
LEAST_GAIN = BLOCK_SIZE  # tokens past the snapshot that a sequence started from


def checkpoints(sequence: Sequence, shared: int) -> list[int]:
    """For one that has just started, and whose first `shared` tokens an earlier one had too.

    Its end needs none: a sequence that stops leaves its state itself.
    """
    end = len(sequence.tokens) - BEFORE_THE_END
    lengths = {sequence.first_turn, max(sequence.first_turn, shared - BEFORE_A_PARTING), end}
    return sorted(length for length in lengths if sequence.computed + LEAST_GAIN <= length <= end)


def parts(sequence: Sequence, length: int, count: int) -> Iterator[BlockContent]:
    """What each of its state's blocks holds after `length` tokens. They are cached, and evicted, one by one."""
    previous, tokens = sequence.block(length // BLOCK_SIZE, length)
    return (BlockContent(b"%b state %d" % (previous, index), tokens) for index in range(count))


def latest(pool: BlockPool, sequence: Sequence, most: int, count: int) -> tuple[int, list[int]]:
    """The length of the longest whole snapshot of its first `most` tokens, and that snapshot's blocks."""
    for length in range(most, 0, -1):
        if all(pool.find(part) is not None for part in parts(sequence, length, count)):
            return length, [block for part in parts(sequence, length, count) if (block := pool.find(part)) is not None]
    return 0, []
