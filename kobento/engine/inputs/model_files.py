"""What a model's own JSON files say about generating. Of its folders, an adapter's comes before its base's."""

import json
from pathlib import Path
from typing import Any

from kobento.engine.requests import Options

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_FILES_WITH_END_TOKENS = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")


def _read_json(folders: list[Path], name: str) -> dict[str, Any]:
    return next((json.loads((folder / name).read_bytes()) for folder in folders if (folder / name).exists()), {})


def listed_end_ids(folders: list[Path], tokenizer: Any) -> set[Any]:
    """The union of what every file lists: loaders let one file's list replace another's."""
    ids: set[Any] = {tokenizer.eos_token_id}
    files = [_read_json(folders, name) for name in _FILES_WITH_END_TOKENS]
    for settings in (*files, files[0].get("text_config", {})):
        listed = settings.get("eos_token_id")
        ids.update(listed if isinstance(listed, list) else [listed])
        for token in filter(None, (settings.get("eos_token"), settings.get("eot_token"))):
            ids.add(tokenizer.backend_tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token))
    return ids - {None}


def generation_defaults(folders: list[Path]) -> Options:
    config = _read_json(folders, "generation_config.json")
    defaults = {key: config.get(key) for key in _SAMPLING_KEYS} | {"max_tokens": config.get("max_new_tokens")}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    return {key: value for key, value in defaults.items() if value is not None}
