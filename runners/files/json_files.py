"""A model's JSON files, with the checks that must come before anything acts on their values."""

import json
import re
from pathlib import Path
from typing import Any

from kobento.errors import ModelError

LARGEST_SIZE = 1 << 24
MOST_PARTS = 1 << 16

_SHAPES: dict[str, type] = {"model_type": str, "dtype": str, "torch_dtype": str}
_SHAPES |= {"architectures": list, "text_config": dict, "id2label": dict}
_COUNTS = re.compile(r"(n|num)_(\w+_)?(layer|head|expert|label)s?")
_SIZES = re.compile(r"\w+_(size|dim)|n_embd")


def read_json(file: Path, shape: type = dict, *, required: bool = False) -> Any:
    """Empty if there is no such file, and none is required."""
    try:
        content = json.loads(file.read_bytes()) if required or file.exists() else shape()
    except (OSError, ValueError) as error:
        raise ModelError(f"The model's {file.name} can't be read: {error}") from error
    if not isinstance(content, shape):
        raise ModelError(f"The model's {file.name} must hold a JSON {'object' if shape is dict else 'array'}.")
    return content


def read_config_json(folder: Path, *, required: bool = True) -> dict[str, Any]:
    config: dict[str, Any] = read_json(folder / "config.json", required=required)
    _check(config)
    _check(config.get("text_config") or {})
    return config


def _check(settings: dict[str, Any]) -> None:
    """Both Kobento and transformers make lists of these lengths before they look at a tensor."""
    for key, value in settings.items():
        most = MOST_PARTS if _COUNTS.fullmatch(key) else LARGEST_SIZE if _SIZES.fullmatch(key) else None
        if most and isinstance(value, int | float) and value > most:
            raise ModelError(f"In the model's config.json, {key} is past the limit of {most:,}.")
        if key in _SHAPES and not isinstance(value, _SHAPES[key] | None):
            raise ModelError(f"In the model's config.json, {key} can't be {value!r:.60}.")
