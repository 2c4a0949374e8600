"""Who holds which KV block, and which blocks hold a known prefix. Only numbers: the runner has the memory."""

import hashlib
import operator
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from runners.base import blocks_for

IDLE_PREFIX_BLOCKS = blocks_for(16384)


def prefix_key(previous: bytes, tokens: list[int]) -> bytes:
    """Names a full block by its tokens and, through `previous`, all the tokens before them."""
    return hashlib.blake2b(previous + array("q", tokens).tobytes(), digest_size=20).digest()


def _tail_key(previous: bytes) -> bytes:
    return previous + b" tail"


class BlockPool:
    """A block is held (by one or more sequences), idle (not held, but its prefix can be found) or free.

    Free blocks are reused last in, first out, and only so many stay idle. So a large pool touches no more
    memory than its busiest moment needed, plus the idle prefixes.
    """

    def __init__(self, count: int, most_idle: int = IDLE_PREFIX_BLOCKS) -> None:
        self.count, self._most_idle = count, most_idle
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._tails: dict[int, list[int]] = {}  # the tokens of the idle blocks that aren't full

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def allocate(self) -> int:
        if not self._free:
            self._forget(next(iter(self._idle)))
        block = self._free.pop()
        self._holders[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, key: bytes) -> None:
        """The block is computed, as far as its key says. If a twin was published first, that one stays."""
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def withdraw(self, blocks: Iterable[int]) -> None:
        """Undoes `publish` for blocks that are held."""
        for block in self._keys.keys() & blocks:
            del self._by_key[self._keys.pop(block)]

    def leave_tail(self, block: int, previous: bytes, tokens: list[int]) -> None:
        """A block that is about to be released holds these few tokens after the prefix `previous`.

        The next turn of a conversation goes on from there. A prefix keeps only its latest tail.
        """
        if (older := self.find(_tail_key(previous))) is not None:
            self._forget(older)
        self.publish(block, _tail_key(previous))
        self._tails[block] = tokens

    def take_tail(self, previous: bytes, tokens: list[int]) -> tuple[list[int], int]:
        """The tail that starts as `tokens` do, if there is one, and how many are the same. It is the taker's alone."""
        block = self.find(_tail_key(previous))
        if block is None or self._tails[block][:1] != tokens[:1]:
            return [], 0
        same = sum(takewhile(bool, map(operator.eq, self._tails[block], tokens)))
        self._forget(block)
        return [self.allocate()], same  # the block that was freed last

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._free.append(block)
        while len(self._idle) > self._most_idle:
            self._forget(next(iter(self._idle)))

    def _forget(self, block: int) -> None:
        del self._idle[block], self._by_key[self._keys.pop(block)]
        self._tails.pop(block, None)
        self._free.append(block)
