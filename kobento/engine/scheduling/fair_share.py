"""Shares one step among requests, so that a small one never waits long for a large one.

Every request that is running gets one token. The rest goes by tiers of size, smallest first, and within a tier in order
of arrival. So a prompt can reuse the prefix of the one before it.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby

from kobento.engine.scheduling.sequences import Group, Sequence
from kobento.runners.base import BLOCK_SIZE, Chunk, StepLimits

Schedule = list[tuple[Sequence, Chunk]]


def tier_of(group: Group, limits: StepLimits) -> int:
    """The first goes up to a quarter of a step's tokens, and each other to four times as many as the one before."""
    return ((4 * group.size // limits.tokens).bit_length() + 1) // 2


class StepPlan:
    def __init__(self, limits: StepLimits, admit: Callable[[Group, "StepPlan"], bool]) -> None:
        """`admit` starts a group's next sequence if there is room, and may `drop` another for it."""
        self._limits = limits
        self._admit = admit
        self._stops: dict[Sequence, int] = {}  # the position at which each one's chunk ends
        self._spent = 0
        self._outputs = limits.outputs  # that are left

    def share(self, groups: Iterable[Group]) -> Schedule:
        limits = self._limits
        by_tier = partial(tier_of, limits=limits)
        tiers = [list(tier) for _, tier in groupby(sorted(groups, key=by_tier), by_tier)]
        for group in (group for tier in tiers for group in tier if group.running):
            self._give(group.running[0], 1)
        owed, budget = self._spent, limits.tokens
        smallest = None  # of the requests that run in the tiers so far
        for number, tier in enumerate(tiers):
            later = [group for other in tiers[number + 1 :] for group in other]
            if smallest is not None and tier[0].size >= limits.tokens:
                # Large requests may lengthen a smaller one's steps only a little. The more of them wait, the more
                # they get, and the more the smaller ones have had, so that they keep their pace under any load.
                spare = max(limits.tokens // 32, smallest // 4, 3 * len(tier + later), (self._spent - owed) // 3)
                budget = min(budget, self._spent + spare)
            kept = (budget - self._spent) // 4 if any(group.wants_more for group in later) else 0
            self._fill(tier, budget - kept)
            if smallest is None:
                smallest = min((group.size for group in tier if group.running), default=None)
        return [(sequence, _chunk(sequence, stop)) for sequence, stop in self._stops.items()]

    def drop(self, sequence: Sequence) -> None:
        self._stops.pop(sequence, None)

    def _fill(self, tier: list[Group], budget: int) -> None:
        """Until the whole step has spent `budget`. Streams come before prompts."""

        def has_room() -> bool:
            return self._spent < budget and self._outputs > 0

        def give_all(sequence: Sequence) -> None:
            self._give(sequence, max(1, (budget - self._spent) // self._cost(sequence)))

        for sequence in (sequence for group in tier for sequence in group.running[1:]):
            if has_room():
                self._give(sequence, 1)
        admitting = True
        for group in tier:
            for sequence in group.running:
                if has_room() and (sequence.draft or sequence.computed + 1 < len(sequence.tokens)):
                    give_all(sequence)
            while admitting and group.waiting and has_room():
                if not self._admit(group, self):
                    admitting = bool(group.running)  # one that has nothing keeps its turn
                    break
                give_all(group.running[-1])

    def _cost(self, sequence: Sequence) -> int:
        """Of its next tokens, each. Attention makes deep ones dearer, and a newcomer must wait for a step to end."""
        deep = self._limits.deep
        return 1 if sequence.computed < deep else 2 if sequence.computed < 2 * deep else 4

    def _give(self, sequence: Sequence, most: int) -> None:
        start = self._stops.get(sequence, sequence.computed)
        first_output = max(start, sequence.wanted)
        end = sequence.checkpoints[0] if sequence.checkpoints else len(sequence.tokens) + len(sequence.draft)
        most = end if self._limits.whole else most
        stop = min(start + most, end, first_output + self._outputs, len(sequence.blocks) * BLOCK_SIZE)
        self._stops[sequence] = stop
        self._spent += (stop - start) * self._cost(sequence)
        self._outputs -= max(0, stop - first_output)
        sequence.group.scheduled += stop - start


def _chunk(sequence: Sequence, stop: int) -> Chunk:
    tokens = sequence.tokens[sequence.computed : stop] + sequence.draft[: max(0, stop - len(sequence.tokens))]
    sequence.draft = []
    outputs = max(0, stop - sequence.wanted)
    return Chunk(
        sequence.id,
        tokens,
        sequence.computed,
        sequence.blocks,
        outputs,
        sequence.long,
        sequence.adapter,
        sequence.state,
        sequence.types,
    )
