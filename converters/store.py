"""This module keeps Kobento's entries in the Bento model store.

A version's name is the start of its conversion's hash.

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
_MAX_NAME_LENGTH = 63
_NAME = re.compile(r"[a-z0-9]([-._a-z0-9]{0,61}[a-z0-9])?")


class NewerFormat(ModelError):
    """An entry was stored by a later release, in a format that this one can't read."""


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
    """Returns the nearest name that the store allows."""
    return re.sub(r"[^-._a-z0-9]+", "-", text.lower())[-_MAX_NAME_LENGTH:].strip("-._") or "model"


def tag_of(folder: Path) -> str:
    return f"{folder.parent.name}:{folder.name}"


def _root() -> Path:
    """Returns the store's folder. In an image, the Bento has a store of its own beside its source."""
    if BUNDLE.with_name("bento.yaml").exists() and any(BUNDLE.with_name("models").glob("*/*/model.yaml")):
        return BUNDLE.with_name("models")
    return Path(os.path.expandvars(os.environ.get("BENTOML_HOME", "~/bentoml"))).expanduser() / "models"


def versions(tag: str) -> list[Path]:
    """Returns the folders that NAME[:VERSION] may mean, oldest first. A version may be cut short, or be `latest`."""
    name, _, version = tag.lower().partition(":")
    if not _NAME.fullmatch(name):
        return []
    folders = sorted((_root() / name).glob("*/"), key=os.path.getmtime)
    if version == "latest":
        pointer = _root() / name / "latest"
        named = [folder for folder in folders if pointer.exists() and folder.name == pointer.read_text().strip()]
        return named or folders[-1:]
    exact = [folder for folder in folders if folder.name == version]
    return exact or [folder for folder in folders if folder.name.startswith(version)]


def get(tag: str) -> Entry:
    """Returns the entry NAME[:VERSION], made permanent. Raises ModelError if it is absent, ambiguous or damaged."""
    folders = versions(tag if ":" in tag else f"{tag}:latest")
    if not folders:
        raise ModelError(f"{tag} is not in the model store. `kobento list` shows what is.")
    if len(folders) > 1:
        raise ModelError(f"{tag} may mean {' or '.join(map(tag_of, folders))}. Name one.")
    return _permanent(_open(folders[0]))


def _permanent(entry: Entry) -> Entry:
    """Makes the entry permanent, if it was provisional, and returns it."""
    mark = entry.folder / _PROVISIONAL
    if mark.exists():
        with contextlib.suppress(OSError), _changing():  # nothing is removed from a store that can't be written
            mark.unlink()
    if not entry.folder.exists():  # a newer save has just replaced it
        raise FilesChanged(entry.folder)
    return entry


def _open(folder: Path) -> Entry:
    """Reads the entry in a folder. Raises ModelError if it is damaged or comes from a newer Kobento."""
    tag = tag_of(folder)
    try:
        description = yaml.safe_load((folder / "model.yaml").read_bytes())
        entry = Entry(folder, datetime.fromisoformat(str(description["creation_time"])), dict(description["metadata"]))
    except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError) as error:  # it is missing or cut off
        raise ModelError(f"{tag} is damaged in the model store. Import it again to mend it.") from error
    version = entry.metadata.get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise NewerFormat(f"{tag} has the format {version}, from a newer Kobento. Upgrade.")
    sizes = _file_sizes(folder)
    if damaged := [name for name, size in entry.metadata.get("files", {}).items() if sizes.get(name) != size]:
        raise ModelError(f"{tag} is damaged: {damaged[0]} is missing or incomplete. Import it again to mend it.")
    return entry


def entries(name: str = "*", version: str = "*") -> Iterator[tuple[Path, Entry | None]]:
    """Yields each folder with its entry or, if that won't open, with None. Other programs' entries are left out."""
    for folder in sorted(_root().glob(f"{name}/{version}/")):
        try:
            entry = _open(folder)
            if "format_version" in entry.metadata:
                yield folder, entry
        except ModelError:
            yield folder, None


def has_newer_format(folder: Path) -> bool:
    try:
        _open(folder)
    except ModelError as error:
        return isinstance(error, NewerFormat)
    return False


def size_of(folder: Path) -> int:
    return sum(_file_sizes(folder).values())


def _find(name: str, digest: str) -> Entry | None:
    """Returns an undamaged entry that has this hash, or None. `name` may be a pattern."""
    return next((entry for _, entry in entries(name, digest[:VERSION_LENGTH]) if entry), None)


def find_or_save(name: str, conversion: Conversion, *, provisional: bool = False) -> Entry:
    """Returns an entry with the conversion's content, whatever its name, and saves one if there is none.

    With `provisional`, it also removes the earlier provisional entries of this name and source.
    """
    name = store_name(name)
    digest = conversion.digest()
    entry = _find("*", digest)
    if entry is None:
        entry, _ = save(name, conversion, digest, provisional=provisional)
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
    """Saves this version as the name's latest, and returns its entry and whether that is new.

    It is built beside the store and moved in whole, so an import that dies leaves nothing in the store.
    """
    name = name.lower()
    if not _NAME.fullmatch(name):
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
    if not provisional:
        entry = _permanent(entry)
    return entry, is_new


def remove(folder: Path) -> None:
    """Removes a version. If it was the latest, the newest of the others becomes that."""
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
    """Holds the lock that lets one process at a time change the store."""
    lock = _scratch() / "kobento-import.lock"
    try:
        with FileLock(lock, timeout=LOCK_SECONDS):
            yield
    except Timeout as error:
        raise ModelError(f"Another process has held {lock} for too long. Let it go on, or end it.") from error


@contextlib.contextmanager
def _staging_folder() -> Iterator[Path]:
    """Yields a temporary folder for one import, so that no import waits for another.

    It first removes the staging folders that nobody has locked, which were left by imports that were killed.
    """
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
    """Writes the converted model into `folder`, with the model.yaml that BentoML expects."""
    folder.mkdir(parents=True)
    report = conversion.write(folder)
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
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "model.yaml", file)  # safetensors writes files that only their owner can read


def _file_sizes(folder: Path) -> dict[str, int]:
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
