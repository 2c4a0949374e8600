"""Responses and Messages both give an answer as a list of blocks, each of which opens, grows and closes."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from kobento.engine.requests import Delta
from kobento.protocol.api import Reply, new_id
from kobento.protocol.fields import Json

BlockKind = Literal["thinking", "text", "call"]


@dataclass
class Block:
    """A block is a stretch of thinking, a stretch of text, or one tool call."""

    kind: BlockKind
    index: int
    name: str = ""  # the function's, in a call
    text: str = ""  # in a call, this holds the arguments
    cut_off: bool = False
    key: str = field(default_factory=lambda: new_id(""))  # each of the block's ids is a prefix followed by this


class BlockReply(Reply):
    """This reply cuts an answer into blocks. The whole reply is its own stream, added up."""

    def __init__(self, may_be_empty: bool = False) -> None:
        self._may_be_empty = may_be_empty
        self._blocks: list[Block] = []

    @abstractmethod
    def _opened(self, block: Block) -> Iterable[Json]:
        """Returns the events that open a block."""

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Iterable[Json]:
        """Returns the events that add `text` to a block."""

    @abstractmethod
    def _closed(self, block: Block) -> Iterable[Json]:
        """Returns the events that close a block."""

    @abstractmethod
    def _finished(self, last: Delta) -> Iterable[Json]:
        """Returns the events that follow the last block."""

    @abstractmethod
    def _result(self, last: Delta) -> Json:
        """Returns the whole reply, once all its blocks are closed."""

    def whole(self, answers: list[Delta]) -> Json:
        (answer,) = answers
        list(self.events(answer))  # running through the events builds the blocks
        return self._result(answer)

    def events(self, delta: Delta) -> Iterator[Json]:
        pieces: list[tuple[BlockKind, str, str]] = [("thinking", "", delta.reasoning), ("text", "", delta.text)]
        pieces += [("call", call.name, call.arguments) for call in delta.tool_calls]
        for kind, name, text in pieces:
            # Only the first piece of a call has a name, so a name always begins a block.
            if name or (text and not (self._blocks and self._blocks[-1].kind == kind)):
                yield from self._begin(kind, name)
            if text:
                self._blocks[-1].text += text
                yield from self._grown(self._blocks[-1], text)
        if delta.finish_reason:
            if not (self._blocks or self._may_be_empty):  # clients read the first block without a check
                yield from self._begin("text", "")
            if self._blocks:
                last = self._blocks[-1]
                last.cut_off = delta.in_call if last.kind == "call" else delta.finish_reason == "length"
                yield from self._closed(last)
            yield from self._finished(delta)

    def _begin(self, kind: BlockKind, name: str) -> Iterator[Json]:
        """Yields the events that close the open block, if there is one, and open a new one."""
        if self._blocks:
            yield from self._closed(self._blocks[-1])
        self._blocks.append(Block(kind, len(self._blocks), name))
        yield from self._opened(self._blocks[-1])
