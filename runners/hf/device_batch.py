"""A step's Batch as tensors. All its integers reach the device in one copy, which the host doesn't wait for."""

from typing import Any, NamedTuple

import numpy as np
import torch

from kobento.runners.base import BLOCK_SIZE
from kobento.runners.batch import OUTPUTS, QUERY_GROUPS, TABLE_ENTRIES, TOKEN_COLUMNS, TOKENS, Batch
from kobento.runners.weights.floats import Array


class StepShape(NamedTuple):
    """A step's sizes, with any padding. A padding row is in no query group, and stores its keys in a spare block."""

    rows: int
    outputs: int
    groups: int
    group_size: int  # the most tokens in a query group

    @classmethod
    def of(cls, batch: Batch, query_group: int) -> "StepShape":
        """Returns the shape of a batch, without padding."""
        rows, outputs, groups = batch.counts[[TOKENS, OUTPUTS, QUERY_GROUPS]].tolist()
        return cls(rows, outputs, groups, 1 if rows == outputs == groups else query_group)

    def holds(self, other: "StepShape") -> bool:
        """Whether a step of the other shape can be padded to this one."""
        return (
            self.group_size == other.group_size
            and self.rows >= other.rows
            and self.outputs >= other.outputs
            and self.groups >= other.groups
        )


class DeviceBatch(NamedTuple):
    """A Batch's columns on the device, with the few more that the kernels there need."""

    shape: StepShape
    from_host: dict[str, torch.Tensor]  # [row, value]: what only the host can look up
    tokens: torch.Tensor
    positions: torch.Tensor
    past_rope_boundary: torch.Tensor
    table_starts: torch.Tensor
    lengths: torch.Tensor
    types: torch.Tensor
    ordinals: torch.Tensor
    adapters: torch.Tensor  # [row]: the address of its adapter's table, or 0
    slots: torch.Tensor  # [row]: where its keys and values go
    output_rows: torch.Tensor
    query_groups: torch.Tensor
    tables: torch.Tensor


def columns_of(shape: StepShape, memory: Any) -> dict[str, Any]:
    """Cuts an array or a tensor into the columns of a DeviceBatch. The tokens come first, and the tables last."""
    lengths = dict.fromkeys([*TOKEN_COLUMNS, "adapters", "slots"], shape.rows)
    lengths |= {"output_rows": shape.outputs, "query_groups": shape.groups + 1}
    columns = {}
    start = 0
    for name, length in lengths.items():
        columns[name] = memory[start : start + length]
        start += length + length % 2  # to a multiple of 16 bytes: Triton compiles a kernel anew for another alignment
    return columns | {"tables": memory[start:]}


def words_for(shape: StepShape, table_entries: int) -> int:
    """Returns a length that is enough for all the columns."""
    return len(DeviceBatch._fields) * (shape.rows + 2) + table_entries


def flattened(batch: Batch, adapters: Array, shape: StepShape, spare_block: int) -> Array:
    """Returns all the columns in one array, padded to the shape."""
    rows, outputs, groups, entries = batch.counts[[TOKENS, OUTPUTS, QUERY_GROUPS, TABLE_ENTRIES]]
    memory = np.zeros(words_for(shape, entries), np.int64)
    columns = columns_of(shape, memory)
    for name in TOKEN_COLUMNS:
        columns[name][:rows] = getattr(batch, name)[:rows]
    columns["adapters"][:rows] = adapters[:rows]
    blocks, places = np.divmod(batch.positions[:rows], BLOCK_SIZE)
    columns["slots"][:rows] = batch.tables[batch.table_starts[:rows] + blocks] * BLOCK_SIZE + places
    columns["slots"][rows:] = spare_block * BLOCK_SIZE
    columns["output_rows"][:outputs] = batch.output_rows[:outputs]
    columns["query_groups"][:groups] = batch.query_groups[:groups]
    columns["query_groups"][groups:] = rows
    columns["tables"][:entries] = batch.tables[:entries]
    return memory


def upload(array: Array, device: str | torch.device, into: torch.Tensor | None = None) -> torch.Tensor:
    """Copies an array to the device, or to the start of `into`, which may be longer.

    The copy is from pinned memory, which torch keeps until the device has read it.
    """
    tensor = torch.from_numpy(array)
    if str(device) != "cpu":
        tensor = tensor.pin_memory()
    if into is None:
        return tensor.to(device, non_blocking=True)
    return into[: len(array)].copy_(tensor, non_blocking=True)
