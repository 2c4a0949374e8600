"""What the cache folder keeps, and what a Bento carries, for one version of a model's files."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kobento.bundle import PREPARED
from kobento.runners.files.cache import Bytes, Cache
from kobento.runners.files.versions import ModelFiles
from kobento.runners.weights.floats import Array
from kobento.runners.weights.source import Weight, WeightSource

_SLAB_BYTES = 1 << 22  # how much of a table is copied at a time


@dataclass(frozen=True)
class ModelCache:
    """The cache's entries for one version of one model. With no `folder`, it keeps nothing for a later load."""

    files: ModelFiles
    folder: Cache | None
    trust_remote_code: bool  # what a check finds depends on whether the model's own code may run
    _notes: dict[object, Any] = field(default_factory=dict)  # for this load, whatever becomes of the folder

    def recall(self, *topic: object) -> Any:
        """Returns what `remember` was told about these very files, or None."""
        if topic in self._notes or self.folder is None:
            return self._notes.get(topic)
        return self.folder.recall(self.files.path, (self.trust_remote_code, topic), self.files.stamps)

    def remember(self, *topic: object, value: object = True, lasting: bool = True) -> None:
        """Keeps a note for this load and, if it is `lasting`, for later ones."""
        self._notes[topic] = value
        if self.folder and lasting:
            self.folder.remember(self.files.path, (self.trust_remote_code, topic), self.files.stamps, value)

    def carried(self, name: str) -> Path | None:
        """Returns the file or folder that the Bento's build has prepared for these very files, if any."""
        if not any((PREPARED / "models").glob(f"*/{name}")):  # then the model's files need not be read
            return None
        file = PREPARED / "models" / self.content_hash() / name
        return file if file.exists() else None

    def place_in(self, prepared: Path, name: str) -> Path:
        """Returns where a build must write a file, for `carried` to find it."""
        folder = prepared / "models" / self.content_hash()
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name

    def content_hash(self) -> str:
        """Returns a hash of the files that holds wherever they are. They are read for it only once."""
        if not self.recall("content hash"):
            self.remember("content hash", value=self.files.content_hash(with_code=self.trust_remote_code))
        return self.recall("content hash")

    def mapped(self, name: object, size: int, fill: Callable[[Bytes], None]) -> Bytes | None:
        """Returns bytes that `fill` makes from these files, or None if the folder can't keep them."""
        if self.folder is None:
            return None
        return self.folder.mapped(self.files.path, name, self.files.stamps, size, fill)

    def found(self, name: object, size: int) -> Bytes | None:
        """Returns bytes that the folder has kept for these files, or None."""
        return self.folder.found(self.files.path, name, self.files.stamps, size) if self.folder else None

    def kept_if_room(self, name: object, content: Bytes) -> Bytes | None:
        """Returns the content as the folder now has it, or None if the folder has no room to spare."""
        return self.folder.kept_if_room(self.files.path, name, self.files.stamps, content) if self.folder else None

    def own_copy(self, source: WeightSource, table: Weight) -> Array:
        """Returns a table's stored rows, mapped from a file that nobody else writes, or as a last resort in memory."""
        rows = source.stored(table)
        count = table.shape[0]
        first_row = np.asarray(rows[:1])
        shape = count, *first_row.shape[1:]
        slab_rows = 1 + _SLAB_BYTES // first_row.nbytes

        def slabs() -> Iterator[tuple[slice, Array]]:
            for start in range(0, count, slab_rows):
                yield slice(start, start + slab_rows), np.ascontiguousarray(rows[start : start + slab_rows])

        def fill(memory: Bytes) -> None:
            for place, slab in slabs():
                memory.view(first_row.dtype).reshape(shape)[place] = slab

        memory = self.mapped(table.name, count * first_row.nbytes, fill)
        if memory is not None:
            return memory.view(first_row.dtype).reshape(shape)
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as temporary:
            temporary.writelines(slab.data for _, slab in slabs())
            temporary.flush()
            return np.asarray(np.memmap(temporary, first_row.dtype, mode="r", shape=shape))
        return np.asarray(rows)
