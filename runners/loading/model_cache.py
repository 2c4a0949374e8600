"""What the cache folder keeps for one version of a model's files."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kobento.runners.files.cache import Bytes, Cache
from kobento.runners.files.versions import ModelFiles
from kobento.runners.weights.floats import Array
from kobento.runners.weights.source import Weight, WeightSource

_SLAB_BYTES = 1 << 22  # how much of a table is copied at a time


@dataclass(frozen=True)
class ModelCache:
    """The cache's entries for one version of one model. With no `folder`, it keeps nothing."""

    files: ModelFiles
    folder: Cache | None
    trust_remote_code: bool  # what a check finds depends on whether the model's own code may run

    def recall(self, *topic: object) -> str | None:
        """Returns what `remember` was told about these very files."""
        if self.folder is None:
            return None
        return self.folder.recall(self.files.path, (self.trust_remote_code, topic), self.files.stamps)

    def remember(self, *topic: object, text: str = "yes") -> None:
        if self.folder:
            self.folder.remember(self.files.path, (self.trust_remote_code, topic), self.files.stamps, text)

    def mapped(self, name: object, size: int, fill: Callable[[Bytes], None]) -> Bytes | None:
        """Returns bytes that `fill` makes from these files, or None if the folder can't keep them."""
        if self.folder is None:
            return None
        return self.folder.mapped(self.files.path, name, self.files.stamps, size, fill)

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
