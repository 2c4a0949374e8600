"""Guesses the next tokens by finding the last few earlier in the sequence."""

from weakref import WeakKeyDictionary

from kobento.engine.generation.choices import Choice
from kobento.engine.generation.drafters.base import Drafts, Rooms
from kobento.runners.base import MOST_GUESSES

MATCH = 3  # tokens


class PromptLookup:
    """This drafter costs nothing, and is right where an answer repeats its prompt or itself."""

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Choice, _Index] = WeakKeyDictionary()

    def draft(self, rooms: Rooms) -> Drafts:
        drafts = {}
        for choice, room in rooms.items():
            if choice not in self._indexes:
                self._indexes[choice] = _Index()
            if guesses := self._indexes[choice].draft(choice.sequence.tokens, room):
                drafts[choice] = guesses
        return drafts


class _Index:
    """An index knows what followed each run of MATCH tokens in one sequence."""

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}  # MATCH tokens -> the position after their latest occurrence
        self._indexed = MATCH  # the first position that `_follows` hasn't seen
        self._length = 1  # drafts grow while they are right
        self._last_start = 0
        self._last_draft: list[int] = []

    def draft(self, tokens: list[int], most: int) -> list[int]:
        """Returns up to `most` of the tokens that followed when the last MATCH tokens last occurred."""
        if self._last_draft:
            was_right = tokens[self._last_start : self._last_start + len(self._last_draft)] == self._last_draft
            self._length = min(2 * self._length + 1, MOST_GUESSES) if was_right else max(1, self._length // 2)
        for position in range(self._indexed, len(tokens)):
            self._follows[tuple(tokens[position - MATCH : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        position = self._follows.get(tuple(tokens[-MATCH:]), len(tokens))
        self._last_start = len(tokens)
        self._last_draft = tokens[position : position + min(self._length, most)]
        return self._last_draft
