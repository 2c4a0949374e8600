"""The CUDA back end of models/forward.py. Decoding one sequence of a Llama takes seven launches a layer."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from torch.nn import functional

from kobento.runners.base import UnsuitableRunner
from kobento.runners.cuda import cards, lora, products, rowwise
from kobento.runners.cuda.products import DeviceLinear
from kobento.runners.cuda.rowwise import DeviceNorm, DeviceRope
from kobento.runners.hf.attention import Pages, Scoring, Step
from kobento.runners.hf.probe import AttentionCall
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.models.config import MLP, Activation, Attention, Linear, ModelConfig, Norm, QueryGrowth, Rope
from kobento.runners.models.forward import Given, Index, forward
from kobento.runners.weights.floats import Array, converted, rounded, widened
from kobento.runners.weights.source import Weight

# The names of the rows that a step may take from the host.
PER_LAYER = "per-layer embeddings"
# Only a step with adapters has these. A token's embedding is multiplied by its row's last value, and the other values
# are added to it.
AMENDMENTS = "amendments"
TILES = "tiles"  # only in a step with pictures; a row whose last value is 1 replaces its token's embedding


def _refuse_layer(*_: object, **__: object) -> NoReturn:
    raise UnsuitableRunner("the fused decoder has no experts or recurrent layers on a GPU")


def _refuse_summary(*_: object) -> NoReturn:
    raise UnsuitableRunner("on a GPU, the fused decoder scores an encoder's text only by its first token")


class FusedDecoder:
    """The TorchModel that runs a ModelConfig on Kobento's own kernels.

    Its tensors are made on its first pass, and so before any graph is captured.
    """

    def __init__(self, config: ModelConfig, plan: LoadPlan, dtype: str) -> None:
        assert plan.description
        if not all(isinstance(layer.mixer, Attention) and isinstance(layer.mlp, MLP) for layer in config.layers):
            _refuse_layer()
        if any(mixer.bias or (mixer.bidirectional and mixer.window) for mixer in config.attentions.values()):
            raise UnsuitableRunner(
                "on a GPU, the fused decoder has no relative bias and no window that looks both ways"
            )
        if config.embedding.takes_tiles and any(mixer.rope and mixer.rope.axes for mixer in config.attentions.values()):
            raise UnsuitableRunner("on a GPU, the fused decoder has no RoPE with several axes")
        self.config = config
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.vocab_size = config.vocab_size
        self.rope_boundary = config.rope_boundary
        self.stores = {
            index: AttentionCall(index, mixer.kv_heads, mixer.head_size, mixer.head_size, mixer.window)
            for index, mixer in config.kv_layers.items()
            if index == 0 or not config.is_encoder  # an encoder's layers all reuse the pages of the first
        }
        self.slots: dict[tuple[Linear, ...], int] = {}  # the products, numbered for an adapter's table
        self._dtype_name = dtype
        self._source = plan.description.weights
        per_layer = config.embedding.per_layer
        self._per_layer: tuple[Weight, Array] | None = None  # the table, and its stored rows
        if per_layer:
            self._per_layer = per_layer.table, plan.cache.own_copy(self._source, per_layer.table)
        self._device = "cpu"
        self._tensors: dict[Hashable, torch.Tensor] = {}

    def to(self, device: str) -> None:
        self._device = device
        self._tensors = {key: tensor.to(device) for key, tensor in self._tensors.items()}

    def rows_from_host(self, tokens: list[int]) -> dict[str, Array]:
        """Returns the tokens' rows of any per-layer table.

        Gemma 4's is half of the model, so it stays mapped in the host's memory.
        """
        if not self._per_layer:
            return {}
        table, stored = self._per_layer
        return {PER_LAYER: rounded(self._source.decoded(table, stored[tokens]), self._dtype_name)}

    def __call__(self, step: Step) -> torch.Tensor:
        """Runs one step, and returns the head's outputs.

        With adapters, each row ends with the head's inputs, which are needed for the rows of the head that an adapter
        has saved.
        """
        backend = _Backend(self, step)
        outputs = backend.settled(forward(self.config, backend))
        return outputs if backend.last_inputs is None else torch.cat([outputs, backend.last_inputs], dim=1)

    def constant(self, key: Hashable, make: Callable[[], Array], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the tensor that is kept on the device under `key`. Only the first call makes it."""
        if key not in self._tensors:
            tensor = torch.from_numpy(np.require(make(), requirements=["C", "W"]))
            if tensor.dtype == torch.uint16:  # numpy has no bfloat16
                tensor = tensor.view(torch.bfloat16)
            self._tensors[key] = tensor.to(self._device, dtype)
        return self._tensors[key]

    def matrix(self, *weights: Weight) -> torch.Tensor:
        """Returns the weights' rows, one after another, as one matrix on the device."""

        def read() -> Array:
            return np.concatenate([converted(self._source[weight], self._dtype_name) for weight in weights])

        return self.constant(weights, read, self.dtype)

    def vector(self, weight: Weight | None, size: int, fill: float = 0) -> Array:
        """Returns a weight in float32 on the host, or `size` copies of `fill` if there is none."""
        return np.full(size, fill, np.float32) if weight is None else widened(self._source[weight])

    def linear(self, *linears: Linear) -> DeviceLinear:
        """Returns projections of the same input joined into one product, and gives that product a slot."""

        def read_biases() -> Array:
            return np.concatenate([self.vector(linear.bias, linear.outputs) for linear in linears])

        self.slots.setdefault(linears, len(self.slots))
        bias = None
        if any(linear.bias for linear in linears):
            bias = self.constant(linears, read_biases, self.dtype)
        (scale,) = {linear.scale for linear in linears}
        return DeviceLinear(self.matrix(*(linear.weight for linear in linears)), bias, float(scale))

    def norm(self, *norms: Norm) -> DeviceNorm:
        """Returns the norms as one DeviceNorm, with a row of weights for each, and the first one's other settings."""

        def read_weights() -> Array:
            return np.stack([self.vector(norm.weight, norm.size, fill=1) + norm.offset for norm in norms])

        first = norms[0]
        weights = self.constant(norms, read_weights)
        bias = self.constant(("bias", first), lambda: self.vector(first.bias, first.size))
        return DeviceNorm(weights, bias, float(first.epsilon), first.centred)

    def rope(self, rope: Rope) -> DeviceRope:
        both = [rope.frequencies, rope.long_frequencies or rope.frequencies]
        return DeviceRope(self.constant(rope, lambda: np.array(both, np.float32)), float(rope.scale))


