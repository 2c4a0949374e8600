"""These are the readers of Llama, and of the families that follow it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from kobento.runners.models.config import MLP, Attention, Experts, Layer, ModelConfig, QueryGrowth, Rope
from kobento.runners.models.families import parts
from kobento.runners.models.reader import Reader
from kobento.runners.models.rope import read_rope, rope_settings, text_rope_settings

Branch = TypeVar("Branch", Attention, MLP)


def llama(r: Reader) -> ModelConfig:
    r.defaults(**parts.DEFAULTS)
    rope = parts.rope(r)

    def layer(i: int) -> Layer:
        attention = parts.attention(r, i, rope, r["attention_bias"])
        return parts.layer(r, i, attention, parts.mlp(r, i, r["mlp_bias"]))

    return parts.model(r, layer)


def mistral(r: Reader) -> ModelConfig:
    r.defaults(**parts.DEFAULTS | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096})
    rope = parts.rope(r)

    def layer(i: int) -> Layer:
        attention = parts.attention(r, i, rope, bias=False, window=r["sliding_window"])
        return parts.layer(r, i, attention, parts.mlp(r, i))

    return parts.model(r, layer)


_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def ministral3(r: Reader) -> ModelConfig:
    """Reads a Ministral 3, which is a Mistral whose queries grow past its original context."""
    r.defaults(**parts.DEFAULTS | {"max_position_embeddings": 262144, "rms_norm_eps": 1e-5})
    r.defaults(num_key_value_heads=8, head_dim=128, sliding_window=None, rope_parameters=_MINISTRAL3_ROPE)
    settings = rope_settings(r)
    settings.pop("max_position_embeddings", None)  # a copy, which nothing reads
    period = settings.get("original_max_position_embeddings", r["max_position_embeddings"])
    growth = QueryGrowth(float(settings.pop("llama_4_scaling_beta")), int(period))
    _, _, size = parts.head_shape(r)
    rope = read_rope(settings, size, r["max_position_embeddings"])

    def layer(i: int) -> Layer:
        attention = parts.attention(r, i, rope, bias=False, window=r["sliding_window"], growth=growth)
        return parts.layer(r, i, attention, parts.mlp(r, i))

    return parts.model(r, layer)


def qwen2(r: Reader) -> ModelConfig:
    return _qwen(r, lambda i, rope: parts.attention(r, i, rope, bias=True, output_bias=False))


def qwen3(r: Reader) -> ModelConfig:
    r.defaults(head_dim=128)
    return _qwen(r, lambda i, rope: parts.attention(r, i, rope, r["attention_bias"], norms=parts.head_norms(r, i)))


def qwen3_vl(r: Reader) -> ModelConfig:
    """Reads the text model of a Qwen3-VL. Without pictures, it is a Qwen3 that has no windows."""
    r.defaults(**parts.DEFAULTS | {"max_position_embeddings": 128000, "num_key_value_heads": 32, "head_dim": 128})
    rope = read_rope(text_rope_settings(r, theta=5e5), r["head_dim"], r["max_position_embeddings"])

    def layer(i: int) -> Layer:
        attention = parts.attention(r, i, rope, r["attention_bias"], norms=parts.head_norms(r, i))
        return parts.layer(r, i, attention, parts.mlp(r, i))

    return parts.model(r, layer)


def _qwen(r: Reader, attention_at: Callable[[int, Rope], Attention]) -> ModelConfig:
    r.defaults(**parts.DEFAULTS | {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096})
    rope = parts.rope(r)
    slides = r.get("use_sliding_window", False)
    first_sliding = r.get("max_window_layers", 28)
    windows = parts.windows(r, lambda i: i >= first_sliding)

    def layer(i: int) -> Layer:
        attention = replace(attention_at(i, rope), window=windows[i] if slides else None)
        return parts.layer(r, i, attention, parts.mlp(r, i))

    return parts.model(r, layer)


def smollm3(r: Reader) -> ModelConfig:
    r.defaults(**parts.DEFAULTS | {"max_position_embeddings": 32768, "tie_word_embeddings": True})
    r.defaults(num_key_value_heads=4, sliding_window=None)
    rope = parts.rope(r, theta=2e6)
    interval = r.get("no_rope_layer_interval", 4)
    # In spite of the setting's name, a layer has RoPE unless its entry is 0.
    has_rope = r.get("no_rope_layers", [(i + 1) % interval for i in range(r["num_hidden_layers"])])
    slides = r.get("use_sliding_window", False)
    windows = parts.windows(r, lambda i: slides and not has_rope[i])

    def layer(i: int) -> Layer:
        attention = parts.attention(r, i, rope if has_rope[i] else None, r["attention_bias"], window=windows[i])
        return parts.layer(r, i, attention, parts.mlp(r, i, r["mlp_bias"]))

    return parts.model(r, layer)


def granite(r: Reader) -> ModelConfig:
    r.defaults(**parts.DEFAULTS)
    return granite_with(r, parts.rope(r), lambda i: parts.mlp(r, i, r["mlp_bias"]))


def granite4(r: Reader) -> ModelConfig:
    """Reads a Granite 4, but only one without Mamba layers and experts."""
    r.defaults(**parts.DEFAULTS | {"num_local_experts": 8})
    r.require("num_local_experts", 0)
    count = r["num_hidden_layers"]
    r.require("layer_types", ["attention"] * count, [parts.FULL] * count)
    r.ignore(settings=["intermediate_size", "num_experts_per_tok", "mamba_.*", "time_step_limit"])
    rope = parts.rope(r)

    def mlp(i: int) -> MLP:
        at = f"model.layers.{i}.shared_mlp"
        return parts.joined_mlp(r, f"{at}.input_linear", f"{at}.output_linear", r["shared_intermediate_size"])

    return granite_with(r, rope if r.get("position_embedding_type") == "rope" else None, mlp)


def granite_with(r: Reader, rope: Rope | None, mlp_at: Callable[[int], MLP | Experts]) -> ModelConfig:
    """Reads a Granite with this RoPE and these MLPs.

    Its settings give multipliers for the embedding, the attention's scores, each branch's output and the logits.
    """

    def scaled(branch: Branch) -> Branch:
        return replace(branch, output=replace(branch.output, scale=r.get("residual_multiplier", 1)))

    def layer(i: int) -> Layer:
        attention = parts.attention(r, i, rope, r["attention_bias"], scale=r.get("attention_multiplier", 1))
        mlp = mlp_at(i)
        mlp = scaled(mlp) if isinstance(mlp, MLP) else replace(mlp, experts=tuple(map(scaled, mlp.experts)))
        return parts.layer(r, i, scaled(attention), mlp)

    config = parts.model(r, layer, embedding_scale=r.get("embedding_multiplier", 1))
    output = config.head.output and replace(config.head.output, scale=1 / r.get("logits_scaling", 1))
    return replace(config, head=replace(config.head, output=output))


def olmo2(r: Reader) -> ModelConfig:
    """Reads an OLMo 2. Its norms come after the branches, and those of queries and keys span all heads."""
    r.defaults(**parts.DEFAULTS | {"rms_norm_eps": 1e-5})
    rope = parts.rope(r)
    heads, kv_heads, size = parts.head_shape(r)

    def layer(i: int) -> Layer:
        at = f"model.layers.{i}.self_attn"
        norms = r.rms_norm(f"{at}.q_norm", heads * size), r.rms_norm(f"{at}.k_norm", kv_heads * size)
        mixer_norms = parts.norms(r, i, before=None, after="post_attention")
        mlp_norms = parts.norms(r, i, before=None, after="post_feedforward")
        attention = parts.attention(r, i, rope, r["attention_bias"], norms=norms)
        return Layer(attention, parts.mlp(r, i), mixer_norms, mlp_norms)

    return parts.model(r, layer)


def phi3(r: Reader) -> ModelConfig:
    """Reads a Phi-3, Phi-3.5 or Phi-4. It stores its projections joined, and had other names for LongRoPE."""
    r.defaults(**parts.DEFAULTS | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5})
    width = r["hidden_size"]
    heads, kv_heads, size = parts.head_shape(r)
    sizes = heads * size, kv_heads * size, kv_heads * size
    settings = rope_settings(r) | {"original_max_position_embeddings": r.get("original_max_position_embeddings", 4096)}
    if settings.get("rope_type", settings.get("type")) in ("su", "yarn"):
        settings["rope_type"] = "longrope"
    rope = read_rope(settings, size, r["max_position_embeddings"], partial=True)

    def layer(i: int) -> Layer:
        at = f"model.layers.{i}"
        qkv = tuple(r.linear(f"{at}.self_attn.qkv_proj", sum(sizes), width).split(*sizes))
        output = r.linear(f"{at}.self_attn.o_proj", width, heads * size)
        window = r.get("sliding_window")
        attention = Attention(heads, kv_heads, size, qkv, output, scale=size**-0.5, rope=rope, window=window)
        mlp = parts.joined_mlp(r, f"{at}.mlp.gate_up_proj", f"{at}.mlp.down_proj", r["intermediate_size"])
        return parts.layer(r, i, attention, mlp)

    return parts.model(r, layer)
