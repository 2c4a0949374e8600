"""The packed runner with Triton's attention, and optionally with graphs and the fused decoder."""

import logging
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.nn import functional

from kobento.runners.adapter import Adapter
from kobento.runners.base import Chunk, RunnerOptions, StepLimits, by_adapter
from kobento.runners.batch import tile_rows
from kobento.runners.cuda.adapters import DeviceAdapter
from kobento.runners.cuda.attention import triton_attention
from kobento.runners.cuda.capture import CaptureFailed, Capturer, capturer_on
from kobento.runners.cuda.decoder import AMENDMENTS, TILES, FusedDecoder
from kobento.runners.cuda.graphs import Graphs, shapes_for
from kobento.runners.hf.device_batch import StepShape, flattened
from kobento.runners.hf.packed import PackedModel, PackedRunner, TorchModel, limits_on
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.models.config import ModelConfig
from kobento.runners.weights.floats import Array

logger = logging.getLogger(__name__)

StepKind = tuple[str, ...]  # the names of the rows that a step takes from the host


class CudaRunner(PackedRunner):
    """This runner replays a step as a CUDA graph where it can, and leaves the logits on the device."""

    runs_ahead = True

    def __init__(
        self,
        model: TorchModel,
        context: int,
        options: RunnerOptions,
        device: str,
        limits: StepLimits | None = None,
        *,
        graphs: bool,
    ) -> None:
        super().__init__(model, context, options, device, limits)
        self._kernel = triton_attention
        self._shapes = shapes_for(self.limits) if graphs else []
        self._capturer: Capturer | None = None
        self._graphs: dict[StepKind, Graphs] = {}
        self._failed_captures: set[StepKind] = set()
        self._update_name()

    @property
    def has_graphs(self) -> bool:
        """Whether it is meant to use graphs, and no capture has failed since it last woke."""
        return bool(self._shapes) and not self._failed_captures

    def _update_name(self) -> None:
        self.name = "packed+triton"
        if self.has_graphs:
            self.name += "+graphs"
        if isinstance(self._model, FusedDecoder):
            self.name += "+fused"

    def park(self) -> None:
        self._drop_graphs()  # they hold the weights' addresses
        self._failed_captures.clear()  # there may be more room when it wakes
        self._update_name()
        super().park()

    def _drop_graphs(self) -> None:
        self._graphs = {}
        self._capturer = None

    def forward(self, chunks: Sequence[Chunk]) -> Any:
        self._fill(chunks)
        return self._run({}, None)

    def submit(self, chunks: Sequence[Chunk], tokens: torch.Tensor) -> Any:
        self._fill(chunks)
        return self._run({}, tokens)

    def _run(self, from_host: dict[str, Array], tokens: torch.Tensor | None) -> torch.Tensor:
        """Runs the step that is in the buffer: as the smallest graph that holds it, or else launch by launch."""
        actual = StepShape.of(self._buffer.batch, self.limits.query_group)
        shape = next((shape for shape in self._shapes if shape.holds(actual)), None)
        if shape and (graphs := self._graphs_for(from_host)):
            inputs = flattened(self._buffer.batch, self._adapters, shape, self.block_count)
            return graphs.run(shape, inputs, from_host, tokens)[: actual.outputs]
        batch = self._on_device(from_host)
        if tokens is not None:
            batch = batch._replace(tokens=tokens.clamp(min=0))  # a failed draw is negative
        return self._compute(batch).float()

    def _graphs_for(self, from_host: dict[str, Array]) -> Graphs | None:
        """Returns the graphs for steps that take these rows from the host, or None if they can't be captured.

        The first step captures them all, and so does the first with an adapter. Both kinds share their memory, so a
        failure drops both, and the other kind's next step captures its own again.
        """
        kind = tuple(from_host)
        if kind not in self._graphs and kind not in self._failed_captures:
            try:
                self._graphs[kind] = self._capture(from_host)
            except CaptureFailed as error:
                logger.warning("Steps will run without CUDA graphs, which is slower. A capture failed: %s", str(error))
                self._failed_captures.add(kind)
                self._update_name()
            finally:
                if kind not in self._graphs:
                    self._drop_graphs()
        return self._graphs.get(kind)

    def _capture(self, from_host: dict[str, Array]) -> Graphs:
        self._capturer = self._capturer or capturer_on(self.device)
        compute = partial(CudaRunner._compute, weakref.proxy(self))  # a cycle would keep the card's memory
        widths = {name: rows.shape[1] for name, rows in from_host.items()}
        entries = len(self._buffer.batch.tables)
        return Graphs(compute, self._shapes, widths, entries, self.block_count, self.device, self._capturer)


