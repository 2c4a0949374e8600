"""The packed runner with Triton's attention, and optionally with graphs and the fused decoder."""

import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kobento.runners.base import BLOCK_SIZE, Chunk, RunnerOptions
from kobento.runners.batch import OUTPUTS, QUERY_GROUPS, TOKENS, Batch
from kobento.runners.checkpoint import Checkpoint
from kobento.runners.cuda.attention import triton_attention
from kobento.runners.cuda.decoder import FusedDecoder
from kobento.runners.cuda.graphs import DecodeSteps
from kobento.runners.hf.packed import PackedModel, PackedRunner, TorchModel
from kobento.runners.models.config import ModelConfig


class CudaRunner(PackedRunner):
    def __init__(self, model: TorchModel, context: int, options: RunnerOptions, device: str, *, graphs: bool) -> None:
        super().__init__(model, context, options, device, triton_attention)
        self.name = "packed+triton" + "+graphs" * graphs + "+fused" * isinstance(model, FusedDecoder)
        self._graphs = graphs
        self._decode_steps: DecodeSteps | None = None

    def _wake(self) -> None:
        super()._wake()
        if self._graphs:
            compute = partial(CudaRunner._compute, weakref.proxy(self))  # a cycle would keep the card's memory
            self._decode_steps = DecodeSteps(compute, len(self._buffer.batch.tables), self.block_count, self.device)

    def park(self) -> None:
        self._decode_steps = None  # the graphs hold the weights' addresses
        super().park()

    def _run(self, batch: Batch) -> torch.Tensor:
        only_decodes = batch.counts[TOKENS] == batch.counts[OUTPUTS] == batch.counts[QUERY_GROUPS]
        return self._decode_steps.run(batch) if self._decode_steps and only_decodes else super()._run(batch)


def packed_runner(hf_model: Any, context: int, options: RunnerOptions, device: str, *, graphs: bool) -> CudaRunner:
    return CudaRunner(PackedModel(hf_model), context, options, device, graphs=graphs)


def fused_runner(
    config: ModelConfig, checkpoint: Checkpoint, context: int, options: RunnerOptions, device: str
) -> CudaRunner:
    """A first step on the smallest pool puts the weights on the card, before its free memory is measured."""
    assert checkpoint.description
    decoder = FusedDecoder(config, checkpoint.description.weights, checkpoint.dtype)
    CudaRunner(decoder, BLOCK_SIZE, replace(options, gpu_kv_fraction=0), device, graphs=False).forward(
        [Chunk(0, [0], 0, [0], 1)]
    )
    return CudaRunner(decoder, context, options, device, graphs=True)
