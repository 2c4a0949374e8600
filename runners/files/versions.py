"""Makes sure that work on a model reads one version of its files.

A training run may save a model at any moment, so nothing maps these files, and a loaded model never reads them again.
All work that reads them runs in `read_one_version`, which throws its result away if a file has changed meanwhile.
"""

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import xxhash

from kobento.errors import ModelError
from kobento.runners.files import file_names
from kobento.runners.files.gguf_parts import parts_of

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

ATTEMPTS = 5
REST_SECONDS = 0.5  # A save writes several files. One that has written nothing for this long is taken to be over.
LONGEST_SAVE_SECONDS = 120


class FilesChanged(ModelError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} changed while it was read.")


class Stamp(NamedTuple):
    """A stamp tells one version of a file from another.

    A copy can keep a file's size and the time of its last write, but not the time of its last change.
    """

    size: int
    written_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class ModelFiles:
    """The files of a model's folder, or the parts of a single file, as they were at one moment.

    A training run's logs and optimiser states are not among them.
    """

    path: Path
    stamps: tuple[tuple[str, Stamp], ...]  # by the files' names within `folder`

    @classmethod
    def of(cls, path: Path) -> "ModelFiles":
        if path.is_dir():
            folder = path
            names = file_names.model_files(file_names.names_in(path))
        else:
            folder = path.parent
            names = [part.name for part in parts_of(path)]
        stamps = []
        for name in names:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                stamps.append((name, Stamp.of((folder / name).stat())))
        return cls(path, tuple(stamps))

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def have_changed(self) -> bool:
        return ModelFiles.of(self.path) != self

    def content_hash(self, with_code: bool) -> str:
        """Returns a hash that stays the same when the files are moved, copied or downloaded again."""
        hashes = []
        for name, _ in self.stamps:
            if with_code or not name.endswith(".py"):
                with (self.folder / name).open("rb") as stream:
                    hashes.append(hashlib.file_digest(stream, xxhash.xxh3_128).digest())
        return xxhash.xxh3_128_hexdigest(b"".join(hashes))


_versions_read: ContextVar[list[ModelFiles]] = ContextVar("versions_read")


def begin_reading(path: Path) -> ModelFiles:
    """Notes the version that the work in `read_one_version` relies on. Call it before the first file is opened."""
    files = ModelFiles.of(path)
    _versions_read.get([]).append(files)
    return files


def refuse_changed_files() -> None:
    """Raises FilesChanged unless all that the work has read is still as it was, and is not in the middle of a save."""
    versions = _versions_read.get([])
    changes = []  # in seconds
    for files in versions:
        changes += [stamp.changed_ns / 1e9 for _, stamp in files.stamps]
    age = time.time() - max(changes, default=0)
    if age < REST_SECONDS:
        time.sleep(REST_SECONDS - max(0, age))  # another machine's clock may be ahead
    for files in versions:
        if files.have_changed():
            raise FilesChanged(files.path)


def read_one_version(work: Callable[[], Result]) -> Result:
    """Repeats the work until no file changes while it runs. Within other such work, it is simply a part of that."""
    if _versions_read.get(None) is not None:
        return work()
    for _ in range(ATTEMPTS):
        versions: list[ModelFiles] = []
        token = _versions_read.set(versions)
        try:
            return _checked(work)
        except FilesChanged as change:
            logger.warning("%s It is read again once it has been saved.", change)
        finally:
            _versions_read.reset(token)
        if not _wait_until_saved({files.path for files in versions}):
            break
    raise ModelError("Its files keep changing while they are read. Try again once they are saved, or use a copy.")


def _checked(work: Callable[[], Result]) -> Result:
    """Does the work, and raises FilesChanged if a file that it read has changed, whether or not it failed."""
    try:
        result = work()
    except Exception:
        refuse_changed_files()  # a change is the cause of whatever error came with it
        raise
    refuse_changed_files()
    return result


def _wait_until_saved(paths: set[Path]) -> bool:
    """Waits until the files have stopped changing, and returns whether they did so in time."""
    deadline = time.monotonic() + LONGEST_SAVE_SECONDS
    while time.monotonic() < deadline:
        versions = [ModelFiles.of(path) for path in paths]
        time.sleep(REST_SECONDS)
        if not any(files.have_changed() for files in versions):
            return True
    return False
