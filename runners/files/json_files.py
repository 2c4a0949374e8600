"""Reads a model's JSON files, with the checks that must come before anything acts on their values."""

import json
import re
from pathlib import Path
from typing import Any

from kobento.errors import ModelError
from kobento.runners.files.file_names import IMAGE_PROCESSOR, PROCESSOR

LARGEST_SIZE = 1 << 24  # for a setting that matches _SIZES
MOST_PARTS = 1 << 16  # for one that matches _COUNTS

_TYPES: dict[str, type] = {
    "model_type": str,
    "dtype": str,
    "torch_dtype": str,
    "architectures": list,
    "text_config": dict,
    "vision_config": dict,
    "id2label": dict,
}
_COUNTS = re.compile(r"(n|num)_(\w+_)?(layer|head|expert|label)s?|depth")
_SIZES = re.compile(r"\w+_(size|dim)|n_embd")


def read_json(file: Path, json_type: type = dict, *, required: bool = False) -> Any:
    """Returns a file's content, which must be a `json_type`. That is empty if the file is missing and not required."""
    try:
        content = json.loads(file.read_bytes()) if required or file.exists() else json_type()
    except (OSError, ValueError) as error:
        raise ModelError(f"The model's {file.name} can't be read: {error}") from error
    if not isinstance(content, json_type):
        raise ModelError(f"The model's {file.name} must hold a JSON {'object' if json_type is dict else 'array'}.")
    return content


def read_config_json(folder: Path, *, required: bool = True) -> dict[str, Any]:
    config: dict[str, Any] = read_json(folder / "config.json", required=required)
    _check(config)
    _check(config.get("text_config") or {})
    _check(config.get("vision_config") or {})
    return config


def read_image_processor(folder: Path) -> dict[str, Any]:
    """Returns the settings of the folder's image processor, or nothing if it has none."""
    return read_json(folder / PROCESSOR).get("image_processor") or read_json(folder / IMAGE_PROCESSOR)


def _check(settings: dict[str, Any]) -> None:
    """Raises ModelError if a count or a size is absurdly large, or a setting has the wrong type.

    Both Kobento and transformers make lists of these lengths before they look at a tensor.
    """
    for key, value in settings.items():
        most = None
        if _COUNTS.fullmatch(key):
            most = MOST_PARTS
        elif _SIZES.fullmatch(key):
            most = LARGEST_SIZE
        if most and isinstance(value, int | float) and value > most:
            raise ModelError(f"In the model's config.json, {key} is past the limit of {most:,}.")
        if key in _TYPES and not isinstance(value, _TYPES[key] | None):
            raise ModelError(f"In the model's config.json, {key} can't be {value!r:.60}.")
