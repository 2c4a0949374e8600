"""Turns a spec into a Model. torch and transformers are imported on first use, so a server starts at once."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kobento.engine.specs import ModelSpec
from kobento.errors import ModelError
from kobento.runners.base import RunnerOptions

if TYPE_CHECKING:
    from kobento.engine.models.model import Model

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

    def _options_for(self, spec: ModelSpec) -> RunnerOptions:
        weights = spec.weights or self._options.weights
        return replace(self._options, weights=weights, trust_remote_code=spec.trust_remote_code)

    def locate(self, spec: ModelSpec) -> tuple[Path, int]:
        folder = self._fetch(spec)
        from kobento.runners.hf.loading import weight_bytes

        return folder, weight_bytes(folder, self._options_for(spec))

    def check(self, spec: ModelSpec, budget: int) -> None:
        """Raises the ModelError that a load would, as far as that is known without reading the weights."""
        folder, size = self.locate(spec)
        check_room(size, budget)
        from kobento.engine.inputs.prompts import ChatPrompter
        from kobento.runners.hf.loading import inspect_hf_model, load_tokenizer

        inspect_hf_model(folder, spec.trust_remote_code)
        tokenizer = load_tokenizer(folder, spec.trust_remote_code)
        if spec.chat_template:
            ChatPrompter(tokenizer, spec.chat_template).check_syntax()

    def open(self, spec: ModelSpec) -> "Model":
        return self.load(spec, self._fetch(spec))

    def load(self, spec: ModelSpec, folder: Path) -> "Model":
        from kobento.engine.models.model import Model

        model = Model(folder, spec, self._options_for(spec))
        selected = model.selected
        runner = model.selected.runner
        logger.info(
            "Loaded %s: %s runner on %s, %s, context %d; %s.",
            *(spec.name, runner.name, runner.device, selected.dtype, model.inputs.context, selected.reason),
        )
        return model
