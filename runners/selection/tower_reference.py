"""Computes a picture's rows with transformers' own tower, in a child process and with its matrices left on disk."""

import inspect
from pathlib import Path
from typing import Any

import torch

from kobento.runners.base import RunnerOptions
from kobento.runners.hf.loading import use_threads
from kobento.runners.loading.plan import plan_load
from kobento.runners.picture_tiles import Floats
from kobento.runners.selection.streamed import hf_tower_of


@torch.inference_mode()
def picture_rows(path: Path, threads: int, inputs: dict[str, Any]) -> Floats:
    """Returns the [token, width] rows for what an image processor has made of one picture."""
    use_threads(threads)
    model = hf_tower_of(plan_load(path, RunnerOptions(use_gpu=False)))
    taken = inspect.signature(model.get_image_features).parameters
    arguments = {name: torch.as_tensor(value) for name, value in inputs.items() if name in taken}
    (rows,) = model.get_image_features(**arguments, return_dict=True).pooler_output
    return rows.reshape(-1, rows.shape[-1]).numpy()
