"""Reads what a model's own files say about generating."""

import json
from pathlib import Path
from typing import Any

from kobento.engine.requests import Options
from kobento.runners.loading.checkpoint import Checkpoint

JsonFiles = dict[str, dict[str, Any]]  # the contents of JSON files, by their names

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_NAMES = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")


def read_json_files(checkpoint: Checkpoint, adapter_folder: Path | None) -> JsonFiles:
    """Returns the model's JSON files, with an empty one for each that it lacks. An adapter's replaces its base's."""
    files: JsonFiles = {name: {} for name in _NAMES}
    if checkpoint.gguf:
        files["generation_config.json"] = checkpoint.gguf.generation
    paths = {}
    for folder in filter(None, (checkpoint.path, adapter_folder)):
        for name in _NAMES:
            if (folder / name).exists():
                paths[name] = folder / name
    return files | {name: json.loads(path.read_bytes()) for name, path in paths.items()}


def listed_end_ids(files: JsonFiles, tokenizer: Any) -> set[Any]:
    """Returns every end token that any file lists. Other loaders let one file's list replace another's."""
    ids: set[Any] = {tokenizer.eos_token_id}
    for settings in (*files.values(), files["config.json"].get("text_config", {})):
        listed = settings.get("eos_token_id")
        ids.update(listed if isinstance(listed, list) else [listed])
        for token in filter(None, (settings.get("eos_token"), settings.get("eot_token"))):
            ids.add(tokenizer.backend_tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token))
    return ids - {None}


def suppressed_ids(files: JsonFiles, vocab_size: int) -> tuple[int, ...]:
    """Returns the tokens that the model is never to write, such as those with which Gemma 4 ends a picture."""
    listed = files["generation_config.json"].get("suppress_tokens") or ()
    return tuple(token for token in listed if isinstance(token, int) and 0 <= token < vocab_size)


def generation_defaults(files: JsonFiles) -> Options:
    """Returns the sampling options that generation_config.json sets."""
    config = files["generation_config.json"]
    defaults = {key: config.get(key) for key in _SAMPLING_KEYS} | {"max_tokens": config.get("max_new_tokens")}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    return {key: value for key, value in defaults.items() if value is not None}
