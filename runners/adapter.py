"""Reads a LoRA as changes to its base's ModelConfig, which any back end can apply to some of a step's rows."""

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

new_version = itertools.count(1).__next__  # returns the `version` for a new AttachedAdapter

_SLAB_ROWS = 4096  # how many rows of a saved table are compared with the base's at a time
# The endings of the names under which peft may save a whole embedding or head.
_SAVED_TABLE = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")


@dataclass(frozen=True)
class Update:
    """An adapter's change to one projection.

    In place of x @ weight.T, the projection computes (x @ weight.T + x @ down.T @ up.T) * scales + shifts.
    """

    down: Array  # [rank, inputs]
    up: Array  # [outputs, rank]
    scales: Array | None = None
    shifts: Array | None = None


Updates = dict[tuple[str, tuple[range, ...]], Update | None]  # by each projection's `key_of`


@dataclass(frozen=True)
class TokenRows:
    """The rows of an embedding or a head that take the place of the base's, or come after them."""

    ids: Array  # in ascending order
    values: Array  # [id, width]


@dataclass(frozen=True)
class EmbeddingChange:
    """What an adapter does to the embedding: it replaces some rows, and may add a low-rank term to all."""

    rows: TokenRows
    low_rank: LowRank | None

    def of(self, tokens: list[int]) -> tuple[Array, Array]:
        """Returns, for each token, whether the base's row is kept, and what is added to it.

        Neither depends on the other tokens.
        """
        replaced = np.isin(tokens, self.rows.ids)
        added = np.zeros((len(tokens), self.rows.values.shape[1]), np.float32)
        added[replaced] = self.rows.values[np.searchsorted(self.rows.ids, np.array(tokens)[replaced])]
        if self.low_rank:  # a matrix product would round differently in another batch
            for weights, direction in zip(self.low_rank.down[:, tokens], self.low_rank.up.T, strict=True):
                added += weights[:, None] * direction
        return ~replaced, added


