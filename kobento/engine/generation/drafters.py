"""Guesses the next tokens by finding the last few earlier in the sequence.

A guess is kept only where it equals the token that is sampled anyway, so it never changes the text.
"""

MATCH = 3  # tokens
LONGEST_DRAFT = 7  # with the token before it, one tile of rows
MOST_SEQUENCES = 2  # beyond this, a step is no longer just waiting for memory, and guesses would cost time


class PromptLookup:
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
            self._length = min(2 * self._length + 1, LONGEST_DRAFT) if was_right else max(1, self._length // 2)
        for position in range(self._indexed, len(tokens)):
            self._follows[tuple(tokens[position - MATCH : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        position = self._follows.get(tuple(tokens[-MATCH:]), len(tokens))
        self._last_start = len(tokens)
        self._last_draft = tokens[position : position + min(self._length, most)]
        return self._last_draft
