"""These are the readers of GPT-2, OPT and GPT-NeoX.

They are older than Llama, and have LayerNorm, biases and no gate.
"""

from kobento.runners.models.config import MLP, Attention, Embedding, Head, Layer, Linear, ModelConfig, Norms
from kobento.runners.models.reader import Reader
from kobento.runners.models.rope import read_rope, rope_settings

_OPT_EPSILON = 1e-5  # of its norms, for which its config has no setting


def gpt2(r: Reader) -> ModelConfig:
    """Reads a GPT-2, or a JuliaGPT in its style. Its matrices are stored as [inputs, outputs]."""
    r.defaults(activation_function="gelu_new", layer_norm_epsilon=1e-5, n_positions=1024, tie_word_embeddings=True)
    r.defaults(n_embd=768, n_head=12, n_layer=12)
    r.require("add_cross_attention", None, False)
    r.ignore(r"\.attn\.(masked_)?bias$", settings=["summary_.*", "reorder_and_upcast_attn"])
    width = r["n_embd"]
    heads = r["n_head"]
    inner = r.get("n_inner", 4 * width)
    size = width // heads
    scale = size**-0.5 if r.get("scale_attn_weights", True) else 1

    def layer(i: int) -> Layer:
        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return r.linear(f"transformer.h.{i}.{name}", outputs, inputs, bias=True, transposed=True)

        qkv = tuple(linear("attn.c_attn", 3 * width, width).split(width, width, width))
        divisor = i + 1 if r.get("scale_attn_by_inverse_layer_idx") else 1
        output = linear("attn.c_proj", width, width)
        attention = Attention(heads, heads, size, qkv, output, scale=scale / divisor, rope=None)
        activation = r.activation("activation_function")
        up = linear("mlp.c_fc", inner, width)
        down = linear("mlp.c_proj", width, inner)
        mlp = MLP(gate=None, up=up, output=down, activation=activation)
        mixer_norm = r.layer_norm(f"transformer.h.{i}.ln_1", width, r["layer_norm_epsilon"])
        mlp_norm = r.layer_norm(f"transformer.h.{i}.ln_2", width, r["layer_norm_epsilon"])
        return Layer(attention, mlp, Norms(mixer_norm), Norms(mlp_norm))

    table, output = r.embedding_and_head("transformer.wte", width)
    embedding = Embedding(table, positions=r.tensor("transformer.wpe.weight", r["n_positions"], width))
    head = Head(r.layer_norm("transformer.ln_f", width, r["layer_norm_epsilon"]), Linear(output))
    return ModelConfig(embedding, tuple(map(layer, range(r["n_layer"]))), head, r["n_positions"])


