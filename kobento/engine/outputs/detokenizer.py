"""Tokens to text, as they come."""

from collections.abc import Iterable

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Gives whole characters only, until the flush."""

    def __init__(self, tokenizer: Tokenizer, after: list[int]) -> None:
        """Some tokenizers drop a text's first space. Given any word to come `after`, they keep it."""
        self.after = after
        self._tokenizer = tokenizer
        self._stream = DecodeStream(after, skip_special_tokens=True)
        self._held: list[int] = []  # tokens whose text has not been given yet

    def add(self, token: int) -> str:
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # a bare Exception, when invalid bytes change text that the stream has already given
            self._stream = DecodeStream([token], skip_special_tokens=True)
            return self.flush()
        if text:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        held = self._held
        self._held = []
        return self._tokenizer.decode(held) if held else ""


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may yet become one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.stopped = False
        self.rest = ""  # from the stop string on

    def add(self, text: str, *, last: bool = False) -> str:
        text = self._held + text
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped = True
            self.rest = text[min(found) :]
            return text[: min(found)]
        safe = len(text) if last else min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that `stop` starts with."""
    index = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return index if index >= 0 else len(text)
