"""These are the types and helpers that every converter shares."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kobento.runners.base import AdapterFolders

FORMAT_VERSION = 1

Activation = Literal["gelu", "gelu_erf", "relu", "swish"]
EpsilonUse = Literal["squared", "plain"]


@dataclass(frozen=True)
class ImportOptions:
    # JLD2
    vocab: Path | None = None
    key: str | None = None
    activation: Activation | None = None
    layernorm_epsilon: EpsilonUse = "squared"
    rope_base: float | None = None
    context: int | None = None
    # Hugging Face
    base: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False
    last_saved: bool = False  # of a training run's folder, take the weights that were written last
    provisional: bool = False  # the store keeps the result only until the next provisional one of its source


@dataclass
class Report:
    notes: list[str] = field(default_factory=list)  # what was found or assumed
    warnings: list[str] = field(default_factory=list)  # what may make the model answer wrongly


@dataclass(frozen=True)
class Conversion:
    """A conversion is a source that has been found. Nothing is hashed or converted until it is asked for."""

    kind: str
    source: str
    digest: Callable[[], str]
    write: Callable[[Path], Report]  # fills an empty folder
    in_place: Path | None = None  # the folder or GGUF file, if the source can be served where it is
    notes: tuple[str, ...] = ()  # about how it was found
    adapter: AdapterFolders | None = None  # for an adapter that can be served beside its base, without merging
    base: "Conversion | None" = None  # for an adapter, the conversion of its base alone


def digest_of(files: Iterable[Path], *settings: Any) -> str:
    """Returns a hash of the files' contents and the settings. Where the files are makes no difference."""
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, *settings]).encode())
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
