"""What a LoRA changes in its base's ModelConfig, in terms that any back end can apply to some of a step's rows."""

import itertools
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import numpy as np

from kobento.runners.base import AdapterFolders, AttachedAdapter, UnsuitableRunner, unreadable_as_unsuitable
from kobento.runners.files.versions import begin_reading
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.models.config import Linear
from kobento.runners.models.storage import linears_in
from kobento.runners.weights.floats import Array, widened
from kobento.runners.weights.lora import LowRank, PeftFiles, finite
from kobento.runners.weights.source import Weight

new_version = itertools.count(1).__next__  # for an AttachedAdapter

_SLAB_ROWS = 4096
_SAVED_TABLE = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")


@dataclass(frozen=True)
class Update:
    """In place of x @ weight.T, a projection computes (x @ weight.T + x @ down.T @ up.T) * scales + shifts."""

    down: Array  # [rank, inputs]
    up: Array  # [outputs, rank]
    scales: Array | None = None
    shifts: Array | None = None


@dataclass(frozen=True)
class TokenRows:
    """The rows of an embedding or a head that take the place of the base's, or come after them."""

    ids: Array  # in order
    values: Array  # [id, width]


@dataclass(frozen=True)
class EmbeddingChange:
    rows: TokenRows
    low_rank: LowRank | None

    def of(self, tokens: list[int]) -> tuple[Array, Array]:
        """For each token, whether the base's row is kept, and what is added. Neither depends on the other tokens."""
        replaced = np.isin(tokens, self.rows.ids)
        added = np.zeros((len(tokens), self.rows.values.shape[1]), np.float32)
        added[replaced] = self.rows.values[np.searchsorted(self.rows.ids, np.array(tokens)[replaced])]
        if self.low_rank:  # a matrix product would round differently in another batch
            for weights, direction in zip(self.low_rank.down[:, tokens], self.low_rank.up.T, strict=True):
                added += weights[:, None] * direction
        return ~replaced, added


