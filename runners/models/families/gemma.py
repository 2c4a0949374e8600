"""These are the readers of the Gemmas.

A Gemma scales its embeddings, and up to Gemma 3 a norm scales by one plus its weight.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kobento.runners.base import UnsuitableRunner
from kobento.runners.models.config import MLP, Attention, Layer, ModelConfig, Norm, PerLayerGate, PerLayerInputs
from kobento.runners.models.families import parts
from kobento.runners.models.families.parts import FULL, SLIDING
from kobento.runners.models.reader import Reader
from kobento.runners.models.rope import read_rope

_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "final_logit_softcapping": None,
}


def gemma(r: Reader) -> ModelConfig:
    r.defaults(**_DEFAULTS | {"num_key_value_heads": 16, "hidden_act": "gelu_pytorch_tanh"})
    rope = parts.rope(r)

    def layer(i: int) -> Layer:
        mlp = parts.mlp(r, i)
        if r["hidden_act"] == "gelu":  # the first releases say this, and mean the tanh form
            mlp = replace(mlp, activation="gelu_tanh")
        return parts.layer(r, i, parts.attention(r, i, rope, r["attention_bias"]), mlp, offset=1)

    return _model(r, layer, offset=1, soft_cap=None)


def gemma2(r: Reader) -> ModelConfig:
    r.defaults(**_DEFAULTS | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0})
    rope = parts.rope(r)
    windows = parts.windows(r, lambda i: i % 2 == 0)

    def layer(i: int) -> Layer:
        scale = r["query_pre_attn_scalar"] ** -0.5
        soft_cap = r["attn_logit_softcapping"]
        attention = parts.attention(r, i, rope, r["attention_bias"], window=windows[i], scale=scale, soft_cap=soft_cap)
        return _layer(r, i, attention, parts.mlp(r, i, activation="hidden_activation"), offset=1)

    return _model(r, layer, offset=1, soft_cap=r["final_logit_softcapping"])


def gemma3(r: Reader) -> ModelConfig:
    """Reads a Gemma 3, or an EmbeddingGemma, which is one that looks both ways."""
    r.defaults(**_DEFAULTS | {"max_position_embeddings": 131072})
    r.defaults(vocab_size=262208, num_attention_heads=8)  # a multimodal checkpoint's config leaves them out
    r.ignore(settings=["attn_logit_softcapping"])  # transformers never applies it
    pattern = r.get("sliding_window_pattern", 6)
    kinds = parts.layer_types(r, lambda i: (i + 1) % pattern != 0)
    listed = r.get("rope_parameters", {})
    settings = {
        FULL: {"rope_theta": r.get("rope_theta", 1e6)} | (listed.get(FULL) or {}) | r.get("rope_scaling", {}),
        SLIDING: {"rope_theta": r.get("rope_local_base_freq", 1e4)} | (listed.get(SLIDING) or {}),
    }
    ropes = {kind: read_rope(settings[kind], r["head_dim"], r["max_position_embeddings"]) for kind in settings}
    windows = {SLIDING: r["sliding_window"], FULL: None}
    both_ways = r.get("use_bidirectional_attention") is True
    if both_ways:
        r.require_encoder()
        r.defaults(pad_token_id=0)
        windows[SLIDING] = r["sliding_window"] // 2 + 1  # the setting then counts both sides

    def layer(i: int) -> Layer:
        norms = parts.head_norms(r, i, offset=1)
        scale = r["query_pre_attn_scalar"] ** -0.5
        kind = kinds[i]
        attention = parts.attention(
            r,
            i,
            ropes[kind],
            r["attention_bias"],
            scale=scale,
            window=windows[kind],
            norms=norms,
            bidirectional=both_ways,
        )
        return _layer(r, i, attention, parts.mlp(r, i, activation="hidden_activation"), offset=1)

    return _model(r, layer, offset=1, soft_cap=r["final_logit_softcapping"], both_ways=both_ways)


def gemma4(r: Reader) -> ModelConfig:
    """Reads a Gemma 4.

    Its last layers share earlier layers' keys and values, and every layer has an embedding of its own.
    """
    r.defaults(**_DEFAULTS | {"max_position_embeddings": 131072, "sliding_window": 512})
    r.require("enable_moe_block", None, False)
    r.ignore(settings=["num_experts", "top_k_experts", "moe_intermediate_size"])
    width = r["hidden_size"]
    kinds = [*parts.layer_types(r, lambda i: (i + 1) % 6 != 0)[:-1], FULL]  # the last layer is always full
    first_shared = len(kinds) - r.get("num_kv_shared_layers", 0)
    kv_layers = {kind: i for i, kind in enumerate(kinds[:first_shared])}  # the last of each kind with its own
    double_wide = r.get("use_double_wide_mlp", False)
    input_size = r.get("hidden_size_per_layer_input", 256)
    table_rows = r.get("vocab_size_per_layer_input", 262144)

    def layer(i: int) -> Layer:
        at = f"model.layers.{i}"
        shares_kv = i >= first_shared
        attention = _gemma4_attention(r, i, kinds[i], kv_layer=kv_layers[kinds[i]] if shares_kv else None)
        mlp = parts.mlp(r, i, activation="hidden_activation", wider=2 if double_wide and shares_kv else 1)
        gate = None
        if input_size:
            # Its projections are sensitive: few gates open, and the norm that follows magnifies any error in them.
            gate = PerLayerGate(
                gate=replace(r.linear(f"{at}.per_layer_input_gate", input_size, width), sensitive=True),
                output=replace(r.linear(f"{at}.per_layer_projection", width, input_size), sensitive=True),
                norm=r.rms_norm(f"{at}.post_per_layer_input_norm", width),
                activation=mlp.activation,
            )
        plain = _layer(r, i, attention, mlp, offset=0)
        return replace(plain, per_layer_gate=gate, scale=r.scalar(f"{at}.layer_scalar"))

    config = _model(r, layer, offset=0, soft_cap=r["final_logit_softcapping"])
    if not input_size:
        return config
    if table_rows < r["vocab_size"]:
        raise UnsuitableRunner("some of its tokens have no per-layer embedding")
    projection = r.linear("model.per_layer_model_projection", len(kinds) * input_size, width, scale=width**-0.5)
    per_layer = PerLayerInputs(
        table=r.tensor("model.embed_tokens_per_layer.weight", table_rows, len(kinds) * input_size),
        table_scale=r.rounded(input_size**0.5),
        projection=replace(projection, sensitive=True),
        norm=r.rms_norm("model.per_layer_projection_norm", input_size),
        scale=0.5**0.5,
    )
    return replace(config, embedding=replace(config.embedding, per_layer=per_layer))


_GEMMA4_ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _gemma4_attention(r: Reader, index: int, kind: str, kv_layer: int | None) -> Attention:
    """Returns a layer's attention. `kv_layer` is any earlier layer whose keys and values it shares."""
    at = f"model.layers.{index}.self_attn"
    width = r["hidden_size"]
    bias = r["attention_bias"]
    keys_are_values = r.get("attention_k_eq_v", False) and kind == FULL
    heads, kv_heads, size = parts.head_shape(r)
    # A full layer has sizes of its own. transformers saves them in `per_layer_config`, and other files have them in
    # the `global` settings.
    if listed := r.get("per_layer_config"):
        own = {int(key): value for key, value in listed.items()}.get(index, {})
        if others := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise UnsuitableRunner(f"its layers differ in {min(others)}")
        size = own.get("head_dim", size)
        kv_heads = own.get("num_key_value_heads", kv_heads)
    elif kind == FULL and listed is None:
        size = r.get("global_head_dim", 512)
        if keys_are_values:
            kv_heads = r.get("num_global_key_value_heads", kv_heads)

    qkv = [r.linear(f"{at}.q_proj", heads * size, width, bias)]
    norms = [r.rms_norm(f"{at}.q_norm", size)]
    if kv_layer is None:
        keys = r.linear(f"{at}.k_proj", kv_heads * size, width, bias)
        values = keys if keys_are_values else r.linear(f"{at}.v_proj", kv_heads * size, width, bias)
        qkv += [keys, values]
        norms += [r.rms_norm(f"{at}.k_norm", size), Norm(size, r["rms_norm_eps"], weight=None)]
    else:
        r.ignore(rf"layers\.{index}\.self_attn\.[kv]_")
    rope = read_rope(r.get("rope_parameters", _GEMMA4_ROPES)[kind], size, r["max_position_embeddings"])
    window = r["sliding_window"] if kind == SLIDING else None
    output = r.linear(f"{at}.o_proj", width, heads * size, bias)
    return Attention(
        heads,
        kv_heads,
        size,
        tuple(qkv),
        output,
        scale=1,
        rope=rope,
        window=window,
        norms=tuple(norms),
        kv_layer=kv_layer,
    )


def _layer(r: Reader, index: int, attention: Attention, mlp: MLP, offset: float) -> Layer:
    """Returns a layer with norms before and after each branch."""
    mixer_norms = parts.norms(r, index, before="input", after="post_attention", offset=offset)
    mlp_norms = parts.norms(r, index, before="pre_feedforward", after="post_feedforward", offset=offset)
    return Layer(attention, mlp, mixer_norms, mlp_norms)


def _model(
    r: Reader, layer_at: Callable[[int], Layer], offset: float, soft_cap: float | None, both_ways: bool = False
) -> ModelConfig:
    r.require("use_bidirectional_attention", None, both_ways, "vision")
    config = parts.model(r, layer_at, embedding_scale=r.rounded(r["hidden_size"] ** 0.5), offset=offset)
    return replace(config, head=replace(config.head, soft_cap=soft_cap))
