"""What the scheduler knows of a request."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from kobento.engine.scheduling.block_pool import BlockContent
from kobento.runners.base import BLOCK_SIZE, AttachedAdapter

_ids = itertools.count()


@dataclass(eq=False)
class Group:
    """The sequences of one request. Steps are shared among groups, however many sequences each has."""

    waiting: deque["Sequence"] = field(default_factory=deque)
    running: list["Sequence"] = field(default_factory=list)  # oldest first
    asked: int = 0  # tokens of its prompts that were not cached when they came
    scheduled: int = 0  # tokens in all its chunks so far

    @property
    def size(self) -> int:
        return max(self.asked, self.scheduled)

    @property
    def wants_more(self) -> bool:
        """Than the one token that each step owes it."""
        return bool(self.waiting or self.running[1:]) or self.running[0].computed + 1 < len(self.running[0].tokens)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # what the model sees: the prompt, then the answer so far
    group: Group
    adapter: AttachedAdapter | None = None
    cache_salt: str | None = None  # of its request
    types: list[int] = field(default_factory=list)  # as in a Chunk
    id: int = field(default_factory=_ids.__next__)
    computed: int = 0  # tokens whose keys and values are in `blocks`
    blocks: list[int] = field(default_factory=list)
    state: list[int] = field(default_factory=list)  # the blocks of its recurrent state, which is that of `computed`
    keys: list[bytes] = field(default_factory=list)  # of its first blocks, which are full and computed
    shareable: bool = True
    long: bool = False  # it was past the runner's RoPE boundary when it last started
    reused: int = 0  # tokens that it found in the cache when it last started
    copied_from: int | None = None  # the block that the last of those came from, which it does not hold
    wanted: int = -1  # the first position whose logits are still needed; the last one, unless the prompt is scored
    draft: list[int] = field(default_factory=list)  # guesses at the tokens to come, for the next step only
    first_turn: int = 0  # its length; it is often a system prompt, which other chats will start with
    checkpoints: list[int] = field(default_factory=list)  # the lengths, in order, at which its state is yet to be kept
    snapshots: list[BlockContent] = field(default_factory=list)  # the parts of those that it has taken or left

    def __post_init__(self) -> None:
        self.wanted = len(self.tokens) - 1

    @property
    def salt(self) -> bytes:
        """Sequences share a prefix only if this is equal: their keys and values are, and their requests allow it."""
        return repr((self.adapter.version if self.adapter else 0, self.long, self.cache_salt)).encode()

    def can_skip_to(self, other: "Sequence", length: int) -> bool:
        """By taking the other's state after so many tokens."""
        is_behind = self.shareable and self.computed < length <= self.wanted
        return is_behind and self.salt == other.salt and self.tokens[:length] == other.tokens[:length]

    def open_block(self, stop: int) -> BlockContent:
        """The first block that has no key yet, up to position `stop`."""
        return self.block(len(self.keys), stop)

    def block(self, index: int, stop: int) -> BlockContent:
        """Up to position `stop`. The blocks before it have keys."""
        tokens = self.tokens[index * BLOCK_SIZE : min(stop, (index + 1) * BLOCK_SIZE)]
        return BlockContent(self.keys[index - 1] if index else self.salt, tuple(tokens))
