"""Finds stop strings and tags in a text that comes in pieces."""

from collections.abc import Callable, Iterable, Iterator


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may yet become one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self._hidden: list[range] = []  # the places in `_held` of texts that are searched, and never passed on
        self.found: str | None = None  # the stop string that has come
        self.rest = ""  # the text after it

    def add(
        self, text: str, *, hidden: str = "", last: bool = False, counts: Callable[[str], bool] = lambda _: True
    ) -> str:
        """Takes the next piece of text, and returns what can be passed on. With `last`, nothing is held back.

        `hidden` comes after `text`, and is only searched. It is the text of a special token.

        `counts` says whether a stop string ends the text. It is asked once about each whole one, and is given the
        unsent text before it.
        """
        searched = len(self._held)
        text = self._held + text + hidden
        if hidden:
            self._hidden.append(range(len(text) - len(hidden), len(text)))
        found = sorted((index, stop) for stop in self._stops for index in _places(text, stop, searched))
        for index, stop in found:
            before = self._visible(text[:index])
            if counts(before):
                self.found = stop
                self.rest = text[index + len(stop) :]
                return before
        safe = len(text) if last else min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        passed = self._visible(text[:safe])
        self._held = text[safe:]
        self._hidden = [range(max(0, run.start - safe), run.stop - safe) for run in self._hidden if run.stop > safe]
        return passed

    def _visible(self, text: str) -> str:
        """Returns the text without its hidden parts."""
        for run in reversed(self._hidden):
            text = text[: run.start] + text[run.stop :]
        return text


def _places(text: str, stop: str, searched: int) -> Iterator[int]:
    """Yields each index at which `stop` begins, if it ends past the first `searched` characters."""
    index = text.find(stop, max(0, searched - len(stop) + 1))
    while index >= 0:
        yield index
        index = text.find(stop, index + 1)


def _possible_start(text: str, stop: str) -> int:
    """Returns the first index from which the rest of `text` is a start of `stop`, or else the text's length."""
    index = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return index if index >= 0 else len(text)
