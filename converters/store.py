"""Kobento's entries in the Bento model store. A version's name is the start of its conversion's hash."""

import errno
import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import bentoml
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.models import ModelStore
from bentoml.exceptions import BentoMLException, NotFound
from filelock import FileLock
from safetensors import SafetensorError

from kobento.converters.conversion import FORMAT_VERSION, Conversion, Report
from kobento.errors import ModelError

VERSION_LENGTH = 16
_NAME = re.compile(r"[a-z0-9]([-._a-z0-9]{0,61}[a-z0-9])?")


def store_name(text: str) -> str:
    """The nearest name that the store allows."""
    return re.sub(r"[^-._a-z0-9]+", "-", text.lower())[-63:].strip("-._") or "model"


def _root() -> Path:
    return Path(BentoMLContainer.model_store.get()._path)


def metadata_of(entry: bentoml.Model) -> dict[str, Any]:
    return dict(entry.info.metadata)


def get(tag: str) -> bentoml.Model:
    """The entry NAME[:VERSION], if it is whole."""
    try:
        entry = bentoml.models.get(tag)
    except (NotFound, ValueError) as error:
        raise ModelError(f"{tag} is not in the model store. `kobento models` lists what is.") from error
    except Exception as error:  # its model.yaml is missing or cut off
        raise ModelError(f"{tag} is damaged in the model store. Import it again to mend it.") from error
    metadata = metadata_of(entry)
    if metadata.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ModelError(f"{entry.tag} has the format {metadata['format_version']}, from a newer Kobento. Upgrade.")
    sizes = _file_sizes(Path(entry.path))
    if damaged := [name for name, size in metadata.get("files", {}).items() if sizes.get(name) != size]:
        raise ModelError(f"{entry.tag} is damaged: {damaged[0]} is missing or incomplete. Import it again to mend it.")
    return entry


def entries(name: str = "*", version: str = "*") -> Iterator[tuple[str, bentoml.Model | None]]:
    """Tags, each with its entry or, if that is damaged, None. Other programs' entries are left out."""
    for folder in sorted(_root().glob(f"{name}/{version}/")):
        tag = f"{folder.parent.name}:{folder.name}"
        try:
            if "format_version" in (entry := get(tag)).info.metadata:
                yield tag, entry
        except ModelError:
            yield tag, None


def _find(name: str, digest: str) -> bentoml.Model | None:
    return next((entry for _, entry in entries(name, digest[:VERSION_LENGTH]) if entry), None)


def find_or_save(name: str, conversion: Conversion) -> bentoml.Model:
    """An entry with the same content will do, whatever its name."""
    digest = conversion.digest()
    return _find("*", digest) or save(store_name(name), conversion, digest)[0]


def report_of(entry: bentoml.Model) -> Report:
    return Report(list(metadata_of(entry).get("notes", [])), list(metadata_of(entry).get("warnings", [])))


def save(name: str, conversion: Conversion, digest: str) -> tuple[bentoml.Model, bool]:
    """Makes this version the name's latest, and says whether it is new.

    It is built beside the store and moved in whole, so an import that dies leaves nothing in the store.
    """
    if not _NAME.fullmatch(name := name.lower()):
        raise ModelError(f"{name!r} can't name a model: use up to 63 letters, digits, '-', '_' and '.'.")
    version = digest[:VERSION_LENGTH]
    staging = _root().parent / "tmp" / "kobento-import"
    try:
        staging.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(staging.with_suffix(".lock")):
            is_new = _find(name, digest) is None
            shutil.rmtree(staging, ignore_errors=True)  # what a killed import left
            try:
                staging.mkdir()
                (staging / "latest").write_text(version)
                if is_new:
                    _install(_stage(f"{name}:{version}", conversion, digest, staging), _root() / name / version)
                shutil.move(staging / "latest", _root() / name / "latest")
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except (OSError, SafetensorError, BentoMLException) as error:
        if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error):
            raise ModelError(
                f"The disk that holds {_root()} is full. Free some space, or move BENTOML_HOME."
            ) from error
        raise ModelError(f"The model can't be written to {_root()} ({error}). Check BENTOML_HOME.") from error
    return get(f"{name}:{version}"), is_new


def _stage(tag: str, conversion: Conversion, digest: str, staging: Path) -> Path:
    folder = staging / "model"
    scratch_store = staging / "store"
    folder.mkdir()
    scratch_store.mkdir()
    report = conversion.write(folder)
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", file)  # safetensors writes files that only their owner can read
    metadata = {"format_version": FORMAT_VERSION, "hash": digest, "kind": conversion.kind, "source": conversion.source}
    metadata |= {"files": _file_sizes(folder), **asdict(report)}
    with bentoml.models.create(tag, metadata=metadata, _model_store=ModelStore(scratch_store)):
        pass  # only for its model.yaml: BentoML would copy any files twice
    shutil.move(next(scratch_store.rglob("model.yaml")), folder)
    return folder


def _install(folder: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)  # a damaged copy
    target.parent.mkdir(exist_ok=True)
    shutil.move(folder, target)


def _file_sizes(folder: Path) -> dict[str, int]:
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
