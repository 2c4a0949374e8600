"""The order of a model's operations, written once. A back end supplies the operations.

The CUDA back end computes as it goes. The CPU's only writes each operation down, to run the list at every step.
"""

from collections.abc import Sequence
from typing import Generic, Literal, Protocol, TypeVar

from kobento.runners.models.config import (
    MLP,
    Activation,
    Attention,
    Convolution,
    Experts,
    GatedDelta,
    Head,
    Layer,
    Linear,
    Mixer,
    ModelConfig,
    Norm,
    Norms,
    Pooler,
    QueryGrowth,
    ShortConvolution,
    Summary,
)
from kobento.runners.weights.source import Weight

X = TypeVar("X")  # a back end's matrix, with a row for each token
Index = Literal["positions", "types", "ordinals"]  # a column of the Batch
Given = Literal["patches", "positions"]


class Backend(Protocol[X]):
    """A back end supplies the operations of a forward pass.

    An operation that is given `add_to` uses that up, and returns its sum with the result. One that works "in place"
    uses up `x` too.
    """

    def embed(self, table: Weight) -> X:
        """Returns each token's row of the table."""

    def look_up(self, table: Weight) -> X:
        """Returns each token's row as `embed` does, from a table that is too large to copy."""

    def given(self, name: Given, width: int) -> X:
        """Returns rows that the runner supplies for each step."""

    def put_tiles(self, x: X) -> X:
        """Replaces the row of each token that belongs to a picture's tile, in place."""

    def add_rows(self, x: X, table: Weight, by: Index) -> X:
        """Adds each token's row of a learned table, in place."""

    def scale(self, x: X, factor: float) -> X:
        """Multiplies by the factor, in place."""

    def soft_cap(self, x: X, cap: float) -> X:
        """Computes cap * tanh(x / cap), in place."""

    def normalise(self, x: X, norm: Norm, add_to: X | None = None) -> X: ...

    def project(self, x: X, linears: Sequence[Linear], add_to: X | None = None) -> X:
        """Returns the outputs of the projections side by side. They must all have the same scale."""

    def expand(self, x: X, mlp: MLP) -> X:
        """Applies all of the MLP but its output projection."""

    def activate(self, x: X, activation: Activation, times: X | None = None, start: int = 0) -> X:
        """Computes activation(x), multiplied by the columns of any `times` from `start` on, in place."""

    def rope_and_store_kv(self, qkv: X, attention: Attention, layer: int) -> X:
        """Applies the attention's norms and RoPE in place, stores any keys and values, and returns the queries."""

    def lengthen_queries(self, queries: X, attention: Attention, growth: QueryGrowth) -> X:
        """Multiplies each token's queries by the factor of its position, in place."""

    def await_keys(self, stream: X, queries: X, attention: Attention) -> None:
        """Marks the place where a token needs the keys of all the others. Nothing else from before is read after it."""

    def attend(self, queries: X, attention: Attention, kv_layer: int) -> X: ...

    def weigh_heads(self, x: X, shares: X) -> X:
        """Multiplies each head by its share, in place. `shares` has a column for each head."""

    def convolve(self, x: X, convolution: Convolution) -> X:
        """Applies the convolution, which reads and updates each sequence's state."""

    def apply_delta_rule(self, qkv: X, decays_and_strengths: X, delta: GatedDelta) -> X:
        """Applies the gated delta rule, which reads and updates each sequence's state."""

    def mix_experts(self, x: X, scores: X, experts: Experts, add_to: X) -> X:
        """Adds the weighted outputs of the experts that the router's `scores` choose, without any shared expert."""

    def add_weighted(self, x: X, shares: X, add_to: X) -> X:
        """Adds each row of `x` times its share. `shares` has one column."""

    def keep_outputs(self, x: X) -> X:
        """Returns only the rows whose logits are wanted."""

    def summarise(self, x: X, summary: Summary) -> X:
        """Returns one row for each sequence."""


