"""When a model generates on a GPU, the host takes in one step while the device runs the next."""

from typing import Any

import numpy as np

from kobento.engine.generation.choices import Choice
from kobento.engine.generation.core import GeneratingCore
from kobento.engine.generation.sampler.base import Work
from kobento.engine.generation.sampler.device import DeviceSampler
from kobento.engine.scheduling.sequences import Schedule
from kobento.runners.base import Chunk, DeviceRunner, Logits, is_past_rope_boundary
from kobento.runners.hf.device_batch import upload


class OverlappingCore(GeneratingCore):
    """While all sequences only decode, the next step is submitted before this one's tokens have reached the host.

    Only its forward pass runs early. Its sampling waits, so penalties and grammars see every token. If a sequence has
    ended meanwhile, its row is dropped.
    """

    runner: DeviceRunner
    sampler: DeviceSampler

    def __init__(self, runner: DeviceRunner) -> None:
        super().__init__(runner, DeviceSampler(), speculate=False)
        self._ahead: Schedule = []  # the step that has been submitted early
        self._logits_ahead: Any = None

    def park(self) -> None:
        if not self.busy:
            self._ahead = []
            self._logits_ahead = None
        super().park()

    def _schedule(self) -> Schedule:
        """Returns what is still wanted of the step that was submitted early, or else schedules a new step."""
        ahead = self._ahead
        self._ahead = []
        rows = [row for row, (sequence, chunk) in enumerate(ahead) if sequence.table.computed == chunk.start]
        if not rows:
            self._logits_ahead = None
            return super()._schedule()
        if len(rows) < len(ahead):
            self._logits_ahead = self._logits_ahead[upload(np.array(rows), self.runner.device)]
        for sequence, chunk in ahead:
            chunk.tokens = sequence.tokens[-1:]
            sequence.group.scheduled_tokens += 1
        return [ahead[row] for row in rows]

    def _forward(self, chunks: list[Chunk]) -> Logits:
        logits = self._logits_ahead
        self._logits_ahead = None
        return self.runner.forward(chunks) if logits is None else logits

    def _begin(self, outputs: Logits, work: Work) -> None:
        self.sampler.begin(outputs, work)
        following = self._following_step(work)
        logits = None
        if following:
            logits = self.runner.submit([chunk for _, chunk in following], self.sampler.tokens)
        self.sampler.wait()
        self._ahead = [] if logits is None else following
        self._logits_ahead = logits

    def _following_step(self, work: Work) -> Schedule:
        """Returns the step after this one, with 0 for each token, or nothing if the scheduler has to decide on it."""
        scheduler = self.scheduler
        goes_on = any(len(choice.generated) + 1 < choice.max_tokens for choice, _ in work)
        has_everyone = len(work) == len(scheduler.running) and not any(group.waiting for group in scheduler.groups)
        if not (goes_on and has_everyone and all(self._only_decodes(choice, chunk) for choice, chunk in work)):
            return []
        if not scheduler.reserve_next_token():
            return []
        sequences = [choice.sequence for choice, _ in work]
        return [(sequence, sequence.chunk([0], start=len(sequence.tokens), outputs=1)) for sequence in sequences]

    def _only_decodes(self, choice: Choice, chunk: Chunk) -> bool:
        """Whether the chunk gives one new token, after which the sequence neither slides nor is computed anew."""
        length = len(choice.sequence.tokens)
        crosses = chunk.past_rope_boundary != is_past_rope_boundary(length + 1, self.runner.rope_boundary)
        return chunk.output_positions == range(length - 1, length) and length < choice.job.context and not crosses
