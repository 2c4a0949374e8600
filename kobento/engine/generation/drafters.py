"""Guesses the next tokens by finding the last few earlier in the sequence.

A guess is kept only where it equals the token that is sampled anyway, so it never changes the text.
"""

MATCH = 3  # tokens
LONGEST_DRAFT = 7  # with the token before it, one tile of rows
MOST_SEQUENCES = 2  # beyond this, a step is no longer just waiting for memory, and guesses would cost time


class PromptLookup:
    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}  # MATCH tokens -> the position after their latest occurrence
        self._indexed = MATCH
        self._length = 1  # drafts grow while they are right
        self._last: tuple[int, list[int]] = (0, [])

    def draft(self, tokens: list[int], most: int) -> list[int]:
        start, guessed = self._last
        if guessed:
            right = tokens[start : start + len(guessed)] == guessed
            self._length = min(2 * self._length + 1, LONGEST_DRAFT) if right else max(1, self._length // 2)
        for position in range(self._indexed, len(tokens)):
            self._follows[tuple(tokens[position - MATCH : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        position = self._follows.get(tuple(tokens[-MATCH:]), len(tokens))
        self._last = len(tokens), tokens[position : position + min(self._length, most)]
        return self._last[1]
