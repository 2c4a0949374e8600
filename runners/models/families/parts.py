"""The parts that Llama has, under its tensors' names. Most later families vary them only a little."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kobento.runners.base import UnsuitableRunner
from kobento.runners.models.config import (
    MLP,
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
    """Query heads, KV heads, and the size of each."""
    heads = r["num_attention_heads"]
    return heads, r.get("num_key_value_heads", heads), r.get("head_dim", r["hidden_size"] // heads)


def rope(r: Reader, theta: float = 1e4) -> Rope:
    return read_rope(rope_settings(r, theta), head_shape(r)[2], r["max_position_embeddings"])


def layer_types(r: Reader, is_other: Callable[[int], bool], other: str = SLIDING) -> list[str]:
    """FULL or `other`: as the config lists them, or else by the family's rule for a layer's index."""
    count = r["num_hidden_layers"]
    listed = r.get("layer_types") or [other if is_other(index) else FULL for index in range(count)]
    kinds = [FULL if kind == "attention" else kind for kind in listed]
    if others := set(kinds) - {other, FULL}:
        raise UnsuitableRunner(f"the fused decoder lacks {min(others)} layers")
    return kinds


def windows(r: Reader, slides: Callable[[int], bool]) -> list[int | None]:
    window = r["sliding_window"]
    return [window if kind == SLIDING else None for kind in layer_types(r, slides)]


def qkv(r: Reader, at: str, bias: bool, wider_queries: int = 1) -> tuple[Linear, ...]:
    heads, kv_heads, size = head_shape(r)
    counts = {"q": heads * wider_queries, "k": kv_heads, "v": kv_heads}
    return tuple(r.linear(f"{at}.{name}_proj", n * size, r["hidden_size"], bias) for name, n in counts.items())


def attention(
    r: Reader, index: int, turn: Rope | None, bias: bool, output_bias: bool | None = None, **more: Any
) -> Attention:
    """`more` replaces any of Attention's fields."""
    at = f"model.layers.{index}.self_attn"
    width = r["hidden_size"]
    heads, kv_heads, size = head_shape(r)
    output = r.linear(f"{at}.o_proj", width, heads * size, bias if output_bias is None else output_bias)
    return replace(Attention(heads, kv_heads, size, qkv(r, at, bias), output, size**-0.5, turn), **more)


def head_norms(r: Reader, index: int, offset: float = 0) -> tuple[Norm, ...]:
    """Of each query head and each key head."""
    return tuple(r.rms_norm(f"model.layers.{index}.self_attn.{name}_norm", head_shape(r)[2], offset) for name in "qk")


def mlp(r: Reader, index: int, bias: bool = False, activation: str = "hidden_act", wider: int = 1) -> MLP:
    return mlp_at(r, f"model.layers.{index}.mlp", r["intermediate_size"] * wider, bias, activation)


def mlp_at(r: Reader, at: str, inner: int, bias: bool = False, activation: str = "hidden_act") -> MLP:
    width = r["hidden_size"]
    gate, up = (r.linear(f"{at}.{name}_proj", inner, width, bias) for name in ("gate", "up"))
    return MLP(gate, up, r.linear(f"{at}.down_proj", width, inner, bias), r.activation(activation))


def joined_mlp(r: Reader, gate_and_up: str, down: str, inner: int) -> MLP:
    gate, up = r.linear(gate_and_up, 2 * inner, r["hidden_size"]).split(inner, inner)
    return MLP(gate, up, r.linear(down, r["hidden_size"], inner), r.activation("hidden_act"))


def norms(r: Reader, index: int, before: str | None, after: str | None = None, offset: float = 0) -> Norms:
    names = (name and f"model.layers.{index}.{name}_layernorm" for name in (before, after))
    return Norms(*(r.rms_norm(name, r["hidden_size"], offset) if name else None for name in names))


def layer(r: Reader, index: int, mixer: Mixer, feed_forward: MLP | Experts, offset: float = 0) -> Layer:
    """With a norm before each branch."""
    return Layer(
        mixer, feed_forward, norms(r, index, "input", None, offset), norms(r, index, "post_attention", None, offset)
    )


def model(
    r: Reader, layer_at: Callable[[int], Layer], embedding_scale: float = 1, offset: float = 0, norm: Norm | None = None
) -> ModelConfig:
    r.ignore(r"rotary_emb\.inv_freq$")
    table, output = r.embedding_and_head("model.embed_tokens", r["hidden_size"])
    head = Head(norm or r.rms_norm("model.norm", r["hidden_size"], offset), Linear(output))
    layers = tuple(map(layer_at, range(r["num_hidden_layers"])))
    return ModelConfig(Embedding(table, embedding_scale), layers, head, r["max_position_embeddings"])
