"""Finds stop strings and tags in a text that comes in pieces."""

from collections.abc import Iterable


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may yet become one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None  # the stop string that has come
        self.rest = ""  # after it

    def add(self, text: str, *, last: bool = False) -> str:
        text = self._held + text
        if found := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            before, self.found, self.rest = text.partition(min(found)[1])
            return before
        safe = len(text) if last else min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that `stop` starts with."""
    index = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return index if index >= 0 else len(text)
