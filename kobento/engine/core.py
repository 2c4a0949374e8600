"""One model's step: schedule, run, sample. Only the compute thread calls it."""

import logging
import math
from itertools import accumulate

from kobento.engine import speculation
from kobento.engine.errors import GenerationFailed, NotFinite, RequestError
from kobento.engine.jobs import Choice, Ended, Event, Job
from kobento.engine.kv_cache import BlockPool
from kobento.engine.sampler.base import Sampler
from kobento.engine.sampler.host import HostSampler
from kobento.engine.scheduler import Scheduler
from kobento.engine.sequences import Sequence
from kobento.engine.step_plan import Schedule, StepLimits
from kobento.runners.base import Chunk, Runner

logger = logging.getLogger(__name__)

CHOICES_AT_ONCE = 16  # of one job, which bounds its blocks


class EngineCore:
    def __init__(
        self, runner: Runner, vocab_size: int, speculate: bool = True, limits: StepLimits | None = None
    ) -> None:
        self.runner = runner
        self._speculate = speculate and runner.exact and not runner.state_blocks  # a state can't take a guess back
        # A GPU's step takes about as long for few tokens as for many, so deep prompts gain nothing from smaller chunks.
        default = StepLimits(deep=math.inf) if runner.device == "cuda" else StepLimits()
        self.scheduler = Scheduler(runner, limits or default)
        self.sampler = _sampler_for(runner, vocab_size)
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
        if not self.busy and self.runner.device != "cpu":
            self.runner.park()
            self.forget_prefixes()

    def forget_prefixes(self) -> None:
        """While no job is running."""
        self.scheduler.pool = BlockPool(self.runner.block_count)

    def take_events(self) -> list[tuple[Job, Event]]:
        events = self._events
        self._events = []
        return events

    def step(self) -> None:
        self._draft()
        schedule = self.scheduler.schedule()
        schedule.sort(key=lambda pair: pair[1].adapter.version if pair[1].adapter else 0)  # neighbours share a read
        if self.runner.paged and len(schedule) > 1:
            try:
                self._run(schedule)
                return
            except Exception:
                logger.exception("A step failed. Its sequences now run one by one, to find the cause.")
        for sequence, chunk in schedule:
            if choice := self._choices.get(sequence):
                try:
                    self._run([(sequence, chunk)])
                except Exception as error:
                    if self.runner.device == "cuda":
                        import torch

                        torch.cuda.synchronize()  # raises if the context is broken, and that is the engine's failure
                    self._fail(choice.job, error)

    def _draft(self) -> None:
        if self._speculate and len(self._choices) <= speculation.MOST_SEQUENCES:
            for sequence, choice in self._choices.items():
                if choice.generated and sequence.computed == len(sequence.tokens) - 1:
                    room = min(choice.max_tokens - len(choice.generated) - 1, choice.job.context - len(sequence.tokens))
                    sequence.draft = choice.lookup.draft(sequence.tokens, room)

    def _run(self, schedule: Schedule) -> None:
        """If this raises, no sequence has changed."""
        logits = self.runner.forward([chunk for _, chunk in schedule])
        work = [(self._choices[sequence], chunk) for sequence, chunk in schedule]
        self.sampler.begin(logits, work)
        first_rows = accumulate((chunk.outputs for _, chunk in work), initial=0)
        for (choice, chunk), row in zip(work, first_rows, strict=False):
            if choice.sequence in self._choices:  # unless another choice has just failed its job
                try:
                    self._absorb(choice, chunk, row)
                except Exception as error:
                    if isinstance(error, NotFinite) and choice.sequence.reused:  # the NaN may be another prompt's
                        self.scheduler.restart_cold(choice.sequence)
                    else:
                        self._fail(choice.job, error)

    def _absorb(self, choice: Choice, chunk: Chunk, first_row: int) -> None:
        """A row scores the prompt's next token, or gives a new one. Rows after a wrong guess are of no use."""
        sequence = choice.sequence
        positions = chunk.output_positions
        self.scheduler.mark_computed(sequence, positions.start)
        for row, position in enumerate(positions, start=first_row):
            if sequence.tokens[position] != chunk.tokens[position - chunk.start]:
                return
            self.scheduler.mark_computed(sequence, position + 1)
            if position + 1 < len(sequence.tokens):
                choice.score(sequence.tokens[position + 1], self.sampler.ranking(row, choice))
            elif not self._generate(choice, row):
                return

    def _generate(self, choice: Choice, row: int) -> bool:
        """Returns whether the sequence is still running."""
        job = choice.job
        ranking = None if job.logprobs is None else self.sampler.ranking(row, choice)
        token = self.sampler.token(row, choice)  # even if none is wanted: it finds a NaN before later prompts reuse it
        delta = choice.accept(token if choice.max_tokens else None, ranking)
        self._events.append((job, delta))
        if delta.finish_reason:
            self._retire(choice, Ended())
            self.add(job)
            return False
        if len(choice.sequence.tokens) > job.context:
            self.scheduler.slide(choice.sequence)
            return False
        return True

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, RequestError):
            logger.error("A request failed.", exc_info=error)
            error = GenerationFailed("Generation failed. The server's log says why.")
        for choice in job.unfinished:
            self.scheduler.invalidate(choice.sequence)
        self.end(job, Ended(error))

    def _retire(self, choice: Choice, how: Ended) -> None:
        if self._choices.pop(choice.sequence, None):
            self.scheduler.remove(choice.sequence)
        choice.job.unfinished.remove(choice)
        if not choice.job.unfinished:
            self._events.append((choice.job, how))


def _sampler_for(runner: Runner, vocab_size: int) -> Sampler:
    if runner.paged and runner.device == "cuda":
        from kobento.engine.sampler.device import DeviceSampler  # it needs torch

        return DeviceSampler(vocab_size)
    return HostSampler(vocab_size)
