"""Finds the tags of a model's format in text. Each tag may be one added token, or ordinary text."""

import json
import re

FLAG = "\ud800"  # stands before the text of an added token. No decoder gives it, so a model can't spell it.


class Markers:
    """The added tokens that are tags. Where a tag is an added token, only that token counts as the tag."""

    def __init__(self, ids: dict[str, int]) -> None:
        self._ids = ids
        self.texts = {token: text for text, token in ids.items()}
        self._pattern = any_of(set(ids))

    def pieces(self, text: str) -> list[str]:
        """Splits the text into ordinary texts and added tokens in turn, with a text, perhaps empty, at both ends."""
        return self._pattern.split(text)

    def flagged(self, text: str) -> str:
        """Returns the text with FLAG before each of these added tokens."""
        return self._pattern.sub(rf"{FLAG}\1", text)

    def rule(self, text: str) -> str:
        """Returns the Lark expression for exactly this text, in which each added token is named by its id."""
        pieces = filter(None, self.pieces(text))
        return " ".join(f"<[{self._ids[piece]}]>" if piece in self._ids else quoted(piece) for piece in pieces)


def quoted(text: str) -> str:
    """Returns the text in quotes, as both JSON and Lark write a string."""
    return json.dumps(text, ensure_ascii=False)


def any_of(strings: set[str]) -> re.Pattern[str]:
    """Returns a pattern for any of the strings. Its one group is the longest of them that matches."""
    longest_first = sorted(strings, key=len, reverse=True)
    choices = "|".join(map(re.escape, longest_first)) or "(?!)"  # with no strings, it never matches
    return re.compile(f"({choices})")
