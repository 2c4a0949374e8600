"""A model that is ready to answer."""

import ctypes
import logging
from typing import Any

from kobento.engine.core import EngineCore
from kobento.engine.inputs.processor import InputProcessor
from kobento.engine.specs import ModelSpec
from kobento.runners.base import BLOCK_SIZE
from kobento.runners.checkpoint import Checkpoint
from kobento.runners.select import select_runner

logger = logging.getLogger(__name__)


class Model:
    """`inputs` turns requests into jobs, and `core` computes those on the selected runner."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self.checkpoint = checkpoint
        self.inputs = InputProcessor(checkpoint, spec)
        self.selected = select_runner(checkpoint, self.inputs.context)
        if (room := self.selected.runner.block_count * BLOCK_SIZE) < self.inputs.context:
            logger.warning(
                "%s: the KV cache holds %d of the model's %d positions. KOBENTO_KV_CACHE_MB raises that.",
                *(spec.name, room, self.inputs.context),
            )
            self.inputs.context = room
        self.core = EngineCore(self.selected.runner, self.inputs.vocab_size, checkpoint.options.speculate)
        return_freed_memory()

    def facts(self) -> dict[str, Any]:
        runner = self.selected.runner
        return {
            "runner": runner.name,
            "device": runner.device,
            "dtype": f"torch.{self.selected.precision}",
            "max_model_len": self.inputs.context,
        }


def return_freed_memory() -> None:
    """Loading frees tens of megabytes that glibc would keep. Other C libraries have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
