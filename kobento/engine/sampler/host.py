"""From a step's logits to its tokens and log-probabilities, a row at a time on the host."""

from typing import Any, Protocol

import numpy as np

from kobento.engine.jobs import Choice
from kobento.engine.sampler.logits import Ranking, RowSampler, penalize, uniform
from kobento.runners.base import Chunk

Work = list[tuple[Choice, Chunk]]  # a step, in the order of its rows of logits


class Ranked(Protocol):
    top: list[tuple[int, float]]

    def logprob(self, token: int) -> float: ...


class Sampler(Protocol):
    def begin(self, logits: Any, work: Work) -> None: ...

    def ranking(self, row: int, choice: Choice) -> Ranked:
        """Asked for before the row's token."""

    def token(self, row: int, choice: Choice) -> int:
        """Raises if this row, and it alone, has failed."""


def uniform_for(choice: Choice) -> float:
    return uniform(choice.job.sampling.seed, choice.index % choice.job.sampling.n, len(choice.generated))


def barred_ids(choice: Choice) -> list[int]:
    return list(choice.job.end_ids) if len(choice.generated) < choice.job.sampling.min_tokens else []


class HostSampler:
    """Works only when asked, so a row after a right guess sees the tokens before it."""

    def __init__(self, vocab_size: int) -> None:
        """Ids from `vocab_size` on, which pad some models' output, are never chosen."""
        self._vocab_size = vocab_size
        self._rows = RowSampler(vocab_size)
        self._unchanged = np.zeros(vocab_size, np.float32)  # the ranked row, before penalties and masks

    def begin(self, logits: Any, work: Work) -> None:
        self._logits = logits

    def ranking(self, row: int, choice: Choice) -> Ranked:
        self._unchanged[:] = self._logits[row, : self._vocab_size]
        return Ranking(self._unchanged, choice.job.logprobs or 0)

    def token(self, row: int, choice: Choice) -> int:
        logits = self._logits[row, : self._vocab_size]
        penalize(logits, choice.job.sampling, choice.sequence.tokens, choice.generated)
        if barred := barred_ids(choice):
            logits[barred] = -np.inf
        if choice.guide:
            choice.guide.restrict(logits)
        return self._rows.sample(logits, choice.job.sampling, uniform_for(choice))
