"""This module gives a GGUF file's tensors their Hugging Face names.

It also undoes what llama.cpp's converter did to their values.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kobento.runners.gguf.blocks import Blocks
from kobento.runners.weights.floats import Array, widened
from kobento.runners.weights.source import StoredRows, StoredTensor

Tensors = dict[str, StoredTensor]

# The modules outside the layers, and under `blk` the layers' own prefix.
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head", "blk": "model.layers"}
# The modules of a layer. `#` stands for an expert's number.
_INNER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_exps": f"mlp.experts.#.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
}
_GEMMA = {
    "ffn_norm": "pre_feedforward_layernorm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_QWEN3_5 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_BERT_EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
# The names in which a model_type differs from those above.
_OWN_NAMES = {
    "bert": {
        **_BERT_EMBEDDINGS,
        "position_embd": "embeddings.position_embeddings",
        "blk": "encoder.layer",
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    },
    "nomic_bert": {
        **_BERT_EMBEDDINGS,
        "blk": "layers",
        "attn_output_norm": "post_attention_layernorm",
        "layer_output_norm": "post_mlp_layernorm",
    },
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router",
        **{f"ffn_{name}_exps": f"block_sparse_moe.experts.#.{name}_proj" for name in ("gate", "up", "down")},
    },
    "lfm2": {
        "token_embd_norm": "model.embedding_norm",
        "attn_norm": "operator_norm",
        **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in "qk"},
        "attn_output": "self_attn.out_proj",
        **{f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "conv", "out_proj")},
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_down": "feed_forward.w2",
        "ffn_up": "feed_forward.w3",
    },
    "gpt2": {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "blk": "transformer.h",
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
    "gpt_neox": {
        "token_embd": "gpt_neox.embed_in",
        "output_norm": "gpt_neox.final_layer_norm",
        "output": "embed_out",
        "blk": "gpt_neox.layers",
        "attn_qkv": "attention.query_key_value",
        "attn_output": "attention.dense",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    },
}
_WITH_ONE_QKV = ("gpt2", "gptneox", "phi3")  # architectures whose own checkpoints join q, k and v
# In their files the two values of a RoPE pair are neighbours. In transformers they are half a head apart.
_WITH_NEIGHBOURING_PAIRS = ("llama", "granite", "granitemoe", "smollm3")
_WITH_ONE_ADDED_TO_NORMS = ("gemma", "gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")


def separated(tensors: Tensors, architecture: str) -> Tensors:
    """Returns the tensors with those matrices taken apart that the converter may join for speed."""
    result = {}
    for name, tensor in tensors.items():
        layer, module, kind = _parsed(name)
        sizes = _joined_sizes(tensors, name, architecture)
        if not sizes:
            result[name] = tensor
            continue
        take = _rows_of_each_expert if module.endswith("_exps") else _indexed
        start = 0
        for part, size in sizes.items():
            result[f"blk.{layer}.{part}{kind}"] = take(tensor, slice(start, start + size))
            start += size
    return result


def _joined_sizes(tensors: Tensors, name: str, architecture: str) -> dict[str, int]:
    """Returns the number of rows of each module that is joined in a tensor, in order. It is empty if none is."""
    layer, module, _ = _parsed(name)
    rows = tensors[name].shape[-2 if module.endswith("_exps") else 0]
    if module == "ffn_gate_up_exps":
        return {"ffn_gate_exps": rows // 2, "ffn_up_exps": rows // 2}
    if module == "ssm_beta_alpha":
        return {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
    if module == "attn_qkv_gate":
        gate = tensors[f"blk.{layer}.ssm_out.weight"].shape[1]
        return {"attn_qkv": rows - gate, "attn_gate": gate}
    if module == "attn_qkv" and architecture not in _WITH_ONE_QKV and f"blk.{layer}.ssm_a" not in tensors:
        queries = tensors[f"blk.{layer}.attn_output.weight"].shape[1]
        if architecture.startswith("qwen35"):  # each query has a gate
            queries *= 2
        keys = (rows - queries) // 2
        return {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    return {}


def as_in_transformers(tensors: Tensors, settings: dict[str, Any], layers: int) -> Iterator[tuple[str, StoredTensor]]:
    """Yields each tensor with the name and the values that it has in transformers.

    A tensor that has no such name keeps its own. RoPE's tensors, and those of layers past `layers`, are left out.
    """
    model_type = settings["model_type"]
    experts = settings.get("num_experts") or settings.get("num_local_experts", 0)
    names = _OUTER | _INNER | _OWN_NAMES.get(model_type, {})
    for name, stored in tensors.items():
        layer, module, kind = _parsed(name)
        if module.startswith("rope_") or int(layer or 0) >= layers:
            continue
        if module + kind in names:
            known = names[module + kind]
        elif module in names:
            known = names[module] + kind
        else:
            yield name, stored
            continue
        if layer:
            known = f"{names['blk']}.{layer}.{known}"
        tensor = _restored(module, stored, settings)
        if "#" in known:
            for expert in range(experts):
                yield known.replace("#", str(expert)), _indexed(tensor, expert)
        else:
            yield known, tensor


def _parsed(name: str) -> tuple[str, str, str]:
    """Returns the parts of a tensor's name: any layer's number, the module, and any `.weight` or `.bias`."""
    match = re.fullmatch(r"(?:blk\.([0-9]+)\.)?(.*?)(\.weight|\.bias|)", name, re.DOTALL)
    assert match
    return match[1] or "", match[2], match[3]


def _restored(module: str, tensor: StoredTensor, settings: dict[str, Any]) -> StoredTensor:
    """Returns the tensor with the converter's changes to its order, shape and values undone."""
    model_type = settings["model_type"]
    rows = tensor.shape[0]
    if module == "token_types" and len(tensor.shape) == 1:  # a table of one row has lost that axis
        return _indexed(tensor, np.s_[None, :])
    if module in ("attn_q", "attn_k") and model_type in _WITH_NEIGHBOURING_PAIRS:
        return _indexed(tensor, _swapped(rows, first=settings["head_dim"] // 2, second=2, run=1))
    if module == "attn_qkv" and model_type == "gpt_neox":  # in the file, all the queries come first
        heads = settings["num_attention_heads"]
        return _indexed(tensor, _swapped(rows, first=3, second=heads, run=rows // 3 // heads))
    if module.endswith("_norm") and module != "ssm_norm" and model_type in _WITH_ONE_ADDED_TO_NORMS:
        return _computed(tensor, lambda values: values - 1)
    if module == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
        return _indexed(tensor, np.s_[None, :])
    if (module in _QWEN3_5 or module == "ssm_dt") and model_type.startswith("qwen3_5"):
        tensor = _heads_by_key(module, tensor, settings)
    if module == "ssm_a":
        return _computed(tensor, lambda values: np.log(-values))
    if module in ("ssm_conv1d", "shortconv.conv"):
        return _indexed(tensor, np.s_[:, None])
    return tensor


def _heads_by_key(module: str, tensor: StoredTensor, settings: dict[str, Any]) -> StoredTensor:
    """Returns a delta layer's tensor with its value heads in transformers' order.

    There, the value heads that share a key are neighbours. In the file, the keys take turns.
    """
    key_heads = settings["linear_num_key_heads"]
    value_heads = settings["linear_num_value_heads"]
    value_size = settings["linear_value_head_dim"]
    if key_heads == value_heads or module == "ssm_norm":
        return tensor

    def by_key(count: int, run: int) -> Array:
        return _swapped(count, first=value_heads // key_heads, second=key_heads, run=run)

    if module == "ssm_out":  # its heads are columns, which a quantised tensor rearranges as it is decoded
        if isinstance(tensor.decoder, Blocks):
            order = tuple(by_key(value_heads, run=1).tolist())
            return tensor._replace(decoder=replace(tensor.decoder, order=order, run=value_size))
        return _indexed(tensor, np.s_[:, by_key(tensor.shape[1], run=value_size)])
    rows_per_head = value_size if module in ("attn_qkv", "attn_gate", "ssm_conv1d") else 1
    values_from = tensor.shape[0] - value_heads * rows_per_head  # after any queries and keys
    values = values_from + by_key(value_heads * rows_per_head, run=rows_per_head)
    return _indexed(tensor, np.concatenate([np.arange(values_from), values]))


def _swapped(count: int, first: int, second: int, run: int) -> Array:
    """Returns the indices that turn [..., first, second, run] into [..., second, first, run]."""
    return np.arange(count).reshape(-1, first, second, run).swapaxes(1, 2).reshape(-1)


def _indexed(tensor: StoredTensor, index: Any) -> StoredTensor:
    """Returns `tensor[index]`, without reading it. If it is quantised, the index must leave each row whole."""
    # numpy works the shape out, on an array whose items take no memory.
    shape = np.empty(tensor.shape, np.dtype([]))[index].shape
    if isinstance(index, tuple):  # a file can be indexed only along the first axis
        return tensor._replace(shape=shape, open=lambda: tensor.read()[index])
    return tensor._replace(shape=shape, open=lambda: tensor.open()[index])


@dataclass(frozen=True)
class _ExpertRows:
    """These are the same rows of each matrix in a stack. One expert's can be read without the others'."""

    stack: StoredRows
    rows: slice

    def __getitem__(self, expert: int) -> StoredRows:
        return self.stack[expert][self.rows]


def _rows_of_each_expert(tensor: StoredTensor, rows: slice) -> StoredTensor:
    return _indexed(tensor, np.s_[:, rows])._replace(open=lambda: _ExpertRows(tensor.open(), rows))


def _computed(tensor: StoredTensor, function: Callable[[Array], Array]) -> StoredTensor:
    """Returns a tensor whose values are a function of this one's. That is a vector, which llama.cpp never quantises."""
    if tensor.decoder:
        return tensor._replace(decoder=None)  # so that a reader refuses its type
    return StoredTensor("F32", tensor.shape, lambda: function(widened(tensor.read())))
