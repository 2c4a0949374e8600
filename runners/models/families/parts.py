"""These functions read the parts that Llama has, under its tensors' names.

Most later families vary them only a little.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kobento.runners.base import UnsuitableRunner
from kobento.runners.models.config import (
    MLP,
    Activation,
    Attention,
    Embedding,
    Experts,
    Head,
    Layer,
    Linear,
    Mixer,
    ModelConfig,
    Norm,
    Norms,
    Rope,
)
from kobento.runners.models.reader import Reader
from kobento.runners.models.rope import read_rope, rope_settings

SLIDING, FULL = "sliding_attention", "full_attention"
DEFAULTS = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}


def head_shape(r: Reader) -> tuple[int, int, int]:
    """Returns the number of query heads, the number of KV heads, and the size of a head."""
    heads = r["num_attention_heads"]
    kv_heads = r.get("num_key_value_heads", heads)
    size = r.get("head_dim", r["hidden_size"] // heads)
    return heads, kv_heads, size


def rope(r: Reader, theta: float = 1e4) -> Rope:
    settings = rope_settings(r, theta)
    _, _, size = head_shape(r)
    return read_rope(settings, size, r["max_position_embeddings"])


def layer_types(r: Reader, is_other: Callable[[int], bool], other: str = SLIDING) -> list[str]:
    """Returns each layer's kind, FULL or `other`: as config.json lists them, or else by `is_other(index)`."""
    count = r["num_hidden_layers"]
    listed = r.get("layer_types") or [other if is_other(index) else FULL for index in range(count)]
    kinds = [FULL if kind == "attention" else kind for kind in listed]
    if others := set(kinds) - {other, FULL}:
        raise UnsuitableRunner(f"the fused decoder lacks {min(others)} layers")
    return kinds


def windows(r: Reader, slides: Callable[[int], bool]) -> list[int | None]:
    """Returns each layer's sliding window, or None for one that sees everything.

    `slides(index)` decides if config.json lists no layer types.
    """
    window = r["sliding_window"]
    return [window if kind == SLIDING else None for kind in layer_types(r, slides)]


def qkv(r: Reader, at: str, bias: bool, wider_queries: int = 1) -> tuple[Linear, ...]:
    """Returns the projections of the queries, keys and values.

    The first has `wider_queries` times its usual outputs.
    """
    heads, kv_heads, size = head_shape(r)
    width = r["hidden_size"]
    return (
        r.linear(f"{at}.q_proj", heads * wider_queries * size, width, bias),
        r.linear(f"{at}.k_proj", kv_heads * size, width, bias),
        r.linear(f"{at}.v_proj", kv_heads * size, width, bias),
    )


def attention(
    r: Reader, index: int, rope: Rope | None, bias: bool, output_bias: bool | None = None, **more: Any
) -> Attention:
    """Returns a layer's attention. `more` replaces any of Attention's fields."""
    at = f"model.layers.{index}.self_attn"
    width = r["hidden_size"]
    heads, kv_heads, size = head_shape(r)
    output = r.linear(f"{at}.o_proj", width, heads * size, bias if output_bias is None else output_bias)
    plain = Attention(heads, kv_heads, size, qkv(r, at, bias), output, scale=size**-0.5, rope=rope)
    return replace(plain, **more)


def head_norms(r: Reader, index: int, offset: float = 0) -> tuple[Norm, ...]:
    """Returns the norm of each query head, and that of each key head."""
    at = f"model.layers.{index}.self_attn"
    _, _, size = head_shape(r)
    return r.rms_norm(f"{at}.q_norm", size, offset), r.rms_norm(f"{at}.k_norm", size, offset)


def mlp(r: Reader, index: int, bias: bool = False, activation: str = "hidden_act", wider: int = 1) -> MLP:
    """Returns a layer's gated MLP. `activation` names a setting, and `wider` multiplies the inner size."""
    return mlp_at(r, f"model.layers.{index}.mlp", r["intermediate_size"] * wider, bias, activation)


def mlp_at(r: Reader, at: str, inner: int, bias: bool = False, activation: str = "hidden_act") -> MLP:
    width = r["hidden_size"]
    return MLP(
        gate=r.linear(f"{at}.gate_proj", inner, width, bias),
        up=r.linear(f"{at}.up_proj", inner, width, bias),
        output=r.linear(f"{at}.down_proj", width, inner, bias),
        activation=r.activation(activation),
    )


def numbered_mlp(r: Reader, at: str, inner: int, activation: Activation) -> MLP:
    """Returns a gated MLP whose matrices have the names that the first Llama gave them."""
    width = r["hidden_size"]
    return MLP(
        gate=r.linear(f"{at}.w1", inner, width),
        up=r.linear(f"{at}.w3", inner, width),
        output=r.linear(f"{at}.w2", width, inner),
        activation=activation,
    )


def joined_mlp(r: Reader, gate_and_up: str, down: str, inner: int) -> MLP:
    """Returns a gated MLP whose gate and up projection are stored as one matrix."""
    gate, up = r.linear(gate_and_up, 2 * inner, r["hidden_size"]).split(inner, inner)
    return MLP(gate, up, r.linear(down, r["hidden_size"], inner), r.activation("hidden_act"))


def norms(r: Reader, index: int, before: str | None, after: str | None = None, offset: float = 0) -> Norms:
    """Returns a branch's RMSNorms. `before` and `after` are their tensors' names, without `_layernorm`."""

    def norm(name: str | None) -> Norm | None:
        return r.rms_norm(f"model.layers.{index}.{name}_layernorm", r["hidden_size"], offset) if name else None

    return Norms(before=norm(before), after=norm(after))


def layer(r: Reader, index: int, mixer: Mixer, feed_forward: MLP | Experts, offset: float = 0) -> Layer:
    """Returns a layer with a norm before each branch."""
    mixer_norms = norms(r, index, before="input", offset=offset)
    mlp_norms = norms(r, index, before="post_attention", offset=offset)
    return Layer(mixer, feed_forward, mixer_norms, mlp_norms)


def model(
    r: Reader, layer_at: Callable[[int], Layer], embedding_scale: float = 1, offset: float = 0, norm: Norm | None = None
) -> ModelConfig:
    """Returns a whole model, with Llama's embedding and head around the layers that `layer_at` reads.

    `norm` replaces the final norm.
    """
    r.ignore(r"rotary_emb\.inv_freq$")
    table, output = r.embedding_and_head("model.embed_tokens", r["hidden_size"])
    head = Head(norm or r.rms_norm("model.norm", r["hidden_size"], offset), Linear(output))
    layers = tuple(map(layer_at, range(r["num_hidden_layers"])))
    return ModelConfig(Embedding(table, embedding_scale), layers, head, r["max_position_embeddings"])
