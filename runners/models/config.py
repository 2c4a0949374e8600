"""ModelConfig: a model's maths, frozen. Weights appear by name, and a WeightSource has their values."""

from dataclasses import dataclass, replace
from typing import Literal

from kobento.runners.base import UnsuitableRunner
from kobento.runners.weights.source import Weight

Activation = Literal["silu", "gelu_tanh", "gelu_erf", "relu"]


@dataclass(frozen=True)
class Linear:
    """(x @ weight.T + bias) * scale"""

    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None
    scale: float = 1

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def rows(self, *runs: range) -> "Linear":
        """Only these outputs, for a checkpoint that stores several projections as one."""
        return replace(self, weight=self.weight.rows(runs), bias=self.bias and self.bias.rows(runs))

    def split(self, *sizes: int) -> list["Linear"]:
        return [self.rows(range(sum(sizes[:index]), sum(sizes[: index + 1]))) for index in range(len(sizes))]


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm if it is centered, over each run of `size` values."""

    size: int
    epsilon: float
    weight: Weight | None
    bias: Weight | None = None
    centered: bool = False
    offset: float = 0  # it scales by its weight plus this


@dataclass(frozen=True)
class Rope:
    """Value i of a head turns with value i + pairs, by position * frequencies[i]. Values after those stay."""

    frequencies: tuple[float, ...]
    scale: float = 1  # of the turned values
    # LongRoPE: a sequence of more than `boundary` tokens takes other frequencies, at all its positions.
    boundary: int | None = None
    long_frequencies: tuple[float, ...] = ()

    @property
    def pairs(self) -> int:
        return len(self.frequencies)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    qkv: tuple[Linear, ...]  # the queries alone, if it shares another layer's keys and values
    output: Linear
    scale: float  # of the scores
    rope: Rope | None
    window: int | None = None  # a token sees this many positions, its own included
    soft_cap: float | None = None
    norms: tuple[Norm, ...] = ()  # for the first few of `qkv`, before RoPE
    kv_layer: int | None = None  # the earlier layer whose keys and values it shares


@dataclass(frozen=True)
class MLP:
    """output(activation(up(x))), or with a gate, output(activation(gate(x)) * up(x))"""

    gate: Linear | None
    up: Linear
    output: Linear
    activation: Activation


@dataclass(frozen=True)
class Norms:
    """Those on a branch's input, and on its output before that is added to the residual stream."""

    before: Norm | None = None
    after: Norm | None = None


@dataclass(frozen=True)
class PerLayerGate:
    """Gemma 4's third branch: norm(output(activation(gate(x)) * the layer's part of the per-layer inputs))"""

    gate: Linear
    output: Linear
    norm: Norm
    activation: Activation


@dataclass(frozen=True)
class Layer:
    mixer: Attention
    mlp: MLP
    mixer_norms: Norms
    mlp_norms: Norms
    # parallel: both branches read the layer's input. post_norm: a branch's first norm goes on the sum instead.
    residual: Literal["sequential", "parallel", "post_norm"] = "sequential"
    per_layer_gate: PerLayerGate | None = None
    scale: float = 1  # of the whole stream, at the layer's end


@dataclass(frozen=True)
class PerLayerInputs:
    """Gemma 4: (table[token] * table_scale + norm(projection(embedding))) * scale, with a part for each layer."""

    table: Weight  # larger than the rest of the model, so it stays on disk
    table_scale: float
    projection: Linear
    norm: Norm
    scale: float


@dataclass(frozen=True)
class Embedding:
    table: Weight  # [token, width]
    scale: float = 1
    projection: Linear | None = None  # to the layers' width
    positions: Weight | None = None  # learned, and added last
    per_layer: PerLayerInputs | None = None


@dataclass(frozen=True)
class Head:
    norm: Norm | None
    output: Linear
    projection: Linear | None = None  # back to the embedding's width
    soft_cap: float | None = None


@dataclass(frozen=True)
class ModelConfig:
    embedding: Embedding
    layers: tuple[Layer, ...]
    head: Head
    context: int  # positions

    def __post_init__(self) -> None:
        """The kernels check no bounds, so what the tensors' shapes don't ensure is checked here."""
        if not self.layers or self.context < 1:
            raise UnsuitableRunner("it has no layers or no context")
        for mixer in (layer.mixer for layer in self.layers):
            owner = mixer if mixer.kv_layer is None else self.layers[mixer.kv_layer].mixer
            if mixer.heads % mixer.kv_heads or (mixer.kv_heads, mixer.head_size) != (owner.kv_heads, owner.head_size):
                raise UnsuitableRunner("its query heads don't fit its KV heads")
            if (mixer.window is not None and mixer.window < 1) or (
                mixer.rope and 2 * mixer.rope.pairs > mixer.head_size
            ):
                raise UnsuitableRunner("its window or its RoPE is out of range")

    @property
    def vocab_size(self) -> int:
        return self.head.output.outputs

    @property
    def kv_layers(self) -> dict[int, Attention]:
        """Those that keep keys and values of their own."""
        return {index: layer.mixer for index, layer in enumerate(self.layers) if layer.mixer.kv_layer is None}

    @property
    def rope_boundary(self) -> int | None:
        """All layers that have one have the same."""
        return next((rope.boundary for layer in self.layers if (rope := layer.mixer.rope) and rope.boundary), None)
