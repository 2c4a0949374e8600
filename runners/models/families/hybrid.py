"""These are the readers of the families in which most layers keep a state of fixed size, not keys and values."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kobento.runners.models.config import (
    MLP,
    Attention,
    Experts,
    GatedDelta,
    Layer,
    ModelConfig,
    Norm,
    Norms,
    Rope,
    ShortConvolution,
)
from kobento.runners.models.families import parts
from kobento.runners.models.families.moe import qwen_experts
from kobento.runners.models.reader import Reader
from kobento.runners.models.rope import multimodal_axes, read_rope, text_rope_settings


def lfm2(r: Reader) -> ModelConfig:
    r.defaults(max_position_embeddings=128000, num_key_value_heads=8, norm_eps=1e-5, conv_bias=False, conv_L_cache=3)
    r.defaults(tie_word_embeddings=True)
    r.override(tie_word_embeddings="tie_embedding", intermediate_size="block_ff_dim")
    r.ignore(settings=["conv_bias", "conv_L_cache"])  # nothing else reads them if no layer has a convolution
    width = r["hidden_size"]
    inner = _lfm2_inner_size(r)
    rope = parts.rope(r, theta=1e6)
    attending = r.get("full_attn_idxs", range(r["num_hidden_layers"]))
    kinds = parts.layer_types(r, lambda i: i not in attending, other="conv")

    def layer(i: int) -> Layer:
        at = f"model.layers.{i}"
        mixer = _lfm2_attention(r, f"{at}.self_attn", rope) if kinds[i] == parts.FULL else _lfm2_convolution(r, at)
        mlp = parts.numbered_mlp(r, f"{at}.feed_forward", inner, "silu")
        mixer_norm = _lfm2_norm(r, f"{at}.operator_norm", width)
        mlp_norm = _lfm2_norm(r, f"{at}.ffn_norm", width)
        return Layer(mixer, mlp, Norms(mixer_norm), Norms(mlp_norm))

    return parts.model(r, layer, norm=_lfm2_norm(r, "model.embedding_norm", width))


def _lfm2_inner_size(r: Reader) -> int:
    """Returns the MLP's inner size.

    By default that is two thirds of the stated one, times a multiplier, and rounded up to a multiple.
    """
    multiplier = r.get("block_ffn_dim_multiplier", 1)
    multiple = r.get("block_multiple_of", 256)
    if not r.get("block_auto_adjust_ff_dim", True):
        return int(r["intermediate_size"])
    adjusted = int(multiplier * (2 * r["intermediate_size"] // 3))
    return int(math.ceil(adjusted / multiple) * multiple)


def _lfm2_norm(r: Reader, name: str, size: int) -> Norm:
    return Norm(size, r["norm_eps"], r.tensor(f"{name}.weight", size))


def _lfm2_attention(r: Reader, at: str, rope: Rope) -> Attention:
    heads, kv_heads, size = parts.head_shape(r)
    output = r.linear(f"{at}.out_proj", r["hidden_size"], heads * size)
    norms = tuple(_lfm2_norm(r, f"{at}.{name}_layernorm", size) for name in "qk")
    qkv = parts.qkv(r, at, bias=False)
    return Attention(heads, kv_heads, size, qkv, output, scale=size**-0.5, rope=rope, norms=norms)


def _lfm2_convolution(r: Reader, at: str) -> ShortConvolution:
    width = r["hidden_size"]
    bias = r["conv_bias"]
    input_gate, output_gate, inputs = r.linear(f"{at}.conv.in_proj", 3 * width, width, bias).split(width, width, width)
    convolution = r.convolution(f"{at}.conv.conv", width, r["conv_L_cache"], bias)
    output = r.linear(f"{at}.conv.out_proj", width, width, bias)
    return ShortConvolution(input_gate, output_gate, inputs, convolution, output)


_LFM3_ROPES: dict[str, dict[str, Any]] = {
    parts.SLIDING: {"rope_theta": 1e4},
    parts.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}


def lfm3(r: Reader) -> ModelConfig:
    """Reads an LFM3. To LFM2's parts it adds windows, a gate for each head, and norms after the branches."""
    r.defaults(max_position_embeddings=128000, num_key_value_heads=4, head_dim=128, norm_eps=1e-5, sliding_window=256)
    r.defaults(tie_word_embeddings=True, conv_bias=False, conv_L_cache=7, attention_bias=False)
    r.defaults(use_sandwich_norm=True, use_attention_gate=True)
    r.rename(".self_attn.gate_proj.", ".self_attn.g_proj.")
    # Nothing else reads these if no layer is of their kind.
    r.ignore(settings=["conv_.*", "sliding_window", "rope_parameters", "attention_bias", "use_attention_gate"])
    width = r["hidden_size"]
    usual = (parts.SLIDING, "conv", parts.FULL, "conv")
    kinds = r.get("layer_types") or ["conv", *(usual[i % 4] for i in range(1, r["num_hidden_layers"]))]

    def norms(at: str, name: str) -> Norms:
        after = _lfm2_norm(r, f"{at}.post_{name}_norm", width) if r["use_sandwich_norm"] else None
        return Norms(_lfm2_norm(r, f"{at}.{name}_norm", width), after)

    def layer(i: int) -> Layer:
        at = f"model.layers.{i}"
        mixer = _lfm2_convolution(r, at) if kinds[i] == "conv" else _lfm3_attention(r, i, kinds[i])
        mlp = parts.numbered_mlp(r, f"{at}.feed_forward", r["intermediate_size"], "silu")
        return Layer(mixer, mlp, norms(at, "operator"), norms(at, "ffn"))

    return parts.model(r, layer, norm=_lfm2_norm(r, "model.embedding_norm", width))


