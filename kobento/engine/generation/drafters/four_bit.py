"""Guesses the next tokens with the model's 4-bit copy, drawing as the request will draw."""

import logging
import math
import time
from collections import defaultdict
from weakref import WeakKeyDictionary

import numpy as np

from kobento.engine.errors import RequestError
from kobento.engine.generation.choices import Choice
from kobento.engine.generation.drafters.base import Drafts, Rooms
from kobento.engine.generation.drafters.gain import Costs, Odds
from kobento.engine.generation.sampler.base import barred_ids, uniform_for
from kobento.engine.generation.sampler.logits import Ranking, RowSampler
from kobento.runners.base import Chunk, Logits
from kobento.runners.cpu.drafting.copy import DraftCopy
from kobento.runners.cpu.drafting.guesser import Guesser
from kobento.runners.cpu.drafting.shortlist import Shortlist

logger = logging.getLogger(__name__)

_HOTTEST = 2  # odds are kept for each half degree of temperature, up to this one


class _Draft:
    """A draft is one choice's guesses for one step, with its grammar and penalties as they would be after them."""

    def __init__(self, choice: Choice, room: int, odds: Odds) -> None:
        self.choice = choice
        self.odds = odds
        self.start = len(choice.sequence.tokens)  # the position of the first guess
        self.guesses: list[int] = []
        self.leads: list[float] = []
        self.chance = 1.0  # that all its guesses are right
        self.is_open = True  # whether another guess may follow
        self._room = room
        self._guide = choice.guide and choice.guide.copy()
        self._penalties = choice.penalties.copy()

    def next_chunk(self) -> Chunk:
        sequence = self.choice.sequence
        latest = self.guesses[-1] if self.guesses else sequence.tokens[-1]
        return sequence.chunk([latest], start=self.start - 1 + len(self.guesses), outputs=1)

    def extend(self, logits: Logits, sampler: RowSampler) -> None:
        """Draws one more guess from the copy's logits, unless the answer would end with it."""
        try:
            token = self._draw(logits, sampler)
            ranking = Ranking(logits, 2)
            if self._guide:
                self._guide.accept(token)
        except RequestError:  # if the fault is not only the copy's, the model's own draw will report it
            self.is_open = False
            return
        if token in self.choice.job.end_ids or (self._guide and self._guide.finished):
            self.is_open = False
            return
        rival = max((logprob for other, logprob in ranking.top if other != token), default=-math.inf)
        lead = math.exp(ranking.logprob(token)) - math.exp(rival)
        self.guesses.append(token)
        self.leads.append(lead)
        self.chance *= self.odds.given(lead)
        self.is_open = len(self.guesses) < self._room

    def _draw(self, logits: Logits, sampler: RowSampler) -> int:
        choice = self.choice
        job = choice.job
        if changes := self._penalties.changes(choice.sequence.tokens + self.guesses, choice.answer + self.guesses):
            changes.apply(logits, np.where)
        if barred := barred_ids(choice, self._guide, ahead=len(self.guesses)):
            logits[barred] = -np.inf
        if self._guide:
            self._guide.restrict(logits)
        return sampler.sample(logits, job.sampling, uniform_for(choice, ahead=len(self.guesses)))

    def score(self) -> None:
        """Adds to the odds each guess up to the first wrong one, now that the model has drawn those tokens."""
        drawn = self.choice.sequence.tokens[self.start :]
        for guess, lead, token in zip(self.guesses, self.leads, drawn, strict=False):
            self.odds.record(lead, was_right=guess == token)
            if guess != token:
                return


class FourBitDrafter:
    """This drafter runs the copy for as long as the next guess is likely to save more time than it takes."""

    def __init__(self, copy: DraftCopy, vocab_size: int) -> None:
        self._copy = copy
        self._sampler = RowSampler(vocab_size)
        self._costs = Costs()
        self._odds: dict[tuple[bool, int], Odds] = defaultdict(Odds)
        self._shortlists: WeakKeyDictionary[Choice, Shortlist] = WeakKeyDictionary()
        self._unscored: list[_Draft] = []

    def draft(self, rooms: Rooms) -> Drafts:
        guesser = self._copy.guesser
        if not (guesser and rooms):
            return {}
        odds = {choice: self._odds_of(choice) for choice in rooms}
        pays = self._costs.is_worth_a_pass(sum(each.overall for each in odds.values()), len(rooms))
        if not pays and not any(each.is_test_due() for each in odds.values()):
            return {}
        drafts = [_Draft(choice, room, odds[choice]) for choice, room in rooms.items()]
        try:
            self._fill(drafts, guesser)
        except Exception:
            logger.exception("The 4-bit copy failed, so it guesses no more.")
            self._copy.give_up()
            return {}
        self._unscored = drafts
        return {draft.choice: draft.guesses for draft in drafts if draft.guesses}

    def record_step(self, rows: int, tokens: int, seconds: float) -> None:
        self._costs.record_step(rows, tokens, seconds)
        for draft in self._unscored:
            draft.score()
        self._unscored = []

    def _odds_of(self, choice: Choice) -> Odds:
        """Returns the odds of requests like this one, so that one that is hard to guess doesn't slow the others."""
        half_degrees = math.ceil(2 * min(choice.job.sampling.temperature, _HOTTEST))
        return self._odds[choice.job.adapter is not None, half_degrees]

    def _fill(self, drafts: list[_Draft], guesser: Guesser) -> None:
        """Lengthens all the drafts together, by a step of the copy at a time."""
        began = time.perf_counter()
        guesser.begin([draft.next_chunk() for draft in drafts], [self._shortlist(draft, guesser) for draft in drafts])
        while True:
            logits = guesser.forward([draft.next_chunk() for draft in drafts])
            for draft, row in zip(drafts, logits, strict=True):
                draft.extend(row[: draft.choice.job.token_bytes.vocab_size], self._sampler)
            now = time.perf_counter()
            self._costs.record_pass(now - began)
            began = now
            drafts = [draft for draft in drafts if draft.is_open]
            expected_tokens = sum(draft.chance * draft.odds.overall for draft in drafts)
            if not self._costs.is_worth_a_pass(expected_tokens, len(drafts)):
                return

    def _shortlist(self, draft: _Draft, guesser: Guesser) -> Shortlist:
        choice = draft.choice
        if choice not in self._shortlists:
            self._shortlists[choice] = guesser.new_shortlist()
        self._shortlists[choice].follow(choice.sequence.tokens)
        return self._shortlists[choice]
