"""This module checks weight files without holding them in memory."""

import json
import math
import pickle
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from kobento.converters.signatures import first_bytes
from kobento.errors import ModelError
from kobento.runners.weights.floats import Array, widened
from kobento.runners.weights.source import FLOATS, StoredTensor, read_pickle, read_safetensors

SLAB_VALUES = 1 << 20

_LEARNED = ("weight", "bias", "lora_embedding_A", "lora_embedding_B")  # buffers such as masks may well hold Inf


def check_readable(file: Path) -> None:
    """Raises ModelError if a weight file is damaged, or an index lacks a shard. It reads only headers, so is quick."""
    first_bytes(file)
    if file.name.endswith(".index.json"):
        shards = set(json.loads(file.read_bytes())["weight_map"].values())
        if absent := sorted(shard for shard in shards if not (file.parent / shard).exists()):
            raise ModelError(f"The weights in {absent[0]} are missing, though {file} lists them. Fetch that file.")
    elif file.suffix == ".safetensors":
        try:
            safe_open(file, "numpy", backend="pread")
        except SafetensorError as error:
            raise ModelError(f"{file} is cut off or damaged ({error}). Fetch it again.") from error


def check_finite(file: Path) -> None:
    """Raises ModelError if a learned tensor in the file holds NaN or Inf."""
    for name, tensor in _tensors_in(file).items():
        is_learned = name.rpartition(".")[2] in _LEARNED
        if is_learned and tensor.dtype in FLOATS and not is_finite(tensor):
            raise ModelError(
                f"The tensor {name} holds NaN or Inf, so training has diverged. Import an earlier checkpoint."
            )


def is_finite(tensor: StoredTensor) -> bool:
    for slab in _slabs(tensor):
        values = tensor.decoder.floats(slab) if tensor.decoder else widened(slab)
        if not np.isfinite(values).all():
            return False
    return True


def _slabs(tensor: StoredTensor) -> Iterator[Array]:
    """Yields the tensor in runs of whole rows, each of about SLAB_VALUES values."""
    if len(tensor.shape) < 2:
        yield tensor.read()
        return
    rows = tensor.open()
    step = 1 + SLAB_VALUES // max(1, math.prod(tensor.shape[1:]))
    for start in range(0, tensor.shape[0], step):
        yield np.asarray(rows[start : start + step])


def _tensors_in(file: Path) -> dict[str, StoredTensor]:
    if file.suffix == ".safetensors":
        return read_safetensors(file)
    if file.suffix != ".bin":
        return {}
    first_bytes(file)
    try:
        return read_pickle(file)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{file} holds more than plain tensors, and loading it could run code. Save the model as safetensors."
        ) from error
    except (RuntimeError, OSError, EOFError) as error:
        raise ModelError(f"{file} is cut off or damaged. Fetch it again.") from error
