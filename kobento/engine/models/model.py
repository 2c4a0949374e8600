"""A model that is ready to answer."""

import logging
from collections.abc import Collection
from typing import Any

from kobento.engine.core import EngineCore
from kobento.engine.engine import Engine
from kobento.engine.inputs.processor import InputProcessor
from kobento.engine.specs import ModelSpec
from kobento.runners.adapter import AdaptableRunner, Adapter
from kobento.runners.base import BLOCK_SIZE, UnsuitableRunner
from kobento.runners.checkpoint import Checkpoint
from kobento.runners.models.storage import AS_STORED
from kobento.runners.select import SelectedRunner, select_runner

logger = logging.getLogger(__name__)


class Model:
    """`inputs` turns requests into jobs, and `core` computes those on the selected runner, in `engine`'s thread.

    Models of one checkpoint, with or without an adapter, have the same runner and core. So they share the weights,
    the KV cache and every step.
    """

    selected: SelectedRunner
    core: EngineCore
    engine: Engine
    _positions: int  # that the runner was built for

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, adapter: Adapter | None = None, loaded: Collection["Model"] = ()
    ) -> None:
        """Raises UnsuitableRunner if the checkpoint's runner takes no adapters."""
        self.checkpoint = checkpoint
        self.inputs = inputs = InputProcessor(checkpoint, spec, adapter)
        siblings = (other for other in loaded if other.checkpoint.identity == checkpoint.identity)
        if sibling := next((other for other in siblings if other._positions >= inputs.context), None):
            self.checkpoint = sibling.checkpoint
            self._positions, self.selected = sibling._positions, sibling.selected
            self.core, self.engine = sibling.core, sibling.engine
        else:
            self._positions = checkpoint.context if adapter else inputs.context
            for note in checkpoint.notes:
                logger.warning("%s: %s", spec.name, note)
            self.selected = select_runner(checkpoint, self._positions)
            self.core = EngineCore(self.selected.runner, inputs.vocab_size, checkpoint.options.speculate)
            self.engine = Engine(self.core)
            if checkpoint.device == "cpu":  # cached prefixes would in time fill every model's whole budget
                others = {other.core for other in loaded if other.checkpoint.path != checkpoint.path}
                self.core.scheduler.pool.most_idle //= 1 + len(others)
        runner = self.selected.runner
        if adapter:
            if not isinstance(runner, AdaptableRunner):
                raise UnsuitableRunner(f"its base is on the {runner.name} runner")
            inputs.adapter = runner.attach(adapter)
        if (room := (runner.block_count - runner.state_blocks) * BLOCK_SIZE) < inputs.context:
            logger.warning(
                "%s: the KV cache holds %d of the model's %d positions. KOBENTO_KV_CACHE_MB raises that.",
                *(spec.name, room, inputs.context),
            )
            inputs.context = room

    def facts(self) -> dict[str, Any]:
        runner, precision, gguf = self.selected.runner, self.selected.precision, self.checkpoint.gguf
        return {
            "runner": runner.name,
            "device": runner.device,
            "dtype": f"gguf.{gguf.quantisation}" if gguf and precision == AS_STORED else f"torch.{precision}",
            "max_model_len": self.inputs.context,
        }
