"""Says what the core asks of a sampler, and holds the rules that the host's and the GPU's share."""

from typing import TYPE_CHECKING, Any, Protocol

from kobento.engine.generation.choices import Choice, Ranked
from kobento.engine.generation.sampler.logits import uniform
from kobento.runners.base import Chunk

if TYPE_CHECKING:
    from kobento.engine.structured.guide import Guide

Work = list[tuple[Choice, Chunk]]  # a step, in the order of its rows of logits


class Sampler(Protocol):
    def begin(self, logits: Any, work: Work) -> None:
        """Takes the logits of a step, whose rows the other methods are then asked about."""

    def ranking(self, row: int, choice: Choice) -> Ranked:
        """Returns the row's log-probabilities. They are asked for before the row's token."""

    def token(self, row: int, choice: Choice) -> int:
        """Returns the row's token. Raises if this row, and it alone, has failed."""


def uniform_for(choice: Choice, ahead: int = 0) -> float:
    """Returns the random number with which the choice's next token is drawn, or one that far `ahead` of it."""
    return uniform(choice.job.sampling.seed, choice.index % choice.job.sampling.n, len(choice.answer) + ahead)


def barred_ids(choice: Choice, guide: "Guide | None", ahead: int = 0) -> list[int]:
    """Returns the tokens that the model suppresses, and the end tokens while the answer is shorter than `min_tokens`.

    They are those of the choice's next token, or of one that far `ahead` of it. `guide` is any grammar at that place.
    A grammar may need a suppressed token, and where it can't end, an end token too. So they are not barred there.
    """
    barred = [] if guide else list(choice.job.suppressed_ids)
    too_soon = len(choice.generated) + ahead < choice.job.sampling.min_tokens
    if too_soon and (not guide or guide.may_end):
        barred += choice.job.end_ids
    return barred
