"""A core takes one model's steps: it schedules, runs, and takes in the results. Only the compute thread calls it."""

import logging
from abc import ABC, abstractmethod
from typing import Generic

from kobento.engine.errors import GenerationFailed, NotFinite, RequestError
from kobento.engine.jobs import AnyJob, Ended, Event, Job, P
from kobento.engine.looking import Looker
from kobento.engine.scheduling.scheduler import Scheduler
from kobento.engine.scheduling.sequences import Schedule, Sequence
from kobento.runners.base import Chunk, Logits, Runner

logger = logging.getLogger(__name__)


class EngineCore(ABC, Generic[P]):
    """A runner with its scheduler. A subclass turns the outputs of a step into tokens or vectors."""

    def __init__(self, runner: Runner, parts_at_once: int) -> None:
        """A job runs at most `parts_at_once` sequences at a time, which bounds its blocks."""
        self.runner = runner
        self.scheduler = Scheduler(runner)
        self._looker = Looker()
        self._parts_at_once = parts_at_once
        self._parts: dict[Sequence, P] = {}  # those in the scheduler: each job's first unfinished ones
        self._events: list[tuple[AnyJob, Event]] = []

    @property
    def busy(self) -> bool:
        return bool(self._parts)

    def add(self, job: Job[P]) -> None:
        """Hands the scheduler those of the job's first unfinished parts that it doesn't have yet."""
        for part in job.unfinished[: self._parts_at_once]:
            if part.sequence not in self._parts:
                self._parts[part.sequence] = part
                self.scheduler.add(part.sequence)

    def end(self, job: Job[P], how: Ended) -> None:
        """Ends the job, unless it has ended already."""
        for part in reversed(job.unfinished):
            self._retire(part, how)

    def park(self) -> None:
        """Has an idle model that is not on a CPU give up its device's memory, and with that its cached prefixes."""
        if not self.busy and self.runner.device != "cpu":
            self.runner.park()
            self.forget_prefixes()

    def forget_prefixes(self) -> None:
        """Empties the prefix cache. No job may be running."""
        self.scheduler = Scheduler(self.runner)

    def take_events(self) -> list[tuple[AnyJob, Event]]:
        """Returns the events that have come since the last call."""
        events = self._events
        self._events = []
        return events

    def step(self) -> None:
        """Runs one step: the chunks, and then any share of the tower's work."""
        self._compute(self._schedule())
        looks = {sequence: share for sequence, share in self.scheduler.looks.items() if sequence in self._parts}
        self.scheduler.looks = {}
        if looks:
            self._looker.look(looks, fail=lambda sequence, error: self._fail(self._parts[sequence].job, error))

    def _compute(self, schedule: Schedule) -> None:
        """Runs the chunks. If several sequences fail together, each runs alone, so that only the cause fails."""
        if self.runner.paged and len(schedule) > 1:
            try:
                self._run(schedule)
                return
            except Exception:
                logger.exception("A step failed. Its sequences now run one by one, to find the cause.")
        for sequence, chunk in schedule:
            if part := self._parts.get(sequence):
                try:
                    self._run([(sequence, chunk)])
                except Exception as error:
                    if self.runner.device == "cuda":
                        from kobento.runners.hf import capture_lock  # it needs torch

                        capture_lock.synchronize()  # raises if the context is broken, and that is the engine's failure
                    self._fail(part.job, error)

    def _schedule(self) -> Schedule:
        schedule = self.scheduler.schedule()
        # Neighbouring chunks of one adapter share a read of its weights.
        schedule.sort(key=_adapter_version)
        return schedule

    def _forward(self, chunks: list[Chunk]) -> Logits:
        return self.runner.forward(chunks)

    def _run(self, schedule: Schedule) -> None:
        """Computes the chunks, and absorbs their outputs. If this raises, no sequence has changed."""
        outputs = self._forward([chunk for _, chunk in schedule])
        work = [(self._parts[sequence], chunk) for sequence, chunk in schedule]
        self._begin(outputs, work)
        first_row = 0
        for part, chunk in work:
            if part.sequence in self._parts:  # unless another part has just failed its job
                try:
                    self._absorb(part, chunk, first_row)
                except Exception as error:
                    if isinstance(error, NotFinite) and part.sequence.reused:  # the NaN may be another prompt's
                        self._restart_cold(part.sequence)
                    else:
                        self._fail(part.job, error)
            first_row += chunk.outputs

    def _restart_cold(self, sequence: Sequence) -> None:
        """Has the sequence's latest logits computed again, with nothing from the cache."""
        sequence.first_logit = sequence.table.computed - 1
        self.scheduler.prefixes.invalidate(sequence)
        self.scheduler.preempt(sequence)

    @abstractmethod
    def _begin(self, outputs: Logits, work: list[tuple[P, Chunk]]) -> None:
        """Takes in all of a step's outputs, before any is absorbed."""

    @abstractmethod
    def _absorb(self, part: P, chunk: Chunk, first_row: int, /) -> None:
        """Marks the chunk as computed, and turns its outputs into events."""

    def _finish(self, part: P) -> None:
        """Retires a part that is complete, and lets the job's next part take its place."""
        self._retire(part, Ended())
        self.add(part.job)

    def _fail(self, job: Job[P], error: Exception) -> None:
        """Ends the job with an error that is safe to show, and takes its blocks out of the prefix cache."""
        if not isinstance(error, RequestError):
            logger.error("A request failed.", exc_info=error)
            error = GenerationFailed("Generation failed. The server's log says why.")
        for part in job.unfinished:
            self.scheduler.prefixes.invalidate(part.sequence)
        self.end(job, Ended(error))

    def _retire(self, part: P, how: Ended) -> None:
        """Takes a part out of the scheduler and out of its job. The job ends with its last part."""
        if self._parts.pop(part.sequence, None):
            self.scheduler.remove(part.sequence)
        part.job.unfinished.remove(part)
        if not part.job.unfinished:
            self._events.append((part.job, how))


def _adapter_version(scheduled: tuple[Sequence, Chunk]) -> int:
    _, chunk = scheduled
    return chunk.adapter.version if chunk.adapter else 0
