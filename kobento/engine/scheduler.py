"""Decides which tokens each step computes. It works on plain integers."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from kobento.engine.kv_cache import BlockContent, BlockPool
from kobento.runners.base import (
    BLOCK_SIZE,
    MAX_BATCH_OUTPUTS,
    MAX_BATCH_SEQUENCES,
    MAX_BATCH_TOKENS,
    AttachedAdapter,
    Chunk,
    Runner,
    blocks_for,
    is_long,
)

_ids = itertools.count()


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # what the model sees: the prompt, then the answer so far
    adapter: AttachedAdapter | None = None
    id: int = field(default_factory=_ids.__next__)
    computed: int = 0  # tokens whose keys and values are in `blocks`
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its first blocks, which are full and computed
    shareable: bool = True
    long: bool = False  # it was past the runner's RoPE boundary when it last started
    reused: int = 0  # tokens that it found in the cache when it last started
    copied_from: int | None = None  # the block that the last of those came from, which it does not hold
    wanted: int = -1  # the first position whose logits are still needed; the last one, unless the prompt is scored
    draft: list[int] = field(default_factory=list)  # guesses at the tokens to come, for the next step only

    def __post_init__(self) -> None:
        self.wanted = len(self.tokens) - 1

    @property
    def salt(self) -> bytes:
        """Stands for all but the tokens that changes its keys and values."""
        return f"{self.adapter.version if self.adapter else 0} {self.long}".encode()

    def open_block(self, stop: int) -> BlockContent:
        """The first block that has no key yet, up to position `stop`."""
        start = len(self.keys) * BLOCK_SIZE
        return BlockContent(
            self.keys[-1] if self.keys else self.salt, tuple(self.tokens[start : min(stop, start + BLOCK_SIZE)])
        )


@dataclass(frozen=True)
class StepLimits:
    tokens: int = MAX_BATCH_TOKENS
    sequences: int = MAX_BATCH_SEQUENCES
    outputs: int = MAX_BATCH_OUTPUTS
    deep: int = 1024  # beside others, a prompt past this position gets only half a step's tokens


class Scheduler:
    """First come, first served. Every running sequence that can decode does, and prefills get the rest of the step.

    When blocks run out, the newest sequence is preempted and later computed again. The pool must fit any one sequence.
    """

    def __init__(self, runner: Runner, limits: StepLimits | None = None) -> None:
        """The runner is only told which blocks to copy, and which sequences have lost theirs."""
        self.pool = BlockPool(runner.block_count)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._runner = runner
        self._limits = limits or StepLimits()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[tuple[Sequence, Chunk]]:
        self._restart_past_boundary()
        self._allocate_or_preempt()
        # Every running sequence is owed one token, so that none is starved by a long prompt before it.
        tokens = self._limits.tokens - len(self.running)
        outputs = self._limits.outputs - len(self.running)
        schedule: list[tuple[Sequence, Chunk]] = []
        while True:
            if len(schedule) < len(self.running):
                tokens = tokens + 1
                outputs = outputs + 1
            elif not (tokens and outputs and self._admit_next()):
                return schedule
            sequence = self.running[len(schedule)]
            halved = sequence.computed >= self._limits.deep and len(self.running) > 1
            chunk = _next_chunk(sequence, min(tokens, self._limits.tokens // 2) if halved else tokens, outputs)
            tokens = tokens - len(chunk.tokens)
            outputs = outputs - chunk.outputs
            schedule.append((sequence, chunk))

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
        self.waiting.append(sequence)

    def _restart_past_boundary(self) -> None:
        """With LongRoPE, the token that crosses the boundary changes the keys of all those before it."""
        if (boundary := self._runner.rope_boundary) is not None:
            for sequence in [sequence for sequence in reversed(self.running) if not sequence.long]:
                del sequence.draft[max(0, boundary - len(sequence.tokens)) :]
                if len(sequence.tokens) > boundary:
                    self._preempt(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.appendleft(sequence)

    def _allocate_or_preempt(self) -> None:
        for sequence in self.running:  # preempting shortens the list from its end only
            if len(sequence.blocks) < blocks_for(len(sequence.tokens)):
                while not self.pool.available and sequence.blocks:
                    self._preempt(self.running[-1])
                if sequence.blocks:
                    sequence.blocks.append(self.pool.allocate())
        for sequence in self.running:  # a draft is never worth a preemption
            if len(sequence.blocks) < blocks_for(len(sequence.tokens) + len(sequence.draft)) and self.pool.available:
                sequence.blocks.append(self.pool.allocate())

    def _admit_next(self) -> bool:
        """A sequence starts only when there are blocks for all its tokens."""
        if not self.waiting or len(self.running) >= self._limits.sequences:
            return False
        sequence = self.waiting[0]
        sequence.long = is_long(len(sequence.tokens), self._runner.rope_boundary)
        cached = self._cached_prefix(sequence)
        needed = blocks_for(len(sequence.tokens))
        if needed - sum(map(self.pool.is_held, cached)) > self.pool.available:
            sequence.keys = []
            return False
        for block in cached:
            self.pool.share(block)
        copied, source = self.pool.closest(sequence.open_block(sequence.wanted if sequence.shareable else 0))
        sequence.blocks = cached + [self.pool.allocate() for _ in range(needed - len(cached))]
        if copied:  # the source may have just been evicted, but nothing has been written to it since
            self._runner.copy_block(source, sequence.blocks[len(cached)])
        sequence.copied_from = source if copied else None
        sequence.computed = sequence.reused = len(cached) * BLOCK_SIZE + copied
        self.running.append(self.waiting.popleft())
        return True

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        """Also fills in the sequence's keys. Tokens whose logits are wanted are left to compute."""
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
        if sequence.shareable and sequence.computed % BLOCK_SIZE:
            self.pool.publish(sequence.blocks[len(sequence.keys)], sequence.open_block(sequence.computed))
        self.pool.release(reversed(sequence.blocks))  # so that a prefix is forgotten from its end
        sequence.blocks = []
        sequence.keys = []
        sequence.draft = []
        sequence.computed = 0
        self._runner.release(sequence.id)


def _next_chunk(sequence: Sequence, most_tokens: int, most_outputs: int) -> Chunk:
    start = sequence.computed
    known = len(sequence.tokens)
    draft = sequence.draft
    stop = min(
        known + len(draft), start + most_tokens, sequence.wanted + most_outputs, len(sequence.blocks) * BLOCK_SIZE
    )
    tokens = sequence.tokens[start:stop] + draft[: max(0, stop - known)]
    sequence.draft = []
    outputs = max(0, stop - sequence.wanted)
    return Chunk(sequence.id, tokens, start, sequence.blocks, outputs, sequence.long, sequence.adapter)
