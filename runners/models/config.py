"""A ModelConfig is a model's maths as frozen data. Weights appear by name, and a WeightSource has their values."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kobento.runners.base import UnsuitableRunner
from kobento.runners.weights.source import Weight

Activation = Literal["silu", "gelu_tanh", "gelu_erf", "relu", "sigmoid", "identity"]


class Bounds(NamedTuple):
    lowest: float
    highest: float


@dataclass(frozen=True)
class Linear:
    """A linear projection computes (x @ weight.T + bias) * scale."""

    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None
    scale: float = 1
    sensitive: bool = False  # it is small, and a slight error in it has a large effect, so it is never quantised
    input_bounds: Bounds | None = None  # to which x is clamped; only a tower's projections have any
    output_bounds: Bounds | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def rows(self, *runs: range) -> "Linear":
        """Returns a projection with only these outputs, for a checkpoint that stores several projections as one."""
        return replace(self, weight=self.weight.rows(runs), bias=self.bias and self.bias.rows(runs))

    def split(self, *sizes: int) -> list["Linear"]:
        """Returns the projections of these sizes that lie one after another in this one."""
        projections = []
        start = 0
        for size in sizes:
            projections.append(self.rows(range(start, start + size)))
            start += size
        return projections


@dataclass(frozen=True)
class Norm:
    """A norm is RMSNorm, or LayerNorm if it is `centred`. It applies to each run of `size` values."""

    size: int
    epsilon: float
    weight: Weight | None
    bias: Weight | None = None
    centred: bool = False
    offset: float = 0  # it scales by its weight plus this


@dataclass(frozen=True)
class Rope:
    """RoPE rotates value i of a head with value i + pairs, by position * frequencies[i].

    The values after those pairs stay as they are.
    """

    frequencies: tuple[float, ...]
    scale: float = 1  # multiplies the rotated values
    # LongRoPE: a sequence of more than `boundary` tokens takes other frequencies, at all its positions.
    boundary: int | None = None
    long_frequencies: tuple[float, ...] = ()
    axes: tuple[int, ...] = ()  # for each pair, which of a token's three coordinates stands for its position

    @property
    def pairs(self) -> int:
        return len(self.frequencies)


@dataclass(frozen=True)
class RelativeBias:
    """A relative bias adds a learned number to each score, by the head and by how far the key is after the query."""

    table: Weight  # [bucket, head]
    buckets: tuple[int, ...]  # for the distances from -reach to reach; any greater one has that of the nearest end

    @property
    def reach(self) -> int:
        return len(self.buckets) // 2


@dataclass(frozen=True)
class QueryGrowth:
    """This lengthens the queries of a long sequence, by 1 + rate * log(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    qkv: tuple[Linear, ...]  # the queries alone, if it shares another layer's keys and values
    output: Linear
    scale: float  # multiplies the scores
    rope: Rope | None
    window: int | None = None  # a token sees only those that are less than this far from it
    soft_cap: float | None = None
    norms: tuple[Norm, ...] = ()  # one for each of the first few of `qkv`, applied before RoPE
    kv_layer: int | None = None  # the earlier layer whose keys and values it shares
    gate: Linear | None = None  # the attended values are multiplied by its sigmoid, for each value or each head
    bidirectional: bool = False  # a token also sees the tokens after it
    bias: RelativeBias | None = None
    growth: QueryGrowth | None = None


@dataclass(frozen=True)
class Convolution:
    """A convolution takes each channel on its own, over a token and those just before it."""

    weight: Weight  # [channel, 1, tap]; the last tap is the token's own
    bias: Weight | None = None

    @property
    def channels(self) -> int:
        return self.weight.shape[0]

    @property
    def taps(self) -> int:
        return self.weight.shape[2]


@dataclass(frozen=True)
class ShortConvolution:
    """This mixer computes output(output_gate(x) * convolution(input_gate(x) * input(x)))."""

    input_gate: Linear
    output_gate: Linear
    input: Linear
    convolution: Convolution
    output: Linear


@dataclass(frozen=True)
class GatedDelta:
    """This mixer is linear attention by the gated delta rule.

    Each value head has a matrix S of [key_size, value_size], and each token does this to it:

        S *= exp(-exp(log_rates) * softplus(decay(x) + decay_bias))
        S += outer(k, v - k @ S) * sigmoid(strength(x))

    q, k and v are activation(convolution(qkv(x))), with q and k at unit length. The result is
    output(norm(q @ S / sqrt(key_size)) * silu(gate(x))).
    """

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    qkv: Linear
    convolution: Convolution
    activation: Activation
    decay: Linear
    decay_bias: Weight
    log_rates: Weight
    strength: Linear
    norm: Norm
    gate: Linear
    output: Linear


Mixer = Attention | ShortConvolution | GatedDelta


@dataclass(frozen=True)
class MLP:
    """An MLP computes output(activation(up(x))), or with a gate, output(activation(gate(x)) * up(x))."""

    gate: Linear | None
    up: Linear
    output: Linear
    activation: Activation

    @property
    def inputs(self) -> list[Linear]:
        return [self.gate, self.up] if self.gate else [self.up]


@dataclass(frozen=True)
class SharedExpert:
    """A shared expert computes mlp(x) * sigmoid(gate(x)), where the gate has one output."""

    mlp: MLP
    gate: Linear


@dataclass(frozen=True)
class Experts:
    """A mixture of experts gives each token the weighted sum of the outputs of a few experts.

    Those are the ones to which softmax(router(x)) gives the largest shares.
    """

    router: Linear
    experts: tuple[MLP, ...]  # alike but for their weights, with gates and without biases
    chosen: int  # how many experts each token goes through
    renormalised: bool  # the chosen ones' shares are scaled to add up to 1
    shared: SharedExpert | None = None  # every token goes through it too


@dataclass(frozen=True)
class Norms:
    """A branch may have a norm on its input, and one on its output before that is added to the residual stream."""

    before: Norm | None = None
    after: Norm | None = None


@dataclass(frozen=True)
class PerLayerGate:
    """This is the third branch of a Gemma 4 layer.

    It computes norm(output(activation(gate(x)) * the layer's part of the per-layer inputs)).
    """

    gate: Linear
    output: Linear
    norm: Norm
    activation: Activation


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: MLP | Experts
    mixer_norms: Norms
    mlp_norms: Norms
    # parallel: both branches read the layer's input. post_norm: a branch's first norm goes on the sum instead.
    residual: Literal["sequential", "parallel", "post_norm"] = "sequential"
    per_layer_gate: PerLayerGate | None = None
    scale: float = 1  # multiplies the whole residual stream, at the layer's end


@dataclass(frozen=True)
class PerLayerInputs:
    """These are Gemma 4's extra inputs, which have a part for each layer.

    They are (table[token] * table_scale + norm(projection(embedding))) * scale.
    """

    table: Weight  # larger than the rest of the model, so it stays on disk
    table_scale: float
    projection: Linear
    norm: Norm
    scale: float


@dataclass(frozen=True)
class Embedding:
    """The first layer's input is norm(projection(table[token] * scale) + types[type] + positions[position])."""

    table: Weight  # [token, width]
    scale: float = 1
    projection: Linear | None = None  # to the layers' width
    positions: Weight | None = None
    per_layer: PerLayerInputs | None = None
    types: Weight | None = None  # a row for each text of a pair
    norm: Norm | None = None
    padding: int | None = None  # this token has row 0 of `positions`, and the others are counted from 1
    takes_tiles: bool = False  # a picture's rows may take the place of table[token] * scale
    # A tower has this projection instead: its input is patches(pixels) plus a position. `table` is then its weight.
    patches: Linear | None = None


@dataclass(frozen=True)
class Summary:
    """A summary makes one row of all a text's rows: their mean, or the last one whose token is not `padding`."""

    kind: Literal["mean", "last"]
    padding: int | None = None


@dataclass(frozen=True)
class Pooler:
    """A pooler is the hidden layer of a classifier. It computes norm(activation(dense(x)))."""

    dense: Linear
    activation: Activation | Literal["tanh"]
    norm: Norm | None = None


@dataclass(frozen=True)
class Head:
    """The head gives a token's logits or a text's scores. Without an `output`, it gives hidden states to pool."""

    norm: Norm | None
    output: Linear | None
    projection: Linear | None = None  # back to the embedding's width
    soft_cap: float | None = None
    summary: Summary | None = None  # without one, an encoder scores a text by its first token
    pooler: Pooler | None = None


@dataclass(frozen=True)
class ModelConfig:
    embedding: Embedding
    layers: tuple[Layer, ...]
    head: Head
    context: int  # the most positions that a sequence may have

    def __post_init__(self) -> None:
        """Raises UnsuitableRunner if a size is out of range.

        The kernels check no bounds, so what the tensors' shapes don't ensure is checked here.
        """
        if not self.layers or self.context < 1:
            raise UnsuitableRunner("it has no layers or no context")
        for layer in self.layers:
            if isinstance(layer.mlp, Experts) and not 0 < layer.mlp.chosen <= len(layer.mlp.experts):
                raise UnsuitableRunner("the number of experts for each token is out of range")
            if isinstance(layer.mixer, GatedDelta) and layer.mixer.value_heads % layer.mixer.key_heads:
                raise UnsuitableRunner("its value heads don't fit its key heads")
        for mixer in self.attentions.values():
            owner = mixer if mixer.kv_layer is None else self.attentions[mixer.kv_layer]
            if mixer.heads % mixer.kv_heads or (mixer.kv_heads, mixer.head_size) != (owner.kv_heads, owner.head_size):
                raise UnsuitableRunner("its query heads don't fit its KV heads")
            window_is_empty = mixer.window is not None and mixer.window < 1
            if window_is_empty or (mixer.rope and 2 * mixer.rope.pairs > mixer.head_size):
                raise UnsuitableRunner("its window or its RoPE is out of range")
            if mixer.growth and mixer.growth.period < 1:
                raise UnsuitableRunner("the period of its queries' growth is out of range")
        if self.is_encoder and (self.embedding.per_layer or not all(map(_suits_an_encoder, self.layers))):
            raise UnsuitableRunner("it has parts that the fused runner has only for decoders")

    @property
    def is_encoder(self) -> bool:
        """Whether its tokens see the later ones too, so that no token is done before all the others are there."""
        return any(attention.bidirectional for attention in self.attentions.values())

    @property
    def vocab_size(self) -> int:
        return self.embedding.table.shape[0]

    @property
    def attentions(self) -> dict[int, Attention]:
        """Returns the attention of each layer that has one, by the layer's index."""
        return {index: layer.mixer for index, layer in enumerate(self.layers) if isinstance(layer.mixer, Attention)}

    @property
    def kv_layers(self) -> dict[int, Attention]:
        """Returns the attentions that keep keys and values of their own, by their layers' indices."""
        return {index: mixer for index, mixer in self.attentions.items() if mixer.kv_layer is None}

    @property
    def rope_boundary(self) -> int | None:
        """Returns LongRoPE's boundary, or None. All the layers that have one have the same."""
        for attention in self.attentions.values():
            if attention.rope and attention.rope.boundary:
                return attention.rope.boundary
        return None


def _suits_an_encoder(layer: Layer) -> bool:
    """Whether a pass can pause before the layer's attention, and keep only the residual stream and the queries."""
    mixer = layer.mixer
    return isinstance(mixer, Attention) and mixer.bidirectional and mixer.kv_layer is None and not mixer.gate
