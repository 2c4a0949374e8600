"""The cache folder: packed weights, and notes of what slow checks found. Losing any of it costs only time."""

import contextlib
import functools
import hashlib
import logging
import mmap
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from kobento.operating_system import prefer_huge_pages, reserve

logger = logging.getLogger(__name__)

Bytes = NDArray[np.uint8]

LOCK_SECONDS = 5  # another process may be packing the same weights, or may be suspended
_DIGEST_BYTES = 16
_SHORT_NOTE_BYTES = 1024
_LOCK = "packing.lock"
_LIBRARIES = ("numba", "numpy", "tokenizers", "torch", "transformers")


@dataclass(frozen=True)
class Cache:
    """A folder of entries, each of which belongs to a model's path.

    An entry has a name, for what it is, and a key, for all that it was made from. A new key replaces it.
    """

    folder: Path
    limit: int  # bytes, for all that is in the folder

    def recall(self, path: Path, name: object, key: object) -> Any:
        """Returns the value of a note, or None if it is missing, damaged or has another key."""
        with contextlib.suppress(OSError):
            content = self._file("notes", path, name).read_bytes()
            if content[-_DIGEST_BYTES:] == _digest(key, content[:-_DIGEST_BYTES]):
                return pickle.loads(content[:-_DIGEST_BYTES])
        return None

    def remember(self, path: Path, name: object, key: object, value: object) -> None:
        """Writes a note, if the folder can be written to. A long one is kept only if it fits the limit."""
        file = self._file("notes", path, name)
        content = pickle.dumps(value)
        with contextlib.suppress(OSError):
            if len(content) <= _SHORT_NOTE_BYTES or self.size() + len(content) <= self.limit:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content + _digest(key, content))

    def mapped(self, path: Path, name: object, key: object, size: int, fill: Callable[[Bytes], None]) -> Bytes | None:
        """Returns read-only bytes that all processes share, or None if they can't be kept.

        `fill` makes them if need be.
        """
        file = self._file("weights", path, name)
        if (found := _read(file, key, size)) is not None:
            return found
        if size + _DIGEST_BYTES > self.limit:
            logger.warning("The packed weights are larger than KOBENTO_CACHE_MB, so every start packs them again.")
            return None
        lock = self.folder / _LOCK
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock, timeout=LOCK_SECONDS):
                if (found := _read(file, key, size)) is not None:  # another process has just made it
                    return found
                file.unlink(missing_ok=True)
                self._make_room(size + _DIGEST_BYTES)
                _write(file, key, size, fill)
                return _read(file, key, size)
        except Timeout:
            logger.warning("Another process has held %s for too long, so the weights are packed in memory.", lock)
            return None
        except OSError as error:
            logger.warning("The packed weights can't be kept for the next start: %s", error)
            return None

    def found(self, path: Path, name: object, key: object, size: int) -> Bytes | None:
        """Returns what `mapped` has kept, if it is still there."""
        return _read(self._file("weights", path, name), key, size)

    def kept_if_room(self, path: Path, name: object, key: object, content: Bytes) -> Bytes | None:
        """Keeps bytes as `mapped` does, unless something else would have to go for them."""
        try:
            self._file("weights", path, name).unlink(missing_ok=True)
            if self.size() + len(content) + _DIGEST_BYTES > self.limit:
                return None
        except OSError:
            return None
        return self.mapped(path, name, key, len(content), lambda memory: np.copyto(memory, content))

    def forget(self, path: Path) -> None:
        """Removes the entries of a model. A process that has its weights mapped keeps its pages."""
        for file in self.folder.glob(f"*/{_hashed(path.resolve())}-*"):
            with contextlib.suppress(OSError):
                file.unlink()

    def size(self) -> int:
        return sum(status.st_size for status in self._files().values())

    def _file(self, kind: str, path: Path, name: object) -> Path:
        return self.folder / kind / f"{_hashed(path.resolve())}-{_hashed(name)}"

    def _files(self) -> dict[Path, os.stat_result]:
        return {file: file.stat() for file in self.folder.rglob("*") if file.is_file() and file.name != _LOCK}

    def _make_room(self, size: int) -> None:
        """Removes files until `size` more bytes fit.

        The weights that were used longest ago go first, and notes go last. A process that has weights mapped keeps its
        pages.
        """
        files = self._files()
        excess = sum(status.st_size for status in files.values()) + size - self.limit
        in_order_of_removal = sorted(files, key=lambda file: (file.parent.name != "weights", files[file].st_mtime))
        for file in in_order_of_removal:
            if excess > 0:
                file.unlink(missing_ok=True)
                excess -= files[file].st_size


def _hashed(name: object) -> str:
    return hashlib.sha256(repr(name).encode()).hexdigest()[:16]


def _read(file: Path, key: object, size: int) -> Bytes | None:
    """Maps a file's content and marks it as used, or returns None.

    The file ends with a digest of its key and its content, so a stale or damaged one is not found.
    """
    try:
        with file.open("rb") as stream:
            content = _map(stream.fileno(), size, mmap.ACCESS_READ)
    except (OSError, ValueError):  # it is absent, or too short
        return None
    if content[size:].tobytes() != _digest(key, content[:size]):
        return None
    with contextlib.suppress(OSError):
        os.utime(file)
    return content[:size]


def _write(file: Path, key: object, size: int, fill: Callable[[Bytes], None]) -> None:
    """Fills a draft and then renames it, so that no reader sees half a file."""
    draft = file.with_name("draft")  # one name, so that the next writer replaces what a killed one left
    try:
        with draft.open("w+b") as stream:
            reserve(stream, size + _DIGEST_BYTES)
            content = _map(stream.fileno(), size, mmap.ACCESS_WRITE)
        fill(content[:size])
        content[size:] = np.frombuffer(_digest(key, content[:size]), np.uint8)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _map(descriptor: int, size: int, access: int) -> Bytes:
    mapping = mmap.mmap(descriptor, size + _DIGEST_BYTES, access=access)
    prefer_huge_pages(mapping)  # they speed decoding up
    return np.frombuffer(mapping, np.uint8)


def _digest(key: object, content: bytes | Bytes) -> bytes:
    digest = xxhash.xxh3_128(repr((key, _software())).encode())
    digest.update(memoryview(content))  # type: ignore[arg-type]
    return digest.digest()


@functools.cache
def _software() -> tuple[str, ...]:
    """Returns what every key includes: a hash of the runners' source, and the libraries' versions.

    Those are the libraries that compute with weights.
    """
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    return xxhash.xxh3_128_hexdigest(sources), *map(metadata.version, _LIBRARIES)
