"""From a step's logits to its tokens and log-probabilities, a row at a time on the host."""

from typing import Any

import numpy as np

from kobento.engine.jobs import Choice, Ranked
from kobento.engine.sampler.base import Work, barred_ids, uniform_for
from kobento.engine.sampler.logits import Ranking, RowSampler, penalize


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
