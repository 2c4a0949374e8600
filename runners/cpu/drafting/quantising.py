"""Quantises the copy's matrices from those that the runner holds, so that no file of the model is read again."""

from collections.abc import Callable, Mapping

import numpy as np

from kobento.runners.base import StepLimits
from kobento.runners.batch import TOKENS, BatchBuffer
from kobento.runners.cpu.buffers import Buffers
from kobento.runners.cpu.ops.hadamard import hadamard_of, padded
from kobento.runners.cpu.ops.matmul import Embed
from kobento.runners.cpu.packing.fitting import fitted
from kobento.runners.cpu.packing.repack import Layout, whole_panels
from kobento.runners.cpu.program import AssembledProgram
from kobento.runners.cpu.thread_pool import ThreadPool
from kobento.runners.cpu.tiles.matrix import Matrix
from kobento.runners.weights.floats import Array
from kobento.runners.weights.groups import Coding, Storage
from kobento.runners.weights.source import StoredRows, Weight, WeightSource


class HeldWeights(WeightSource):
    """This source has a runner's small weights. Its matrices come quantised, through `read`, as a Bento's do."""

    def __init__(
        self, vectors: Mapping[Weight, Array], matrices: Mapping[Layout, Matrix], pause: Callable[[], None]
    ) -> None:
        """`pause` is called before each slab of a matrix. It may wait, or raise to end the work."""
        super().__init__({})
        self._vectors = vectors
        self._pause = pause
        self._places: dict[Weight, tuple[Matrix, int]] = {}  # each weight's matrix, and its first column there
        for layout, matrix in matrices.items():
            for weight, start in zip(layout.weights, layout.starts, strict=False):
                self._places[weight] = matrix, start
        self._batch = BatchBuffer(StepLimits(), vocab_size=1, context=1, block_count=1).batch
        self._this_thread = ThreadPool(1)

    def __getitem__(self, weight: Weight) -> Array:
        return self._vectors[weight]

    def stored(self, weight: Weight) -> StoredRows:
        """Returns no rows, since a matrix is only ever asked for through `read`."""
        return np.empty((0, weight.shape[1]), np.float32)

    def read(self, weight: Weight, storage: Storage, for_dots: bool, rows: slice) -> list[Array]:
        """Returns the codes and the factors of some rows of a matrix.

        The kernels rotate them. numpy would do that on threads of its own, which take the streams' cores.
        """
        assert isinstance(storage, Coding)
        self._pause()
        matrix, start = self._places[weight]
        count = rows.stop - rows.start
        width = weight.shape[1]
        buffers = Buffers()
        plain = buffers.take("plain", count, padded(width), encoded=False)
        rotated = buffers.take("rotated", whole_panels(count), padded(width), encoded=False)
        rotate = hadamard_of(plain.rows, rotated.rows, width)
        columns = np.arange(start + rows.start, start + rows.stop, dtype=np.int64)
        operations = [Embed(matrix, plain.rows, columns, accumulate=False), rotate]
        self._batch.counts[TOKENS] = count
        self._this_thread.run(AssembledProgram([(op, TOKENS) for op in operations], self._batch))
        return [part[:count] for part in fitted(np.ascontiguousarray(rotated.as_array()), storage.bits)]