@dataclass
class _Rows:
    """A matrix whose value is norm(values + addend).

    Either of those two operations is left for the next kernel to do on its way. No tensor is ever changed.
    """

    values: torch.Tensor
    addend: torch.Tensor | None = None
    norm: DeviceNorm | None = None


class _Backend:
    """The operations of models/forward.py for one step, each launched at once. The residual stream is float32."""

    convolve = apply_delta_rule = mix_experts = add_weighted = _refuse_layer
    summarise = _refuse_summary

    def __init__(self, decoder: FusedDecoder, step: Step) -> None:
        self.last_inputs: torch.Tensor | None = None  # the latest product's inputs, in a step with adapters
        self._decoder = decoder
        self._step = step
        self._batch = step.batch
        self._adapters = step.batch.adapters if AMENDMENTS in step.batch.from_host else None

    def settled(self, x: _Rows) -> torch.Tensor:
        """Does any norm or sum that `x` has left pending, and returns its tensor."""
        if x.norm:
            _, x.values = rowwise.normalise(x.values, None, x.norm, None, self._decoder.dtype)
            x.norm = None
        elif x.addend is not None:
            x.values = x.values.float() + x.addend
            x.addend = None
        return x.values

    def embed(self, table: Weight) -> _Rows:
        rows = self._decoder.matrix(table)[self._batch.tokens].float()
        if (amendments := self._batch.from_host.get(AMENDMENTS)) is not None:
            rows = rows * amendments[:, -1:] + amendments[:, :-1]
        return _Rows(rows)

    def look_up(self, table: Weight) -> _Rows:
        return _Rows(self._batch.from_host[PER_LAYER])

    def given(self, name: Given, width: int) -> NoReturn:
        raise UnsuitableRunner("a tower runs on the CPU")

    def put_tiles(self, x: _Rows) -> _Rows:
        tiles = self._batch.from_host.get(TILES)
        return x if tiles is None else _Rows(torch.where(tiles[:, -1:] > 0, tiles[:, :-1], self.settled(x)))

    def add_rows(self, x: _Rows, table: Weight, by: Index) -> _Rows:
        return _Rows(self.settled(x), self._decoder.matrix(table)[getattr(self._batch, by)])

    def scale(self, x: _Rows, factor: float) -> _Rows:
        return _Rows(self.settled(x) * factor)

    def soft_cap(self, x: _Rows, cap: float) -> _Rows:
        return _Rows((self.settled(x).float() / cap).tanh_().mul_(cap))

    def normalise(self, x: _Rows, norm: Norm, add_to: _Rows | None = None) -> _Rows:
        values = self.settled(x) if x.norm else x.values
        if x.addend is None and not add_to and norm.size == values.shape[1]:
            return _Rows(values, norm=self._decoder.norm(norm))
        residual = self.settled(add_to) if add_to else None
        x.values, output = rowwise.normalise(values, x.addend, self._decoder.norm(norm), residual, self._decoder.dtype)
        x.addend = None
        return _Rows(output)

    def project(self, x: _Rows, linears: Sequence[Linear], add_to: _Rows | None = None) -> _Rows:
        linear = self._decoder.linear(*linears)
        residual = self.settled(add_to) if add_to else None
        if self._has_few_rows(x):
            return _Rows(products.multiply(x.values, x.norm, linear, residual=residual))
        inputs = self.settled(x).to(self._decoder.dtype)
        output = functional.linear(inputs, linear.matrix, linear.bias)
        if self._adapters is not None:
            processors = cards.card_of(inputs.device).processors
            lora.adapt(output, inputs, self._adapters, self._decoder.slots[tuple(linears)], processors)
            self.last_inputs = inputs
        if linear.scale != 1:
            output = output * linear.scale
        return _Rows(output) if residual is None else _Rows(residual, output)

    def expand(self, x: _Rows, mlp: MLP) -> _Rows:
        if self._has_few_rows(x):
            linear = self._decoder.linear(*mlp.inputs)
            return _Rows(products.multiply(x.values, x.norm, linear, activation=mlp.activation, gated=bool(mlp.gate)))
        halves = self.project(x, mlp.inputs).values.chunk(len(mlp.inputs), dim=1)
        return _Rows(rowwise.activate(mlp.activation, *halves))

    def activate(self, x: _Rows, activation: Activation, times: _Rows | None = None, start: int = 0) -> _Rows:
        values = self.settled(x)
        factors = self.settled(times)[:, start:] if times else None
        return _Rows(rowwise.activate(activation, values, factors))

    def rope_and_store_kv(self, qkv: _Rows, attention: Attention, layer: int) -> _Rows:
        """Normalises and rotates the heads, stores the keys and values, and returns the queries.

        The kernel applies an RMSNorm of each head itself. Any other norm is a launch of its own.
        """
        norms = attention.norms
        values = qkv.values
        if any(norm.size != attention.head_size or norm.centred or norm.epsilon != norms[0].epsilon for norm in norms):
            parts = values.split([linear.outputs for linear in attention.qkv], dim=1)
            normalised = [
                self.settled(self.normalise(_Rows(part.contiguous()), norm))
                for part, norm in zip(parts, norms, strict=False)
            ]
            values = torch.cat([*normalised, *parts[len(norms) :]], dim=1)
            norms = ()
        pages = self._pages(layer if attention.kv_layer is None else attention.kv_layer)
        rope = self._decoder.rope(attention.rope) if attention.rope else None
        head_norms = self._decoder.norm(*norms) if norms else None
        return _Rows(rowwise.rope_and_store_kv(values, attention.heads, pages, self._batch, rope, head_norms))

    def lengthen_queries(self, queries: _Rows, attention: Attention, growth: QueryGrowth) -> _Rows:
        factors = 1 + growth.rate * torch.log1p((self._batch.positions // growth.period).float())
        return _Rows((queries.values * factors[:, None, None]).to(queries.values.dtype))

    def await_keys(self, stream: _Rows, queries: _Rows, attention: Attention) -> None:
        """Does nothing, since a step on a GPU has all of an encoder's text."""

    def weigh_heads(self, x: _Rows, shares: _Rows) -> _Rows:
        factors = self.settled(shares)[:, :, None]
        return _Rows((self.settled(x).unflatten(1, (factors.shape[1], -1)) * factors).flatten(1))

    def attend(self, queries: _Rows, attention: Attention, kv_layer: int) -> _Rows:
        scoring = Scoring(
            attention.scale, attention.window, attention.soft_cap, sinks=None, causal=not attention.bidirectional
        )
        return _Rows(self._step.kernel(queries.values, self._pages(kv_layer), self._batch, scoring).flatten(1))

    def keep_outputs(self, x: _Rows) -> _Rows:
        if self._batch.shape.group_size == 1:  # every row is an output
            return x
        if self._adapters is not None:
            self._adapters = self._batch.adapters[self._batch.output_rows]
        return _Rows(self.settled(x)[self._batch.output_rows])

    def _pages(self, layer: int) -> Pages:
        return self._step.pages[0 if self._decoder.config.is_encoder else layer]

    def _has_few_rows(self, x: _Rows) -> bool:
        """Whether the kernel of products.py can take `x`. That adds no pending sum, and applies no adapter."""
        rows, width = x.values.shape
        return 0 < rows <= products.FEW_ROWS and width <= products.TILE and x.addend is None and self._adapters is None
