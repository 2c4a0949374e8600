"""Checks weight files without holding them in memory."""

import json
import math
import pickle
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from kobento.converters.signatures import first_bytes
from kobento.errors import ModelError
from kobento.runners.weights.floats import widened
from kobento.runners.weights.source import FLOATS, StoredTensor, read_safetensors

SLAB_VALUES = 1 << 20

_LEARNED = ("weight", "bias", "lora_embedding_A", "lora_embedding_B")  # buffers such as masks may well hold Inf


def check_readable(file: Path) -> None:
    """Quick: only the header is read."""
    first_bytes(file)
    if file.name.endswith(".index.json"):
        shards = set(json.loads(file.read_bytes())["weight_map"].values())
        if absent := sorted(shard for shard in shards if not (file.parent / shard).exists()):
            raise ModelError(f"The weights in {absent[0]} are missing, though {file} lists them. Fetch that file.")
    elif file.suffix == ".safetensors":
        try:
            safe_open(file, "numpy")
        except SafetensorError as error:
            raise ModelError(f"{file} is cut off or damaged ({error}). Fetch it again.") from error


def check_finite(file: Path) -> None:
    find = {".safetensors": _bad_in_safetensors, ".bin": _bad_in_pickle}.get(file.suffix)
    if find and (name := find(file)):
        raise ModelError(f"The tensor {name} holds NaN or Inf, so training has diverged. Import an earlier checkpoint.")


def _is_learned(name: str) -> bool:
    return name.rpartition(".")[2] in _LEARNED


def is_finite(tensor: StoredTensor) -> bool:
    """A slab of rows at a time, each with a mapping of its own."""
    width = tensor.shape[-1] if tensor.decoder else 1
    step = max(1, SLAB_VALUES // width)
    for start in range(0, math.prod(tensor.shape) // width, step):
        stored = tensor.read()
        rows = stored.reshape(-1, stored.shape[-1] if tensor.decoder else 1)[start : start + step]
        if not np.isfinite(tensor.decoder.floats(rows) if tensor.decoder else widened(rows)).all():
            return False
    return True


def _bad_in_safetensors(file: Path) -> str | None:
    learned = {name: t for name, t in read_safetensors(file).items() if _is_learned(name) and t.dtype in FLOATS}
    return next((name for name, tensor in learned.items() if not is_finite(tensor)), None)


def _bad_in_pickle(file: Path) -> str | None:
    import torch  # slow to import, and most sources don't need it

    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=first_bytes(file).startswith(b"PK"))
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{file} holds more than plain tensors, and loading it could run code. Save the model as safetensors."
        ) from error
    except (RuntimeError, OSError, EOFError) as error:
        raise ModelError(f"{file} is cut off or damaged. Fetch it again.") from error
    return next((name for name, tensor in tensors.items() if _is_learned(name) and not tensor.isfinite().all()), None)
