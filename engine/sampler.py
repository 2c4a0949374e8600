"""Chooses a token from a row of logits: penalties, temperature, top-k, top-p, then min-p, as transformers orders them."""

import hashlib

import numpy as np

from engine.errors import GenerationFailed
from engine.requests import Sampling
from runners.base import Logits
from runners.native.draw import NOT_FINITE, PADDING, draw


def uniform(seed: int, choice: int, position: int) -> float:
    """In [0, 1). It has no state, so neither the load nor a pause can change a text."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def penalize(logits: Logits, sampling: Sampling, visible: list[int], generated: list[int]) -> None:
    """The repetition penalty covers all that the model sees, as in transformers. OpenAI's two cover the answer."""
    if (penalty := sampling.repetition_penalty) != 1:
        ids = np.array(visible)
        seen = logits[ids]
        logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty)
    if sampling.frequency_penalty and generated:
        np.subtract.at(logits, generated, np.float32(sampling.frequency_penalty))
    if sampling.presence_penalty and generated:
        logits[generated] -= sampling.presence_penalty  # once for each distinct id


class Sampler:
    def __init__(self, vocab_size: int) -> None:
        """Ids from `vocab_size` on, which pad some models' output, are never chosen."""
        self._vocab_size = vocab_size
        self._weights = np.zeros(vocab_size + PADDING, np.float32)
        self._ids = np.zeros(vocab_size, np.int64)
        self.sample(np.zeros(vocab_size, np.float32), Sampling(), 0.0)  # compiles

    def sample(self, logits: Logits, sampling: Sampling, chance: float) -> int:
        row, top_k = logits[: self._vocab_size], max(0, min(sampling.top_k, self._vocab_size))
        filters = float(sampling.temperature), top_k, float(sampling.top_p), float(sampling.min_p)
        token = draw(row, self._weights, self._ids, *filters, chance)
        if token == NOT_FINITE:
            raise GenerationFailed("The model's logits are not finite numbers.")
        return token
