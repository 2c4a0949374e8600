"""One model's step: schedule, run, sample. Only the compute thread calls it."""

import logging

import numpy as np

from engine import speculation
from engine.blocks import BlockPool
from engine.errors import GenerationFailed, RequestError
from engine.jobs import Choice, Ended, Event, Job
from engine.sampler import Ranking, Sampler, penalize, uniform
from engine.scheduler import Scheduler, Sequence, StepLimits
from runners.base import Chunk, Logits, Runner

logger = logging.getLogger(__name__)

Plan = list[tuple[Sequence, Chunk]]

CHOICES_AT_ONCE = 16  # of one job, so that it can't take every place in the batch


class Batcher:
    def __init__(
        self, runner: Runner, vocab_size: int, speculate: bool = True, limits: StepLimits | None = None
    ) -> None:
        """Ids from `vocab_size` on, which pad some models' output, are never chosen."""
        self.runner, self._vocab_size, self._speculate = runner, vocab_size, speculate and runner.exact
        self.scheduler = Scheduler(BlockPool(runner.block_count), runner.release, limits)
        self._sampler = Sampler(vocab_size)
        self._choices: dict[Sequence, Choice] = {}  # those in the scheduler: each job's first unfinished ones
        self._events: list[tuple[Job, Event]] = []

    @property
    def busy(self) -> bool:
        return bool(self._choices)

    def add(self, job: Job) -> None:
        for choice in job.unfinished[:CHOICES_AT_ONCE]:
            if choice.sequence not in self._choices:
                choice.sequence.shareable = self.runner.paged
                self._choices[choice.sequence] = choice
                self.scheduler.add(choice.sequence)

    def end(self, job: Job, how: Ended) -> None:
        """Does nothing if the job has ended already."""
        for choice in reversed(job.unfinished):
            self._retire(choice, how)

    def park(self) -> None:
        if not self.busy:
            self.runner.park()
            self.scheduler.pool = BlockPool(self.runner.block_count)

    def take_events(self) -> list[tuple[Job, Event]]:
        events, self._events = self._events, []
        return events

    def step(self) -> None:
        self._draft()
        plan = self.scheduler.plan()
        if self.runner.paged and len(plan) > 1:
            try:
                logits = self.runner.forward([chunk for _, chunk in plan])
            except Exception:
                logger.exception("A step failed. Its sequences now run one by one, to find the cause.")
            else:
                self._advance(plan, logits)
                return
        for sequence, chunk in plan:
            if choice := self._choices.get(sequence):
                try:
                    logits = self.runner.forward([chunk])
                except Exception as error:
                    self._fail(choice.job, error)
                else:
                    self._advance([(sequence, chunk)], logits)

    def _draft(self) -> None:
        if self._speculate and len(self._choices) <= speculation.MOST_SEQUENCES:
            for sequence, choice in self._choices.items():
                if choice.generated and sequence.computed == len(sequence.tokens) - 1:
                    room = min(choice.max_tokens - len(choice.generated) - 1, choice.job.context - len(sequence.tokens))
                    sequence.draft = choice.lookup.draft(sequence.tokens, room)

    def _advance(self, plan: Plan, logits: Logits) -> None:
        stop = 0
        for sequence, chunk in plan:
            start, stop = stop, stop + chunk.outputs
            if choice := self._choices.get(sequence):  # unless another choice has just failed its job
                try:
                    self._absorb(choice, chunk, logits[start:stop])
                except Exception as error:
                    self._fail(choice.job, error)

    def _absorb(self, choice: Choice, chunk: Chunk, rows: Logits) -> None:
        """A row scores the prompt's next token, or gives a new one. Rows after a wrong guess are of no use."""
        sequence, first = choice.sequence, chunk.start + len(chunk.tokens) - chunk.outputs
        self.scheduler.mark_computed(sequence, first)
        for position, row in enumerate(rows, start=first):
            if sequence.tokens[position] != chunk.tokens[position - chunk.start]:
                return
            self.scheduler.mark_computed(sequence, position + 1)
            if position + 1 < len(sequence.tokens):
                choice.score(sequence.tokens[position + 1], Ranking(row[: self._vocab_size], choice.job.logprobs or 0))
            elif not self._generate(choice, row[: self._vocab_size]):
                return

    def _generate(self, choice: Choice, logits: Logits) -> bool:
        """Returns whether the sequence is still running."""
        job = choice.job
        ranking = None if job.logprobs is None else Ranking(logits, job.logprobs)
        delta = choice.accept(self._choose(choice, logits) if choice.max_tokens else None, ranking)
        self._events.append((job, delta))
        if delta.finish_reason:
            self._retire(choice, Ended())
            self.add(job)
            return False
        if len(choice.sequence.tokens) > job.context:
            self.scheduler.slide(choice.sequence)
            return False
        return True

    def _choose(self, choice: Choice, logits: Logits) -> int:
        sampling, position = choice.job.sampling, len(choice.generated)
        penalize(logits, sampling, choice.sequence.tokens, choice.generated)
        if position < sampling.min_tokens:
            logits[list(choice.job.end_ids)] = -np.inf
        if choice.guide:
            choice.guide.restrict(logits)
        return self._sampler.sample(logits, sampling, uniform(sampling.seed, choice.index % sampling.n, position))

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, RequestError):
            logger.error("A request failed.", exc_info=error)
            error = GenerationFailed("Generation failed. The server's log says why.")
        self.end(job, Ended(error))

    def _retire(self, choice: Choice, how: Ended) -> None:
        if self._choices.pop(choice.sequence, None):
            self.scheduler.remove(choice.sequence)
        choice.job.unfinished.remove(choice)
        if not choice.job.unfinished:
            self._events.append((choice.job, how))
