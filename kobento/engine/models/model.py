"""A model that is ready to answer."""

import logging
from collections.abc import Collection
from typing import Any, cast

from kobento.engine.core import EngineCore
from kobento.engine.engine import Engine
from kobento.engine.errors import WrongKind
from kobento.engine.generation.core import GeneratingCore
from kobento.engine.generation.sampler.host import HostSampler
from kobento.engine.inputs.processor import InputProcessor
from kobento.engine.inputs.texts import TextProcessor
from kobento.engine.pooling import PoolingCore
from kobento.engine.specs import ModelSpec
from kobento.runners.adapter import AdaptableRunner, Adapter
from kobento.runners.base import BLOCK_SIZE, DeviceRunner, Runner, UnsuitableRunner
from kobento.runners.loading.checkpoint import Checkpoint
from kobento.runners.models.storage import AS_STORED
from kobento.runners.selection.select import SelectedRunner, select_runner

logger = logging.getLogger(__name__)


class Model:
    """Its `processor` turns requests into jobs, and `core` computes those on the selected runner, in `engine`'s thread.

    Models of one checkpoint, with or without an adapter, have the same runner and core. So they share the weights,
    the KV cache and every step.
    """

    selected: SelectedRunner
    core: EngineCore[Any]
    engine: Engine
    _positions: int  # that the runner was built for

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, adapter: Adapter | None = None, loaded: Collection["Model"] = ()
    ) -> None:
        """Raises UnsuitableRunner if the checkpoint's runner takes no adapters."""
        self.checkpoint = checkpoint
        self.name = spec.name
        self.kind = checkpoint.purpose.kind
        pipeline = checkpoint.pipeline
        inputs = TextProcessor(checkpoint, spec, pipeline) if pipeline else InputProcessor(checkpoint, spec, adapter)
        self.processor = inputs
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
            self.core = _core_for(self.selected.runner, checkpoint, inputs.vocab_size)
            self.engine = Engine(self.core)
            if checkpoint.device == "cpu":  # cached prefixes would in time fill every model's whole budget
                others = {other.core for other in loaded if other.checkpoint.path != checkpoint.path}
                self.core.scheduler.pool.most_idle //= 1 + len(others)
        runner = self.selected.runner
        if isinstance(inputs, TextProcessor):
            inputs.takes_whole = runner.limits.bidirectional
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

    @property
    def inputs(self) -> InputProcessor:
        """For all that only a model that generates can do."""
        if not isinstance(self.processor, InputProcessor):
            raise WrongKind(self.name, self.kind, "generation")
        return self.processor

    def facts(self) -> dict[str, Any]:
        runner, precision, gguf = self.selected.runner, self.selected.precision, self.checkpoint.gguf
        return {
            "runner": runner.name,
            "device": runner.device,
            "dtype": f"gguf.{gguf.quantisation}" if gguf and precision == AS_STORED else f"torch.{precision}",
            "max_model_len": self.processor.context,
        }


def _core_for(runner: Runner, checkpoint: Checkpoint, vocab_size: int) -> EngineCore[Any]:
    if checkpoint.pipeline:
        return PoolingCore(runner)
    if runner.runs_ahead:
        from kobento.engine.generation.overlapping import OverlappingCore  # it needs torch and Triton

        return OverlappingCore(cast(DeviceRunner, runner))
    return GeneratingCore(runner, HostSampler(vocab_size), checkpoint.options.speculate)
