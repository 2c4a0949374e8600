"""Turns a spec into a Model. The heavy libraries are imported on first use, so a server listens at once."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError
from kobento.runners.base import RunnerOptions

if TYPE_CHECKING:
    from kobento.engine.models.model import Model
    from kobento.runners.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


class NoRoom(ModelError):
    """Its message has sizes and no paths, so clients may read it."""

    def __init__(self, size: int, budget: int, why: str) -> None:
        super().__init__(
            f"Its weights need {size / 2**20:,.0f} MB of a memory budget of {budget / 2**20:,.0f} MB{why}."
        )


def check_room(size: int, budget: int) -> None:
    if size > budget:
        raise NoRoom(size, budget, " (KOBENTO_MEMORY_MB)")


class FolderLoader:
    def __init__(self, fetch: Callable[[ModelSpec], Path], options: RunnerOptions) -> None:
        self._fetch = fetch
        self._options = options
        # torch reads it once, when imported. Threads that spin while they wait collapse as soon as one loses its core.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    def locate(self, spec: ModelSpec) -> "tuple[Checkpoint, int]":
        """Fetched if need be, with the bytes that its weights will take."""
        from kobento.runners.checkpoint import Checkpoint

        weights = spec.weights or self._options.weights
        options = replace(self._options, weights=weights, trust_remote_code=spec.trust_remote_code)
        checkpoint = Checkpoint(self._fetch(spec), options)
        return checkpoint, checkpoint.weight_bytes()

    def check(self, spec: ModelSpec, budget: int) -> None:
        """Raises the ModelError that a load would, as far as that is known without reading the weights."""
        checkpoint, size = self.locate(spec)
        check_room(size, budget)
        if checkpoint.recall("servable", spec.chat_template):
            return
        from kobento.engine.inputs.prompts import ChatPrompter

        tokenizer = checkpoint.tokenizer()
        if spec.chat_template:
            ChatPrompter(tokenizer, spec.chat_template).check_syntax()
        if not checkpoint.description:
            from kobento.runners.hf.loading import inspect_hf_model

            inspect_hf_model(checkpoint.folder, spec.trust_remote_code)
        checkpoint.remember("servable", spec.chat_template)

    def open(self, spec: ModelSpec) -> "Model":
        return self.load(spec, self.locate(spec)[0])

    def load(self, spec: ModelSpec, checkpoint: "Checkpoint") -> "Model":
        from kobento.engine.models.model import Model

        model = Model(checkpoint, spec)
        selected = model.selected
        logger.info(
            "Loaded %s: %s runner on %s, %s, context %d; %s.",
            *(
                spec.name,
                selected.runner.name,
                checkpoint.device,
                selected.precision,
                model.inputs.context,
                selected.reason,
            ),
        )
        return model
