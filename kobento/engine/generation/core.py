"""The core of a model that generates: a step's logits become tokens."""

from kobento.engine.core import EngineCore
from kobento.engine.generation import drafters
from kobento.engine.generation.choices import Choice
from kobento.engine.generation.sampler.base import Sampler, Work
from kobento.engine.scheduling.fair_share import Schedule
from kobento.runners.base import Chunk, Logits, Runner

CHOICES_AT_ONCE = 16


class GeneratingCore(EngineCore[Choice]):
    def __init__(self, runner: Runner, sampler: Sampler, speculate: bool = True) -> None:
        super().__init__(runner, CHOICES_AT_ONCE)
        self.sampler = sampler
        self._speculate = speculate and runner.exact and not runner.state_blocks  # a state can't take a guess back

    def _schedule(self) -> Schedule:
        self._draft()
        return super()._schedule()

    def _draft(self) -> None:
        if self._speculate and len(self._parts) <= drafters.MOST_SEQUENCES:
            for sequence, choice in self._parts.items():
                if choice.generated and sequence.computed == len(sequence.tokens) - 1:
                    room = min(choice.max_tokens - len(choice.generated) - 1, choice.job.context - len(sequence.tokens))
                    sequence.draft = choice.lookup.draft(sequence.tokens, room)

    def _begin(self, outputs: Logits, work: Work) -> None:
        self.sampler.begin(outputs, work)

    def _absorb(self, choice: Choice, chunk: Chunk, first_row: int, /) -> None:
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
            self._finish(choice)
            return False
        if len(choice.sequence.tokens) > job.context:
            self.scheduler.slide(choice.sequence)
            return False
        return True
