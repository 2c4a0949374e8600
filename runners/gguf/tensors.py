"""Gives a GGUF file's tensors their Hugging Face names, and undoes what llama.cpp's converter did to their values."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from kobento.runners.gguf.blocks import Blocks
from kobento.runners.weights.floats import Array, widened
from kobento.runners.weights.source import StoredRows, StoredTensor

Tensors = dict[str, StoredTensor]

# The modules outside the layers, and under `blk` the layers' own prefix.
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head", "blk": "model.layers"}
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
# Where a model_type differs.
_OWN_NAMES = {
    **dict.fromkeys(("gemma2", "gemma3_text", "gemma4_text"), _GEMMA),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _QWEN3_5),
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
_WITH_ONE_QKV = ("gpt2", "gptneox", "phi3")  # architectures whose own checkpoints have it
_WITH_NEIGHBOURING_PAIRS = ("llama", "granite", "granitemoe", "smollm3")  # for RoPE, where transformers has halves
_WITH_ONE_ADDED_TO_NORMS = ("gemma", "gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")


def separated(tensors: Tensors, architecture: str) -> Tensors:
    """Takes apart the matrices that the converter may join for speed."""
    result = {}
    for name, tensor in tensors.items():
        layer, module, kind = _parsed(name)
        sizes = {}
        rows = tensor.shape[-2 if module.endswith("_exps") else 0]
        if module == "ffn_gate_up_exps":
            sizes = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), rows // 2)
        elif module == "ssm_beta_alpha":
            sizes = dict.fromkeys(("ssm_beta", "ssm_alpha"), rows // 2)
        elif module == "attn_qkv_gate":
            gate = tensors[f"blk.{layer}.ssm_out.weight"].shape[1]
            sizes = {"attn_qkv": rows - gate, "attn_gate": gate}
        elif module == "attn_qkv" and architecture not in _WITH_ONE_QKV and f"blk.{layer}.ssm_a" not in tensors:
            has_gates = architecture.startswith("qwen35")
            queries = tensors[f"blk.{layer}.attn_output.weight"].shape[1] * (1 + has_gates)
            sizes = {"attn_q": queries} | dict.fromkeys(("attn_k", "attn_v"), (rows - queries) // 2)
        for part, (start, stop) in zip(sizes, pairwise(accumulate(sizes.values(), initial=0)), strict=True):
            take = _rows_of_each_expert if module.endswith("_exps") else _indexed
            result[f"blk.{layer}.{part}{kind}"] = take(tensor, slice(start, stop))
        if not sizes:
            result[name] = tensor
    return result


def as_in_transformers(tensors: Tensors, settings: dict[str, Any], layers: int) -> Iterator[tuple[str, StoredTensor]]:
    """A tensor that has no such name keeps its own."""
    model_type = settings["model_type"]
    experts = settings.get("num_experts") or settings.get("num_local_experts", 0)
    names = _OUTER | _INNER | _OWN_NAMES.get(model_type, {})
    for name, stored in tensors.items():
        layer, module, kind = _parsed(name)
        if module.startswith("rope_") or int(layer or 0) >= layers:
            continue
        if not (known := names.get(module + kind) or (module in names and names[module] + kind)):
            yield name, stored
            continue
        known = f"{names['blk']}.{layer}.{known}" if layer else known
        tensor = _restored(module, stored, settings)
        if "#" in known:
            yield from ((known.replace("#", str(n)), _indexed(tensor, n)) for n in range(experts))
        else:
            yield known, tensor


def _parsed(name: str) -> tuple[str, str, str]:
    """Any layer's number, the module, and any `.weight` or `.bias`."""
    match = re.fullmatch(r"(?:blk\.([0-9]+)\.)?(.*?)(\.weight|\.bias|)", name, re.DOTALL)
    assert match
    return match[1] or "", match[2], match[3]


def _restored(module: str, tensor: StoredTensor, settings: dict[str, Any]) -> StoredTensor:
    model_type = settings["model_type"]
    rows = tensor.shape[0]
    if module in ("attn_q", "attn_k") and model_type in _WITH_NEIGHBOURING_PAIRS:
        return _indexed(tensor, _swapped(rows, settings["head_dim"] // 2, 2, 1))
    if module == "attn_qkv" and model_type == "gpt_neox":  # all the queries come first
        heads = settings["num_attention_heads"]
        return _indexed(tensor, _swapped(rows, 3, heads, rows // 3 // heads))
    if module.endswith("_norm") and module != "ssm_norm" and model_type in _WITH_ONE_ADDED_TO_NORMS:
        return _computed(tensor, lambda values: values - 1)
    if module == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
        return _indexed(tensor, np.s_[None, :])
    if module in _QWEN3_5 or module == "ssm_dt":
        tensor = _heads_by_key(module, tensor, settings) if model_type.startswith("qwen3_5") else tensor
    if module == "ssm_a":
        return _computed(tensor, lambda values: np.log(-values))
    return _indexed(tensor, np.s_[:, None]) if module in ("ssm_conv1d", "shortconv.conv") else tensor


def _heads_by_key(module: str, tensor: StoredTensor, settings: dict[str, Any]) -> StoredTensor:
    """In transformers, the value heads that share a key are neighbours. In the file, the keys take turns."""
    keys, heads, size = (settings[f"linear_{name}"] for name in ("num_key_heads", "num_value_heads", "value_head_dim"))
    if keys == heads or module == "ssm_norm":
        return tensor
    if module == "ssm_out":
        if isinstance(tensor.decoder, Blocks):
            order = tuple(_swapped(heads, heads // keys, keys, 1).tolist())
            return tensor._replace(decoder=replace(tensor.decoder, order=order, run=size))
        return _indexed(tensor, np.s_[:, _swapped(tensor.shape[1], heads // keys, keys, size)])
    size = size if module in ("attn_qkv", "attn_gate", "ssm_conv1d") else 1
    values_from = tensor.shape[0] - heads * size  # after any queries and keys
    values = values_from + _swapped(heads * size, heads // keys, keys, size)
    return _indexed(tensor, np.concatenate([np.arange(values_from), values]))


def _swapped(count: int, first: int, second: int, run: int) -> Array:
    """The indices that turn [..., first, second, run] into [..., second, first, run]."""
    return np.arange(count).reshape(-1, first, second, run).swapaxes(1, 2).reshape(-1)


def _indexed(tensor: StoredTensor, index: Any) -> StoredTensor:
    """Of a quantised tensor, the index must leave each row whole."""
    shape = np.empty(tensor.shape, np.dtype([]))[index].shape  # its items take no memory
    if isinstance(index, tuple):  # a file can be indexed only along the first axis
        return tensor._replace(shape=shape, open=lambda: tensor.read()[index])
    return tensor._replace(shape=shape, open=lambda: tensor.open()[index])


@dataclass(frozen=True)
class _ExpertRows:
    """The same rows of each matrix in a stack. One expert's can be read without the others'."""

    stack: StoredRows
    rows: slice

    def __getitem__(self, expert: int) -> StoredRows:
        return self.stack[expert][self.rows]


def _rows_of_each_expert(tensor: StoredTensor, rows: slice) -> StoredTensor:
    return _indexed(tensor, np.s_[:, rows])._replace(open=lambda: _ExpertRows(tensor.open(), rows))


def _computed(tensor: StoredTensor, function: Callable[[Array], Array]) -> StoredTensor:
    """Of a vector, which llama.cpp never quantises."""
    if tensor.decoder:
        return tensor._replace(decoder=None)
    return StoredTensor("F32", tensor.shape, lambda: function(widened(tensor.read())))
