"""Decides which sequences run, and gives them their blocks. It works on plain integers."""

from kobento.engine.kv_cache import BlockPool
from kobento.engine.sequences import Group, Sequence
from kobento.engine.step_plan import Schedule, StepLimits, StepPlan
from kobento.runners.base import BLOCK_SIZE, Runner, blocks_for, is_long


class Scheduler:
    """When slots or blocks run out, a sequence is preempted, and later computed again from what is still cached.

    The pool must fit any one sequence.
    """

    def __init__(self, runner: Runner, limits: StepLimits) -> None:
        """The runner is only told which blocks to copy, and which sequences have lost theirs."""
        self.pool = BlockPool(runner.block_count)
        self.groups: dict[Group, None] = {}  # in order of arrival
        self.running: list[Sequence] = []  # oldest first
        self._overtaken: dict[Group, int] = {}  # how many sequences have started since a group found no room
        self._runner = runner
        self._limits = limits

    def add(self, sequence: Sequence) -> None:
        self.groups[sequence.group] = None
        sequence.group.waiting.append(sequence)
        sequence.group.asked += len(sequence.tokens) - len(self._cached_prefix(sequence)) * BLOCK_SIZE

    def remove(self, sequence: Sequence) -> None:
        group = sequence.group
        if sequence in group.running:
            self._stop(sequence)
        else:
            group.waiting.remove(sequence)
        if not (group.running or group.waiting):
            del self.groups[group]
            self._overtaken.pop(group, None)

    def schedule(self) -> Schedule:
        self._restart_past_boundary()
        self._allocate_or_preempt()
        plan = StepPlan(self._limits, self._admit)
        if starved := self._starved():
            self._admit(starved, plan)
        return plan.share(self.groups)

    def mark_computed(self, sequence: Sequence, length: int) -> None:
        """Its first `length` tokens are in its blocks, and their logits have been used."""
        sequence.computed = length
        sequence.wanted = max(sequence.wanted, length)
        while sequence.shareable and len(sequence.keys) < sequence.computed // BLOCK_SIZE:
            self.pool.publish(sequence.blocks[len(sequence.keys)], content := sequence.open_block(length))
            sequence.keys.append(content.key())

    def invalidate(self, sequence: Sequence) -> None:
        """Keep its blocks from later prompts: one NaN spoils the keys and values of the tokens before it too."""
        sequence.shareable = False
        self.pool.withdraw(sequence.blocks)
        if sequence.copied_from is not None:
            self.pool.withdraw([sequence.copied_from])

    def restart_cold(self, sequence: Sequence) -> None:
        """Compute its latest logits again, with nothing from the cache."""
        sequence.wanted = sequence.computed - 1
        self.invalidate(sequence)
        self._preempt(sequence)

    def slide(self, sequence: Sequence) -> None:
        """Drop the first token. That renumbers every position, so the sequence queues up to be computed anew."""
        self._stop(sequence)
        del sequence.tokens[0]
        sequence.shareable = False
        sequence.wanted = len(sequence.tokens) - 1
        sequence.group.waiting.append(sequence)

    def _restart_past_boundary(self) -> None:
        """With LongRoPE, the token that crosses the boundary changes the keys of all those before it."""
        if (boundary := self._runner.rope_boundary) is not None:
            for sequence in [sequence for sequence in reversed(self.running) if not sequence.long]:
                del sequence.draft[max(0, boundary - len(sequence.tokens)) :]
                if len(sequence.tokens) > boundary:
                    self._preempt(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        sequence.group.waiting.appendleft(sequence)

    def _victim(self) -> Sequence:
        """The newest sequence of the request that has the most."""
        return max(reversed(self.running), key=lambda sequence: len(sequence.group.running))

    def _allocate_or_preempt(self) -> None:
        for sequence in list(self.running):
            if 0 < len(sequence.blocks) < blocks_for(len(sequence.tokens)):
                while not self.pool.available and sequence.blocks:
                    self._preempt(self._victim())
                if sequence.blocks:
                    sequence.blocks.append(self.pool.allocate())
        for sequence in self.running:  # a draft is never worth a preemption
            if len(sequence.blocks) < blocks_for(len(sequence.tokens) + len(sequence.draft)) and self.pool.available:
                sequence.blocks.append(self.pool.allocate())

    def _starved(self) -> Group | None:
        """One that smaller ones have overtaken so often that it must be the next to start."""
        return next((group for group, count in self._overtaken.items() if count >= self._limits.sequences), None)

    def _admit(self, group: Group, plan: StepPlan) -> bool:
        """It may take a slot from a request that has at least two more, and blocks if that one is also larger."""
        if self._starved() not in (None, group):
            return False
        while (is_full := len(self.running) >= self._limits.sequences) or not self._start(group.waiting[0]):
            victim = self._victim()
            is_larger = self._limits.tier(victim.group) > self._limits.tier(group)
            if len(victim.group.running) < len(group.running) + 2 or not (is_full or is_larger):
                if not group.running:
                    self._overtaken.setdefault(group, 0)
                return False
            plan.drop(victim)
            self._preempt(victim)
        self._overtaken = {other: count + 1 for other, count in self._overtaken.items() if other is not group}
        return True

    def _start(self, sequence: Sequence) -> bool:
        """Only if there are blocks for all its tokens."""
        cached = self._cached_prefix(sequence)
        needed = blocks_for(len(sequence.tokens))
        if needed - sum(map(self.pool.is_held, cached)) > self.pool.available:
            return False
        for block in cached:
            self.pool.share(block)
        copied, source = self.pool.closest(sequence.open_block(sequence.wanted if sequence.shareable else 0))
        sequence.blocks = cached + [self.pool.allocate() for _ in range(needed - len(cached))]
        if copied:  # the source may have just been evicted, but nothing has been written to it since
            self._runner.copy_block(source, sequence.blocks[len(cached)])
        sequence.copied_from = source if copied else None
        sequence.computed = sequence.reused = len(cached) * BLOCK_SIZE + copied
        self.running.append(sequence)
        sequence.group.running.append(sequence.group.waiting.popleft())
        return True

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        """Also sets what a waiting sequence is cached by. Tokens whose logits are wanted are left to compute."""
        sequence.long = is_long(len(sequence.tokens), self._runner.rope_boundary)
        sequence.keys = []
        blocks: list[int] = []
        while sequence.shareable and len(blocks) < sequence.wanted // BLOCK_SIZE:
            content = sequence.open_block(sequence.wanted)
            if (block := self.pool.find(content)) is None:
                break
            sequence.keys.append(content.key())
            blocks.append(block)
        return blocks

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.group.running.remove(sequence)
        if sequence.shareable and sequence.computed % BLOCK_SIZE:
            self.pool.publish(sequence.blocks[len(sequence.keys)], sequence.open_block(sequence.computed))
        self.pool.release(reversed(sequence.blocks))  # so that a prefix is forgotten from its end
        sequence.blocks = []
        sequence.keys = []
        sequence.draft = []
        sequence.computed = 0
        self._runner.release(sequence.id)
