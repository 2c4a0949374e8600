"""Kobento's entries in the Bento model store. A version's name is the start of its conversion's hash.

The store is a folder: NAME/VERSION/ holds an entry's files and a model.yaml, and NAME/latest names a version. It is
read and written here directly. BentoML's own calls would bring a web framework into `LLM`'s process, copy every file
twice, and leave half an entry behind when they are killed.

A server that follows a training run converts each save. Those entries are provisional: only the newest of a source is
kept. One becomes permanent as soon as anything else asks for it, by its name or by its content.
"""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from kobento.bundle import BUNDLE
from kobento.converters.conversion import FORMAT_VERSION, Conversion, Report
from kobento.errors import ModelError
from kobento.runners.files.versions import FilesChanged, refuse_changed_files

VERSION_LENGTH = 16
LOCK_SECONDS = 30  # the store is locked only while folders are moved, so a longer wait means a suspended process
_PROVISIONAL = ".provisional"  # an empty file in an entry that the next version of its source replaces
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
    return _permanent(_open(folders[0]))


def _permanent(entry: Entry) -> Entry:
    mark = entry.folder / _PROVISIONAL
    if mark.exists():
        with contextlib.suppress(OSError), _changing():  # nothing is removed from a store that can't be written
            mark.unlink()
    if not entry.folder.exists():  # a newer save has just replaced it
        raise FilesChanged(entry.folder)
    return entry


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


def find_or_save(name: str, conversion: Conversion, *, provisional: bool = False) -> Entry:
    """An entry with the same content will do, whatever its name."""
    name, digest = store_name(name), conversion.digest()
    entry = _find("*", digest) or save(name, conversion, digest, provisional=provisional)[0]
    if not provisional:
        return _permanent(entry)
    for folder, other in list(entries(name)):
        is_earlier = other and other.metadata["source"] == conversion.source and folder != entry.folder
        if is_earlier and (folder / _PROVISIONAL).exists():
            with contextlib.suppress(OSError), _changing():
                (folder / _PROVISIONAL).unlink()  # which fails if it has just been made permanent, or removed
                _remove(folder)
    return entry


def save(name: str, conversion: Conversion, digest: str, *, provisional: bool = False) -> tuple[Entry, bool]:
    """Makes this version the name's latest, and says whether it is new.

    It is built beside the store and moved in whole, so an import that dies leaves nothing in the store.
    """
    if not _NAME.fullmatch(name := name.lower()):
        raise ModelError(f"{name!r} can't name a model: use up to 63 letters, digits, '-', '_' and '.'.")
    target = _root() / name / digest[:VERSION_LENGTH]
    try:
        with _staging_folder() as staging:
            staged = staging / "models" / name / target.name
            (staging / "latest").write_text(target.name)
            if _find(name, digest) is None:
                _stage(conversion, digest, staged)
                refuse_changed_files()  # or it would hold other weights than its hash says
                if provisional:
                    (staged / _PROVISIONAL).touch()
            with _changing():
                is_new = staged.exists() and _find(name, digest) is None  # another import may have been quicker
                if is_new:
                    shutil.rmtree(target, ignore_errors=True)  # a damaged copy
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(staged, target)
                shutil.move(staging / "latest", target.with_name("latest"))
    except (OSError, SafetensorError) as error:
        if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error):
            raise ModelError(
                f"The disk that holds {_root()} is full. Free some space, or move BENTOML_HOME."
            ) from error
        raise ModelError(f"The model can't be written to {_root()} ({error}). Check BENTOML_HOME.") from error
    entry = _open(target)
    return entry if provisional else _permanent(entry), is_new


def remove(folder: Path) -> None:
    """If it was the latest version, the newest of the others becomes that."""
    with _changing():
        _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder)
    if latest := versions(f"{folder.parent.name}:latest"):
        folder.with_name("latest").write_text(latest[0].name)
    else:
        shutil.rmtree(folder.parent)


def _scratch() -> Path:
    return _root().parent / "tmp"


@contextlib.contextmanager
def _changing() -> Iterator[None]:
    lock = _scratch() / "kobento-import.lock"
    try:
        with FileLock(lock, timeout=LOCK_SECONDS):
            yield
    except Timeout as error:
        raise ModelError(f"Another process has held {lock} for too long. Let it go on, or end it.") from error


@contextlib.contextmanager
def _staging_folder() -> Iterator[Path]:
    """Each import has its own, so that none waits for another. One that nobody has locked was left by a killed one."""
    with contextlib.ExitStack() as cleanup:
        with _changing():
            for other in _scratch().glob("kobento-import*/"):
                with contextlib.suppress(OSError), FileLock(other / "lock", timeout=0):
                    shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(prefix="kobento-import-", dir=_scratch()))
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            cleanup.enter_context(FileLock(folder / "lock"))
        yield folder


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
