"""An answer as a list of blocks, each of which opens, grows and closes. Responses and Messages both have this form."""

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
    kind: BlockKind
    index: int
    name: str = ""  # of the function
    text: str = ""  # or the arguments
    cut_off: bool = False
    key: str = field(default_factory=lambda: new_id(""))  # its ids are a prefix and this


class BlockReply(Reply):
    """The whole reply is its own stream, added up."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []

    @abstractmethod
    def _opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _finished(self, last: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def _result(self, last: Delta) -> Json: ...

    def whole(self, answers: list[Delta]) -> Json:
        (answer,) = answers
        list(self.events(answer))
        return self._result(answer)

    def events(self, delta: Delta) -> Iterator[Json]:
        pieces: list[tuple[BlockKind, str, str]] = [("thinking", "", delta.reasoning), ("text", "", delta.text)]
        pieces += [("call", call.name, call.arguments) for call in delta.tool_calls]
        for kind, name, text in pieces:
            if name or (text and not (self._blocks and self._blocks[-1].kind == kind)):
                yield from self._begin(kind, name)
            if text:
                self._blocks[-1].text += text
                yield self._grown(self._blocks[-1], text)
        if delta.finish_reason:
            if not self._blocks:  # clients read the first block without a check
                yield from self._begin("text", "")
            last = self._blocks[-1]
            last.cut_off = delta.in_call if last.kind == "call" else delta.finish_reason == "length"
            yield from self._closed(last)
            yield from self._finished(delta)

    def _begin(self, kind: BlockKind, name: str) -> Iterator[Json]:
        if self._blocks:
            yield from self._closed(self._blocks[-1])
        self._blocks.append(Block(kind, len(self._blocks), name))
        yield from self._opened(self._blocks[-1])
