"""Holds what the scheduler knows of a request."""

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from kobento.runners.base import BLOCK_SIZE, AttachedAdapter, Chunk

if TYPE_CHECKING:  # BentoML's supervisor imports this module, and has no use for numpy
    from kobento.runners.picture_tiles import PlacedTile, Tile

_ids = itertools.count()


@dataclass(eq=False)
class Group:
    """A group has the sequences of one request. Steps are shared among groups, however many sequences each has."""

    waiting: deque["Sequence"] = field(default_factory=deque)
    running: list["Sequence"] = field(default_factory=list)  # oldest first
    uncached_tokens: int = 0  # of its prompts, when they came
    scheduled_tokens: int = 0  # in all its chunks so far

    @property
    def size(self) -> int:
        """The tokens that it has asked for or has had, whichever are more."""
        return max(self.uncached_tokens, self.scheduled_tokens)

    @property
    def wants_more(self) -> bool:
        """Whether it could use more than the one token that every step gives it."""
        if self.waiting or len(self.running) > 1:
            return True
        return self.running[0].tokens_left > 1


@dataclass(eq=False)
class BlockTable:
    """A table lists the memory that a sequence holds while it runs. It gets a new one whenever it starts or stops."""

    blocks: list[int] = field(default_factory=list)  # position p lives in blocks[p // BLOCK_SIZE]
    state: list[int] = field(default_factory=list)  # the blocks of its recurrent state, which is that of `computed`
    computed: int = 0  # tokens whose keys and values are in `blocks`
    past_rope_boundary: bool = False  # they were computed with LongRoPE's second set of frequencies
    pauses: list[int] = field(default_factory=list)  # the lengths, in order, at which a chunk ends for a snapshot

    @property
    def capacity(self) -> int:
        """The number of tokens that its blocks can hold."""
        return len(self.blocks) * BLOCK_SIZE


class Tower(Protocol):
    """A tower computes the rows of tiles. Its work is counted in the language model's tokens."""

    def cost_of(self, tile: "Tile") -> int: ...

    def begin(self, tile: "Tile", adapter: Any) -> None:
        """Starts on a tile, and drops any other."""

    def advance(self, tokens: int) -> int:
        """Does so much work on the tile. If that finishes it, it returns how much is left over."""


@dataclass(frozen=True)
class Pictures:
    """These are the pictures of one prompt."""

    tiles: "list[PlacedTile]"
    contents: list[int]  # the prompt's tokens, with numbers from a picture's hash in the place of its placeholders
    filler: int  # the token that a runner takes in the place of those
    tower: Tower
    adapter: Any  # in the tower's own form


@dataclass(eq=False, kw_only=True)
class Sequence:
    """A sequence is one prompt, with the tokens that have been generated after it."""

    tokens: list[int]
    group: Group
    first_logit: int  # the first position whose logits are still needed; the last one, unless the prompt is scored
    adapter: AttachedAdapter | None = None
    cache_salt: str | None = None  # of its request
    types: list[int] = field(default_factory=list)  # as in a Chunk
    pictures: Pictures | None = None
    first_turn: int = 0  # the length of the prompt's first turn, often a system prompt that other chats start with
    id: int = field(default_factory=_ids.__next__)
    table: BlockTable = field(default_factory=BlockTable)
    reused: int = 0  # tokens that it found in the cache when it last started
    draft: list[int] = field(default_factory=list)  # guesses at the tokens to come, for the next step only

    @property
    def tokens_left(self) -> int:
        """The number of its tokens that are not computed yet. It is 1 while it decodes."""
        return len(self.tokens) - self.table.computed

    @property
    def contents(self) -> list[int]:
        """What the prefix cache knows it by: its tokens, but for those that pictures replace."""
        if not self.pictures:
            return self.tokens
        return self.pictures.contents + self.tokens[len(self.pictures.contents) :]

    @property
    def unseen_tiles(self) -> "list[Tile]":
        """The tiles that the tower must compute before the sequence goes on."""
        return self.unseen_after(self.table.computed)

    def unseen_after(self, length: int) -> "list[Tile]":
        """Returns the tiles without rows that reach past this many tokens."""
        if not self.pictures:
            return []
        return [placed.tile for placed in self.pictures.tiles if placed.stop > length and placed.tile.rows is None]

    def chunk(self, tokens: list[int], start: int, outputs: int, guesses: int = 0) -> Chunk:
        return Chunk(
            sequence_id=self.id,
            tokens=tokens,
            start=start,
            blocks=self.table.blocks,
            outputs=outputs,
            past_rope_boundary=self.table.past_rope_boundary,
            adapter=self.adapter,
            state=self.table.state,
            types=self.types,
            guesses=guesses,
            tiles=self.pictures.tiles if self.pictures else (),
        )


Schedule = list[tuple[Sequence, Chunk]]
