"""Shares one step among requests, so that a small one never waits long for a large one.

Every request that is running gets one token. The rest goes by tiers of size, smallest first, and within a tier in order
of arrival. So a prompt can reuse the prefix of the one before it.
"""

from collections.abc import Callable, Iterable
from itertools import groupby

from kobento.engine.scheduling.sequences import BlockTable, Group, Sequence
from kobento.runners.base import StepLimits

# The first tier is for requests below this part of a large one, so that short chats go before all else.
FIRST_TIER_PART = 4
# Each tier is for requests so many times larger than the last one's. Requests of about one size then keep their order.
TIER_GROWTH = 4
# A tier leaves this part of what is left to the later ones, so that a flood of small requests starves no large one.
LATER_TIERS_PART = 4

# Beside a smaller request, large ones get only a few tokens, since each of those lengthens its steps. They get the most
# that any of these four gives them.
LEAST_PART = 32  # of a step, so that a long prompt always moves on
SMALLER_REQUEST_PART = 4  # of the smallest running request's size: one that has grown long is no longer a quick chat
TOKENS_FOR_EACH_LARGE = 3  # so that a queue of large requests is worked off faster as it grows
SMALLER_WORK_PART = 3  # of what the smaller ones got in this step, so that the large keep their pace under any load

Admit = Callable[[Group], bool]  # starts the group's next sequence, and returns whether there was room for it


def share_step(groups: Iterable[Group], limits: StepLimits, admit: Admit) -> dict[Sequence, int]:
    """Returns how many tokens each sequence computes in the next step.

    A waiting sequence is admitted only when its turn has come and tokens are left, so that it holds no blocks in vain.
    """
    by_tier = sorted(groups, key=lambda group: tier_of(group, limits))
    tiers = [list(tier) for _, tier in groupby(by_tier, lambda group: tier_of(group, limits))]
    step = _Step(limits, admit)
    for group in by_tier:
        if group.running:
            step.give(group.running[0], 1)
    owed = step.spent  # on the one token that each running request gets

    budget = limits.tokens
    smallest = None  # the size of the smallest request that runs in the tiers so far
    for number, tier in enumerate(tiers):
        later = [group for other in tiers[number + 1 :] for group in other]
        is_large = tier[0].size >= limits.large_request
        if is_large and smallest is not None:
            allowance = max(
                limits.tokens // LEAST_PART,
                smallest // SMALLER_REQUEST_PART,
                TOKENS_FOR_EACH_LARGE * (len(tier) + len(later)),
                (step.spent - owed) // SMALLER_WORK_PART,
            )
            budget = min(budget, step.spent + allowance)
        kept_for_later = 0
        if any(group.wants_more for group in later):
            kept_for_later = (budget - step.spent) // LATER_TIERS_PART
        step.fill(tier, budget - kept_for_later)
        if smallest is None:
            smallest = min((group.size for group in tier if group.running), default=None)
    return step.token_counts()


def tier_of(group: Group, limits: StepLimits) -> int:
    """Returns 0 for the smallest requests. On a CPU, the tiers end at 64, 256, 1,024 and so on."""
    tier = 0
    end = limits.large_request
    while group.size * FIRST_TIER_PART >= end:
        tier += 1
        end *= TIER_GROWTH
    return tier


class _Step:
    """Records what has been given out of one step so far."""

    def __init__(self, limits: StepLimits, admit: Admit) -> None:
        self.spent = 0  # tokens, with the deep ones counted more than once
        self._limits = limits
        self._admit = admit
        self._outputs_left = limits.outputs
        # To admit one sequence, the scheduler may preempt another. That one's table is then no longer its own.
        self._counts: dict[tuple[Sequence, BlockTable], int] = {}

    def token_counts(self) -> dict[Sequence, int]:
        return {sequence: count for (sequence, table), count in self._counts.items() if table is sequence.table}

    def fill(self, tier: list[Group], budget: int) -> None:
        """Gives tokens to a tier until the whole step has spent `budget`. Streams come before prompts."""

        def has_room() -> bool:
            return self.spent < budget and self._outputs_left > 0

        def give_all(sequence: Sequence) -> None:
            self.give(sequence, max(1, (budget - self.spent) // self._token_cost(sequence)))

        for group in tier:
            for sequence in group.running[1:]:  # its first has had its token
                if has_room():
                    self.give(sequence, 1)
        admitting = True
        for group in tier:
            for sequence in group.running:
                if has_room() and (sequence.draft or sequence.tokens_left > 1):
                    give_all(sequence)
            while admitting and group.waiting and has_room():
                if not self._admit(group):
                    # A request with nothing running keeps its turn: no later one of the tier is admitted before it.
                    admitting = bool(group.running)
                    break
                give_all(group.running[-1])

    def give(self, sequence: Sequence, most: int) -> None:
        """Lengthens the sequence's chunk by up to `most` tokens. An encoder takes all of a short sequence.

        A sequence with tiles to compute gets as much of the tower's time instead.
        """
        table = sequence.table
        if sequence.pictures and sequence.unseen_tiles:
            self._counts[sequence, table] = self._counts.get((sequence, table), 0) + most
            self.spent += most * self._token_cost(sequence)
            sequence.group.scheduled_tokens += most
            return
        start = table.computed + self._counts.get((sequence, table), 0)
        end = table.pauses[0] if table.pauses else len(sequence.tokens) + len(sequence.draft)
        first_output = max(start, sequence.first_logit)
        stop = min(end, first_output + self._outputs_left, table.capacity)
        if not self._limits.bidirectional or self._limits.spreads(len(sequence.tokens)):
            stop = min(stop, start + most)
        self._counts[sequence, table] = stop - table.computed
        self.spent += (stop - start) * self._token_cost(sequence)
        self._outputs_left -= max(0, stop - first_output)
        sequence.group.scheduled_tokens += stop - start

    def _token_cost(self, sequence: Sequence) -> int:
        """Returns how much of the step's budget each of the sequence's next tokens takes.

        Attention makes deep tokens dearer, and a newcomer must wait for a step to end. So they count for more.
        """
        position = sequence.table.computed
        if self._limits.spreads(len(sequence.tokens)):  # every token sees as many keys as the last
            position = len(sequence.tokens)
        if position < self._limits.deep:
            return 1
        return 2 if position < 2 * self._limits.deep else 4
