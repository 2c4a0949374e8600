"""A TowerConfig describes how a model sees, and each family that does has a reader here.

As in the language models' readers, `r` is the Reader, `i` is a layer's index, and `at` is the start of some tensors'
names. `whole` is the whole model's config.json.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from kobento.runners.base import MOST_PICTURE_TOKENS, UnsuitableRunner
from kobento.runners.models.config import (
    MLP,
    Attention,
    Bounds,
    Embedding,
    Head,
    Layer,
    Linear,
    ModelConfig,
    Norm,
    Norms,
    Pooler,
    Rope,
)
from kobento.runners.models.reader import Reader
from kobento.runners.models.rope import read_rope
from kobento.runners.weights.source import Weight

Json = dict[str, Any]

ROW, COLUMN = 1, 2  # the axes of a patch's coordinates
LARGEST_GEMMA4_BUDGET = 1120  # tokens


@dataclass(frozen=True)
class Positions:
    """A learned table gives each patch a row, which is added to its embedding.

    A `grid` is a square that is stretched over the tile. With `axes`, a patch has the sum of its column's row in the
    table's first half, and its row's in the second.
    """

    kind: Literal["grid", "axes"]
    table: Weight


@dataclass(frozen=True)
class Connector:
    """A connector makes one row for the language model of each square of patches.

    It computes output(hidden(norm(x))), where x is their rows side by side, or else their mean times `mean_scale`.
    """

    merge: int  # patches on each side of the square
    output: Linear
    hidden: Pooler | None = None
    norm: Norm | None = None
    mean_scale: float | None = None


@dataclass(frozen=True)
class TowerConfig:
    encoder: ModelConfig  # its tokens are patches
    positions: Positions
    connector: Connector
    patch_size: int  # in pixels, on each side
    placeholder: int  # the token that a chat template writes for a picture
    filler: int  # the token that the language model takes where a picture's row replaces the embedding
    frame: tuple[int, ...] = ()  # any tokens that go before and after a picture, and that the template doesn't write


def idefics3(r: Reader, whole: Json, text_width: int) -> TowerConfig:
    """Reads the tower of an Idefics3 or a SmolVLM, which is a SigLIP."""
    r.defaults(hidden_size=1152, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=16)
    r.defaults(image_size=224, patch_size=32, hidden_act="gelu_pytorch_tanh", layer_norm_eps=1e-6)
    width = r["hidden_size"]
    inner = r["intermediate_size"]
    heads = r["num_attention_heads"]
    patch = r["patch_size"]
    merge = whole.get("scale_factor", 2)
    patches = (r["image_size"] // patch) ** 2
    root = "model.vision_model"

    def norm(name: str) -> Norm:
        return r.layer_norm(name, width, r["layer_norm_eps"])

    def layer(i: int) -> Layer:
        at = f"{root}.encoder.layers.{i}"
        qkv = tuple(r.linear(f"{at}.self_attn.{name}_proj", width, width, bias=True) for name in "qkv")
        attention = _attention(heads, qkv, r.linear(f"{at}.self_attn.out_proj", width, width, bias=True), rope=None)
        up = r.linear(f"{at}.mlp.fc1", inner, width, bias=True)
        down = r.linear(f"{at}.mlp.fc2", width, inner, bias=True)
        mlp = MLP(gate=None, up=up, output=down, activation=r.activation("hidden_act"))
        return Layer(attention, mlp, Norms(norm(f"{at}.layer_norm1")), Norms(norm(f"{at}.layer_norm2")))

    embedding = _patch_convolution(r, f"{root}.embeddings.patch_embedding", width, 3, patch, patch)
    layers = tuple(map(layer, range(r["num_hidden_layers"])))
    output = r.linear("model.connector.modality_projection.proj", text_width, width * merge**2)
    placeholder = whole.get("image_token_id", 128257)
    return TowerConfig(
        encoder=ModelConfig(embedding, layers, Head(norm(f"{root}.post_layernorm"), output=None), context=patches),
        positions=Positions("grid", r.tensor(f"{root}.embeddings.position_embedding.weight", patches, width)),
        connector=Connector(merge, output),
        patch_size=patch,
        placeholder=placeholder,
        filler=placeholder,
    )


def qwen3_5(r: Reader, whole: Json, text_width: int) -> TowerConfig:
    """Reads the tower of a Qwen3.5. Its first layer is made for two frames of a video, so a picture comes twice."""
    r.defaults(depth=27, hidden_size=1152, intermediate_size=4304, num_heads=16, hidden_act="gelu_pytorch_tanh")
    r.defaults(patch_size=16, spatial_merge_size=2, temporal_patch_size=2, num_position_embeddings=2304)
    width = r["hidden_size"]
    inner = r["intermediate_size"]
    heads = r["num_heads"]
    patch = r["patch_size"]
    merge = r["spatial_merge_size"]
    rope = _axial_rope(r, width // heads, theta=1e4, axes=(ROW, COLUMN))
    root = "model.visual"

    def norm(name: str) -> Norm:
        return r.layer_norm(name, width, epsilon=1e-6)

    def layer(i: int) -> Layer:
        at = f"{root}.blocks.{i}"
        qkv = tuple(r.linear(f"{at}.attn.qkv", 3 * width, width, bias=True).split(width, width, width))
        attention = _attention(heads, qkv, r.linear(f"{at}.attn.proj", width, width, bias=True), rope)
        up = r.linear(f"{at}.mlp.linear_fc1", inner, width, bias=True)
        down = r.linear(f"{at}.mlp.linear_fc2", width, inner, bias=True)
        mlp = MLP(gate=None, up=up, output=down, activation=r.activation("hidden_act"))
        return Layer(attention, mlp, Norms(norm(f"{at}.norm1")), Norms(norm(f"{at}.norm2")))

    embedding = _patch_convolution(r, f"{root}.patch_embed.proj", width, 3, r["temporal_patch_size"], patch, patch)
    layers = tuple(map(layer, range(r["depth"])))
    head = Head(norm(f"{root}.merger.norm"), output=None)
    merged = width * merge**2
    hidden = Pooler(r.linear(f"{root}.merger.linear_fc1", merged, merged, bias=True), "gelu_erf")
    placeholder = whole.get("image_token_id", 248056)
    return TowerConfig(
        encoder=ModelConfig(embedding, layers, head, context=MOST_PICTURE_TOKENS * merge**2),
        positions=Positions("grid", r.tensor(f"{root}.pos_embed.weight", r["num_position_embeddings"], width)),
        connector=Connector(merge, r.linear(f"{root}.merger.linear_fc2", text_width, merged, bias=True), hidden),
        patch_size=patch,
        placeholder=placeholder,
        filler=placeholder,
    )


def gemma4(r: Reader, whole: Json, text_width: int) -> TowerConfig:
    """Reads the tower of a Gemma 4 whose language model takes a picture's tokens one after another, as E2B's does."""
    text = whole.get("text_config") or {}
    if text.get("use_bidirectional_attention"):
        raise UnsuitableRunner("its language model looks both ways within a picture")
    r.defaults(hidden_size=768, intermediate_size=3072, num_hidden_layers=16, hidden_activation="gelu_pytorch_tanh")
    r.defaults(num_attention_heads=12, num_key_value_heads=12, head_dim=64, rms_norm_eps=1e-6)
    r.defaults(pooling_kernel_size=3, patch_size=16, position_embedding_size=10240)
    r.require("standardize", None, False)
    width = r["hidden_size"]
    inner = r["intermediate_size"]
    patch = r["patch_size"]
    merge = r["pooling_kernel_size"]
    root = "model.vision_tower"

    def norm(name: str) -> Norm:
        return r.rms_norm(f"{name}_layernorm", width)

    def layer(i: int) -> Layer:
        at = f"{root}.encoder.layers.{i}"
        mlp = MLP(
            gate=_clamped_linear(r, f"{at}.mlp.gate_proj", inner, width),
            up=_clamped_linear(r, f"{at}.mlp.up_proj", inner, width),
            output=_clamped_linear(r, f"{at}.mlp.down_proj", width, inner),
            activation=r.activation("hidden_activation"),
        )
        mixer_norms = Norms(before=norm(f"{at}.input"), after=norm(f"{at}.post_attention"))
        mlp_norms = Norms(before=norm(f"{at}.pre_feedforward"), after=norm(f"{at}.post_feedforward"))
        return Layer(_gemma4_attention(r, f"{at}.self_attn"), mlp, mixer_norms, mlp_norms)

    projection = r.linear(f"{root}.patch_embedder.input_proj", width, 3 * patch**2)
    embedding = Embedding(projection.weight, patches=replace(projection, sensitive=True))
    layers = tuple(map(layer, range(r["num_hidden_layers"])))
    table = r.tensor(f"{root}.patch_embedder.position_embedding_table", 2, r["position_embedding_size"], width)
    connector = Connector(
        merge,
        output=r.linear("model.embed_vision.embedding_projection", text_width, width),
        norm=Norm(width, r["rms_norm_eps"], weight=None),
        mean_scale=math.sqrt(width),
    )
    return TowerConfig(
        encoder=ModelConfig(embedding, layers, Head(norm=None, output=None), LARGEST_GEMMA4_BUDGET * merge**2),
        positions=Positions("axes", table),
        connector=connector,
        patch_size=patch,
        placeholder=whole.get("image_token_id", 258880),
        filler=text.get("pad_token_id", 0),  # whose per-layer embedding a picture's tokens take
        frame=(whole.get("boi_token_id", 255999), whole.get("eoi_token_id", 258882)),
    )


def _gemma4_attention(r: Reader, at: str) -> Attention:
    """Returns a layer's attention.

    Gemma turns each half of a head by itself. Queries and keys are read with their two middle quarters swapped, which
    gives the usual pairs, and changes no score.
    """
    width = r["hidden_size"]
    heads = r["num_attention_heads"]
    kv_heads = r["num_key_value_heads"]
    size = r["head_dim"]

    def swapped(head_count: int) -> list[range]:
        starts = [head * size + quarter * size // 4 for head in range(head_count) for quarter in (0, 2, 1, 3)]
        return [range(start, start + size // 4) for start in starts]

    def head_norm(name: str) -> Norm:
        return Norm(size, r["rms_norm_eps"], r.tensor(f"{at}.{name}.weight", size).rows(swapped(1)))

    return Attention(
        heads,
        kv_heads,
        size,
        qkv=(
            _clamped_linear(r, f"{at}.q_proj", heads * size, width).rows(*swapped(heads)),
            _clamped_linear(r, f"{at}.k_proj", kv_heads * size, width).rows(*swapped(kv_heads)),
            _clamped_linear(r, f"{at}.v_proj", kv_heads * size, width),
        ),
        output=_clamped_linear(r, f"{at}.o_proj", width, heads * size),
        scale=1,
        rope=_axial_rope(r, size, theta=100, axes=(COLUMN, ROW)),
        norms=(head_norm("q_norm"), head_norm("k_norm"), Norm(size, r["rms_norm_eps"], weight=None)),
        bidirectional=True,
    )


def _clamped_linear(r: Reader, at: str, outputs: int, inputs: int) -> Linear:
    linear = r.linear(f"{at}.linear", outputs, inputs)
    if not r.get("use_clipped_linears"):
        return linear
    return replace(
        linear,
        input_bounds=Bounds(r.scalar(f"{at}.input_min", shape=()), r.scalar(f"{at}.input_max", shape=())),
        output_bounds=Bounds(r.scalar(f"{at}.output_min", shape=()), r.scalar(f"{at}.output_max", shape=())),
    )


def _attention(heads: int, qkv: tuple[Linear, ...], output: Linear, rope: Rope | None) -> Attention:
    size = output.outputs // heads
    return Attention(heads, heads, size, qkv, output, scale=size**-0.5, rope=rope, bidirectional=True)


def _patch_convolution(r: Reader, at: str, width: int, *kernel: int) -> Embedding:
    """Returns the embedding of patches by a convolution whose stride is its size, which makes it a projection."""
    weight = r.tensor(f"{at}.weight", width, *kernel).flattened()
    return Embedding(weight, patches=Linear(weight, r.tensor(f"{at}.bias", width), sensitive=True))


def _axial_rope(r: Reader, head_size: int, theta: float, axes: tuple[int, int]) -> Rope:
    """Returns the RoPE in which each of two axes turns half of a head's pairs, at the same frequencies."""
    settings = {"rope_theta": r.get("rope_theta", theta)} | r.get("rope_parameters", {})
    if settings.pop("rope_type", "axial") not in ("axial", "default"):
        raise UnsuitableRunner("its tower has another kind of RoPE")
    half = read_rope(settings, head_size // 2, context=1)
    first, second = axes
    return Rope(half.frequencies + half.frequencies, axes=(first,) * half.pairs + (second,) * half.pairs)


# By the model_type of the whole model. A reader also takes the whole config.json, and the language model's width.
TOWERS: dict[str, Callable[[Reader, Json, int], TowerConfig]] = {
    "gemma4": gemma4,
    "idefics3": idefics3,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "smolvlm": idefics3,
}
