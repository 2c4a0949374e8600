"""The core of a model that generates turns a step's logits into tokens."""

import time
from typing import cast

from kobento.engine.core import EngineCore
from kobento.engine.errors import NotFinite
from kobento.engine.generation.choices import Choice
from kobento.engine.generation.drafters.base import Drafter, MeasuringDrafter, Rooms
from kobento.engine.generation.drafters.lookup import PromptLookup
from kobento.engine.generation.sampler.base import Sampler, Work
from kobento.engine.scheduling.sequences import Schedule, Sequence
from kobento.runners.base import GUESSING_SEQUENCES, MOST_GUESSES, Chunk, ExactRunner, Logits, Runner

CHOICES_AT_ONCE = 16


class GeneratingCore(EngineCore[Choice]):
    def __init__(
        self, runner: Runner, sampler: Sampler, speculate: bool = True, four_bit: MeasuringDrafter | None = None
    ) -> None:
        super().__init__(runner, CHOICES_AT_ONCE)
        self.sampler = sampler
        self._speculate = speculate and runner.exact
        self._lookup: Drafter = PromptLookup()
        self._four_bit = four_bit

    def _schedule(self) -> Schedule:
        self._restart_past_rope_boundary()
        if self._speculate and len(self._parts) <= GUESSING_SEQUENCES:
            self._draft()
        return super()._schedule()

    def _draft(self) -> None:
        """Gives each decoding sequence some guesses at its next tokens.

        The prompt lookup costs nothing, and guesses several tokens only after it has been right. The model's 4-bit copy
        guesses for the other sequences. It takes time, which would hold up a prompt, so it runs only while all decode.
        """
        decoding = [self._parts[sequence] for sequence in self.scheduler.running if sequence.tokens_left == 1]
        rooms: Rooms = {}
        for choice in decoding:
            if choice.generated and choice.may_guess and (room := self._room_for_guesses(choice)) > 0:
                rooms[choice] = room
        drafts = self._lookup.draft(rooms)
        if self._four_bit and len(decoding) == len(self._parts):
            unsure = {choice: room for choice, room in rooms.items() if len(drafts.get(choice, ())) <= 1}
            drafts |= self._four_bit.draft(unsure)
        for choice, guesses in drafts.items():
            choice.sequence.draft = guesses

    def _room_for_guesses(self, choice: Choice) -> int:
        """Returns how many guesses fit in the answer, the context and the blocks, and short of LongRoPE's boundary."""
        sequence = choice.sequence
        end = choice.job.context
        if self.runner.rope_boundary is not None and not sequence.table.past_rope_boundary:
            end = min(end, self.runner.rope_boundary)
        most = min(MOST_GUESSES, choice.max_tokens - len(choice.generated) - 1, end - len(sequence.tokens))
        return self.scheduler.reserve_guesses(sequence, most)

    def _restart_past_rope_boundary(self) -> None:
        """Preempts each sequence that has just crossed LongRoPE's boundary.

        The token that crosses the boundary changes the keys of all those before it.
        """
        boundary = self.runner.rope_boundary
        if boundary is None:
            return
        for sequence in reversed(self.scheduler.running.copy()):
            if not sequence.table.past_rope_boundary and len(sequence.tokens) > boundary:
                self.scheduler.preempt(sequence)

    def _run(self, schedule: Schedule) -> None:
        """Runs a step. If it could have had guesses, the 4-bit drafter is told its rows, tokens and seconds."""
        only_decodes = all(len(chunk.tokens) == 1 + chunk.guesses for _, chunk in schedule)
        if not (self._four_bit and only_decodes and len(schedule) <= GUESSING_SEQUENCES):
            super()._run(schedule)
            return
        events_before = len(self._events)  # each token is an event
        began = time.perf_counter()
        super()._run(schedule)
        rows = sum(len(chunk.tokens) for _, chunk in schedule)
        self._four_bit.record_step(rows, len(self._events) - events_before, time.perf_counter() - began)

    def _slide(self, sequence: Sequence) -> None:
        """Drops the first token. That renumbers every position, so the sequence queues up to be computed anew."""
        self.scheduler.requeue(sequence)
        self.scheduler.prefixes.remove(sequence)  # no other prompt will begin as its later windows do
        del sequence.tokens[0]
        sequence.first_logit = len(sequence.tokens) - 1

    def _begin(self, outputs: Logits, work: Work) -> None:
        self.sampler.begin(outputs, work)

    def _absorb(self, choice: Choice, chunk: Chunk, first_row: int, /) -> None:
        """Takes in a chunk's rows. If it has guesses, any recurrent state then catches up with those that were kept."""
        if not chunk.guesses:
            self._take_rows(choice, chunk, first_row)
            return
        table = choice.sequence.table  # which the sequence gives up if it ends
        choice.job.guesses_made += chunk.guesses
        try:
            self._take_rows(choice, chunk, first_row)
        except NotFinite:  # a wrong guess's NaN would spoil the rows before it
            choice.may_guess = False
            self._restart_cold(choice.sequence)
        finally:
            computed = table.computed - chunk.start
            choice.job.guesses_kept += max(0, computed - 1)
            if chunk.state and computed:
                cast(ExactRunner, self.runner).advance_state(chunk, computed)

    def _take_rows(self, choice: Choice, chunk: Chunk, first_row: int) -> None:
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
