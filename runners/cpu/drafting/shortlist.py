"""Chooses the tokens for which the 4-bit copy computes logits. With a large vocabulary, all would be most of its work.

A tokenizer numbers its tokens roughly from the most frequent to the rarest, and has its special ones at either end. A
rare token that a text needs has often come up in it before.
"""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from kobento.runners.native.simd import LANES

FIRST_TOKENS = 49152
LAST_TOKENS = 512
_WINDOW = 64  # the latest tokens, by which a list is judged
_MISSES_FOR_A_SAVING = 0.25  # a list that saves a fifth of the copy's work is worth it if it misses a token in twenty


class Shortlist:
    """A shortlist has the strips of the head that one sequence is likely to need."""

    def __init__(self, vocab_size: int, head_share: float) -> None:
        """`head_share` is the part of the copy's weights that its whole head is."""
        self._listed = np.zeros(-(-vocab_size // LANES), np.bool_)
        self._listed[: FIRST_TOKENS // LANES] = True
        self._listed[-LAST_TOKENS // LANES :] = True
        saving = head_share * (1 - self._listed.mean())
        self._most_missed = _MISSES_FOR_A_SAVING * saving * _WINDOW
        self._followed = 0
        self._missed: deque[bool] = deque(maxlen=_WINDOW)

    def follow(self, tokens: list[int]) -> None:
        """Lists those of the sequence's tokens that are new since the last call."""
        for token in tokens[self._followed :]:
            strip = min(token // LANES, len(self._listed) - 1)  # an adapter may have added tokens
            self._missed.append(not self._listed[strip])
            self._listed[strip] = True
        self._followed = len(tokens)

    @property
    def strips(self) -> NDArray[np.bool_]:
        """Says of each strip whether it is wanted. A text in a language of rare tokens wants them all."""
        return np.ones_like(self._listed) if sum(self._missed) > self._most_missed else self._listed
