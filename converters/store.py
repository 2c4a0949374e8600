"""Kobento's entries in the Bento model store. A version's name is the start of its conversion's hash.

The store is a folder: NAME/VERSION/ holds an entry's files and a model.yaml, and NAME/latest names a version. It is
read and written here directly. BentoML's own calls would bring a web framework into `LLM`'s process, copy every file
twice, and leave half an entry behind when they are killed.
"""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock
from safetensors import SafetensorError

from kobento.bundle import BUNDLE
from kobento.converters.conversion import FORMAT_VERSION, Conversion, Report
from kobento.errors import ModelError

VERSION_LENGTH = 16
_NAME = re.compile(r"[a-z0-9]([-._a-z0-9]{0,61}[a-z0-9])?")


@dataclass(frozen=True)
class Entry:
    folder: Path
    created: datetime
    metadata: dict[str, Any]

    @property
    def tag(self) -> str:
        return tag_of(self.folder)

    @property
    def report(self) -> Report:
        return Report(list(self.metadata.get("notes", [])), list(self.metadata.get("warnings", [])))


def store_name(text: str) -> str:
    """The nearest name that the store allows."""
    return re.sub(r"[^-._a-z0-9]+", "-", text.lower())[-63:].strip("-._") or "model"


def tag_of(folder: Path) -> str:
    return f"{folder.parent.name}:{folder.name}"


def _root() -> Path:
    """In an image, the Bento has a store of its own beside its source."""
    if BUNDLE.with_name("bento.yaml").exists() and any(BUNDLE.with_name("models").glob("*/*/model.yaml")):
        return BUNDLE.with_name("models")
    return Path(os.path.expandvars(os.environ.get("BENTOML_HOME", "~/bentoml"))).expanduser() / "models"


def versions(tag: str) -> list[Path]:
    """The folders that NAME[:VERSION] may mean, oldest first. A version may be cut short, or be `latest`."""
    name, _, version = tag.lower().partition(":")
    if not _NAME.fullmatch(name):
        return []
    folders = sorted((_root() / name).glob("*/"), key=os.path.getmtime)
    if version == "latest":
        pointer = _root() / name / "latest"
        return [f for f in folders if pointer.exists() and f.name == pointer.read_text().strip()] or folders[-1:]
    return [f for f in folders if f.name == version] or [f for f in folders if f.name.startswith(version)]


def get(tag: str) -> Entry:
    """The entry NAME[:VERSION], if it is whole."""
    if not (folders := versions(tag if ":" in tag else f"{tag}:latest")):
        raise ModelError(f"{tag} is not in the model store. `kobento list` shows what is.")
    if folders[1:]:
        raise ModelError(f"{tag} may mean {' or '.join(map(tag_of, folders))}. Name one.")
    return _open(folders[0])


def _open(folder: Path) -> Entry:
    tag = tag_of(folder)
    try:
        description = yaml.safe_load((folder / "model.yaml").read_bytes())
        entry = Entry(folder, datetime.fromisoformat(str(description["creation_time"])), dict(description["metadata"]))
    except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError) as error:  # it is missing or cut off
        raise ModelError(f"{tag} is damaged in the model store. Import it again to mend it.") from error
    if (version := entry.metadata.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise ModelError(f"{tag} has the format {version}, from a newer Kobento. Upgrade.")
    sizes = _file_sizes(folder)
    if damaged := [name for name, size in entry.metadata.get("files", {}).items() if sizes.get(name) != size]:
        raise ModelError(f"{tag} is damaged: {damaged[0]} is missing or incomplete. Import it again to mend it.")
    return entry


def entries(name: str = "*", version: str = "*") -> Iterator[tuple[Path, Entry | None]]:
    """Folders, each with its entry or, if that is damaged, None. Other programs' entries are left out."""
    for folder in sorted(_root().glob(f"{name}/{version}/")):
        try:
            if "format_version" in (entry := _open(folder)).metadata:
                yield folder, entry
        except ModelError:
            yield folder, None


def _find(name: str, digest: str) -> Entry | None:
    return next((entry for _, entry in entries(name, digest[:VERSION_LENGTH]) if entry), None)


def find_or_save(name: str, conversion: Conversion) -> Entry:
    """An entry with the same content will do, whatever its name."""
    digest = conversion.digest()
    return _find("*", digest) or save(store_name(name), conversion, digest)[0]


def save(name: str, conversion: Conversion, digest: str) -> tuple[Entry, bool]:
    """Makes this version the name's latest, and says whether it is new.

    It is built beside the store and moved in whole, so an import that dies leaves nothing in the store.
    """
    if not _NAME.fullmatch(name := name.lower()):
        raise ModelError(f"{name!r} can't name a model: use up to 63 letters, digits, '-', '_' and '.'.")
    target = _root() / name / digest[:VERSION_LENGTH]
    staging = _root().parent / "tmp" / "kobento-import"
    try:
        with _changing():
            is_new = _find(name, digest) is None
            shutil.rmtree(staging, ignore_errors=True)  # what a killed import left
            try:
                staging.mkdir()
                (staging / "latest").write_text(target.name)
                if is_new:
                    _stage(conversion, digest, staging / name / target.name)
                    shutil.rmtree(target, ignore_errors=True)  # a damaged copy
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(staging / name / target.name, target)
                shutil.move(staging / "latest", target.with_name("latest"))
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error):
            raise ModelError(
                f"The disk that holds {_root()} is full. Free some space, or move BENTOML_HOME."
            ) from error
        raise ModelError(f"The model can't be written to {_root()} ({error}). Check BENTOML_HOME.") from error
    return _open(target), is_new


def remove(folder: Path) -> None:
    """If it was the latest version, the newest of the others becomes that."""
    with _changing():
        shutil.rmtree(folder)
        if latest := versions(f"{folder.parent.name}:latest"):
            folder.with_name("latest").write_text(latest[0].name)
        else:
            shutil.rmtree(folder.parent)


def _changing() -> FileLock:
    return FileLock(_root().parent / "tmp" / "kobento-import.lock")


def _stage(conversion: Conversion, digest: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    report = conversion.write(folder)
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", file)  # safetensors writes files that only their owner can read
    metadata = {"format_version": FORMAT_VERSION, "hash": digest, "kind": conversion.kind, "source": conversion.source}
    description = {
        "name": folder.parent.name,
        "version": folder.name,
        "module": "",
        "labels": {},
        "options": {},
        "metadata": metadata | {"files": _file_sizes(folder), **asdict(report)},
        "context": {"framework_name": "", "framework_versions": {}},
        "signatures": {},
        "api_version": "v1",
        "creation_time": datetime.now(UTC).isoformat(),
    }
    (folder / "model.yaml").write_text(yaml.safe_dump(description, sort_keys=False))


def _file_sizes(folder: Path) -> dict[str, int]:
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
