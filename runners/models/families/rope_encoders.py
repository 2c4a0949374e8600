"""These are the readers of the encoders that have RoPE and gated MLPs: ModernBERT, and nomic's BERT."""

from dataclasses import replace

from kobento.errors import ModelError
from kobento.runners.models.config import (
    MLP,
    Attention,
    Embedding,
    Head,
    Layer,
    ModelConfig,
    Norm,
    Norms,
    Pooler,
    Rope,
    Summary,
)
from kobento.runners.models.families import bert, parts
from kobento.runners.models.families.parts import FULL, SLIDING
from kobento.runners.models.reader import Reader
from kobento.runners.models.rope import read_rope, rope_settings

# These map parts of the names in nomic's published files to those in transformers' class.
_NOMICS_OWN_NAMES = {
    "encoder.layers.": "layers.",
    "emb_ln.": "embeddings.LayerNorm.",
    ".attn.out_proj.": ".self_attn.o_proj.",
    ".fc11.": ".up_proj.",
    ".fc12.": ".gate_proj.",
    ".fc2.": ".down_proj.",
    ".norm1.": ".post_attention_layernorm.",
    ".norm2.": ".post_mlp_layernorm.",
}


def modernbert(r: Reader) -> ModelConfig:
    """Reads a ModernBERT. Its norms come before the branches, and most of its layers see only a window."""
    r.defaults(vocab_size=50368, hidden_size=768, intermediate_size=1152, num_hidden_layers=22, num_attention_heads=12)
    r.defaults(hidden_activation="gelu", max_position_embeddings=8192, norm_eps=1e-5, local_attention=128)
    r.defaults(norm_bias=False, attention_bias=False, mlp_bias=False)
    r.ignore(r"^decoder\.", settings=["tie_word_embeddings", "decoder_bias", "sparse_.*", "deterministic_flash_attn"])
    width = r["hidden_size"]
    inner = r["intermediate_size"]
    heads = r["num_attention_heads"]
    size = bert.head_size(width, heads)
    period = r.get("global_attn_every_n_layers", 3)
    kinds = parts.layer_types(r, lambda i: i % period != 0)
    ropes = _modernbert_ropes(r, size)
    windows = {SLIDING: r["local_attention"] // 2 + 1, FULL: None}  # the setting counts both sides

    def layer(i: int) -> Layer:
        at = f"model.layers.{i}"
        qkv = tuple(r.linear(f"{at}.attn.Wqkv", 3 * width, width, r["attention_bias"]).split(width, width, width))
        output = r.linear(f"{at}.attn.Wo", width, width, r["attention_bias"])
        rope = ropes[kinds[i]]
        window = windows[kinds[i]]
        attention = Attention(
            heads, heads, size, qkv, output, scale=size**-0.5, rope=rope, window=window, bidirectional=True
        )
        gate, up = r.linear(f"{at}.mlp.Wi", 2 * inner, width, r["mlp_bias"]).split(inner, inner)
        mlp = MLP(gate, up, r.linear(f"{at}.mlp.Wo", width, inner, r["mlp_bias"]), r.activation("hidden_activation"))
        mixer_norm = _modernbert_norm(r, f"{at}.attn_norm") if i else None  # the embedding has just had one
        return Layer(attention, mlp, Norms(mixer_norm), Norms(_modernbert_norm(r, f"{at}.mlp_norm")))

    words = r.tensor("model.embeddings.tok_embeddings.weight", r["vocab_size"], width)
    embedding = Embedding(words, norm=_modernbert_norm(r, "model.embeddings.norm"))
    layers = tuple(map(layer, range(r["num_hidden_layers"])))
    return ModelConfig(embedding, layers, _modernbert_head(r), r["max_position_embeddings"])


def _modernbert_ropes(r: Reader, size: int) -> dict[str, Rope]:
    """Returns the RoPE of each kind of layer."""
    listed = r.get("rope_parameters", {})
    thetas = {FULL: r.get("global_rope_theta", 160000.0), SLIDING: r.get("local_rope_theta", 10000.0)}
    ropes = {}
    for kind, theta in thetas.items():
        settings = {"rope_theta": theta} | (listed.get(kind) or {}) | r.get("rope_scaling", {})
        ropes[kind] = read_rope(settings, size, r["max_position_embeddings"])
    return ropes


def _modernbert_norm(r: Reader, name: str) -> Norm:
    return r.layer_norm(name, r["hidden_size"], r["norm_eps"], biased=r["norm_bias"])


def _modernbert_head(r: Reader) -> Head:
    r.require_encoder()
    norm = _modernbert_norm(r, "model.final_norm")
    if r.output != "labels":
        r.ignore(r"^head\.", settings=["classifier_.*"])
        return Head(norm, output=None)
    r.defaults(classifier_pooling="cls", classifier_bias=False, classifier_activation="gelu")
    r.require("classifier_pooling", "cls", "mean")
    width = r["hidden_size"]
    dense = replace(r.linear("head.dense", width, width, r["classifier_bias"]), sensitive=True)
    return Head(
        norm,
        output=r.classifier("classifier", width, bias=True),
        summary=Summary("mean") if r["classifier_pooling"] == "mean" else None,
        pooler=Pooler(dense, r.activation("classifier_activation"), _modernbert_norm(r, "head.norm")),
    )


def nomic_bert(r: Reader) -> ModelConfig:
    """Reads nomic's BERT, whose norms come after the sums. It has no biases but those of its norms."""
    r.defaults(vocab_size=30528, hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12)
    r.defaults(hidden_act="silu", max_position_embeddings=2048, type_vocab_size=2, layer_norm_eps=1e-12)
    r.ignore(*bert.UNUSED_TENSORS, r"rotary_emb\.inv_freq$", settings=["tie_word_embeddings"])
    width = r["hidden_size"]
    settings = rope_settings(r, theta=1000.0)
    _refuse_what_only_its_code_computes(r, settings["rope_theta"])
    context = r["max_position_embeddings"]
    rope = read_rope(settings, r.get("head_dim", width // r["num_attention_heads"]), context)
    rope_type = settings.get("rope_type", settings.get("type", "default"))
    is_scaled = r.get("rotary_scaling_factor") or rope_type != "default"
    if not is_scaled:  # it is published with two limits, and the first is only the length that it was trained at
        context = max(context, r.get("n_positions", 0))

    for stored, held in _NOMICS_OWN_NAMES.items():
        r.rename(stored, held)
    embedding = Embedding(
        table=r.tensor("nomic_bert.embeddings.word_embeddings.weight", r["vocab_size"], width),
        types=r.tensor("nomic_bert.embeddings.token_type_embeddings.weight", r["type_vocab_size"], width),
        norm=r.layer_norm("nomic_bert.embeddings.LayerNorm", width, r["layer_norm_eps"]),
    )
    layers = tuple(_nomic_layer(r, i, rope) for i in range(r["num_hidden_layers"]))
    head = bert.head(r, width, "nomic_bert.pooler.dense", "tanh", "classifier")
    return ModelConfig(embedding, layers, head, context)


def _nomic_layer(r: Reader, index: int, rope: Rope) -> Layer:
    at = f"nomic_bert.layers.{index}"
    width = r["hidden_size"]
    heads = r["num_attention_heads"]
    size = r.get("head_dim", width // heads)
    all_heads = heads * size
    if r.has(f"{at}.attn.Wqkv.weight"):
        qkv = r.linear(f"{at}.attn.Wqkv", 3 * all_heads, width).split(all_heads, all_heads, all_heads)
    else:
        qkv = [r.linear(f"{at}.self_attn.{name}_proj", all_heads, width) for name in "qkv"]
    output = r.linear(f"{at}.self_attn.o_proj", width, all_heads)
    attention = Attention(heads, heads, size, tuple(qkv), output, scale=size**-0.5, rope=rope, bidirectional=True)
    mlp = parts.mlp_at(r, f"{at}.mlp", r["intermediate_size"])
    mixer_norms = Norms(r.layer_norm(f"{at}.post_attention_layernorm", width, r["layer_norm_eps"]))
    mlp_norms = Norms(r.layer_norm(f"{at}.post_mlp_layernorm", width, r["layer_norm_eps"]))
    return Layer(attention, mlp, mixer_norms, mlp_norms, residual="post_norm")


def _refuse_what_only_its_code_computes(r: Reader, theta: float) -> None:
    """Raises ModelError if a setting of nomic's own code asks for other maths than transformers' class has.

    That class reads none of these, so it could not stand in: it would give wrong vectors without a word.
    """
    computed = {
        "n_head": r["num_attention_heads"],
        "n_layer": r["num_hidden_layers"],
        "layer_norm_epsilon": r["layer_norm_eps"],
        "activation_function": {"silu": "swiglu", "gelu": "geglu"}.get(r["hidden_act"]),
        "rotary_emb_base": theta,
        "rotary_emb_fraction": 1,
        "rotary_emb_interleaved": False,
        "rotary_emb_scale_base": None,
        "causal": False,
        "prenorm": False,
        "parallel_block": False,
        "use_rms_norm": False,
        "moe_every_n_layers": 0,
    }
    for key, value in computed.items():
        if r.get(key) not in (None, value):
            raise ModelError(
                f"Only this model's own code follows its setting {key}={r.get(key)!r:.60}. If you trust that code, "
                "pass --trust-remote-code, or set `trust_remote_code: true` for it in models.yaml."
            )
