"""Admits sequences, gives them their blocks, and preempts them when slots or blocks run out."""

from kobento.engine.scheduling.block_pool import BlockPool
from kobento.engine.scheduling.fair_share import share_step, tier_of
from kobento.engine.scheduling.prefix_cache import Match, PrefixCache
from kobento.engine.scheduling.sequences import BlockTable, Group, Schedule, Sequence
from kobento.runners.base import BLOCK_SIZE, Chunk, Runner, blocks_for, is_past_rope_boundary

# A request gives a sequence up to a newcomer only if it has so many more. With one, the two would trade it for ever.
LEAD_TO_PREEMPT = 2


class Scheduler:
    """Decides which sequences run, and which of their tokens each step computes.

    A preempted sequence is later computed again, from what is still cached. The pool must fit any one sequence.
    """

    def __init__(self, runner: Runner) -> None:
        """The runner is only told which blocks to copy, and which sequences have lost theirs."""
        self.pool = BlockPool(runner.block_count)
        self.prefixes = PrefixCache(self.pool, runner.state_blocks, runner.copy_block)
        self.groups: dict[Group, None] = {}  # in order of arrival
        self.running: list[Sequence] = []  # oldest first
        self.looks: dict[Sequence, int] = {}  # the latest step's shares of the tower's time, in tokens
        self._overtaken: dict[Group, int] = {}  # how many sequences have started since a group found no room
        self._runner = runner
        self._limits = runner.limits

    def add(self, sequence: Sequence) -> None:
        if self._runner.paged and not self._limits.bidirectional:  # an encoder's keys depend on the tokens after them
            self.prefixes.add(sequence)
        group = sequence.group
        self.groups[group] = None
        group.waiting.append(sequence)
        cached = len(self._match(sequence).blocks) * BLOCK_SIZE
        group.uncached_tokens += len(sequence.tokens) - cached
        if sequence.pictures:
            group.uncached_tokens += sum(map(sequence.pictures.tower.cost_of, sequence.unseen_after(cached)))

    def remove(self, sequence: Sequence) -> None:
        group = sequence.group
        if sequence in group.running:
            self._stop(sequence)
        else:
            group.waiting.remove(sequence)
        self.prefixes.remove(sequence)
        if not (group.running or group.waiting):
            del self.groups[group]
            self._overtaken.pop(group, None)

    def preempt(self, sequence: Sequence) -> None:
        """Takes a running sequence's blocks away. It is the next of its request to start."""
        self._stop(sequence)
        sequence.group.waiting.appendleft(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Takes a running sequence's blocks away, and puts it behind the others of its request."""
        self._stop(sequence)
        sequence.group.waiting.append(sequence)

    def schedule(self) -> Schedule:
        """Returns the chunks of the next step. A sequence that waits for its tiles is in `looks` instead."""
        self._take_snapshots()
        self._grow_tables()
        if starved := self._starved():
            self._admit(starved)
        token_counts = share_step(self.groups, self._limits, self._admit)
        if self._limits.bidirectional and not self._overtaken:
            # An encoder takes short sequences whole, which can use up the tokens that were kept for later tiers. A
            # request there would then never reach `_admit`, which is what notices that it is being overtaken.
            first_waiting = next((group for group in self.groups if not group.running), None)
            if first_waiting:
                self._overtaken[first_waiting] = 0
        schedule = []
        self.looks = {}
        for sequence, count in token_counts.items():
            if sequence.pictures and sequence.unseen_tiles:
                self.looks[sequence] = count
                continue
            next_chunk = _next_share if self._limits.spreads(len(sequence.tokens)) else _next_chunk
            schedule.append((sequence, next_chunk(sequence, count)))
        return schedule

    def mark_computed(self, sequence: Sequence, length: int) -> None:
        """Notes that the sequence's first `length` tokens are in its blocks, and that their logits have been used."""
        sequence.table.computed = length
        if not self._limits.bidirectional:  # an encoder gives no outputs before its last chunk
            sequence.first_logit = max(sequence.first_logit, length)
        self.prefixes.publish(sequence)

    def reserve_next_token(self) -> bool:
        """Gives every running sequence room for one more token, unless that would take a preemption."""
        full = [sequence for sequence in self.running if sequence.table.capacity == len(sequence.tokens)]
        if len(full) > self.pool.available:
            return False
        for sequence in full:
            sequence.table.blocks.append(self.pool.allocate())
        return True

    def reserve_guesses(self, sequence: Sequence, most: int) -> int:
        """Returns how many guesses a decoding sequence has room for, after giving it any block that can be spared.

        A guess is never worth a preemption, so a block is left for each other sequence's next token.
        """
        table = sequence.table
        if table.capacity < len(sequence.tokens) + most and self.pool.available >= len(self.running):
            table.blocks.append(self.pool.allocate())
        return min(most, table.capacity - len(sequence.tokens))

    def _take_snapshots(self) -> None:
        """Takes a snapshot of each sequence that has paused for one.

        Sequences that are still computing the same tokens skip ahead to it, as a request's choices do.
        """
        for leader in list(filter(_is_at_a_pause, self.running)):
            if not _is_at_a_pause(leader):  # it has just skipped ahead itself
                continue
            length = leader.table.pauses.pop(0)
            if self.prefixes.publish_snapshot(leader):
                followers = [other for other in self.running if self.prefixes.can_skip_to(other, leader, length)]
                for follower in followers:
                    self.preempt(follower)
                    self._start(follower)

    def _grow_tables(self) -> None:
        """Gives a block to each sequence whose last token needs one."""
        for sequence in list(self.running):
            table = sequence.table
            if 0 < table.capacity < len(sequence.tokens):  # one that has just been preempted has no capacity
                while sequence.table is table and not self.pool.available:
                    self.preempt(self._victim())
                if sequence.table is table:
                    table.blocks.append(self.pool.allocate())

    def _victim(self) -> Sequence:
        """Returns the newest sequence of the request that has the most."""
        return max(reversed(self.running), key=lambda sequence: len(sequence.group.running))

    def _starved(self) -> Group | None:
        """Returns a request that smaller ones have overtaken so often that it must be the next to start."""
        return next((group for group, count in self._overtaken.items() if count >= self._limits.sequences), None)

    def _admit(self, group: Group) -> bool:
        """Starts the group's next sequence, and returns whether there was room.

        It may take a slot from a request that has more sequences, and blocks if that one is also in a later tier.
        """
        if self._starved() not in (None, group):
            return False
        while True:
            lacks_a_slot = len(self.running) >= self._limits.sequences
            if not lacks_a_slot and self._start(group.waiting[0]):
                break
            victim = self._victim()
            has_more = len(victim.group.running) >= len(group.running) + LEAD_TO_PREEMPT
            is_larger = tier_of(victim.group, self._limits) > tier_of(group, self._limits)
            if not (has_more and (lacks_a_slot or is_larger)):
                if not group.running:
                    self._overtaken.setdefault(group, 0)
                return False
            self.preempt(victim)
        self._overtaken = {other: count + 1 for other, count in self._overtaken.items() if other is not group}
        return True

    def _match(self, sequence: Sequence) -> Match:
        return self.prefixes.match(sequence, self._is_past_rope_boundary(sequence))

    def _is_past_rope_boundary(self, sequence: Sequence) -> bool:
        return is_past_rope_boundary(len(sequence.tokens), self._runner.rope_boundary)

    def _start(self, sequence: Sequence) -> bool:
        """Starts the first waiting sequence of a group if there are blocks for all its tokens, and says if it did."""
        pool = self.pool
        match = self._match(sequence)
        new_blocks = blocks_for(len(sequence.tokens)) - len(match.blocks)
        idle_blocks = sum(not pool.is_held(block) for block in match.blocks)  # which count as available until shared
        if new_blocks + idle_blocks + self._runner.state_blocks > pool.available:
            return False
        for block in match.blocks + match.snapshot:
            pool.share(block)
        pool.withdraw(match.snapshot)  # it becomes the sequence's own state
        blocks = match.blocks + [pool.allocate() for _ in range(new_blocks)]
        if match.partial is not None:  # it may have just been evicted, but nothing has been written to it since
            self._runner.copy_block(match.partial, blocks[len(match.blocks)])
        sequence.table = BlockTable(
            blocks=blocks,
            state=match.snapshot or [pool.allocate() for _ in range(self._runner.state_blocks)],
            computed=match.length,
            past_rope_boundary=self._is_past_rope_boundary(sequence),
        )
        sequence.reused = match.length
        self.prefixes.resume(sequence, match)
        self.running.append(sequence)
        sequence.group.running.append(sequence.group.waiting.popleft())
        return True

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.group.running.remove(sequence)
        self.prefixes.publish_rest(sequence)
        held = sequence.table.blocks + sequence.table.state
        self.pool.release(reversed(held))  # so that a prefix is forgotten from its end
        sequence.table = BlockTable()
        sequence.draft = []
        self._runner.release(sequence.id)


def _is_at_a_pause(sequence: Sequence) -> bool:
    table = sequence.table
    return bool(table.pauses) and table.pauses[0] == table.computed


def _next_share(sequence: Sequence, count: int) -> Chunk:
    """Returns the chunk that stands for `count` more tokens' share of an encoder's pass over a long sequence."""
    start = sequence.table.computed
    outputs = len(sequence.tokens) - sequence.first_logit if count == sequence.tokens_left else 0
    chunk = sequence.chunk(sequence.tokens[start : start + count], start, outputs)
    chunk.whole = sequence.tokens
    return chunk


def _next_chunk(sequence: Sequence, count: int) -> Chunk:
    """Returns the sequence's next tokens, with as much of its draft as fits. That uses the draft up."""
    start = sequence.table.computed
    tokens = sequence.tokens[start : start + count]
    guesses = sequence.draft[: count - len(tokens)]
    sequence.draft = []
    outputs = max(0, start + count - sequence.first_logit)
    return sequence.chunk(tokens + guesses, start, outputs, guesses=len(guesses))
