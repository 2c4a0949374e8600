"""The core of a model that generates turns a step's logits into tokens."""

from kobento.engine.core import EngineCore
from kobento.engine.generation import drafters
from kobento.engine.generation.choices import Choice
from kobento.engine.generation.sampler.base import Sampler, Work
from kobento.engine.scheduling.sequences import Schedule, Sequence
from kobento.runners.base import Chunk, Logits, Runner

CHOICES_AT_ONCE = 16


class GeneratingCore(EngineCore[Choice]):
    def __init__(self, runner: Runner, sampler: Sampler, speculate: bool = True) -> None:
        super().__init__(runner, CHOICES_AT_ONCE)
        self.sampler = sampler
        self._speculate = speculate and runner.exact and not runner.state_blocks  # a state can't take a guess back

    def _schedule(self) -> Schedule:
        self._draft()
        self._restart_past_rope_boundary()
        return super()._schedule()

    def _draft(self) -> None:
        """Gives each decoding sequence some guesses at its next tokens, if only a few sequences are running."""
        if self._speculate and len(self._parts) <= drafters.MOST_SEQUENCES:
            for sequence, choice in self._parts.items():
                if choice.generated and sequence.tokens_left == 1:
                    room_in_answer = choice.max_tokens - len(choice.generated) - 1
                    room_in_context = choice.job.context - len(sequence.tokens)
                    sequence.draft = choice.lookup.draft(sequence.tokens, min(room_in_answer, room_in_context))

    def _restart_past_rope_boundary(self) -> None:
        """Preempts each sequence that has just crossed LongRoPE's boundary, and cuts drafts short of it.

        The token that crosses the boundary changes the keys of all those before it.
        """
        boundary = self.runner.rope_boundary
        if boundary is None:
            return
        for sequence in reversed(self.scheduler.running.copy()):
            if not sequence.table.past_rope_boundary:
                del sequence.draft[max(0, boundary - len(sequence.tokens)) :]
                if len(sequence.tokens) > boundary:
                    self.scheduler.preempt(sequence)

    def _slide(self, sequence: Sequence) -> None:
        """Drops the first token. That renumbers every position, so the sequence queues up to be computed anew."""
        self.scheduler.requeue(sequence)
        self.scheduler.prefixes.remove(sequence)  # no other prompt will begin as its later windows do
        del sequence.tokens[0]
        sequence.first_logit = len(sequence.tokens) - 1

    def _begin(self, outputs: Logits, work: Work) -> None:
        self.sampler.begin(outputs, work)

    def _absorb(self, choice: Choice, chunk: Chunk, first_row: int, /) -> None:
        """Uses each row to score the prompt's next token, or to draw one. Rows after a wrong guess are dropped."""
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
        """Draws the choice's next token, and returns whether its sequence is still running."""
        job = choice.job
        ranking = None if job.logprobs is None else self.sampler.ranking(row, choice)
        # A token is drawn even if none is wanted, which finds a NaN before later prompts reuse it.
        token = self.sampler.token(row, choice)
        delta = choice.accept(token if choice.max_tokens else None, ranking)
        self._events.append((job, delta))
        if delta.finish_reason:
            self._finish(choice)
            return False
        if len(choice.sequence.tokens) > job.context:
            self._slide(choice.sequence)
            return False
        return True
