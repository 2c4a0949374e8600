"""This module finds the base model that an adapter belongs on."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from kobento.errors import ModelError
from kobento.runners.files import file_names
from kobento.runners.files.json_files import read_json

# `kobento serve` runs the server in another folder, and this variable names the one that the user was in.
STARTED_IN = "_KOBENTO_STARTED_IN"

# Unsloth swaps a base for its own quantised copy, and keeps the full-precision one under the name without the ending.
_UNSLOTH_COPY = re.compile(r"(?P<full>unsloth/.+?)((-unsloth)?-bnb-[48]bit|-fp8-(dynamic|block))", re.IGNORECASE)
_UNSLOTH_MARK = "unsloth"  # Unsloth has written this in adapters' configs in place of a revision


class NamedBase(NamedTuple):
    source: str
    notes: tuple[str, ...] = ()  # for the user, if the source is not the one that the adapter names


def base_of(adapter: Path) -> NamedBase:
    """Returns the base that the adapter's config names, or the full-precision original of an Unsloth copy."""
    config = read_json(adapter / file_names.ADAPTER_CONFIG, required=True)
    if not (base := config.get("base_model_name_or_path")):
        raise ModelError(f"{adapter} doesn't name its base model. Name it with --base.")
    path = Path(os.environ.get(STARTED_IN) or Path.cwd(), base)
    if path.exists() or base.startswith((".", "/")):
        return NamedBase(str(path))
    if copy := _UNSLOTH_COPY.fullmatch(base):
        note = (
            f"The adapter was trained on {base}, which is quantised. It is put on the full-precision {copy['full']}, "
            "so its answers may differ a little from those in training. --base names another."
        )
        return NamedBase(copy["full"], (note,))
    revision = config.get("revision")
    return NamedBase(f"{base}@{revision}" if revision and revision != _UNSLOTH_MARK else base)
