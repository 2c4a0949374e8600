"""Collects a program's operations, and gives them their buffers and packed weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from kobento.runners.base import MAX_BATCH_TOKENS
from kobento.runners.batch import OUTPUTS, TOKENS
from kobento.runners.cpu.activations import Activate
from kobento.runners.cpu.encoding import Encode
from kobento.runners.cpu.families import epsilon_of, joined_bias, weight_of
from kobento.runners.cpu.hadamard import HADAMARD_BLOCK, hadamard_of, padded
from kobento.runners.cpu.matmul import UNGATED, Embed, Matmul, Matrix
from kobento.runners.cpu.quantizing import Quantize
from kobento.runners.cpu.repack import Repacker, as_floats, discard, side_by_side, whole_panels
from kobento.runners.cpu.rowwise import Normalize, Select
from kobento.runners.cpu.tile import BFLOAT16, FLOAT32, INT8, STEP_LINES
from kobento.runners.native.memory import Floats, Rows, aligned_floats
from kobento.runners.native.narrow import HAS_BFLOAT16_DOT

TASK_WORDS = 1 << 18  # at most this much of a matrix in one task, so that a late thread still finds work
ROW_SLACK = 48  # words: a loop may run a panel past a row's end, and a tile's rows stay out of one cache set


def columns(rows: Rows, start: int) -> Rows:
    return Rows(rows.data[start:], rows.stride)


class _Encoded(Rows):
    """Rows that the tile can take as they are."""


class Builder:
    def __init__(self, threads: int, format: int, norm_offset: float) -> None:
        self.operations: list[tuple[Any, int]] = []
        self.over = TOKENS  # what the next operations' rows are
        self.threads = threads
        self.format = format
        self._norm_offset = norm_offset
        self._buffers: dict[tuple[str, int], Rows] = {}
        self._matrices: dict[int, Matrix] = {}
        self._repacker = Repacker()

    def emit(self, operation: Any) -> None:
        self.operations.append((operation, self.over))

    def buffer(self, name: str, width: int, rows: int = MAX_BATCH_TOKENS) -> Rows:
        """Layers reuse a buffer by its name."""
        if (name, width) not in self._buffers:
            stride = padded(width) + ROW_SLACK
            self._buffers[name, width] = Rows(aligned_floats(rows * stride), stride)
        return self._buffers[name, width]

    def matrix(self, weight: torch.Tensor, format: int = 0) -> Matrix:
        """Tied weights are packed once."""
        if weight.data_ptr() not in self._matrices:
            self._matrices[weight.data_ptr()] = self._repacker.pack(weight, format or self.format)
        return self._matrices[weight.data_ptr()]

    def project(self, source: Rows, modules: Sequence[Any], target: Rows | str, *, accumulate: bool = False) -> Rows:
        """The outputs of linear layers, side by side, in `target` or in a buffer of that name."""
        weights = [weight_of(module) for module in modules]
        width = sum(len(weight) for weight in weights)
        bias = as_floats(joined_bias(modules), whole_panels(width))
        matrix = self.matrix(weights[0]) if len(weights) == 1 else self._repacker.pack(torch.cat(weights), self.format)
        target = self.buffer(target, width) if isinstance(target, str) else target
        self._multiply(source, weights, matrix, bias, target, accumulate=accumulate)
        return target

    def gate(self, source: Rows, modules: Sequence[Any], activation: int) -> Rows:
        """activation(first layer's outputs) * second's. Neither is stored: in a prefill they would overflow L2."""
        weights = [weight_of(module) for module in modules]
        bias = as_floats(side_by_side(*joined_bias(modules).chunk(2)))
        matrix = self._repacker.pack(side_by_side(*weights), self.format)
        target = self.buffer("gated", len(weights[0]))
        self._multiply(source, weights, matrix, bias, target, gate=activation)
        return target if self.format == INT8 else _Encoded(*target)

    def _multiply(
        self,
        source: Rows,
        weights: list[torch.Tensor],
        matrix: Matrix,
        bias: Floats,
        target: Rows,
        *,
        accumulate: bool = False,
        gate: int = UNGATED,
    ) -> None:
        """Uses up the `weights` that `matrix` was packed from."""
        for weight in weights:
            discard(weight)
        source = self._encoded(source, weights[0].shape[1])
        parts = min(matrix.panels, self.threads * -(-len(matrix.words) // (TASK_WORDS * self.threads)))
        self.emit(Matmul(source, target, matrix, bias, accumulate, gate, parts, self.threads))

    def _encoded(self, rows: Rows, width: int) -> Rows:
        """As the format's tile takes them."""
        if isinstance(rows, _Encoded):
            return rows
        if self.format == INT8:
            if width % HADAMARD_BLOCK:
                self.emit(Encode(rows, rows := self.buffer("padded", width), width, FLOAT32))
            self.emit(hadamard_of(rows, rows := self.buffer("encoded", width), width))
            self.emit(Quantize(rows, padded(width)))
        elif (self.format == BFLOAT16 and HAS_BFLOAT16_DOT) or width % (STEP_LINES * self.format):
            self.emit(Encode(rows, rows := self.buffer("encoded", width), width, self.format))
        return rows

    def embed(self, table: torch.Tensor, target: Rows) -> None:
        width = table.shape[1]
        rows = self.buffer("rotated embeddings", width) if self.format == INT8 else target
        self.emit(Embed(self.matrix(table), rows, by_position=False))
        if self.format == INT8:
            self.emit(hadamard_of(rows, target, width))

    def select(self, rows: Rows, width: int, name: str) -> Rows:
        """From here on, only the rows whose logits are wanted are computed."""
        self.over = OUTPUTS
        self.emit(Select(rows, self.buffer(name, width), width))
        return self.buffer(name, width)

    def normalization(self, norm: Any, source: Rows, target: Rows, width: int, heads: int = 1) -> Normalize:
        weight = getattr(norm, "weight", None)
        bias = getattr(norm, "bias", None)
        return Normalize(
            source,
            target,
            heads,
            width,
            weight=np.ones(width, np.float32) if weight is None else as_floats(weight.float() + self._norm_offset),
            bias=np.zeros(width, np.float32) if bias is None else as_floats(bias),
            epsilon=epsilon_of(norm),
            centered=isinstance(norm, nn.LayerNorm),
            accumulate=False,
        )

    def normalize(self, norm: Any, source: Rows, target: Rows, width: int, heads: int = 1) -> Rows:
        self.emit(self.normalization(norm, source, target, width, heads))
        return target

    def apply(self, function: int, rows: Rows, width: int, parameter: float = 0, times: Rows | None = None) -> Rows:
        self.emit(Activate(rows, width, function, parameter, times is not None, times or rows))
        return rows
