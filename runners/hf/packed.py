"""A torch model with paged KV, behind the Runner protocol."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch

from kobento.runners.base import BLOCK_SIZE, Chunk, RunnerOptions, StepLimits, pool_blocks
from kobento.runners.batch import BatchBuffer
from kobento.runners.hf import capture_lock
from kobento.runners.hf.attention import PACKED, Kernel, Pages, Step, torch_attention
from kobento.runners.hf.device_batch import DeviceBatch, StepShape, columns_of, flattened, upload
from kobento.runners.hf.loading import use_attention
from kobento.runners.hf.probe import AttentionCall, probe
from kobento.runners.hf.widening import fastest_arithmetic
from kobento.runners.weights.floats import Array

_LARGE_CARD_BYTES = 30e9


class TorchModel(Protocol):
    """This is what a PackedRunner runs: a transformers model, or the fused decoder of a GPU."""

    dtype: torch.dtype
    vocab_size: int
    rope_boundary: int | None
    stores: dict[int, AttentionCall]  # the attention calls that write keys and values, by their indices

    def to(self, device: str) -> None: ...

    def __call__(self, step: Step) -> torch.Tensor:
        """Runs one step, and returns its logits as [output, vocabulary]."""


class PackedModel:
    """A transformers model, with its attention replaced."""

    rope_boundary: int | None = None

    def __init__(self, hf_model: Any) -> None:
        self.dtype: torch.dtype = hf_model.dtype
        self.vocab_size: int = hf_model.config.vocab_size
        self._hf_model = hf_model
        self._calls = probe(hf_model)
        self.stores = {index: call for index, call in enumerate(self._calls) if call.store == index}
        use_attention(hf_model, PACKED)

    def to(self, device: str) -> None:
        self._hf_model.to(device)

    def __call__(self, step: Step) -> torch.Tensor:
        batch = step.batch
        with fastest_arithmetic(self._hf_model, len(batch.tokens)):
            output = self._hf_model(
                batch.tokens[None],
                position_ids=batch.positions[None],
                use_cache=False,
                kobento_step=step,
                kobento_calls=enumerate(self._calls),
                logits_to_keep=batch.output_rows,
            )
        return output.logits[0]


class PackedRunner:
    """Runs all of a step's chunks through a TorchModel in one row, and owns the pages of their keys and values."""

    name = "packed"
    paged = True
    exact = False
    runs_ahead = False
    takes_tiles = False
    state_blocks = 0

    def __init__(
        self, model: TorchModel, context: int, options: RunnerOptions, device: str, limits: StepLimits | None = None
    ) -> None:
        self.device = device
        self.rope_boundary = model.rope_boundary
        self._model = model
        self._kernel: Kernel = torch_attention
        self.limits = limits or limits_on(device)
        model.to(device)  # before the free memory is measured
        values_per_token = sum(call.kv_heads * (call.key_size + call.value_size) for call in model.stores.values())
        bytes_per_token = values_per_token * model.dtype.itemsize
        self.kv_bytes_per_token: int | None = bytes_per_token
        self.block_count = pool_blocks(_kv_budget(options, device), bytes_per_token, context, self.limits.sequences)
        self._buffer = BatchBuffer(self.limits, model.vocab_size, context, self.block_count)
        self._adapters = np.zeros(self.limits.rows, np.int64)  # as in a DeviceBatch
        self._pages: dict[int, Pages] = {}
        self._stacks: list[torch.Tensor] = []  # [page, slot, KV head, size]: all the pages of one shape
        self._awake = False

    def _wake(self) -> None:
        """Puts the model on its device, and allocates the pages.

        A slot is read only after it is written, so the pages start uninitialised, and on a CPU cost nothing until used.
        """
        self._pages = {}  # frees any that a failed wake has left
        self._stacks = []
        self._model.to(self.device)
        slots = (self.block_count + 1) * BLOCK_SIZE  # the last block is for padding rows
        page_shapes = {
            index: [(call.kv_heads, call.key_size), (call.kv_heads, call.value_size)]
            for index, call in self._model.stores.items()
        }
        counts = Counter(chain.from_iterable(page_shapes.values()))
        stacks = {
            shape: torch.empty(count, slots, *shape, dtype=self._model.dtype, device=self.device)
            for shape, count in counts.items()
        }
        self._stacks = list(stacks.values())
        unused = {shape: iter(stack) for shape, stack in stacks.items()}
        for index, (key_shape, value_shape) in page_shapes.items():
            self._pages[index] = Pages(keys=next(unused[key_shape]), values=next(unused[value_shape]))

    def park(self) -> None:
        self._pages = {}
        self._stacks = []
        self._awake = False
        self._model.to("cpu")
        capture_lock.empty_cache()

    def forward(self, chunks: Sequence[Chunk]) -> Any:
        self._fill(chunks)
        return self._compute(self._on_device({})).float().cpu().numpy()

    def _fill(self, chunks: Sequence[Chunk]) -> list[int]:
        """Wakes the runner if need be, writes the chunks into its buffer, and returns the token of each row."""
        if not self._awake:
            self._wake()
            self._awake = True  # only now, so that a wake that ran out of memory is tried again
        return self._buffer.fill(chunks)

    def _on_device(self, from_host: dict[str, Array]) -> DeviceBatch:
        """Uploads the step that is in the buffer, without padding."""
        shape = StepShape.of(self._buffer.batch, self.limits.query_group)
        memory = upload(flattened(self._buffer.batch, self._adapters, shape, self.block_count), self.device)
        rows = {name: upload(values, self.device) for name, values in from_host.items()}
        return DeviceBatch(shape, rows, **columns_of(shape, memory))

    @torch.inference_mode()
    def _compute(self, batch: DeviceBatch) -> torch.Tensor:
        return self._model(Step(batch, self._pages, self._kernel))

    def copy_block(self, source: int, target: int) -> None:
        for stack in self._stacks:
            blocks = stack.unflatten(1, (-1, BLOCK_SIZE))
            blocks[:, target] = blocks[:, source]

    def release(self, sequence_id: int) -> None:
        """Does nothing, since all of a sequence's state is in its blocks."""


def _kv_budget(options: RunnerOptions, device: str) -> int:
    """Returns the bytes that the KV cache may take.

    On a GPU, that is a fraction of an equal share for each model of the settings, or of the free memory if that is
    less.
    """
    if device == "cpu":
        return options.kv_bytes
    capture_lock.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return int(min(free, total / options.models) * options.gpu_kv_fraction)


def limits_on(device: str) -> StepLimits:
    """Returns the limits of a step on the device.

    A GPU's step takes about as long for few tokens as for many, but a small card lacks the room for the largest.
    """
    if device == "cpu":
        return StepLimits()
    _, total_bytes = torch.cuda.mem_get_info()
    sequences = 256 if total_bytes > _LARGE_CARD_BYTES else 128
    return StepLimits(tokens=16 * sequences, sequences=sequences, outputs=sequences, deep=math.inf, query_group=64)
