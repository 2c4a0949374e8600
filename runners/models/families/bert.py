"""The encoders: BERT, and RoBERTa with its multilingual relatives."""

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
    return _encoder(r, "bert", "bert.pooler.dense", "classifier", None)


def roberta(r: Reader) -> ModelConfig:
    return _encoder(r, "roberta", "classifier.dense", "classifier.out_proj", r.get("pad_token_id", 1))


def _encoder(r: Reader, body: str, pooler: str, classifier: str, padding: int | None) -> ModelConfig:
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
    width, inner, heads = r["hidden_size"], r["intermediate_size"], r["num_attention_heads"]
    size = width // heads
    if width % heads:
        raise UnsuitableRunner("its heads don't fit its width")

    def norm(at: str) -> Norm:
        names = ("gamma", "beta") if r.has(f"{at}.LayerNorm.gamma") else ("weight", "bias")  # as TensorFlow had them
        weight, bias = (r.tensor(f"{at}.LayerNorm.{name}", width) for name in names)
        return Norm(width, r["layer_norm_eps"], weight, bias, centered=True)

    def layer(i: int) -> Layer:
        at = f"{body}.encoder.layer.{i}"

        def linear(name: str, outputs: int = width, inputs: int = width) -> Linear:
            return r.linear(f"{at}.{name}", outputs, inputs, bias=True)

        qkv = tuple(linear(f"attention.self.{name}") for name in ("query", "key", "value"))
        output = linear("attention.output.dense")
        attention = Attention(heads, heads, size, qkv, output, scale=size**-0.5, rope=None, bidirectional=True)
        up, down = linear("intermediate.dense", outputs=inner), linear("output.dense", inputs=inner)
        norms = Norms(norm(f"{at}.attention.output")), Norms(norm(f"{at}.output"))
        return Layer(attention, MLP(None, up, down, r.activation("hidden_act")), *norms, "post_norm")

    sizes = {"word": "vocab_size", "token_type": "type_vocab_size", "position": "max_position_embeddings"}
    words, types, positions = (
        r.tensor(f"{body}.embeddings.{name}_embeddings.weight", r[key], width) for name, key in sizes.items()
    )
    rows = range(padding or 0, positions.shape[0])
    encoder = Encoder(types, positions.rows([rows]), norm(f"{body}.embeddings"), padding)
    head = Head(None, None)
    if r.output == "labels":
        dense = replace(r.linear(pooler, width, width, bias=True), sensitive=True)
        head = Head(None, r.classifier(classifier, width, bias=True), pooler=dense)
    layers = tuple(map(layer, range(r["num_hidden_layers"])))
    return ModelConfig(Embedding(words), layers, head, len(rows) - (padding is not None), encoder)
