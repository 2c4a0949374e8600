"""Decode steps over fixed buffers, padded to a few batch sizes, so that each size can be a CUDA graph."""

from collections.abc import Callable
from functools import partial

import torch

from kobento.runners.batch import TABLE_ENTRIES, TOKENS, Batch
from kobento.runners.hf.attention import DeviceBatch

SIZES = (1, 2, 4, 8, 16, 32, 64)
_ROWS = 64
_TABLES = 4 * _ROWS  # the inputs are the batch's four columns for rows, then the spare block and the block tables

Compute = Callable[[DeviceBatch], torch.Tensor]


class DecodeSteps:
    """A padding row is token 0 at position 0 of a spare block that no sequence has."""

    def __init__(self, compute: Compute, table_length: int, spare_block: int, device: str) -> None:
        self._host = torch.zeros(_TABLES + 1 + table_length, dtype=torch.int64, pin_memory=device == "cuda")
        self._host[_TABLES] = spare_block
        self._inputs = self._host.to(device, copy=True)
        self._counting = torch.arange(_ROWS + 1, device=device)
        self._steps = {size: partial(compute, self._batch(size)) for size in SIZES}
        self._replays: dict[int, Callable[[], torch.Tensor]] = dict(self._steps)
        if device == "cuda":
            pool = torch.cuda.graph_pool_handle()
            self._replays = {size: _captured(self._steps[size], pool) for size in reversed(SIZES)}

    def _batch(self, size: int) -> DeviceBatch:
        tokens, positions, long, starts = self._inputs[:_TABLES].view(4, _ROWS)[:, :size]
        return DeviceBatch(
            tokens, positions, long, starts, self._inputs[_TABLES:], self._counting[: size + 1], self._counting[:size]
        )

    def run(self, batch: Batch) -> torch.Tensor:
        """`batch` has one token, and one output, for each sequence."""
        rows = int(batch.counts[TOKENS])
        table_length = int(batch.counts[TABLE_ENTRIES])
        host = self._host.numpy()
        host[:_TABLES] = 0
        columns = batch.tokens[:rows], batch.positions[:rows], batch.long[:rows], batch.table_starts[:rows] + 1
        host[:_TABLES].reshape(4, _ROWS)[:, :rows] = columns
        used = _TABLES + 1 + table_length
        host[_TABLES + 1 : used] = batch.tables[:table_length]
        self._inputs[:used].copy_(self._host[:used])
        return self._replays[next(size for size in SIZES if size >= rows)]()[:rows]


def _captured(step: Callable[[], torch.Tensor], pool: tuple[int, int]) -> Callable[[], torch.Tensor]:
    """The first run compiles the kernels. Another model may be serving meanwhile, from another thread."""
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):  # type: ignore[arg-type]
        logits = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return logits

    return replay