def opt(r: Reader) -> ModelConfig:
    """Reads an OPT. OPT-350M has its norms after the sums, and embeddings that are narrower than its layers."""
    r.defaults(activation_function="relu", max_position_embeddings=2048, tie_word_embeddings=True)
    r.defaults(hidden_size=768, ffn_dim=3072, num_attention_heads=12, num_hidden_layers=12)
    body = "model.decoder"
    width = r["hidden_size"]
    narrow = r.get("word_embed_proj_dim", width)
    heads = r["num_attention_heads"]
    size = width // heads
    bias = r.get("enable_bias", True)
    affine = r.get("layer_norm_elementwise_affine", True)
    norms_first = r.get("do_layer_norm_before", True)

    def layer(i: int) -> Layer:
        at = f"{body}.layers.{i}"
        qkv = tuple(r.linear(f"{at}.self_attn.{name}_proj", width, width, bias) for name in ("q", "k", "v"))
        output = r.linear(f"{at}.self_attn.out_proj", width, width, bias)
        attention = Attention(heads, heads, size, qkv, output, scale=size**-0.5, rope=None)
        up = r.linear(f"{at}.fc1", r["ffn_dim"], width, bias)
        down = r.linear(f"{at}.fc2", width, r["ffn_dim"], bias)
        mlp = MLP(gate=None, up=up, output=down, activation=r.activation("activation_function"))
        mixer_norm = r.layer_norm(f"{at}.self_attn_layer_norm", width, _OPT_EPSILON, affine)
        mlp_norm = r.layer_norm(f"{at}.final_layer_norm", width, _OPT_EPSILON, affine)
        return Layer(attention, mlp, Norms(mixer_norm), Norms(mlp_norm), "sequential" if norms_first else "post_norm")

    table, output = r.embedding_and_head(f"{body}.embed_tokens", narrow)
    rows = range(2, r["max_position_embeddings"] + 2)  # the table's first two rows were for padding
    positions = r.tensor(f"{body}.embed_positions.weight", rows.stop, width).rows([rows])
    widen = r.linear(f"{body}.project_in", width, narrow) if narrow != width else None
    shrink = r.linear(f"{body}.project_out", narrow, width) if narrow != width else None
    has_norm = not r.get("_remove_final_layer_norm") and norms_first
    final_norm = r.layer_norm(f"{body}.final_layer_norm", width, _OPT_EPSILON, affine) if has_norm else None
    head = Head(final_norm, Linear(output), projection=shrink)
    layers = tuple(map(layer, range(r["num_hidden_layers"])))
    embedding = Embedding(table, projection=widen, positions=positions)
    return ModelConfig(embedding, layers, head, r["max_position_embeddings"])


def gpt_neox(r: Reader) -> ModelConfig:
    """Reads a GPT-NeoX or a Pythia. Each head's query, key and value are neighbours in one matrix."""
    r.defaults(hidden_act="gelu", layer_norm_eps=1e-5, max_position_embeddings=2048, tie_word_embeddings=False)
    r.ignore(r"attention\.(bias|masked_bias|rotary_emb\.inv_freq)$", settings=["is_decoder"])
    width = r["hidden_size"]
    inner = r["intermediate_size"]
    heads = r["num_attention_heads"]
    size = width // heads
    bias = r.get("attention_bias", True)
    older = {"rope_theta": r.get("rotary_emb_base", 1e4), "partial_rotary_factor": r.get("rotary_pct", 0.25)}
    settings = older | rope_settings(r, older["rope_theta"])
    rope = read_rope(settings, size, r["max_position_embeddings"], partial=True)

    def layer(i: int) -> Layer:
        at = f"gpt_neox.layers.{i}"
        joined = r.linear(f"{at}.attention.query_key_value", 3 * width, width, bias)
        runs = [range(start, start + size) for start in range(0, 3 * width, size)]
        qkv = tuple(joined.rows(*runs[kind::3]) for kind in range(3))
        output = r.linear(f"{at}.attention.dense", width, width, bias)
        up = r.linear(f"{at}.mlp.dense_h_to_4h", inner, width, bias=True)
        down = r.linear(f"{at}.mlp.dense_4h_to_h", width, inner, bias=True)
        mlp = MLP(gate=None, up=up, output=down, activation=r.activation("hidden_act"))
        mixer_norm = r.layer_norm(f"{at}.input_layernorm", width, r["layer_norm_eps"])
        mlp_norm = r.layer_norm(f"{at}.post_attention_layernorm", width, r["layer_norm_eps"])
        attention = Attention(heads, heads, size, qkv, output, scale=size**-0.5, rope=rope)
        parallel = r.get("use_parallel_residual", True)
        return Layer(attention, mlp, Norms(mixer_norm), Norms(mlp_norm), "parallel" if parallel else "sequential")

    table, output = r.embedding_and_head("gpt_neox.embed_in", width, head="embed_out")
    head = Head(r.layer_norm("gpt_neox.final_layer_norm", width, r["layer_norm_eps"]), Linear(output))
    layers = tuple(map(layer, range(r["num_hidden_layers"])))
    return ModelConfig(Embedding(table), layers, head, r["max_position_embeddings"])
