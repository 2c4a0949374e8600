"""These are the readers of the encoders: BERT, and RoBERTa with its multilingual relatives."""

from dataclasses import replace

from kobento.runners.base import UnsuitableRunner
from kobento.runners.models.config import (
    MLP,
    Attention,
    Embedding,
    Encoder,
    Head,
    Layer,
    Linear,
    ModelConfig,
    Norm,
    Norms,
)
from kobento.runners.models.reader import Reader


def bert(r: Reader) -> ModelConfig:
    return _encoder(r, body="bert", pooler="bert.pooler.dense", classifier="classifier", padding=None)


def roberta(r: Reader) -> ModelConfig:
    padding = r.get("pad_token_id", 1)
    return _encoder(r, body="roberta", pooler="classifier.dense", classifier="classifier.out_proj", padding=padding)


def _encoder(r: Reader, body: str, pooler: str, classifier: str, padding: int | None) -> ModelConfig:
    """Reads an encoder. `body`, `pooler` and `classifier` are the names of its modules.

    `padding` is the padding token's id, for a family whose table of positions starts at that row.
    """
    if r.output == "logits":
        raise UnsuitableRunner("the fused runner has this family only as an encoder")
    r.defaults(vocab_size=30522, hidden_size=768, num_hidden_layers=12, num_attention_heads=12, intermediate_size=3072)
    r.defaults(hidden_act="gelu", max_position_embeddings=512, type_vocab_size=2, layer_norm_eps=1e-12)
    r.require("position_embedding_type", None, "absolute")
    r.require("is_decoder", None, False)
    r.require("add_cross_attention", None, False)
    r.ignore(
        r"embeddings\.(position|token_type)_ids$", r"pooler\.", r"^(cls|lm_head)\.", settings=["tie_word_embeddings"]
    )
    width = r["hidden_size"]
    inner = r["intermediate_size"]
    heads = r["num_attention_heads"]
    size = width // heads
    if width % heads:
        raise UnsuitableRunner("its heads don't fit its width")

    def norm(at: str) -> Norm:
        names = ("gamma", "beta") if r.has(f"{at}.LayerNorm.gamma") else ("weight", "bias")  # as TensorFlow had them
        weight, bias = (r.tensor(f"{at}.LayerNorm.{name}", width) for name in names)
        return Norm(width, r["layer_norm_eps"], weight, bias, centred=True)

    def layer(i: int) -> Layer:
        at = f"{body}.encoder.layer.{i}"

        def linear(name: str, outputs: int = width, inputs: int = width) -> Linear:
            return r.linear(f"{at}.{name}", outputs, inputs, bias=True)

        qkv = tuple(linear(f"attention.self.{name}") for name in ("query", "key", "value"))
        output = linear("attention.output.dense")
        attention = Attention(heads, heads, size, qkv, output, scale=size**-0.5, rope=None, bidirectional=True)
        up = linear("intermediate.dense", outputs=inner)
        down = linear("output.dense", inputs=inner)
        mixer_norms = Norms(norm(f"{at}.attention.output"))
        mlp_norms = Norms(norm(f"{at}.output"))
        mlp = MLP(gate=None, up=up, output=down, activation=r.activation("hidden_act"))
        return Layer(attention, mlp, mixer_norms, mlp_norms, residual="post_norm")

    words = r.tensor(f"{body}.embeddings.word_embeddings.weight", r["vocab_size"], width)
    types = r.tensor(f"{body}.embeddings.token_type_embeddings.weight", r["type_vocab_size"], width)
    positions = r.tensor(f"{body}.embeddings.position_embeddings.weight", r["max_position_embeddings"], width)
    rows = range(padding or 0, positions.shape[0])
    encoder = Encoder(types, positions.rows([rows]), norm(f"{body}.embeddings"), padding)
    head = Head(norm=None, output=None)
    if r.output == "labels":
        dense = replace(r.linear(pooler, width, width, bias=True), sensitive=True)
        head = Head(norm=None, output=r.classifier(classifier, width, bias=True), pooler=dense)
    layers = tuple(map(layer, range(r["num_hidden_layers"])))
    context = len(rows) if padding is None else len(rows) - 1  # the first row is the padding token's
    return ModelConfig(Embedding(words), layers, head, context, encoder)
