"""A stock model with paged KV, behind the Runner protocol."""

from collections.abc import Sequence
from typing import Any

import torch

from runners.base import BLOCK_SIZE, Chunk, Logits, RunnerOptions, pool_blocks
from runners.batch import Batch, BatchBuffer
from runners.packed.attention import PACKED, DeviceBatch, Kernel, Pages, Step, torch_attention
from runners.packed.survey import survey


class PackedRunner:
    name = "packed"
    paged = True
    exact = False

    def __init__(
        self, stock: Any, context: int, options: RunnerOptions, device: str, kernel: Kernel = torch_attention
    ) -> None:
        self.device, self._stock, self._kernel = device, stock.to(device), kernel
        self._calls = survey(stock)
        self._stores = {index: call for index, call in enumerate(self._calls) if call.store == index}
        values = sum(call.kv_heads * (call.key_size + call.value_size) for call in self._stores.values())
        self.token_bytes: int | None = values * stock.dtype.itemsize
        self.block_count = pool_blocks(options.kv_bytes, values * stock.dtype.itemsize, context)
        self._buffer = BatchBuffer(stock.config.vocab_size, context, self.block_count)
        self._pages: dict[int, Pages] = {}
        stock.config._attn_implementation = PACKED

    def _wake(self) -> None:
        """A slot is read only after it is written, so the pages start empty, and on a CPU cost nothing until used."""
        self._stock.to(self.device)

        def pages(heads: int, size: int) -> torch.Tensor:
            return torch.empty(self.block_count * BLOCK_SIZE, heads, size, dtype=self._stock.dtype, device=self.device)

        self._pages = {
            index: Pages(pages(call.kv_heads, call.key_size), pages(call.kv_heads, call.value_size))
            for index, call in self._stores.items()
        }

    def park(self) -> None:
        self._pages = {}
        self._stock.to("cpu")
        torch.cuda.empty_cache()

    def forward(self, chunks: Sequence[Chunk]) -> Logits:
        if not self._pages:
            self._wake()
        self._buffer.fill(chunks)
        return self._compute(_on_device(self._buffer.batch, self.device)).cpu().numpy()

    @torch.inference_mode()
    def _compute(self, batch: DeviceBatch) -> torch.Tensor:
        blocks = batch.tables[batch.table_starts + batch.positions // BLOCK_SIZE]
        slots = blocks * BLOCK_SIZE + batch.positions % BLOCK_SIZE
        step = Step(batch, slots, enumerate(self._calls), self._pages, self._kernel)
        output = self._stock(
            batch.tokens[None],
            position_ids=batch.positions[None],
            use_cache=False,
            logits_to_keep=batch.output_rows,
            kobento_step=step,
        )
        return output.logits[0].float()

    def release(self, sequence_id: int) -> None:
        """All of a sequence's state is in its blocks."""


def _on_device(batch: Batch, device: str) -> DeviceBatch:
    rows, outputs, groups = batch.counts
    lengths = rows, rows, rows, None, groups + 1, outputs
    return DeviceBatch(*(torch.from_numpy(array[:n]).to(device) for array, n in zip(batch[1:], lengths, strict=True)))
