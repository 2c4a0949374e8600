"""Adds each row's own adapter to a product, in two launches whatever adapters the step has.

A row names its adapter by the address of a table, which has an Entry for each of the model's products.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kobento.runners.weights.lora import MAX_RANK


class Entry(NamedTuple):
    """An adapter's update to one product. `down` and `up` are the addresses of float32 tensors."""

    rank: int = 0  # 0 leaves the product as it is
    down: int = 0  # [rank, inputs]
    up: int = 0  # [rank + 2, outputs]: the last two rows are the scales and the shifts


_ENTRY = tl.constexpr(len(Entry._fields))
_SHRUNK = tl.constexpr(3 * MAX_RANK)  # the largest rank of a product, since queries, keys and values are one product
_RANKS = tl.constexpr(16)  # how many rows of `up` a program takes at a time
_SPAN = tl.constexpr(512)  # and how many of its columns
_MOST_PROGRAMS_PER_ROW = 48  # in `_shrink`


@triton.jit
def _field(adapters, slot, field):
    """Returns one field of the Entry that this program's row has for the product, or 0 if the row has no adapter."""
    table = tl.load(adapters + tl.program_id(0))
    return tl.load(table.to(tl.pointer_type(tl.int64)) + slot * _ENTRY + field, mask=table != 0, other=0)


@triton.jit(do_not_specialize=["slot"])
def _shrink(source, shrunk, adapters, slot, INPUTS: tl.constexpr):
    """Multiplies each row by its adapter's `down`. A row's programs share the ranks out among them."""
    row = tl.program_id(0)
    rank = _field(adapters, slot, 0).to(tl.int32)
    down = _field(adapters, slot, 1).to(tl.pointer_type(tl.float32))
    for index in range(tl.program_id(1), rank, tl.num_programs(1)):
        sums = tl.zeros([4 * _SPAN], tl.float32)
        for start in range(0, INPUTS, 4 * _SPAN):
            column = start + tl.arange(0, 4 * _SPAN)
            x = tl.load(source + row * INPUTS + column, mask=column < INPUTS, other=0.0).to(tl.float32)
            sums += x * tl.load(down + index * INPUTS + column, mask=column < INPUTS, other=0.0)
        tl.store(shrunk + row * _SHRUNK + index, tl.sum(sums))


@triton.jit(do_not_specialize=["slot"])
def _expand(shrunk, products, adapters, slot, OUTPUTS: tl.constexpr):
    """Adds each shrunk row times its adapter's `up` to the product, and then applies the scales and the shifts."""
    row = tl.program_id(0)
    rank = _field(adapters, slot, 0).to(tl.int32)
    if rank > 0:
        column = tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
        inside = column < OUTPUTS
        up = _field(adapters, slot, 2).to(tl.pointer_type(tl.float32)) + column
        y = tl.load(products + row * OUTPUTS + column, mask=inside, other=0.0).to(tl.float32)
        for start in range(0, rank, _RANKS):
            index = start + tl.arange(0, _RANKS)
            x = tl.load(shrunk + row * _SHRUNK + index, mask=index < rank, other=0.0)
            mask = (index < rank)[:, None] & inside[None, :]
            y += tl.sum(x[:, None] * tl.load(up[None, :] + index[:, None] * OUTPUTS, mask=mask, other=0.0), 0)
        y = y * tl.load(up + rank * OUTPUTS, mask=inside) + tl.load(up + (rank + 1) * OUTPUTS, mask=inside)
        tl.store(products + row * OUTPUTS + column, y, mask=inside)


def adapt(products: torch.Tensor, source: torch.Tensor, adapters: torch.Tensor, slot: int, processors: int) -> None:
    """Applies each row's adapter to `products`, in place. That and its input, `source`, must be contiguous."""
    rows, inputs = source.shape
    outputs = products.shape[1]
    shrunk = source.new_empty(rows, _SHRUNK.value, dtype=torch.float32)
    programs_per_row = min(_MOST_PROGRAMS_PER_ROW, 1 + processors // max(1, rows))
    _shrink[rows, programs_per_row](source, shrunk, adapters, slot, inputs)
    _expand[rows, triton.cdiv(outputs, _SPAN.value)](shrunk, products, adapters, slot, outputs)
