"""The core of a model that embeds or scores turns a text's rows into its vector."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kobento.engine.core import EngineCore
from kobento.engine.errors import NotFinite
from kobento.engine.jobs import Job
from kobento.engine.requests import Delta
from kobento.engine.scheduling.sequences import Sequence
from kobento.runners.base import Chunk, Logits, Runner
from kobento.runners.weights.floats import Array


@dataclass(eq=False)
class Text:
    """A text is one input of a job that is pooled."""

    job: Job["Text"]
    index: int
    sequence: Sequence
    pool: Callable[[Array], Array]  # given all the rows that the sequence wants
    labels: tuple[str, ...] = ()
    rows: list[Array] = field(default_factory=list)  # of its chunks so far


class PoolingCore(EngineCore[Text]):
    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, runner.limits.sequences)

    def _begin(self, outputs: Any, work: list[tuple[Text, Chunk]]) -> None:
        self._outputs: Logits = outputs.cpu().numpy() if self.runner.runs_ahead else outputs

    def _absorb(self, text: Text, chunk: Chunk, first_row: int, /) -> None:
        rows = self._outputs[first_row : first_row + chunk.outputs]
        if not np.isfinite(rows).all():
            # A cold restart goes back one row from here, so that it gives all of this chunk's rows again.
            self.scheduler.mark_computed(text.sequence, chunk.output_positions.start + 1)
            raise NotFinite
        text.rows.append(rows.copy())
        self.scheduler.mark_computed(text.sequence, chunk.output_positions.stop)
        if not text.sequence.tokens_left:
            vector = text.pool(np.concatenate(text.rows))
            if not np.isfinite(vector).all():
                raise NotFinite
            text.job.mark_time()
            self._events.append((text.job, Delta(text.index, finish_reason="stop", vector=vector, labels=text.labels)))
            self._finish(text)
