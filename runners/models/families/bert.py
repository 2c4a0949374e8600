"""These are the readers of BERT, and of the encoders that keep its layers and its learned positions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from kobento.runners.base import UnsuitableRunner
from kobento.runners.models.config import (
    MLP,
    Activation,
    Attention,
    Embedding,
    Head,
    Layer,
    Linear,
    ModelConfig,
    Norm,
    Norms,
    Pooler,
    RelativeBias,
)
from kobento.runners.models.reader import Reader

# What an encoder was pretrained with, or once stored. A classifier reads its pooler all the same.
UNUSED_TENSORS = (r"embeddings\.(position|token_type)_ids$", r"pooler\.", r"^(cls|lm_head)\.", r"^vocab_\w+\.")


class _Sizes(NamedTuple):
    width: int
    inner: int
    heads: int
    layers: int
    epsilon: float
    activation: Activation


class _LayerNames(NamedTuple):
    """These are the names of a layer's modules."""

    qkv: tuple[str, str, str]
    attention_output: str
    attention_norm: str
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


_BERT = _LayerNames(
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
)
_MPNET = _LayerNames(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT = _LayerNames(
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)


def bert(r: Reader) -> ModelConfig:
    return _bert(r, body="bert", pooler="bert.pooler.dense", classifier="classifier", padding=None)


def roberta(r: Reader) -> ModelConfig:
    padding = r.get("pad_token_id", 1)
    return _bert(r, body="roberta", pooler="classifier.dense", classifier="classifier.out_proj", padding=padding)


def _bert(r: Reader, body: str, pooler: str, classifier: str, padding: int | None) -> ModelConfig:
    """Reads a BERT or a RoBERTa. `body`, `pooler` and `classifier` are the names of its modules."""
    r.defaults(vocab_size=30522, type_vocab_size=2)
    r.require("position_embedding_type", None, "absolute")
    r.require("is_decoder", None, False)
    r.require("add_cross_attention", None, False)
    sizes = _usual_sizes(r)
    types = r.tensor(f"{body}.embeddings.token_type_embeddings.weight", r["type_vocab_size"], sizes.width)
    return _model(
        r,
        replace(_embedding(r, body, sizes, padding), types=types),
        lambda i: _layer(r, f"{body}.encoder.layer.{i}", _BERT, sizes),
        sizes,
        head(r, sizes.width, pooler, "tanh", classifier),
    )


def mpnet(r: Reader) -> ModelConfig:
    """Reads an MPNet. Its layers share one relative bias, and token 1 is its padding whatever its settings say."""
    r.defaults(vocab_size=30527, relative_attention_num_buckets=32)
    r.require("relative_attention_num_buckets", 32)
    sizes = _usual_sizes(r)
    table = r.tensor("mpnet.encoder.relative_attention_bias.weight", 32, sizes.heads)
    bias = RelativeBias(table, tuple(map(_mpnet_bucket, range(-128, 129))))
    return _model(
        r,
        _embedding(r, "mpnet", sizes, padding=1),
        lambda i: _layer(r, f"mpnet.encoder.layer.{i}", _MPNET, sizes, bias),
        sizes,
        head(r, sizes.width, "classifier.dense", "tanh", "classifier.out_proj"),
    )


def _mpnet_bucket(distance: int) -> int:
    """Returns the bucket of a key that is so far after its query.

    Each side has 16. The first 8 hold one distance each, and from there two of them cover each doubling.
    """
    gap = abs(distance)
    bucket = gap if gap < 8 else min(15, 7 + (gap * gap // 64).bit_length())
    return bucket + 16 if distance > 0 else bucket


def distilbert(r: Reader) -> ModelConfig:
    r.defaults(vocab_size=30522, dim=768, hidden_dim=3072, n_heads=12, n_layers=6, activation="gelu")
    r.defaults(max_position_embeddings=512)
    r.ignore(settings=["sinusoidal_pos_embds"])  # such positions are stored like learned ones
    sizes = _Sizes(
        width=r["dim"],
        inner=r["hidden_dim"],
        heads=r["n_heads"],
        layers=r["n_layers"],
        epsilon=1e-12,
        activation=r.activation("activation"),
    )
    return _model(
        r,
        _embedding(r, "distilbert", sizes, padding=None),
        lambda i: _layer(r, f"distilbert.transformer.layer.{i}", _DISTILBERT, sizes),
        sizes,
        head(r, sizes.width, "pre_classifier", "relu", "classifier"),
    )


def head(r: Reader, width: int, pooler: str, activation: Activation | Literal["tanh"], classifier: str) -> Head:
    """Returns the head that gives an encoder's hidden states, or else that of a classifier with these modules."""
    r.require_encoder()
    if r.output != "labels":
        return Head(norm=None, output=None)
    dense = replace(r.linear(pooler, width, width, bias=True), sensitive=True)
    return Head(norm=None, output=r.classifier(classifier, width, bias=True), pooler=Pooler(dense, activation))


def head_size(width: int, heads: int) -> int:
    if width % heads:
        raise UnsuitableRunner("its heads don't fit its width")
    return width // heads


def _usual_sizes(r: Reader) -> _Sizes:
    r.defaults(hidden_size=768, num_hidden_layers=12, num_attention_heads=12, intermediate_size=3072)
    r.defaults(hidden_act="gelu", max_position_embeddings=512, layer_norm_eps=1e-12)
    return _Sizes(
        width=r["hidden_size"],
        inner=r["intermediate_size"],
        heads=r["num_attention_heads"],
        layers=r["num_hidden_layers"],
        epsilon=r["layer_norm_eps"],
        activation=r.activation("hidden_act"),
    )


def _norm(r: Reader, at: str, sizes: _Sizes) -> Norm:
    names = ("gamma", "beta") if r.has(f"{at}.gamma") else ("weight", "bias")  # as TensorFlow had them
    weight, bias = (r.tensor(f"{at}.{name}", sizes.width) for name in names)
    return Norm(sizes.width, sizes.epsilon, weight, bias, centred=True)


def _embedding(r: Reader, body: str, sizes: _Sizes, padding: int | None) -> Embedding:
    """Returns the embedding, without any types.

    `padding` is the padding token's id, for a family whose table of positions starts at that row.
    """
    at = f"{body}.embeddings"
    words = r.tensor(f"{at}.word_embeddings.weight", r["vocab_size"], sizes.width)
    positions = r.tensor(f"{at}.position_embeddings.weight", r["max_position_embeddings"], sizes.width)
    used = positions.rows([range(padding or 0, positions.shape[0])])
    return Embedding(words, positions=used, norm=_norm(r, f"{at}.LayerNorm", sizes), padding=padding)


def _layer(r: Reader, at: str, names: _LayerNames, sizes: _Sizes, bias: RelativeBias | None = None) -> Layer:
    def linear(name: str, outputs: int = sizes.width, inputs: int = sizes.width) -> Linear:
        return r.linear(f"{at}.{name}", outputs, inputs, bias=True)

    heads = sizes.heads
    size = head_size(sizes.width, heads)
    qkv = tuple(map(linear, names.qkv))
    output = linear(names.attention_output)
    attention = Attention(heads, heads, size, qkv, output, scale=size**-0.5, rope=None, bidirectional=True, bias=bias)
    up = linear(names.up, outputs=sizes.inner)
    mlp = MLP(gate=None, up=up, output=linear(names.down, inputs=sizes.inner), activation=sizes.activation)
    mixer_norms = Norms(_norm(r, f"{at}.{names.attention_norm}", sizes))
    mlp_norms = Norms(_norm(r, f"{at}.{names.mlp_norm}", sizes))
    return Layer(attention, mlp, mixer_norms, mlp_norms, residual="post_norm")


def _model(r: Reader, embedding: Embedding, layer_at: Callable[[int], Layer], sizes: _Sizes, end: Head) -> ModelConfig:
    r.ignore(*UNUSED_TENSORS, settings=["tie_word_embeddings"])
    assert embedding.positions
    rows = embedding.positions.shape[0]
    context = rows if embedding.padding is None else rows - 1  # the first row is the padding token's
    return ModelConfig(embedding, tuple(map(layer_at, range(sizes.layers))), end, context)
