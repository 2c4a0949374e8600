"""The packed runner with Triton's attention, and optionally with graphs and the fused decoder."""

from typing import Any

import torch

from kobento.runners.base import RunnerOptions
from kobento.runners.batch import OUTPUTS, QUERY_GROUPS, TOKENS, Batch
from kobento.runners.cuda.attention import triton_attention
from kobento.runners.cuda.decoder import FusedDecoder
from kobento.runners.cuda.graphs import DecodeSteps
from kobento.runners.hf.attention import Step
from kobento.runners.hf.packed import PackedRunner


class CudaRunner(PackedRunner):
    def __init__(
        self, hf_model: Any, context: int, options: RunnerOptions, device: str, *, graphs: bool, fused: bool
    ) -> None:
        super().__init__(hf_model, context, options, device, triton_attention)
        self.name = runner_name(graphs=graphs, fused=fused)
        self._decoder = FusedDecoder(hf_model) if fused else None
        self._graphs = graphs
        self._decode_steps: DecodeSteps | None = None

    def _wake(self) -> None:
        super()._wake()
        if self._graphs:
            self._decode_steps = DecodeSteps(
                self._compute, len(self._buffer.batch.tables), self.block_count, self.device
            )

    def park(self) -> None:
        self._decode_steps = None  # the graphs hold the weights' addresses
        super().park()

    def _run(self, batch: Batch) -> torch.Tensor:
        only_decodes = batch.counts[TOKENS] == batch.counts[OUTPUTS] == batch.counts[QUERY_GROUPS]
        return self._decode_steps.run(batch) if self._decode_steps and only_decodes else super()._run(batch)

    def _logits(self, step: Step) -> torch.Tensor:
        return self._decoder(step) if self._decoder else super()._logits(step)


def runner_name(*, graphs: bool, fused: bool) -> str:
    return "packed+triton" + "+graphs" * graphs + "+fused" * fused
