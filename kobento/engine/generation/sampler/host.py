"""Turns a step's logits into its tokens and log-probabilities, a row at a time on the host."""

from typing import Any

import numpy as np

from kobento.engine.generation.choices import Choice, Ranked
from kobento.engine.generation.sampler.base import Work, barred_ids, uniform_for
from kobento.engine.generation.sampler.logits import Ranking, RowSampler
from kobento.runners.base import Logits


class HostSampler:
    """This sampler works on a row only when asked, so a row after a right guess sees the tokens before it."""

    def __init__(self, vocab_size: int) -> None:
        self._rows = RowSampler(vocab_size)

    def begin(self, logits: Any, work: Work) -> None:
        self._logits = logits

    def ranking(self, row: int, choice: Choice) -> Ranked:
        """Ranks a copy of the row, which penalties and masks don't reach."""
        return Ranking(self._row(row, choice).copy(), choice.job.logprobs or 0)

    def token(self, row: int, choice: Choice) -> int:
        logits = self._row(row, choice)
        if changes := choice.changes():
            changes.apply(logits, np.where)
        if barred := barred_ids(choice):
            logits[barred] = -np.inf
        if choice.guide:
            choice.guide.restrict(logits)
        return self._rows.sample(logits, choice.job.sampling, uniform_for(choice))

    def _row(self, row: int, choice: Choice) -> Logits:
        """Returns the row's logits for the job's vocabulary. Later ids pad the output, or are another adapter's."""
        return self._logits[row, : choice.job.token_bytes.vocab_size]
