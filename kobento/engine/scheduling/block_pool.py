"""Records who holds each KV block, and which blocks hold a known prefix. The runner has the memory itself."""

import bisect
import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple


class BlockContent(NamedTuple):
    """This names what a block holds. The block need not be full."""

    previous: bytes  # the key of the block before it
    tokens: tuple[int, ...]

    def key(self) -> bytes:
        """Returns a hash that stands for its tokens and all the tokens before them."""
        return hashlib.blake2b(self.previous + array("q", self.tokens).tobytes(), digest_size=20).digest()

    def tokens_shared_with(self, other: "BlockContent") -> int:
        """Returns how many tokens both start with, or 0 if they follow different blocks."""
        if self.previous != other.previous:
            return 0
        count = 0
        for token, other_token in zip(self.tokens, other.tokens, strict=False):
            if token != other_token:
                break
            count += 1
        return count


class BlockPool:
    """A block is held (by one or more sequences), idle (not held, but its content can be found) or free.

    Free blocks are reused last in, first out, so a pool touches no more memory than its prefixes and its busiest
    moment need.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders: dict[int, int] = {}
        self._by_content: dict[BlockContent, int] = {}
        self._contents: dict[int, BlockContent] = {}
        self._sorted: list[BlockContent] = []  # the published contents, sorted so that `closest` can bisect them

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def allocate(self) -> int:
        if not self._free:
            self.withdraw([next(iter(self._idle))])
        block = self._free.pop()
        self._holders[block] = 1
        return block

    def find(self, content: BlockContent) -> int | None:
        return self._by_content.get(content)

    def closest(self, content: BlockContent) -> tuple[int, int]:
        """Returns the most of these tokens that any block starts with, and that block.

        If the count is 0, the block means nothing.
        """
        place = bisect.bisect(self._sorted, content)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        matches = ((content.tokens_shared_with(other), self._by_content[other]) for other in neighbours)
        return max(matches, default=(0, 0))

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, content: BlockContent) -> None:
        """Lets others find a block that is computed, and won't change while it is held.

        If another block has the same content, this one replaces it only if that one is idle.
        """
        twin = self.find(content)
        if twin is not None and twin in self._idle:
            self.withdraw([twin])
        if content not in self._by_content:
            self._by_content[content] = block
            self._contents[block] = content
            bisect.insort(self._sorted, content)

    def withdraw(self, blocks: Iterable[int]) -> None:
        """Undoes `publish` for each of these blocks."""
        for block in blocks:
            if content := self._contents.pop(block, None):
                del self._by_content[content]
                del self._sorted[bisect.bisect_left(self._sorted, content)]
            if block in self._idle:
                del self._idle[block]
                self._free.append(block)

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._contents:
                    self._idle[block] = None
                else:
                    self._free.append(block)
