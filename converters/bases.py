"""Which model an adapter belongs on."""

import json
from pathlib import Path
from typing import NamedTuple

from kobento.converters import layout
from kobento.errors import ModelError


class NamedBase(NamedTuple):
    source: str
    notes: tuple[str, ...] = ()  # if it isn't the very one that the adapter names


def base_of(adapter: Path) -> NamedBase:
    config = json.loads((adapter / layout.ADAPTER_CONFIG).read_bytes())
    if not (base := config.get("base_model_name_or_path")):
        raise ModelError(f"{adapter} doesn't name its base model. Name it with --base.")
    if Path(base).exists() or base.startswith((".", "/")):
        return NamedBase(str(Path(base).absolute()))
    return NamedBase(f"{base}@{config['revision']}" if config.get("revision") else str(base))
