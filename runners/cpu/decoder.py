"""The forward pass of every fused family, written once. Running it emits operations instead of computing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kobento.runners.base import MAX_BATCH_OUTPUTS, RunnerOptions
from kobento.runners.cpu.activations import SCALE, SOFT_CAP
from kobento.runners.cpu.attention import Attend, LayerCache, StoreKV, scratch_words
from kobento.runners.cpu.builder import Builder, columns
from kobento.runners.cpu.families import ACTIVATIONS, FAMILIES, part, qkv_projections, rope_of, weight_of
from kobento.runners.cpu.kv_pool import KVPool
from kobento.runners.cpu.matmul import Embed
from kobento.runners.cpu.repack import FORMATS, as_floats
from kobento.runners.cpu.rowwise import Angles, Rope
from kobento.runners.cpu.tile import BFLOAT16, FLOAT32
from kobento.runners.native.memory import Rows


def embedding_scale(embedding: Any) -> float:
    """The Gemmas scale embeddings by a constant that is rounded to the weights' precision."""
    scale = part(embedding, "embed_scale")
    return 1.0 if scale is None else float(scale.to(embedding.weight.dtype))


class Decoder:
    """Uses up the weights of `hf_model`, a transformers causal model."""

    def __init__(self, hf_model: Any, precision: torch.dtype, context: int, options: RunnerOptions) -> None:
        self._config = hf_model.config
        self._family = FAMILIES[hf_model.config.model_type]
        self._body = part(hf_model, self._family.body)
        self._width = hf_model.config.hidden_size
        self._context = context
        self._activation = ACTIVATIONS[getattr(hf_model.config, self._family.activation)]
        self._build = Builder(options.threads, FORMATS[precision], self._family.norm_offset)
        self._hidden = self._build.buffer("residual stream", self._width)
        self._angles: dict[str, Rows] = {}
        self._latest_cache: dict[str | None, LayerCache] = {}
        self._per_layer_inputs: Rows | None = None
        # Work for Python before each step, given the step's token ids.
        self.prologue: Callable[[list[int]], None] = lambda _: None

        layers = part(self._body, self._family.layers)
        attentions = [part(layer, self._family.attention) for layer in layers]
        shapes = {i: self._kv_shape(a) for i, a in enumerate(attentions) if not part(a, "is_kv_shared_layer")}
        self.kv_pool = KVPool(shapes, FLOAT32 if precision == torch.float32 else BFLOAT16, context, options.kv_bytes)
        self._embed()
        for index, layer in enumerate(layers):
            self._layer(index, layer)
        self.logits = self._head(hf_model.lm_head)
        self.operations = self._build.operations

    def _kv_shape(self, attention: Any) -> tuple[int, int]:
        return self._config.num_attention_heads // (part(attention, "num_key_value_groups") or 1), attention.head_dim

    def _embed(self) -> None:
        build = self._build
        embedding = part(self._body, self._family.embedding)
        widen = part(self._body, "project_in")
        narrow = build.buffer("embeddings", embedding.embedding_dim) if widen else self._hidden
        build.embed(weight_of(embedding), narrow)
        if widen:
            build.project(narrow, [widen], self._hidden)
        if (scale := embedding_scale(embedding)) != 1:
            build.apply(SCALE, self._hidden, self._width, scale)
        if positions := part(self._body, self._family.positions):
            table = weight_of(positions)[part(positions, "offset") or 0 :]
            build.emit(Embed(build.matrix(table, FORMATS[table.dtype]), self._hidden, by_position=True))
        if table := part(self._body, "embed_tokens_per_layer"):
            self._embed_per_layer(table)

    def _embed_per_layer(self, table: Any) -> None:
        """Gemma 4: (the token's row of a huge table + a normalised projection of its embedding) * a constant."""
        body = self._body
        build = self._build
        width = self._config.hidden_size_per_layer_input
        inputs = self._per_layer_inputs = build.buffer("per-layer inputs", table.embedding_dim)
        projected = build.project(self._hidden, [body.per_layer_model_projection], "per-layer projection")
        build.apply(SCALE, projected, table.embedding_dim, body.per_layer_model_projection_scale)
        norm = build.normalization(body.per_layer_projection_norm, projected, inputs, width, len(body.layers))
        build.emit(norm._replace(accumulate=True))
        build.apply(SCALE, inputs, table.embedding_dim, body.per_layer_input_scale)

        # The table is never copied, so only the rows of tokens that occur are read from its file.
        rows = torch.from_numpy(inputs.data).view(-1, inputs.stride)[:, : table.embedding_dim]
        self.prologue = partial(_look_up, weight_of(table), embedding_scale(table), rows)

    def _layer(self, index: int, layer: Any) -> None:
        family = self._family
        self._branch(layer, family.attention_norms, partial(self._attention, index, layer), family.attention_out)
        self._branch(layer, family.mlp_norms, partial(self._mlp, layer), family.mlp_out)
        if self._per_layer_inputs:
            gate = partial(self._per_layer_gate, self._per_layer_inputs, index, layer)
            self._branch(layer, (None, "post_per_layer_input_norm"), gate, "per_layer_projection")
        if (scalar := part(layer, "layer_scalar")) is not None:
            self._build.apply(SCALE, self._hidden, self._width, float(scalar))

    def _branch(self, layer: Any, norms: tuple[str | None, ...], inner: Callable[[Rows], Rows], out: str) -> None:
        """hidden += after(out(inner(before(hidden)))). OPT-350M instead applies `before` to the sum."""
        build = self._build
        width = self._width
        source = self._hidden
        before, after = (part(layer, path) for path in norms)
        norm_last = part(layer, "do_layer_norm_before") is False
        if before and not norm_last:
            source = build.normalize(before, source, build.buffer("normalised", width), width)
        result = inner(source)
        if after:
            output = build.project(result, [part(layer, out)], "branch output")
            build.emit(build.normalization(after, output, self._hidden, width)._replace(accumulate=True))
        else:
            build.project(result, [part(layer, out)], self._hidden, accumulate=True)
        if norm_last:
            build.normalize(before, self._hidden, self._hidden, width)

    def _attention(self, index: int, layer: Any, source: Rows) -> Rows:
        build = self._build
        attention = part(layer, self._family.attention)
        heads = self._config.num_attention_heads
        (kv_heads, size) = self._kv_shape(attention)
        kind = part(attention, "layer_type")
        cache = self.kv_pool.layers.get(index)

        queries = build.project(source, qkv_projections(self._family, layer), "qkv")
        keys, values = columns(queries, heads * size), columns(queries, (heads + kv_heads) * size)
        for name, rows, count in (("q_norm", queries, heads), ("k_norm", keys, kv_heads), ("v_norm", values, kv_heads)):
            if norm := part(attention, name):
                build.normalize(norm, rows, rows, size, count)
        if not self._family.positions:
            build.emit(Rope(queries, heads + (kv_heads if cache else 0), size // 2, self._angles_for(attention)))
        if cache:
            build.emit(StoreKV(keys, values, cache))
            self._latest_cache[kind] = cache
        cache = self._latest_cache[kind]  # a layer without its own shares that of the last layer of its kind

        gqa_group_size = heads // kv_heads
        target = build.buffer("attended", heads * size)
        cap = part(self._config, self._family.attention_cap) or 0
        window = part(self._config, self._family.window) or part(attention, "sliding_window") or self._context
        scratch = build.buffer(
            "scratch", scratch_words(gqa_group_size, cache.padded_size, self._context), build.threads
        )
        build.emit(Attend(queries, target, cache, gqa_group_size, attention.scaling, cap, window, scratch))
        return self._keep_outputs(target, heads * size) if index == self._config.num_hidden_layers - 1 else target

    def _keep_outputs(self, attended: Rows, width: int) -> Rows:
        """After the last attention, no token affects another."""
        self._hidden = self._build.select(self._hidden, self._width, "outputs")
        if self._per_layer_inputs:
            all_layers = self._body.embed_tokens_per_layer.embedding_dim
            self._per_layer_inputs = self._build.select(self._per_layer_inputs, all_layers, "outputs' per-layer inputs")
        return self._build.select(attended, width, "attended outputs")

    def _angles_for(self, attention: Any) -> Rows:
        """A step computes each set of angles once."""
        name, frequencies, scale = rope_of(self._body, attention)
        if name not in self._angles:
            self._angles[name] = self._build.buffer(name, 2 * len(frequencies))
            self._build.emit(Angles(as_floats(frequencies), len(frequencies), scale, self._angles[name]))
        return self._angles[name]

    def _mlp(self, layer: Any, source: Rows) -> Rows:
        projections = [part(layer, path) for path in self._family.mlp_in]
        if len(projections) == 2:
            return self._build.gate(source, projections, self._activation)
        width = len(weight_of(projections[0]))
        return self._build.apply(self._activation, self._build.project(source, projections, "mlp"), width)

    def _per_layer_gate(self, inputs: Rows, index: int, layer: Any, source: Rows) -> Rows:
        width = layer.hidden_size_per_layer_input
        gate = self._build.project(source, [layer.per_layer_input_gate], "per-layer gate")
        return self._build.apply(self._activation, gate, width, times=columns(inputs, index * width))

    def _head(self, head: Any) -> Rows:
        build = self._build
        rows = self._hidden
        width = self._width
        vocabulary = len(head.weight)
        if norm := part(self._body, self._family.final_norm):
            build.normalize(norm, rows, rows, width)
        if narrow := part(self._body, "project_out"):
            rows = build.project(rows, [narrow], "embeddings")
        logits = build.project(rows, [head], build.buffer("logits", vocabulary, MAX_BATCH_OUTPUTS))
        if cap := part(self._config, self._family.logit_cap):
            build.apply(SOFT_CAP, logits, vocabulary, cap)
        return logits


def _look_up(table: torch.Tensor, scale: float, target: torch.Tensor, tokens: list[int]) -> None:
    target[: len(tokens)] = table[tokens].float() * scale
