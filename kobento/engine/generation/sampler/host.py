"""Turns a step's logits into its tokens and log-probabilities, on the host."""

from typing import Any

import numpy as np

from kobento.engine.generation.choices import Choice, Ranked
from kobento.engine.generation.sampler.base import Work, barred_ids, uniform_for
from kobento.engine.generation.sampler.logits import Ranking, RowSampler, checked, top_k_within
from kobento.runners.base import Chunk, Logits
from kobento.runners.cpu.drawing import Draw, SharedDrawer
from kobento.runners.cpu.thread_pool import ThreadPool

# With fewer logits in a step, one thread has drawn all its tokens before the pool's other threads have woken.
FEWEST_SHARED_LOGITS = 1 << 18


class HostSampler:
    """This sampler works on a row only when asked, so a row after a right guess sees the tokens before it.

    In a large step, most rows depend on no other. Given a thread pool, `begin` draws their tokens in parallel.
    """

    def __init__(self, vocab_size: int, pool: ThreadPool | None = None) -> None:
        self._rows = RowSampler(vocab_size)
        self._shared = SharedDrawer(pool, vocab_size) if pool and pool.threads > 1 else None
        self._drawn: dict[int, int] = {}  # by row

    def begin(self, logits: Any, work: Work) -> None:
        self._logits = logits
        self._drawn = {}
        if self._shared and len(work) > 1 and len(work) * self._shared.vocab_size >= FEWEST_SHARED_LOGITS:
            self._draw_together(self._shared, work)

    def _draw_together(self, shared: SharedDrawer, work: Work) -> None:
        draws = {}
        row = 0
        for choice, chunk in work:
            if _needs_only_a_draw(choice, chunk) and choice.job.token_bytes.vocab_size <= shared.vocab_size:
                logits = self._adjusted(row, choice)
                sampling = choice.job.sampling
                draws[row] = Draw(
                    logits=logits,
                    size=len(logits),
                    temperature=sampling.temperature,
                    top_k=top_k_within(logits, sampling),
                    top_p=sampling.top_p,
                    min_p=sampling.min_p,
                    chance=uniform_for(choice),
                )
            row += chunk.outputs
        self._drawn = dict(zip(draws, shared.tokens(list(draws.values())), strict=True))

    def ranking(self, row: int, choice: Choice) -> Ranked:
        """Ranks a copy of the row, which penalties and masks don't reach."""
        return Ranking(self._row(row, choice).copy(), choice.job.logprobs or 0)

    def token(self, row: int, choice: Choice) -> int:
        if row in self._drawn:
            return checked(self._drawn[row])
        return self._rows.sample(self._adjusted(row, choice), choice.job.sampling, uniform_for(choice))

    def _adjusted(self, row: int, choice: Choice) -> Logits:
        """Applies the choice's penalties and masks to the row, in place."""
        logits = self._row(row, choice)
        if changes := choice.changes():
            changes.apply(logits, np.where)
        if barred := barred_ids(choice, choice.guide):
            logits[barred] = -np.inf
        if choice.guide:
            choice.guide.restrict(logits)
        return logits

    def _row(self, row: int, choice: Choice) -> Logits:
        """Returns the row's logits for the job's vocabulary. Later ids pad the output, or are another adapter's."""
        return self._logits[row, : choice.job.token_bytes.vocab_size]


def _needs_only_a_draw(choice: Choice, chunk: Chunk) -> bool:
    """Whether the chunk's one row gives the choice's next token, with no ranking before it and no grammar to fail."""
    is_last = chunk.outputs == 1 and chunk.start + len(chunk.tokens) == len(choice.sequence.tokens)
    return is_last and choice.job.logprobs is None and not choice.guide