class Adapter:
    """Raises UnsuitableRunner, with the reason, for one that can't share its base."""

    def __init__(self, folders: AdapterFolders, base: LoadPlan) -> None:
        self.folders = folders
        own_folders = {folders.folder, *(file.parent for file in folders.tokenizer)}
        self.files = [begin_reading(folder) for folder in sorted(own_folders)]
        if base.checkpoint.juliagpt:
            raise UnsuitableRunner("only Hugging Face models are shared")
        if not base.description:
            raise UnsuitableRunner(base.objection)
        self._weights = base.description.weights
        config = base.description.config
        assert config.head.output
        with unreadable_as_unsuitable():
            self._files = PeftFiles(folders.folder)
            table, head = config.embedding.table, config.head.output
            self.vocab_size, embedding_rows, head_rows = self._read_ends(table, head.weight)
            self.embedding = self._embedding(table, embedding_rows)
            # By the parameter's name and the rows of it that the projection has. Routed experts take no update.
            self._updates = {
                _key(linear): self._update(linear)
                for linear in linears_in(config, routed=False)
                if _key(linear) != _key(head)
            }
            self._updates[_key(head)], self.head_rows = self._head(head.weight, head_rows)
        if self._files.unread:
            raise UnsuitableRunner(f"it changes {min(self._files.unread)}")

    def weight_bytes(self) -> int:
        """In float32, which is the most that they take."""
        embedding = (self.embedding.rows, self.embedding.low_rank) if self.embedding else ()
        parts = filter(None, (*self._updates.values(), self.head_rows, *embedding))
        return sum(array.nbytes for part in parts for array in vars(part).values() if array is not None)

    def update_of(self, linear: Linear) -> Update | None:
        return self._updates[_key(linear)]

    def _update(self, linear: Linear) -> Update | None:
        weight = linear.weight
        stored = self._weights.tensors[weight.name].shape
        outputs, inputs = stored[::-1] if weight.transposed else stored
        rows = [row for run in weight.runs for row in run] or slice(None)
        shifts = None
        bias = self._files.floats(_module(weight), "bias", "base_layer.bias", shape=(outputs,)) if linear.bias else None
        if linear.bias and bias is not None:
            shifts = bias[rows] - widened(self._weights[linear.bias])
        if not (whole := self._files.low_rank(_module(weight), outputs, inputs)):
            nothing = np.zeros((1, inputs), np.float32), np.zeros((linear.outputs, 1), np.float32)
            return None if shifts is None else Update(*nothing, shifts=shifts)
        part = _some_outputs(whole, rows)
        if part.bias is not None:
            shifts = part.bias if shifts is None else shifts + part.bias
        return Update(part.down, part.up, part.row_scales(lambda: self._weights[weight]), shifts)

    def _read_ends(self, table: Weight, head: Weight) -> tuple[int, TokenRows, TokenRows]:
        """The vocabulary's size, and the rows that differ in the embedding and in the head."""
        ends = table, head
        saved = [self._files.take(_module(end), *_SAVED_TABLE, shape=(None, end.shape[1])) for end in ends]
        trained = [self._files.trained_tokens(_module(end), end.shape[1]) for end in ends]
        if table == head and not any(self._files.has_own_copy(_module(end)) for end in ends):
            saved = [saved[1 - index] if own is None else own for index, own in enumerate(saved)]
        if table == head and not self._files.has_own_copy(_module(head)):
            trained[1] = trained[1] or trained[0]
        sizes = {len(values) for values in saved if values is not None}
        size = max(sizes or [table.shape[0], *(max(ids) + 1 for ids, _ in filter(None, trained))])
        rows = [self._differing_rows(*parts) for parts in zip(ends, saved, trained, strict=True)]
        if len(sizes) > 1 or not all(np.isin(range(table.shape[0], size), end.ids).all() for end in rows):
            raise UnsuitableRunner("it lacks some embeddings of its new tokens")
        if any(end.ids.max(initial=0) >= size or end.ids.min(initial=0) < 0 for end in rows):
            raise UnsuitableRunner("it trains tokens that it doesn't have")
        return size, rows[0], rows[1]

    def _differing_rows(self, end: Weight, saved: Array | None, trained: tuple[list[int], Array] | None) -> TokenRows:
        """peft saves a whole table when it has grown, or has a LoRA, though nearly all of it is the base's."""
        ids, values = [np.zeros(0, np.int64)], [np.zeros((0, end.shape[1]), np.float32)]
        if trained:
            ids.append(np.array(trained[0]))
            values.append(trained[1])
        for start in range(0, 0 if saved is None else len(saved), _SLAB_ROWS):
            assert saved is not None
            slab = slice(start, start + _SLAB_ROWS)
            new = widened(saved[slab])
            old = widened(self._weights.rows(end, slab)) if start < end.shape[0] else new[:0]
            differs = np.ones(len(new), bool)
            differs[: len(old)] = (new[: len(old)] != old[: len(new)]).any(axis=1)
            ids.append(start + np.flatnonzero(differs))
            values.append(finite(new[differs], _module(end)))
        ordered, firsts = np.unique(np.concatenate(ids), return_index=True)
        return TokenRows(ordered, np.concatenate(values)[firsts])

    def _whole(self, end: Weight, rows: TokenRows) -> Array:
        table = np.zeros((self.vocab_size, end.shape[1]), np.float32)
        table[: end.shape[0]] = widened(self._weights[end][: self.vocab_size])
        table[rows.ids] = rows.values
        return table

    def _embedding(self, table: Weight, rows: TokenRows) -> EmbeddingChange | None:
        low_rank = self._files.low_rank(_module(table), table.shape[1], self.vocab_size)
        if low_rank and low_rank.magnitudes is not None:  # DoRA rescales the columns, and so every row
            whole = self._whole(table, rows)
            changed = (whole + (low_rank.up @ low_rank.down).T) * low_rank.row_scales(lambda: whole.T)
            return EmbeddingChange(TokenRows(np.arange(self.vocab_size), changed), None)
        return EmbeddingChange(rows, low_rank) if low_rank or len(rows.ids) else None

    def _head(self, head: Weight, rows: TokenRows) -> tuple[Update | None, TokenRows]:
        """A LoRA is an update to the base's rows, and is merged into the adapter's own."""
        if not (low_rank := self._files.low_rank(_module(head), self.vocab_size, head.shape[1])):
            return None, rows
        if low_rank.bias is not None:
            raise UnsuitableRunner("it gives the head a bias")
        own = _some_outputs(low_rank, rows.ids)
        scales = own.row_scales(lambda: rows.values)
        merged = (rows.values + own.up @ own.down) * (1 if scales is None else scales[:, None])
        shared = _some_outputs(low_rank, slice(head.shape[0]))
        update = Update(shared.down, shared.up, shared.row_scales(lambda: self._weights[head][: self.vocab_size]))
        return update, TokenRows(rows.ids, merged)


@runtime_checkable
class AdaptableRunner(Protocol):
    def attach(self, adapter: Adapter) -> AttachedAdapter:
        """What a chunk names to be computed with the adapter. It may be called while another thread runs steps."""


def _key(linear: Linear) -> tuple[str, tuple[range, ...]]:
    return linear.weight.parameter, linear.weight.runs


def _module(weight: Weight) -> str:
    return weight.parameter.removesuffix(".weight")


def _some_outputs(low_rank: LowRank, rows: list[int] | slice | Array) -> LowRank:
    magnitudes, bias = (None if vector is None else vector[rows] for vector in (low_rank.magnitudes, low_rank.bias))
    return replace(low_rank, up=low_rank.up[rows], magnitudes=magnitudes, bias=bias)
