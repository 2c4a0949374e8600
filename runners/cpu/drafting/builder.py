"""Writes down the forward pass of the 4-bit copy, over the model's own KV cache."""

from collections.abc import Mapping, Sequence
from typing import Any

from kobento.runners.batch import BatchBuffer
from kobento.runners.cpu.buffers import Buffer
from kobento.runners.cpu.builder import Builder
from kobento.runners.cpu.kv_pool import KVPool
from kobento.runners.cpu.packing.repack import Layout
from kobento.runners.models.config import Linear, ModelConfig
from kobento.runners.models.storage import INT4_CODINGS, linears_in
from kobento.runners.native.memory import Rows
from kobento.runners.weights.groups import Coding, Storage
from kobento.runners.weights.source import Weight, WeightSource

BODY_CODING = INT4_CODINGS[4]
HEAD_CODING = INT4_CODINGS[5]


def copy_codings(
    config: ModelConfig, storage: Mapping[Weight, Storage], layouts: Sequence[Layout]
) -> dict[Layout, Coding]:
    """Returns the coding of each of the model's layouts that the copy doesn't share with it.

    `storage` lists the weights that may be quantised. A layout has one coding, so the copy has the same products as the
    model, and an adapter fits both.
    """
    of_head = {linear.weight for linear in linears_in(config.head)}
    codings = {}
    for layout in layouts:
        if not all(weight in storage for weight in layout.weights):
            continue
        if layout.weights[0] in of_head:
            codings[layout] = HEAD_CODING
        elif layout.weights[0] != config.embedding.table:
            codings[layout] = BODY_CODING
    return codings


class CopyBuilder(Builder):
    """This builder reads embeddings from the model's own table, and uses adapters as they are packed for the model."""

    def __init__(
        self, model: Builder, source: WeightSource, storage: Mapping[Weight, Storage], pool: KVPool, buffer: BatchBuffer
    ) -> None:
        """`model` is the model's own builder. The copy shares each of its matrices that `storage` leaves as it is."""
        super().__init__(source, model._dtype, storage, pool, buffer, model._context, model.threads)
        self.matrices = dict(model.matrices)
        self._model_storage = model._storage

    def embed(self, table: Weight) -> Buffer:
        storage = self._storage
        self._storage = self._model_storage
        stream = super().embed(table)
        self._storage = storage
        return stream

    def _multiply(self, x: Buffer, linears: Sequence[Linear], target: Rows, **overrides: Any) -> None:
        """Records a product as the model does, but its Shrink takes inputs that are encoded as the model's are."""
        for_adapters = self._encoded(x, self._model_storage.get(linears[0].weight, self._dtype))
        super()._multiply(x, linears, target, **overrides)
        shrink, over = self._operations[-2]
        self._operations[-2] = shrink._replace(source=for_adapters.rows), over
