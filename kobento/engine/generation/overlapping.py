"""The core of a model that generates on a GPU, where the host takes in one step while the device runs the next."""

from typing import Any

import numpy as np

from kobento.engine.generation.core import GeneratingCore
from kobento.engine.generation.sampler.base import Work
from kobento.engine.generation.sampler.device import DeviceSampler
from kobento.engine.scheduling.fair_share import Schedule
from kobento.runners.base import Chunk, DeviceRunner, Logits
from kobento.runners.hf.device_batch import upload


class OverlappingCore(GeneratingCore):
    """While all sequences only decode, the next step is submitted before this one's tokens have reached the host.

    Its sampling is not, so penalties and grammars see every token. The row of a sequence that has ended is dropped.
    """

    runner: DeviceRunner
    sampler: DeviceSampler

    def __init__(self, runner: DeviceRunner) -> None:
        super().__init__(runner, DeviceSampler(), speculate=False)
        self._ahead: Schedule = []
        self._logits_ahead: Any = None

    def park(self) -> None:
        if not self.busy:
            self._ahead, self._logits_ahead = [], None
        super().park()

    def _schedule(self) -> Schedule:
        ahead, self._ahead = self._ahead, []
        rows = [row for row, (sequence, chunk) in enumerate(ahead) if sequence.computed == chunk.start]
        if not rows:
            self._logits_ahead = None
            return super()._schedule()
        if len(rows) < len(ahead):
            self._logits_ahead = self._logits_ahead[upload(np.array(rows), self.runner.device)]
        for sequence, chunk in ahead:
            chunk.tokens = sequence.tokens[-1:]
            sequence.group.scheduled += 1
        return [ahead[row] for row in rows]

    def _forward(self, chunks: list[Chunk]) -> Logits:
        logits, self._logits_ahead = self._logits_ahead, None
        return self.runner.forward(chunks) if logits is None else logits

    def _begin(self, outputs: Logits, work: Work) -> None:
        self.sampler.begin(outputs, work)
        goes_on = any(len(choice.generated) + 1 < choice.max_tokens for choice, _ in work)
        fits = all(len(choice.sequence.tokens) < choice.job.context for choice, _ in work)
        following = (
            self.scheduler.following([(choice.sequence, chunk) for choice, chunk in work]) if goes_on and fits else []
        )
        logits = self.runner.submit([chunk for _, chunk in following], self.sampler.tokens) if following else None
        self.sampler.wait()
        self._ahead, self._logits_ahead = [] if logits is None else following, logits