class FusedCudaRunner(CudaRunner):
    """The fused decoder's runner.

    To CudaRunner it adds adapters, encoders, pictures and a table that stays in the host's memory.
    """

    takes_tiles = True
    _model: FusedDecoder

    def attach(self, adapter: Adapter) -> DeviceAdapter:
        return DeviceAdapter(adapter, self._model, self.device)

    def forward(self, chunks: Sequence[Chunk]) -> Any:
        return self._step(chunks, None)

    def submit(self, chunks: Sequence[Chunk], tokens: torch.Tensor) -> Any:
        adapters = (cast(DeviceAdapter, chunk.adapter) for chunk in chunks if chunk.adapter)
        needs_host = self._model.config.embedding.per_layer or any(adapter.embedding for adapter in adapters)
        return None if needs_host else self._step(chunks, tokens)

    def _step(self, chunks: Sequence[Chunk], tokens: torch.Tensor | None) -> torch.Tensor:
        vocab_size, width = self._model.config.embedding.table.shape
        base_tokens = self._fill([chunk.within(vocab_size) for chunk in chunks])
        from_host = self._model.rows_from_host(base_tokens)
        if self._model.config.is_encoder:
            self._buffer.fill_for_encoder(chunks, self._model.config.embedding)
        if runs := list(tile_rows(chunks)):
            from_host[TILES] = np.zeros((len(base_tokens), width + 1), np.float32)
            for run, tile in runs:
                from_host[TILES][run] = np.pad(tile, [(0, 0), (0, 1)], constant_values=1)
        if not any(chunk.adapter for chunk in chunks):
            return self._run(from_host, tokens)

        amendments = np.zeros((len(base_tokens), width + 1), np.float32)
        amendments[:, -1] = 1  # by default, a token keeps the base's embedding
        from_host[AMENDMENTS] = amendments
        own_heads = []  # the adapters that have saved rows of the head, with their outputs
        for attached, rows, outputs, own_tokens in by_adapter(chunks):
            adapter = cast(DeviceAdapter | None, attached)
            self._adapters[rows] = adapter.address if adapter else 0
            if adapter and adapter.embedding:
                keeps_base_row, added = adapter.embedding.of(own_tokens)
                amendments[rows, :-1] = added
                amendments[rows, -1] = keeps_base_row
            if adapter and len(adapter.head_ids):
                own_heads.append((adapter, outputs))
        logits, inputs = self._run(from_host, tokens).tensor_split([vocab_size], dim=1)
        widest = max((adapter.vocab_size for adapter, _ in own_heads), default=vocab_size)
        logits = functional.pad(logits, (0, max(0, widest - vocab_size)))
        for adapter, outputs in own_heads:
            logits[outputs].index_copy_(1, adapter.head_ids, adapter.head_logits(inputs[outputs]))
        return logits


def packed_runner(hf_model: Any, context: int, options: RunnerOptions, device: str, *, graphs: bool) -> CudaRunner:
    return sized_runner(CudaRunner, PackedModel(hf_model), context, options, device, limits_on(device), graphs=graphs)


def fused_runner(config: ModelConfig, plan: LoadPlan, context: int, options: RunnerOptions, device: str) -> CudaRunner:
    decoder = FusedDecoder(config, plan, plan.dtype)
    limits = plan.step_limits(limits_on(device), context)
    return sized_runner(FusedCudaRunner, decoder, context, options, device, limits, graphs=True)


def sized_runner(
    runner_class: type[CudaRunner],
    model: TorchModel,
    context: int,
    options: RunnerOptions,
    device: str,
    limits: StepLimits,
    *,
    graphs: bool,
) -> CudaRunner:
    """Returns a runner whose KV pool is a share of the memory that the weights and the graphs leave.

    Graphs hold the pool's addresses, so they can't be captured before it. A trial runner with the smallest pool
    therefore takes a step first, and its graphs are on the card while the free memory is measured. If it couldn't
    capture them, the runner has none.
    """
    smallest_pool = replace(options, gpu_kv_fraction=0, kv_bytes=0)
    trial = runner_class(model, context, smallest_pool, device, limits, graphs=graphs)
    trial.forward([Chunk(sequence_id=0, tokens=[0], start=0, blocks=[0], outputs=1)])
    return runner_class(model, context, options, device, limits, graphs=trial.has_graphs)