def forward(config: ModelConfig, backend: Backend[X]) -> X:
    """Runs the model, and returns its logits as [output, vocabulary], or whatever else its head gives."""
    return _Forward(config, backend).logits()


def logits_of(x: X, output: Linear, soft_cap: float | None, backend: Backend[X]) -> X:
    """Applies a head's output projection, and any soft cap."""
    logits = backend.project(x, [output])
    return backend.soft_cap(logits, soft_cap) if soft_cap else logits


def pooled(x: X, pooler: Pooler, backend: Backend[X]) -> X:
    """Applies the hidden layer of a classifier, or of a tower's connector."""
    x = backend.project(x, [pooler.dense])
    # A soft cap of 1 is tanh.
    x = backend.soft_cap(x, 1) if pooler.activation == "tanh" else backend.activate(x, pooler.activation)
    return backend.normalise(x, pooler.norm) if pooler.norm else x


class _Forward(Generic[X]):
    """This is one pass through a model. `_stream` is the residual stream, to which each branch adds."""

    def __init__(self, config: ModelConfig, backend: Backend[X]) -> None:
        self._config = config
        self._ops = backend
        self._per_layer_inputs: X | None = None

    def logits(self) -> X:
        self._embed()
        for index, layer in enumerate(self._config.layers):
            self._layer(index, layer)
        return self._head(self._config.head)

    def _embed(self) -> None:
        ops = self._ops
        embedding = self._config.embedding
        if patches := embedding.patches:
            pixels = ops.given("patches", patches.weight.shape[1])
            self._stream = ops.project(pixels, [patches], add_to=ops.given("positions", patches.outputs))
            return
        self._stream = self._scaled(ops.embed(embedding.table), embedding.scale)
        if embedding.takes_tiles:
            self._stream = ops.put_tiles(self._stream)
        if embedding.projection:
            self._stream = ops.project(self._stream, [embedding.projection])
        if embedding.types:
            self._stream = ops.add_rows(self._stream, embedding.types, "types")
        if embedding.positions:
            column: Index = "positions" if embedding.padding is None else "ordinals"
            self._stream = ops.add_rows(self._stream, embedding.positions, column)
        self._stream = self._normalised(self._stream, embedding.norm)
        if per_layer := embedding.per_layer:
            rows = ops.scale(ops.look_up(per_layer.table), per_layer.table_scale)
            summed = ops.normalise(ops.project(self._stream, [per_layer.projection]), per_layer.norm, add_to=rows)
            self._per_layer_inputs = ops.scale(summed, per_layer.scale)

    def _layer(self, index: int, layer: Layer) -> None:
        ops = self._ops
        mixed = self._mix(self._branch_input(layer, layer.mixer_norms), layer.mixer, index)
        if index == len(self._config.layers) - 1:  # from here on, no token affects another
            mixed = ops.keep_outputs(mixed)
            self._stream = ops.keep_outputs(self._stream)
            if self._per_layer_inputs is not None:
                self._per_layer_inputs = ops.keep_outputs(self._per_layer_inputs)
        if layer.residual == "parallel":  # the MLP reads the stream before the mixer has added to it
            mlp_input = self._branch_input(layer, layer.mlp_norms)
            self._end_branch(layer, mixed, layer.mixer.output, layer.mixer_norms)
        else:
            self._end_branch(layer, mixed, layer.mixer.output, layer.mixer_norms)
            mlp_input = self._branch_input(layer, layer.mlp_norms)
        if isinstance(layer.mlp, Experts):
            self._add_experts(mlp_input, layer.mlp)
        else:
            self._end_branch(layer, ops.expand(mlp_input, layer.mlp), layer.mlp.output, layer.mlp_norms)
        if branch := layer.per_layer_gate:
            gate = ops.project(self._stream, [branch.gate])
            first_column = index * branch.gate.outputs
            gated = ops.activate(gate, branch.activation, times=self._per_layer_inputs, start=first_column)
            self._end_branch(layer, gated, branch.output, Norms(after=branch.norm))
        self._stream = self._scaled(self._stream, layer.scale)

    def _branch_input(self, layer: Layer, norms: Norms) -> X:
        """Returns a branch's input: the residual stream, after the branch's first norm unless that goes on the sum."""
        return self._normalised(self._stream, None if layer.residual == "post_norm" else norms.before)

    def _mix(self, x: X, mixer: Mixer, index: int) -> X:
        """Applies all of the mixer but its output projection."""
        if isinstance(mixer, ShortConvolution):
            return self._short_convolution(x, mixer)
        if isinstance(mixer, GatedDelta):
            return self._gated_delta(x, mixer)
        return self._attention(x, mixer, index)

    def _attention(self, x: X, attention: Attention, index: int) -> X:
        ops = self._ops
        queries = ops.rope_and_store_kv(ops.project(x, attention.qkv), attention, index)
        if attention.growth:
            queries = ops.lengthen_queries(queries, attention, attention.growth)
        if attention.bidirectional:
            ops.await_keys(self._stream, queries, attention)
        kv_layer = index if attention.kv_layer is None else attention.kv_layer
        attended = ops.attend(queries, attention, kv_layer)
        if not attention.gate:
            return attended
        if attention.gate.outputs == attention.heads:
            return ops.weigh_heads(attended, ops.activate(ops.project(x, [attention.gate]), "sigmoid"))
        return self._gated(attended, x, attention.gate, "sigmoid")

    def _short_convolution(self, x: X, mixer: ShortConvolution) -> X:
        inputs = self._gated(self._ops.project(x, [mixer.input]), x, mixer.input_gate, "identity")
        return self._gated(self._ops.convolve(inputs, mixer.convolution), x, mixer.output_gate, "identity")

    def _gated_delta(self, x: X, delta: GatedDelta) -> X:
        ops = self._ops
        qkv = ops.activate(ops.convolve(ops.project(x, [delta.qkv]), delta.convolution), delta.activation)
        recalled = ops.apply_delta_rule(qkv, ops.project(x, [delta.decay, delta.strength]), delta)
        return self._gated(ops.normalise(recalled, delta.norm), x, delta.gate, "silu")

    def _gated(self, values: X, x: X, gate: Linear, activation: Activation) -> X:
        """Returns values * activation(gate(x))."""
        return self._ops.activate(self._ops.project(x, [gate]), activation, times=values)

    def _add_experts(self, x: X, experts: Experts) -> None:
        ops = self._ops
        self._stream = ops.mix_experts(x, ops.project(x, [experts.router]), experts, add_to=self._stream)
        if shared := experts.shared:
            output = ops.project(ops.expand(x, shared.mlp), [shared.mlp.output])
            shares = ops.activate(ops.project(x, [shared.gate]), "sigmoid")
            self._stream = ops.add_weighted(output, shares, add_to=self._stream)

    def _end_branch(self, layer: Layer, x: X, output: Linear, norms: Norms) -> None:
        """Ends a branch: applies its output projection and any norm, and adds the result to the residual stream."""
        if norms.after:
            self._stream = self._ops.normalise(self._ops.project(x, [output]), norms.after, add_to=self._stream)
        else:
            self._stream = self._ops.project(x, [output], add_to=self._stream)
        if layer.residual == "post_norm":
            self._stream = self._normalised(self._stream, norms.before)

    def _head(self, head: Head) -> X:
        x = self._normalised(self._stream, head.norm)
        if head.projection:
            x = self._ops.project(x, [head.projection])
        if head.summary:
            x = self._ops.summarise(x, head.summary)
        if head.pooler:
            x = pooled(x, head.pooler, self._ops)
        return logits_of(x, head.output, head.soft_cap, self._ops) if head.output else x

    def _normalised(self, x: X, norm: Norm | None) -> X:
        return self._ops.normalise(x, norm) if norm else x

    def _scaled(self, x: X, factor: float) -> X:
        return x if factor == 1 else self._ops.scale(x, factor)
