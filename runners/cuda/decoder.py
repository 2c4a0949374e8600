"""The CUDA back end of models/forward.py, in about nine launches a layer."""

from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn

import numpy as np
import torch
from torch.nn import functional

from kobento.runners.base import UnsuitableRunner
from kobento.runners.cuda.rowwise import DeviceNorm, activate, add_and_normalize, rope_and_store_kv
from kobento.runners.hf.attention import Scoring, Step
from kobento.runners.hf.survey import AttentionCall
from kobento.runners.models.config import MLP, Activation, Attention, Linear, ModelConfig, Norm, Rope
from kobento.runners.models.forward import Index, forward
from kobento.runners.weights.floats import Array, converted, widened
from kobento.runners.weights.source import Weight, WeightSource


def _lacking(*_: object, **__: object) -> NoReturn:
    raise UnsuitableRunner("the fused decoder has no experts or recurrent layers on a GPU")


class FusedDecoder:
    """A TorchModel. Its tensors are made on its first pass, and so before any graph is captured."""

    def __init__(self, config: ModelConfig, source: WeightSource, dtype: str) -> None:
        if not all(isinstance(layer.mixer, Attention) and isinstance(layer.mlp, MLP) for layer in config.layers):
            _lacking()
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.vocab_size = config.vocab_size
        self.rope_boundary = config.rope_boundary
        self.stores = {
            index: AttentionCall(index, mixer.kv_heads, mixer.head_size, mixer.head_size, mixer.window)
            for index, mixer in config.kv_layers.items()
        }
        self._config = config
        self._dtype_name = dtype
        self._source = source
        self._device = "cpu"
        self._tensors: dict[Hashable, torch.Tensor] = {}

    def to(self, device: str) -> None:
        self._device = device
        self._tensors = {key: tensor.to(device) for key, tensor in self._tensors.items()}

    def __call__(self, step: Step) -> torch.Tensor:
        return forward(self._config, _Backend(self, step)).settled().float()

    def constant(self, key: Hashable, make: Callable[[], Array], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if key not in self._tensors:
            tensor = torch.from_numpy(np.require(make(), requirements=["C", "W"]))
            tensor = tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor
            self._tensors[key] = tensor.to(self._device, dtype)
        return self._tensors[key]

    def matrix(self, *weights: Weight) -> torch.Tensor:
        arrays = (converted(self._source[weight], self._dtype_name) for weight in weights)
        return self.constant(weights, lambda: np.concatenate(list(arrays)), self.dtype)

    def vector(self, weight: Weight | None, size: int, fill: float = 0) -> Array:
        return np.full(size, fill, np.float32) if weight is None else widened(self._source[weight])


class _Sum:
    """Rows, and perhaps a branch's output that is `pending` until the next norm's kernel adds it in.

    The residual stream is float32.
    """

    def __init__(self, values: torch.Tensor, pending: torch.Tensor | None = None) -> None:
        self.values = values
        self.pending = pending

    def settled(self) -> torch.Tensor:
        if self.pending is not None:
            self.values += self.pending
            self.pending = None
        return self.values

    def plus(self, addend: torch.Tensor) -> "_Sum":
        return _Sum(self.settled().float(), addend)


class _Backend:
    convolve = apply_delta_rule = mix_experts = add_weighted = _lacking

    def __init__(self, decoder: FusedDecoder, step: Step) -> None:
        self._decoder = decoder
        self._step = step
        self._batch = step.batch
        self._angles: dict[Rope, torch.Tensor] = {}

    def embed(self, table: Weight) -> _Sum:
        return _Sum(self._decoder.matrix(table)[self._batch.tokens].float())

    def look_up(self, table: Weight) -> _Sum:
        return self.embed(table)

    def add_rows(self, x: _Sum, table: Weight, by: Index) -> _Sum:
        return x.plus(self._decoder.matrix(table)[getattr(self._batch, by)])

    def scale(self, x: _Sum, factor: float) -> _Sum:
        return _Sum(x.settled() * factor)

    def soft_cap(self, x: _Sum, cap: float) -> _Sum:
        return _Sum(torch.tanh(x.settled().float() / cap) * cap)

    def normalize(self, x: _Sum, norm: Norm, add_to: _Sum | None = None) -> _Sum:
        output = add_and_normalize(x.values, x.pending, self._norm(norm), self._decoder.dtype)
        x.pending = None
        return add_to.plus(output) if add_to else _Sum(output)

    def project(self, x: _Sum, linears: Sequence[Linear], add_to: _Sum | None = None) -> _Sum:
        decoder = self._decoder
        bias = None
        if any(linear.bias for linear in linears):
            vectors = (decoder.vector(linear.bias, linear.outputs) for linear in linears)
            bias = decoder.constant(tuple(linears), lambda: np.concatenate(list(vectors)), decoder.dtype)
        matrix = decoder.matrix(*(linear.weight for linear in linears))
        output = functional.linear(x.settled().to(decoder.dtype), matrix, bias)
        (scale,) = {linear.scale for linear in linears}
        output = output if scale == 1 else output * scale
        return add_to.plus(output) if add_to else _Sum(output)

    def expand(self, x: _Sum, mlp: MLP) -> _Sum:
        return _Sum(activate(mlp.activation, *self.project(x, mlp.inputs).values.chunk(len(mlp.inputs), dim=1)))

    def activate(self, x: _Sum, activation: Activation, times: _Sum | None = None, start: int = 0) -> _Sum:
        return _Sum(activate(activation, x.settled(), times.settled()[:, start:] if times else None))

    def rope_and_store_kv(self, qkv: _Sum, attention: Attention, layer: int) -> _Sum:
        """The kernel applies an RMSNorm of each head itself. Any other norm is a launch of its own."""
        norms = attention.norms
        if any(norm.size != attention.head_size or norm.centered or norm.epsilon != norms[0].epsilon for norm in norms):
            parts = qkv.values.split([linear.outputs for linear in attention.qkv], dim=1)
            for part, norm in zip(parts, norms, strict=False):
                part.copy_(self.normalize(_Sum(part.contiguous()), norm).values)
            norms = ()
        pages = self._step.pages[layer if attention.kv_layer is None else attention.kv_layer]
        angles = self._angles_of(attention.rope) if attention.rope else None
        head_norms = self._norm(*norms) if norms else None
        return _Sum(rope_and_store_kv(qkv.values, attention.heads, pages, self._step.slots, angles, head_norms))

    def attend(self, queries: _Sum, attention: Attention, kv_layer: int) -> _Sum:
        scoring = Scoring(attention.scale, attention.window, attention.soft_cap, None)
        return _Sum(self._step.kernel(queries.values, self._step.pages[kv_layer], self._batch, scoring).flatten(1))

    def keep_outputs(self, x: _Sum) -> _Sum:
        return _Sum(x.settled()[self._batch.output_rows])

    def _norm(self, *norms: Norm) -> DeviceNorm:
        """With a row of weights for each."""
        decoder = self._decoder
        first = norms[0]
        weights = decoder.constant(
            norms, lambda: np.stack([decoder.vector(n.weight, n.size, 1) + n.offset for n in norms])
        )
        bias = decoder.constant(("bias", first), lambda: decoder.vector(first.bias, first.size))
        return DeviceNorm(weights, bias, first.epsilon, first.centered)

    def _angles_of(self, rope: Rope) -> torch.Tensor:
        if rope not in self._angles:
            both = [rope.frequencies, rope.long_frequencies or rope.frequencies]
            frequencies = self._decoder.constant(rope, lambda: np.array(both, np.float32))
            turns = self._batch.positions[:, None] * frequencies[self._batch.long]
            self._angles[rope] = torch.cat([turns.cos(), turns.sin()], dim=1) * rope.scale
        return self._angles[rope]
