"""Serves one model to callers that block: `LLM` and batches. Several threads may call at once."""

import queue
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from kobento.engine.engine import Events
from kobento.engine.errors import BusyAtFork, EngineClosed, RequestError
from kobento.engine.forking import Activity
from kobento.engine.jobs import AnyJob, Ended
from kobento.engine.requests import AnyRequest, Delta, Usage

if TYPE_CHECKING:
    from kobento.engine.models.model import Model

Key = TypeVar("Key")


@dataclass
class Answer:
    choices: list[Delta]  # each one's deltas, added up
    usage: Usage


class OfflineEngine:
    def __init__(self, model: "Model") -> None:
        self._model: Model | None = model
        self.calls = Activity()  # whoever uses the tokenizer or the engine does so within it

    @property
    def model(self) -> "Model":
        """The model, if it is still usable.

        Don't keep it: a traceback that held it would keep its memory after `close`.
        """
        if self._model is None:
            raise EngineClosed
        if self.calls.cut_off or self._model.engine.busy_at_fork:
            raise BusyAtFork
        return self._model

    @property
    def in_flight(self) -> int:
        """The number of one caller's requests that run at once, which is enough to keep every step full."""
        return 2 * self.model.selected.runner.limits.sequences

    def close(self) -> None:
        model = self._model
        self._model = None
        if model:
            model.engine.close()

    def run(self, requests: Iterable[tuple[Key, AnyRequest]]) -> Generator[tuple[Key, Delta | Answer | RequestError]]:
        """Yields each request's deltas as they come, and then its Answer or its error. Closing this cancels the rest.

        Requests are drawn as places come free, so there may be any number.
        """
        inbox: queue.SimpleQueue[Events] = queue.SimpleQueue()
        running: dict[AnyJob, tuple[Key, Answer]] = {}
        waiting = iter(requests)
        in_flight = self.in_flight
        try:
            while True:
                drawn = list(islice(waiting, in_flight - len(running)))
                if not drawn and not running:
                    break
                for key, request in drawn:
                    try:
                        job = self.model.processor.prepare(request)
                    except RequestError as error:
                        yield key, error
                    else:
                        running[job] = key, Answer([Delta(choice.index) for choice in job.unfinished], job.usage)
                        self.model.engine.submit(job, inbox.put)
                if self.calls.cut_off:  # the events go to the parent's inbox
                    raise BusyAtFork
                if not running:
                    continue
                for job, event in inbox.get():
                    key, answer = running[job]
                    if isinstance(event, Ended):
                        del running[job]
                        yield key, event.error or answer
                    else:
                        answer.choices[event.choice].extend(event)
                        yield key, event
        finally:
            if self._model:
                for job in running:
                    self._model.engine.end(job, Ended(cancelled=True))
