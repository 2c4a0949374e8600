"""One model's step: schedule, run, sample. Only the compute thread calls it."""

import logging

from engine.blocks import BlockPool
from engine.errors import GenerationFailed, RequestError
from engine.jobs import Choice, Ended, Event, Job
from engine.sampler import Sampler, penalize, uniform
from engine.scheduler import Scheduler, Sequence, StepLimits
from runners.base import Chunk, Logits, Runner

logger = logging.getLogger(__name__)

Plan = list[tuple[Sequence, Chunk]]


class Batcher:
    def __init__(self, runner: Runner, vocab_size: int, limits: StepLimits | None = None) -> None:
        self.runner = runner
        self.scheduler = Scheduler(BlockPool(runner.block_count), runner.release, limits)
        self._sampler = Sampler(vocab_size)
        self._choices: dict[Sequence, Choice] = {}
        self._events: list[tuple[Job, Event]] = []

    @property
    def busy(self) -> bool:
        return bool(self._choices)

    def add(self, job: Job) -> None:
        for choice in job.unfinished:
            choice.sequence.shareable = self.runner.paged
            self._choices[choice.sequence] = choice
            self.scheduler.add(choice.sequence)

    def end(self, job: Job, how: Ended) -> None:
        """Does nothing if the job has ended already."""
        for choice in list(job.unfinished):
            self._retire(choice, how)

    def take_events(self) -> list[tuple[Job, Event]]:
        events, self._events = self._events, []
        return events

    def step(self) -> None:
        plan = self.scheduler.plan()
        if self.runner.paged and len(plan) > 1:
            try:
                logits = self.runner.forward([chunk for _, chunk in plan])
            except Exception:
                logger.exception("A step failed. Its sequences now run one by one, to find the cause.")
            else:
                return self._advance(plan, logits)
        for sequence, chunk in plan:
            if choice := self._choices.get(sequence):
                try:
                    logits = self.runner.forward([chunk])
                except Exception as error:
                    self._fail(choice.job, error)
                else:
                    self._advance([(sequence, chunk)], logits)

    def _advance(self, plan: Plan, logits: Logits) -> None:
        rows = iter(logits)
        for sequence, chunk in plan:
            row = next(rows) if chunk.wants_logits else None
            if choice := self._choices.get(sequence):  # unless another choice has just failed its job
                self.scheduler.mark_computed(sequence, len(chunk.tokens))
                try:
                    if row is not None:
                        self._generate(choice, row)
                except Exception as error:
                    self._fail(choice.job, error)

    def _generate(self, choice: Choice, logits: Logits) -> None:
        job, sequence = choice.job, choice.sequence
        penalize(logits, job.sampling, sequence.tokens, choice.generated)
        chance = uniform(job.sampling.seed, choice.index, len(choice.generated))
        delta = choice.accept(self._sampler.sample(logits, job.sampling, chance))
        self._events.append((job, delta))
        if delta.finish_reason:
            self._retire(choice, Ended())
        elif len(sequence.tokens) > job.context:
            self.scheduler.slide(sequence)

    def _fail(self, job: Job, error: Exception) -> None:
        logger.error("A request failed.", exc_info=error)
        told = error if isinstance(error, RequestError) else GenerationFailed("Generation failed. The log says why.")
        self.end(job, Ended(told))

    def _retire(self, choice: Choice, how: Ended) -> None:
        self.scheduler.remove(choice.sequence)
        del self._choices[choice.sequence]
        choice.job.unfinished.remove(choice)
        if not choice.job.unfinished:
            self._events.append((choice.job, how))
