"""Chooses a token from a row of penalised logits: temperature, top-k, top-p, then min-p, in transformers' order."""

import hashlib
import math

import numpy as np

from kobento.engine.errors import NotFinite
from kobento.engine.requests import SamplingParams
from kobento.runners.base import Logits
from kobento.runners.native.draw import DRAW, NOT_FINITE, PADDING, draw
from kobento.runners.native.entry_points import compile_now
from kobento.runners.native.logits import FORBID, RANK, rank

LOWEST_LOGPROB = -9999.0  # JSON has no -inf
SAMPLING_KERNELS = (DRAW, RANK, FORBID)


def uniform(seed: int, choice: int, position: int) -> float:
    """Returns a random number in [0, 1), which is a hash of the arguments.

    It has no state, so neither the load, a preemption nor speculation can change a text.
    """
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53  # the top 53 of its 64 bits, which is all that a float holds


class Ranking:
    """Gives a row's log-probabilities, and its `count` best tokens. The row must not change while this is in use."""

    def __init__(self, logits: Logits, count: int) -> None:
        best = np.zeros(max(1, min(count, len(logits))), np.int64)
        self._logits = logits
        self._total = rank(logits, best)
        if not math.isfinite(self._total):
            raise NotFinite
        self.top = [(token, self.logprob(token)) for token in best[:count].tolist()]

    def logprob(self, token: int) -> float:
        return max(self._logits.item(token) - self._total, LOWEST_LOGPROB)


class RowSampler:
    """Draws a token from one row at a time, in scratch arrays that it keeps."""

    def __init__(self, vocab_size: int) -> None:
        self._make_room(vocab_size)
        compile_now(SAMPLING_KERNELS)  # here, and not on the compute thread

    def _make_room(self, vocab_size: int) -> None:
        self._weights = np.zeros(vocab_size + PADDING, np.float32)
        self._ids = np.zeros(vocab_size, np.int64)

    def sample(self, logits: Logits, sampling: SamplingParams, chance: float) -> int:
        """Returns the token that `chance`, a number in [0, 1), picks. Raises NotFinite if the row can't give one."""
        if len(logits) > len(self._ids):  # an adapter has added tokens
            self._make_room(len(logits))
        top_k = top_k_within(logits, sampling)
        token = draw(
            logits, self._weights, self._ids, sampling.temperature, top_k, sampling.top_p, sampling.min_p, chance
        )
        return checked(token)


def top_k_within(logits: Logits, sampling: SamplingParams) -> int:
    """Returns top-k as the kernel takes it: at most the row's length, and 0 for none."""
    return max(0, min(sampling.top_k, len(logits)))


def checked(token: int) -> int:
    """Returns what the kernel has drawn. Raises NotFinite if that is no token."""
    if token == NOT_FINITE:
        raise NotFinite
    return token
