"""What the core asks of a sampler, and the rules that the host's and the GPU's share."""

from typing import Any, Protocol

from kobento.engine.generation.choices import Choice, Ranked
from kobento.engine.generation.sampler.logits import uniform
from kobento.runners.base import Chunk

Work = list[tuple[Choice, Chunk]]  # a step, in the order of its rows of logits


class Sampler(Protocol):
    def begin(self, logits: Any, work: Work) -> None: ...

    def ranking(self, row: int, choice: Choice) -> Ranked:
        """Asked for before the row's token."""

    def token(self, row: int, choice: Choice) -> int:
        """Raises if this row, and it alone, has failed."""


def uniform_for(choice: Choice) -> float:
    return uniform(choice.job.sampling.seed, choice.index % choice.job.sampling.n, len(choice.generated))


def barred_ids(choice: Choice) -> list[int]:
    """Where a grammar can't end, they are tokens like any other, and it may need them."""
    too_soon = len(choice.generated) < choice.job.sampling.min_tokens
    return list(choice.job.end_ids) if too_soon and (not choice.guide or choice.guide.may_end) else []
