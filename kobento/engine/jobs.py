"""A job is an accepted request, as the compute thread sees it."""

import time
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from kobento.engine.errors import RequestError
from kobento.engine.requests import Delta, Usage
from kobento.engine.scheduling.sequences import Group, Sequence


@dataclass
class Ended:
    """This is every job's last event, which comes exactly once."""

    error: RequestError | None = None
    cancelled: bool = False


Event = Delta | Ended


class Part(Protocol):
    """A part is one sequence of a job: a choice that is generated, or a text that is pooled."""

    index: int
    sequence: Sequence

    @property
    def job(self) -> "AnyJob": ...


P = TypeVar("P", bound=Part)


@dataclass(eq=False)
class Job(Generic[P]):
    usage: Usage
    unfinished: list[P] = field(default_factory=list, init=False)
    group: Group = field(default_factory=Group, init=False)
    # These are time.monotonic() on the compute thread, since an event loop that was busy gets many results at once.
    first_token: float | None = field(default=None, init=False)
    last_token: float = field(default=0, init=False)
    guesses_made: int = field(default=0, init=False)  # that a step has checked
    guesses_kept: int = field(default=0, init=False)

    def mark_time(self) -> None:
        """Notes that a token or a vector has just been made."""
        self.last_token = time.monotonic()
        self.first_token = self.first_token or self.last_token


AnyJob = Job[Any]
