"""A model that is ready to answer."""

import ctypes
import logging
from pathlib import Path
from typing import Any

from kobento.engine.core import EngineCore
from kobento.engine.inputs.processor import InputProcessor
from kobento.engine.specs import ModelSpec
from kobento.runners.base import BLOCK_SIZE, RunnerOptions
from kobento.runners.hf.loading import read_config
from kobento.runners.select import select_runner

logger = logging.getLogger(__name__)


class Model:
    """`inputs` turns requests into jobs, and `core` computes those on the selected runner."""

    def __init__(self, folder: Path, spec: ModelSpec, options: RunnerOptions) -> None:
        self.config = read_config(folder, spec.trust_remote_code)
        self.inputs = InputProcessor(folder, self.config, spec)
        self.selected = select_runner(folder, self.config, self.inputs.context, options)
        if (room := self.selected.runner.block_count * BLOCK_SIZE) < self.inputs.context:
            logger.warning(
                "%s: the KV cache holds %d of the model's %d positions. KOBENTO_KV_CACHE_MB raises that.",
                *(spec.name, room, self.inputs.context),
            )
            self.inputs.context = room
        self.core = EngineCore(self.selected.runner, self.inputs.vocab_size, options.speculate)
        ctypes.CDLL(None).malloc_trim(0)  # loading frees tens of megabytes that the C library would keep

    def facts(self) -> dict[str, Any]:
        runner = self.selected.runner
        return {
            "runner": runner.name,
            "device": runner.device,
            "dtype": str(self.selected.dtype),
            "max_model_len": self.inputs.context,
        }
