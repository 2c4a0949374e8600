"""Finds what earlier sequences have computed of a prompt, and keeps what this one computes for later ones.

A block is known by its tokens and by the key of the block before it. The first block's is a salt, which stands for all
else that must be equal: the adapter, LongRoPE's frequencies and the request's `cache_salt`. A picture's
tokens are known by a hash of its pixels and size.

Keys and values can be reused up to any token, but a recurrent state only at the very length that it had. It is also as
large as the keys and values of a thousand tokens or more. So a snapshot of it is kept only where a later prompt is
likely to go on from.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kobento.engine.scheduling.block_pool import BlockContent, BlockPool
from kobento.engine.scheduling.sequences import Sequence
from kobento.runners.base import BLOCK_SIZE

# A prompt may end with a few tokens, such as `<think>`, that the next turn's prompt no longer has there.
BEFORE_THE_END = 8
# A snapshot goes this many tokens before the place where two prompts part. Their last shared words may be alike only by
# chance, and a third prompt won't have them.
BEFORE_A_PARTING = 32
LEAST_GAIN = BLOCK_SIZE  # a new snapshot lies at least so many tokens past the one that its sequence started from


class Match(NamedTuple):
    """A match is what the cache has of a sequence. It is valid until the pool next changes."""

    shared: int  # tokens whose keys and values the cache has
    length: int  # those that can be reused, which with a recurrent state are those of a snapshot
    blocks: list[int]  # the whole ones among those
    partial: int | None  # the block that starts with the rest
    snapshot: list[int]
    keys: list[bytes]  # the salt, and then the key of each of `blocks`


@dataclass
class _Record:
    """A record is what the cache remembers of a sequence that takes part in it."""

    keys: list[bytes] = field(default_factory=list)  # the salt, and then the keys of its full and computed blocks
    copied_from: int | None = None  # the block that its last reused tokens came from, which it does not hold
    snapshots: list[BlockContent] = field(default_factory=list)  # the parts of those that it has taken or left


class PrefixCache:
    """A sequence takes part from `add` on, until it is removed. Any other finds nothing here, and leaves nothing."""

    def __init__(self, pool: BlockPool, state_blocks: int, copy_block: Callable[[int, int], None]) -> None:
        self._pool = pool
        self._state_blocks = state_blocks
        self._copy_block = copy_block
        self._records: dict[Sequence, _Record] = {}

    def add(self, sequence: Sequence) -> None:
        self._records[sequence] = _Record()

    def remove(self, sequence: Sequence) -> None:
        """Forgets the sequence. What it has published stays."""
        self._records.pop(sequence, None)

    def match(self, sequence: Sequence, past_rope_boundary: bool) -> Match:
        """Returns what the cache has of the sequence, and changes nothing.

        The tokens whose logits are needed are never part of a match.
        """
        tokens = sequence.contents
        most = sequence.first_logit if sequence in self._records else 0
        adapter_version = sequence.adapter.version if sequence.adapter else 0
        keys = [repr((adapter_version, past_rope_boundary, sequence.cache_salt)).encode()]
        blocks: list[int] = []
        while len(blocks) < most // BLOCK_SIZE:
            content = _content(tokens, keys, len(blocks), most)
            block = self._pool.find(content)
            if block is None:
                break
            keys.append(content.key())
            blocks.append(block)
        in_closest, closest = self._pool.closest(_content(tokens, keys, len(blocks), most))
        shared = len(blocks) * BLOCK_SIZE + in_closest
        length = shared
        snapshot: list[int] = []
        if self._state_blocks:
            length, snapshot = self._latest_snapshot(tokens, keys, shared)
        whole, rest = divmod(length, BLOCK_SIZE)
        partial = None
        if rest:
            partial = blocks[whole] if whole < len(blocks) else closest
        return Match(shared, length, blocks[:whole], partial, snapshot, keys[: 1 + whole])

    def resume(self, sequence: Sequence, match: Match) -> None:
        """Notes that the sequence has started from the match, and plans its snapshots."""
        if record := self._records.get(sequence):
            record.keys = match.keys
            record.copied_from = match.partial
            if sequence.table.state:
                sequence.table.pauses = _snapshot_lengths(sequence, match.shared)
                self.publish_snapshot(sequence)  # in place of the one that it has taken over

    def publish(self, sequence: Sequence) -> None:
        """Offers the blocks that the sequence has filled since the last call."""
        if record := self._records.get(sequence):
            table = sequence.table
            for index in range(len(record.keys) - 1, table.computed // BLOCK_SIZE):
                content = _content(sequence.contents, record.keys, index, table.computed)
                self._pool.publish(table.blocks[index], content)
                record.keys.append(content.key())

    def publish_rest(self, sequence: Sequence) -> None:
        """Offers the state and the last block of a sequence that is about to give them up, without a copy."""
        for block, content in self._still_changing(sequence):
            self._pool.publish(block, content)

    def publish_snapshot(self, sequence: Sequence) -> bool:
        """Offers copies of all that the sequence will go on to change, and returns whether there was room for them."""
        originals = self._still_changing(sequence)
        if len(originals) > self._pool.available:  # a snapshot is never worth a preemption
            return False
        copies = [self._pool.allocate() for _ in originals]
        for copy, (original, content) in zip(copies, originals, strict=True):
            self._copy_block(original, copy)
            self._pool.publish(copy, content)
        self._pool.release(copies)
        return bool(copies)

    def invalidate(self, sequence: Sequence) -> None:
        """Withdraws all that the sequence has used or left, and removes it. One NaN spoils the tokens before it too."""
        self._pool.withdraw(sequence.table.blocks)
        if record := self._records.pop(sequence, None):
            self._pool.withdraw(block for block in map(self._pool.find, record.snapshots) if block is not None)
            if record.copied_from is not None:
                self._pool.withdraw([record.copied_from])

    def can_skip_to(self, sequence: Sequence, leader: Sequence, length: int) -> bool:
        """Whether a running sequence would gain by starting again from the leader's snapshot at this length."""
        if sequence not in self._records or not sequence.table.computed < length <= sequence.first_logit:
            return False
        same_salt = self._records[sequence].keys[0] == self._records[leader].keys[0]
        return same_salt and sequence.contents[:length] == leader.contents[:length]

    def _still_changing(self, sequence: Sequence) -> list[tuple[int, BlockContent]]:
        """Returns the blocks of its state, and one that it has filled in part, each with what it holds now."""
        record = self._records.get(sequence)
        table = sequence.table
        if not (record and table.computed):
            return []
        parts = self._state_parts(sequence.contents, record.keys, table.computed)
        record.snapshots += parts
        found = list(zip(table.state, parts, strict=True))
        index, filled = divmod(table.computed, BLOCK_SIZE)
        if filled:
            found.append((table.blocks[index], _content(sequence.contents, record.keys, index, table.computed)))
        return found

    def _state_parts(self, tokens: list[int], keys: list[bytes], length: int) -> list[BlockContent]:
        """Returns what each block of a state holds after `length` tokens. They are cached, and evicted, one by one."""
        last_block = _content(tokens, keys, length // BLOCK_SIZE, length)
        return [_state_part(last_block, index) for index in range(self._state_blocks)]

    def _latest_snapshot(self, tokens: list[int], keys: list[bytes], most: int) -> tuple[int, list[int]]:
        """Returns the length of the longest whole snapshot of the first `most` tokens, and that snapshot's blocks."""
        for length in range(most, 0, -1):
            last_block = _content(tokens, keys, length // BLOCK_SIZE, length)
            if self._pool.find(_state_part(last_block, 0)) is None:  # as it is at nearly every length
                continue
            found = map(self._pool.find, self._state_parts(tokens, keys, length))
            blocks = [block for block in found if block is not None]
            if len(blocks) == self._state_blocks:
                return length, blocks
        return 0, []


def _content(tokens: list[int], keys: list[bytes], index: int, stop: int) -> BlockContent:
    """Returns what a sequence's block holds, up to position `stop`."""
    start = index * BLOCK_SIZE
    return BlockContent(keys[index], tuple(tokens[start : min(stop, start + BLOCK_SIZE)]))


def _state_part(beside: BlockContent, index: int) -> BlockContent:
    """Returns the name of one block of the state that a sequence has at the end of this content."""
    return BlockContent(b"%b state %d" % (beside.previous, index), beside.tokens)


def _snapshot_lengths(sequence: Sequence, shared: int) -> list[int]:
    """Returns the lengths at which a sequence that has just started is to leave snapshots.

    An earlier sequence had its first `shared` tokens too. Its end needs no snapshot: a sequence that stops leaves its
    state itself.
    """
    end = len(sequence.tokens) - BEFORE_THE_END
    lengths = {sequence.first_turn, max(sequence.first_turn, shared - BEFORE_A_PARTING), end}
    if sequence.pictures:  # another question may follow the same pictures
        lengths.add(min(end, sequence.pictures.tiles[-1].stop))
    return sorted(length for length in lengths if sequence.table.computed + LEAST_GAIN <= length <= end)