def _lfm3_attention(r: Reader, index: int, kind: str) -> Attention:
    at = f"model.layers.{index}.self_attn"
    heads, _, size = parts.head_shape(r)
    settings = {"rope_theta": 1e6} | r.get("rope_parameters", _LFM3_ROPES)[kind]
    rope = read_rope(settings, size, r["max_position_embeddings"])
    window = {parts.SLIDING: r["sliding_window"], parts.FULL: None}[kind]
    norms = tuple(_lfm2_norm(r, f"{at}.{name}_norm", size) for name in "qk")
    gate = None
    if r["use_attention_gate"]:
        gate = replace(r.linear(f"{at}.g_proj", heads, r["hidden_size"]), sensitive=True)
    return parts.attention(r, index, rope, r["attention_bias"], window=window, norms=norms, gate=gate)


def qwen3_5(r: Reader) -> ModelConfig:
    r.defaults(num_key_value_heads=4)
    return _qwen3_5(r, lambda i: parts.mlp(r, i))


def qwen3_5_moe(r: Reader) -> ModelConfig:
    r.defaults(num_key_value_heads=2, num_experts=256, num_experts_per_tok=8)
    return _qwen3_5(r, lambda i: qwen_experts(r, i, r["num_experts"], renormalise=True, has_shared=True))


def _qwen3_5(r: Reader, mlp: Callable[[int], MLP | Experts]) -> ModelConfig:
    """Reads a Qwen3.5. Its norms scale by one plus their weights, but for the one inside a delta layer."""
    r.defaults(**parts.DEFAULTS, head_dim=256, partial_rotary_factor=0.25, linear_conv_kernel_dim=4)
    r.defaults(linear_num_key_heads=16, linear_key_head_dim=128, linear_num_value_heads=32, linear_value_head_dim=128)
    r.defaults(max_position_embeddings=32768)
    r.ignore(settings=["linear_.*", "attention_bias"])  # nothing else reads them if no layer is of their kind
    rope = read_rope(text_rope_settings(r), r["head_dim"], r["max_position_embeddings"], partial=True)
    rope = replace(rope, axes=multimodal_axes(r, rope.pairs))
    interval = r.get("full_attention_interval", 4)
    kinds = parts.layer_types(r, lambda i: (i + 1) % interval != 0, other="linear_attention")

    def layer(i: int) -> Layer:
        mixer = _gated_attention(r, i, rope) if kinds[i] == parts.FULL else _gated_delta(r, i)
        return parts.layer(r, i, mixer, mlp(i), offset=1)

    return parts.model(r, layer, offset=1)


def _gated_attention(r: Reader, index: int, rope: Rope) -> Attention:
    """Returns a layer's attention with its gate. In q_proj, each head's query is followed by its gate."""
    at = f"model.layers.{index}.self_attn"
    heads, kv_heads, size = parts.head_shape(r)
    queries_and_gates, keys, values = parts.qkv(r, at, r["attention_bias"], wider_queries=2)
    runs = [range(start, start + size) for start in range(0, queries_and_gates.outputs, size)]
    output = r.linear(f"{at}.o_proj", r["hidden_size"], heads * size, r["attention_bias"])
    qkv = (queries_and_gates.rows(*runs[::2]), keys, values)
    norms = parts.head_norms(r, index, offset=1)
    gate = queries_and_gates.rows(*runs[1::2])
    return Attention(heads, kv_heads, size, qkv, output, scale=size**-0.5, rope=rope, norms=norms, gate=gate)


def _gated_delta(r: Reader, index: int) -> GatedDelta:
    at = f"model.layers.{index}.linear_attn"
    width = r["hidden_size"]
    key_heads = r["linear_num_key_heads"]
    key_size = r["linear_key_head_dim"]
    value_heads = r["linear_num_value_heads"]
    value_size = r["linear_value_head_dim"]
    channels = 2 * key_heads * key_size + value_heads * value_size
    return GatedDelta(
        key_heads=key_heads,
        key_size=key_size,
        value_heads=value_heads,
        value_size=value_size,
        qkv=r.linear(f"{at}.in_proj_qkv", channels, width),
        convolution=r.convolution(f"{at}.conv1d", channels, r["linear_conv_kernel_dim"]),
        activation=r.activation("hidden_act"),
        decay=replace(r.linear(f"{at}.in_proj_a", value_heads, width), sensitive=True),
        decay_bias=r.tensor(f"{at}.dt_bias", value_heads),
        log_rates=r.tensor(f"{at}.A_log", value_heads),
        strength=replace(r.linear(f"{at}.in_proj_b", value_heads, width), sensitive=True),
        norm=r.rms_norm(f"{at}.norm", value_size),
        gate=r.linear(f"{at}.in_proj_z", value_heads * value_size, width),
        output=r.linear(f"{at}.out_proj", width, value_heads * value_size),
    )