class Adapter:
    """A peft adapter, read as changes to its base's projections, embedding and head.

    Making one raises UnsuitableRunner, with the reason, if the adapter can't share its base.
    """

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
            self._files = PeftFiles(folders.folder, with_tower=base.description.tower is not None)
            table = config.embedding.table
            head = config.head.output
            self.vocab_size, embedding_rows, head_rows = self._read_table_and_head(table, head.weight)
            self.embedding = self._embedding(table, embedding_rows)
            # Routed experts take no update.
            self.updates = {
                key_of(linear): self._update(linear)
                for linear in linears_in(config, routed=False)
                if key_of(linear) != key_of(head)
            }
            self.updates[key_of(head)], self.head_rows = self._head(head.weight, head_rows)
            self.tower_updates: Updates = {
                key_of(linear): None if linear.weight.is_flattened else self._update(linear)
                for linear in linears_in(base.description.tower)
            }
        if self._files.unread:
            raise UnsuitableRunner(f"it changes {min(self._files.unread)}")

    def weight_bytes(self) -> int:
        """Returns the size of the adapter's weights in float32, which is the most that they take."""
        parts: list[Update | TokenRows | LowRank | None] = [*self.updates.values(), self.head_rows]
        parts += self.tower_updates.values()
        if self.embedding:
            parts += [self.embedding.rows, self.embedding.low_rank]
        total = 0
        for part in parts:
            if part:
                total += sum(array.nbytes for array in vars(part).values() if array is not None)
        return total

    def update_of(self, linear: Linear) -> Update | None:
        return self.updates[key_of(linear)]

    def _update(self, linear: Linear) -> Update | None:
        """Reads the update to one projection, or returns None if the adapter leaves that as it is."""
        weight = linear.weight
        stored = self._weights.tensors[weight.name].shape
        outputs, inputs = stored[::-1] if weight.transposed else stored
        rows = list(itertools.chain.from_iterable(weight.runs)) or slice(None)  # of the stored matrix
        shifts = None
        if linear.bias:
            bias = self._files.floats(_module(weight), "bias", "base_layer.bias", shape=(outputs,))
            if bias is not None:
                shifts = bias[rows] - widened(self._weights[linear.bias])

        whole = self._files.low_rank(_module(weight), outputs, inputs)
        if not whole:
            if shifts is None:
                return None
            # Only the bias was trained, so the low-rank part is zeros.
            down = np.zeros((1, inputs), np.float32)
            up = np.zeros((linear.outputs, 1), np.float32)
            return Update(down, up, shifts=shifts)
        part = _some_outputs(whole, rows)
        if part.bias is not None:
            shifts = part.bias if shifts is None else shifts + part.bias
        return Update(part.down, part.up, part.row_scales(lambda: self._weights[weight]), shifts)

    def _read_table_and_head(self, table: Weight, head: Weight) -> tuple[int, TokenRows, TokenRows]:
        """Returns the vocabulary's size, and the rows that differ from the base's in the embedding and in the head."""
        ends = table, head  # the model's two ends; each list below has the embedding's entry, and then the head's
        saved = [self._files.take(_module(end), *_SAVED_TABLE, shape=(None, end.shape[1])) for end in ends]
        trained = [self._files.trained_tokens(_module(end), end.shape[1]) for end in ends]
        if table == head and not any(self._files.has_own_copy(_module(end)) for end in ends):
            # The two are still tied, so a table that was saved for one serves both.
            if saved[0] is None:
                saved[0] = saved[1]
            if saved[1] is None:
                saved[1] = saved[0]
        if table == head and not self._files.has_own_copy(_module(head)):
            trained[1] = trained[1] or trained[0]
        sizes = {len(values) for values in saved if values is not None}
        if sizes:
            size = max(sizes)
        else:
            size = table.shape[0]
            for ids, _ in filter(None, trained):
                size = max(size, max(ids) + 1)
        rows = [self._differing_rows(*parts) for parts in zip(ends, saved, trained, strict=True)]
        new_tokens = range(table.shape[0], size)
        if len(sizes) > 1 or not all(np.isin(new_tokens, end.ids).all() for end in rows):
            raise UnsuitableRunner("it lacks some embeddings of its new tokens")
        if any(end.ids.max(initial=0) >= size or end.ids.min(initial=0) < 0 for end in rows):
            raise UnsuitableRunner("it trains tokens that it doesn't have")
        return size, rows[0], rows[1]

    def _differing_rows(self, end: Weight, saved: Array | None, trained: tuple[list[int], Array] | None) -> TokenRows:
        """Returns the rows of the embedding or the head that were trained one by one, or differ in a saved table.

        peft saves a whole table when it has grown, or has a LoRA, though nearly all of it is the base's.
        """
        ids = [np.zeros(0, np.int64)]
        values = [np.zeros((0, end.shape[1]), np.float32)]
        if trained:
            ids.append(np.array(trained[0]))
            values.append(trained[1])
        if saved is not None:
            for start in range(0, len(saved), _SLAB_ROWS):
                slab = slice(start, start + _SLAB_ROWS)
                new = widened(saved[slab])
                old = widened(self._weights.rows(end, slab)) if start < end.shape[0] else new[:0]
                differs = np.ones(len(new), bool)  # a row that the base lacks always differs
                differs[: len(old)] = (new[: len(old)] != old[: len(new)]).any(axis=1)
                ids.append(start + np.flatnonzero(differs))
                values.append(finite(new[differs], _module(end)))
        ordered, firsts = np.unique(np.concatenate(ids), return_index=True)  # a trained row wins over a saved one
        return TokenRows(ordered, np.concatenate(values)[firsts])

    def _whole_table(self, end: Weight, rows: TokenRows) -> Array:
        """Returns the base's table at the adapter's vocabulary size, with the adapter's rows written in."""
        table = np.zeros((self.vocab_size, end.shape[1]), np.float32)
        table[: end.shape[0]] = widened(self._weights[end][: self.vocab_size])
        table[rows.ids] = rows.values
        return table

    def _embedding(self, table: Weight, rows: TokenRows) -> EmbeddingChange | None:
        """Returns the change to the embedding, or None if there is none."""
        low_rank = self._files.low_rank(_module(table), table.shape[1], self.vocab_size)
        if low_rank and low_rank.magnitudes is not None:  # DoRA rescales the columns, and so every row
            whole = self._whole_table(table, rows)
            changed = (whole + (low_rank.up @ low_rank.down).T) * low_rank.row_scales(lambda: whole.T)
            return EmbeddingChange(TokenRows(np.arange(self.vocab_size), changed), None)
        return EmbeddingChange(rows, low_rank) if low_rank or len(rows.ids) else None

    def _head(self, head: Weight, rows: TokenRows) -> tuple[Update | None, TokenRows]:
        """Returns the update to the base's rows of the head, and the adapter's own rows with any LoRA merged in."""
        low_rank = self._files.low_rank(_module(head), self.vocab_size, head.shape[1])
        if not low_rank:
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
    """A runner that can apply adapters beside its own weights."""

    def attach(self, adapter: Adapter) -> AttachedAdapter:
        """Returns what a chunk must name to be computed with the adapter.

        It may be called while another thread runs steps.
        """


def key_of(linear: Linear) -> tuple[str, tuple[range, ...]]:
    """Returns what identifies a projection: the name of its parameter, and which rows of that parameter it has."""
    return linear.weight.parameter, linear.weight.runs


def _module(weight: Weight) -> str:
    """Returns the name of the module that has this weight, which is what peft's names start with."""
    return weight.parameter.removesuffix(".weight")


def _some_outputs(low_rank: LowRank, rows: list[int] | slice | Array) -> LowRank:
    """Returns the part of a low-rank change that gives these rows of the matrix."""
    magnitudes = None if low_rank.magnitudes is None else low_rank.magnitudes[rows]
    bias = None if low_rank.bias is None else low_rank.bias[rows]
    return replace(low_rank, up=low_rank.up[rows], magnitudes=magnitudes, bias=bias)
