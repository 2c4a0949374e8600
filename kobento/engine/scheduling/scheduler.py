"""Decides which sequences run, and gives them their blocks. It works on plain integers."""

from typing import NamedTuple

from kobento.engine.scheduling import snapshots
from kobento.engine.scheduling.block_pool import BlockContent, BlockPool
from kobento.engine.scheduling.fair_share import Schedule, StepPlan, tier_of
from kobento.engine.scheduling.sequences import Group, Sequence
from kobento.runners.base import BLOCK_SIZE, Chunk, Runner, blocks_for, is_long


class _Prefix(NamedTuple):
    """What the cache has of a sequence."""

    shared: int  # tokens whose keys and values it has
    length: int  # those that can be reused, which with a recurrent state are those of a snapshot
    blocks: list[int]  # the whole ones among those
    partial: int | None  # the block that starts with the rest
    snapshot: list[int]


class Scheduler:
    """When slots or blocks run out, a sequence is preempted, and later computed again from what is still cached.

    The pool must fit any one sequence.
    """

    def __init__(self, runner: Runner) -> None:
        """The runner is only told which blocks to copy, and which sequences have lost theirs."""
        self.pool = BlockPool(runner.block_count)
        self.groups: dict[Group, None] = {}  # in order of arrival
        self.running: list[Sequence] = []  # oldest first
        self._overtaken: dict[Group, int] = {}  # how many sequences have started since a group found no room
        self._runner = runner
        self._limits = runner.limits

    def add(self, sequence: Sequence) -> None:
        self.groups[sequence.group] = None
        sequence.group.waiting.append(sequence)
        sequence.group.asked += len(sequence.tokens) - len(self._cached_prefix(sequence).blocks) * BLOCK_SIZE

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
        self._pass_checkpoints()
        self._allocate_or_preempt()
        plan = StepPlan(self._limits, self._admit)
        if starved := self._starved():
            self._admit(starved, plan)
        schedule = plan.share(self.groups)
        if self._limits.whole and not self._overtaken:  # whole sequences can use up the room that was kept for others
            self._overtaken = dict.fromkeys([group for group in self.groups if not group.running][:1], 0)
        return schedule

    def following(self, schedule: Schedule) -> Schedule:
        """The step after one that gives every sequence a token, with 0 for those, if it needs no decision."""
        if len(schedule) < len(self.running) or any(group.waiting for group in self.groups):
            return []
        for sequence, chunk in schedule:
            length = len(sequence.tokens)
            crosses = sequence.long != is_long(length + 1, self._runner.rope_boundary)
            if chunk.output_positions != range(length - 1, length) or crosses:
                return []
        short = [sequence for sequence in self.running if len(sequence.blocks) * BLOCK_SIZE == len(sequence.tokens)]
        if len(short) > self.pool.available:
            return []
        for sequence in short:
            sequence.blocks.append(self.pool.allocate())
        return [(s, Chunk(s.id, [0], len(s.tokens), s.blocks, 1, s.long, s.adapter)) for s, _ in schedule]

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
        self.pool.withdraw(block for block in map(self.pool.find, sequence.snapshots) if block is not None)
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

    def _pass_checkpoints(self) -> None:
        """Those that are still computing the same tokens skip ahead, as the choices of one request do."""
        for leader in [sequence for sequence in self.running if sequence.checkpoints[:1] == [sequence.computed]]:
            if leader.checkpoints[:1] == [leader.computed]:  # unless it has skipped ahead itself
                length = leader.checkpoints.pop(0)
                if self._keep_snapshot(leader):
                    for other in [other for other in self.running if other.can_skip_to(leader, length)]:
                        self._preempt(other)
                        self._start(other)

    def _keep_snapshot(self, sequence: Sequence) -> bool:
        """Copies of all that it will go on to change. A snapshot is never worth a preemption."""
        originals = self._unpublished(sequence)
        if len(originals) > self.pool.available:
            return False
        copies = [self.pool.allocate() for _ in originals]
        for copy, (original, content) in zip(copies, originals, strict=True):
            self._runner.copy_block(original, copy)
            self.pool.publish(copy, content)
        self.pool.release(copies)
        return bool(copies)

    def _unpublished(self, sequence: Sequence) -> list[tuple[int, BlockContent]]:
        """The blocks of its state, and one that it has filled in part."""
        if not (sequence.shareable and sequence.computed):
            return []
        parts = list(snapshots.parts(sequence, sequence.computed, len(sequence.state)))
        sequence.snapshots += parts
        found = list(zip(sequence.state, parts, strict=True))
        if sequence.computed % BLOCK_SIZE:
            found.append((sequence.blocks[len(sequence.keys)], sequence.open_block(sequence.computed)))
        return found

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
            is_larger = tier_of(victim.group, self._limits) > tier_of(group, self._limits)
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
        prefix = self._cached_prefix(sequence)
        new_blocks = blocks_for(len(sequence.tokens)) - len(prefix.blocks)
        idle = len(prefix.blocks) - sum(map(self.pool.is_held, prefix.blocks))
        if new_blocks + idle + self._runner.state_blocks > self.pool.available:
            return False
        for block in prefix.blocks + prefix.snapshot:
            self.pool.share(block)
        self.pool.withdraw(prefix.snapshot)  # it becomes the sequence's own, and a copy takes its place
        sequence.blocks = prefix.blocks + [self.pool.allocate() for _ in range(new_blocks)]
        if prefix.partial is not None:  # it may have just been evicted, but nothing has been written to it since
            self._runner.copy_block(prefix.partial, sequence.blocks[len(prefix.blocks)])
        sequence.state = prefix.snapshot or [self.pool.allocate() for _ in range(self._runner.state_blocks)]
        sequence.copied_from = prefix.partial
        sequence.computed = sequence.reused = prefix.length
        if sequence.state and sequence.shareable:
            sequence.checkpoints = snapshots.checkpoints(sequence, prefix.shared)
            self._keep_snapshot(sequence)
        self.running.append(sequence)
        sequence.group.running.append(sequence.group.waiting.popleft())
        return True

    def _cached_prefix(self, sequence: Sequence) -> _Prefix:
        """Also sets what a waiting sequence is cached by. Tokens whose logits are wanted are left to compute."""
        sequence.long = is_long(len(sequence.tokens), self._runner.rope_boundary)
        sequence.keys = []
        most = sequence.wanted if sequence.shareable else 0
        blocks: list[int] = []
        while len(blocks) < most // BLOCK_SIZE:
            content = sequence.open_block(most)
            if (block := self.pool.find(content)) is None:
                break
            sequence.keys.append(content.key())
            blocks.append(block)
        rest, closest = self.pool.closest(sequence.open_block(most))
        length = shared = len(blocks) * BLOCK_SIZE + rest
        snapshot: list[int] = []
        if self._runner.state_blocks:
            length, snapshot = snapshots.latest(self.pool, sequence, shared, self._runner.state_blocks)
        whole, rest = divmod(length, BLOCK_SIZE)
        del sequence.keys[whole:]
        return _Prefix(shared, length, blocks[:whole], [*blocks, closest][whole] if rest else None, snapshot)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.group.running.remove(sequence)
        for block, content in self._unpublished(sequence):
            self.pool.publish(block, content)
        self.pool.release(reversed(sequence.blocks + sequence.state))  # so that a prefix is forgotten from its end
        sequence.blocks = []
        sequence.state = []
        sequence.checkpoints = []
        sequence.keys = []
        sequence.draft = []
        sequence.computed = 0
        self._runner.release(sequence.id)
