"""A step's Batch as tensors. All its integers reach the device in one copy, which the host doesn't wait for."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from kobento.runners.base import BLOCK_SIZE
from kobento.runners.batch import OUTPUTS, QUERY_GROUPS, TABLE_ENTRIES, TOKENS, Batch
from kobento.runners.weights.floats import Array


class Shape(NamedTuple):
    """Of a step, with any padding. A row of padding is in no query group, and stores its keys in a spare block."""

    rows: int
    outputs: int
    groups: int
    group_size: int  # the most tokens in a query group

    @classmethod
    def of(cls, batch: Batch, query_group: int) -> "Shape":
        rows, outputs, groups = batch.counts[[TOKENS, OUTPUTS, QUERY_GROUPS]].tolist()
        return cls(rows, outputs, groups, 1 if rows == outputs == groups else query_group)

    def holds(self, other: "Shape") -> bool:
        return self.group_size == other.group_size and all(map(int.__ge__, self, other))


class DeviceBatch(NamedTuple):
    shape: Shape
    from_host: dict[str, torch.Tensor]  # [row, value]: what only the host can look up
    tokens: torch.Tensor
    positions: torch.Tensor
    long: torch.Tensor
    table_starts: torch.Tensor
    lengths: torch.Tensor
    types: torch.Tensor
    ordinals: torch.Tensor
    adapters: torch.Tensor  # [row]: the address of its adapter's table, or 0
    slots: torch.Tensor  # [row]: where its keys and values go
    output_rows: torch.Tensor
    query_groups: torch.Tensor
    tables: torch.Tensor


_AS_IN_BATCH = DeviceBatch._fields[2:9]


def columns_of(shape: Shape, memory: Any) -> list[Any]:
    """Of an array or a tensor. Each starts on 16 bytes, since Triton compiles a kernel anew for another alignment."""
    lengths = [shape.rows] * (len(_AS_IN_BATCH) + 2) + [shape.outputs, shape.groups + 1]
    *starts, tables = accumulate((length + length % 2 for length in lengths), initial=0)
    return [*(memory[start : start + length] for start, length in zip(starts, lengths, strict=True)), memory[tables:]]


def words_for(shape: Shape, table_entries: int) -> int:
    return len(DeviceBatch._fields) * (shape.rows + 2) + table_entries


def flattened(batch: Batch, adapters: Array, shape: Shape, spare_block: int) -> Array:
    rows, outputs, groups, entries = batch.counts[[TOKENS, OUTPUTS, QUERY_GROUPS, TABLE_ENTRIES]]
    memory = np.zeros(words_for(shape, entries), np.int64)
    *by_row, slots, output_rows, query_groups, tables = columns_of(shape, memory)
    for column, values in zip(by_row, [*(getattr(batch, name) for name in _AS_IN_BATCH), adapters], strict=True):
        column[:rows] = values[:rows]
    blocks, places = np.divmod(batch.positions[:rows], BLOCK_SIZE)
    slots[:rows] = batch.tables[batch.table_starts[:rows] + blocks] * BLOCK_SIZE + places
    slots[rows:] = spare_block * BLOCK_SIZE
    output_rows[:outputs] = batch.output_rows[:outputs]
    query_groups[:groups], query_groups[groups:] = batch.query_groups[:groups], rows
    tables[:entries] = batch.tables[:entries]
    return memory


def upload(array: Array, device: str | torch.device, into: torch.Tensor | None = None) -> torch.Tensor:
    """From pinned memory, which torch keeps until the device has read it. `into` may be longer."""
    tensor = torch.from_numpy(array)
    tensor = tensor if str(device) == "cpu" else tensor.pin_memory()
    return tensor.to(device, non_blocking=True) if into is None else into[: len(array)].copy_(tensor, non_blocking=True)
