"""For each of llama.cpp's architectures, this module rebuilds the config.json that a file was written from.

It does so as far as that affects the logits.
"""

import math
from collections.abc import Callable

from kobento.runners.base import UnsuitableRunner
from kobento.runners.gguf.keys import Keys, Settings
from kobento.runners.models.families.parts import FULL, SLIDING


def _sizes(keys: Keys) -> Settings:
    """Returns the sizes that every architecture has."""
    keys.require("embedding_length_out", keys["embedding_length"])
    return {
        "vocab_size": keys.tensors["token_embd.weight"].shape[0],
        "pad_token_id": None,  # a class's default may lie outside the vocabulary
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        "hidden_size": keys["embedding_length"],
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys["attention.head_count"],
        "max_position_embeddings": keys["context_length"],
    }


def _rope(keys: Keys) -> Settings:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 1e4)}
    if (rotated := keys.get("rope.dimension_count", keys.head_size)) != keys.head_size:
        rope["partial_rotary_factor"] = (rotated + 0.5) / keys.head_size  # the count is rounded down from this
    context = keys["context_length"]
    original = {"original_max_position_embeddings": keys.get("rope.scaling.original_context_length", context)}
    if keys.has("rope_factors_long.weight"):
        keys.require("rope.scaling.type", "longrope", "none")
        factors = {f"{length}_factor": keys.numbers(f"rope_factors_{length}") for length in ("short", "long")}
        scale = keys.renamed(attention_factor="rope.scaling.attn_factor")
        return rope | {"rope_type": "longrope"} | original | factors | scale
    if keys.has("rope_freqs.weight"):  # of Llama 3's scaling, only each pair's divisor is left
        divisors = keys.numbers("rope_freqs")
        factors = {"short_factor": divisors, "long_factor": divisors}
        return rope | {"rope_type": "longrope", "factor": 1.0, "original_max_position_embeddings": context} | factors
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))  # the second is the key's older name
    if kind == "none" or not factor:
        return rope
    if kind == "yarn":
        rope |= original | keys.renamed(
            attention_factor="rope.scaling.yarn_attn_factor",
            beta_fast="rope.scaling.yarn_beta_fast",
            beta_slow="rope.scaling.yarn_beta_slow",
            truncate="rope.scaling.yarn_truncate",
        )
    return rope | {"rope_type": kind, "factor": factor}


def _llama_like(keys: Keys) -> Settings:
    """Returns the settings that Llama and the families after it share. A layer without attention has no KV heads."""
    heads = keys.by_layer("attention.head_count_kv" if "attention.head_count_kv" in keys else "attention.head_count")
    dense = {"intermediate_size": keys.by_layer("feed_forward_length")[0]} if "feed_forward_length" in keys else {}
    return {
        **_sizes(keys),
        **dense,
        "num_key_value_heads": max(heads),
        "head_dim": keys.head_size,
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(keys),
    }


def _biased(keys: Keys) -> Settings:
    """Returns the shared settings, and whether the attention has biases."""
    return _llama_like(keys) | {"attention_bias": keys.has("attn_output.bias")}


def _llama(keys: Keys) -> Settings:
    """Returns the settings of a Llama, or of a Mistral, whose window the file doesn't keep."""
    if keys.get("expert_count"):
        raise UnsuitableRunner("it is a Mixtral")
    return _biased(keys) | {"mlp_bias": keys.has("ffn_down.bias")}


def _smollm3(keys: Keys) -> Settings:
    settings = _llama(keys)
    if "attention.rope_pattern" in keys:  # in spite of the setting's name, both have 1 for a layer with RoPE
        settings["no_rope_layers"] = [int(has_rope) for has_rope in keys.by_layer("attention.rope_pattern")]
    return settings


def _granite(keys: Keys) -> Settings:
    if not keys.get("rope.scaling.finetuned", True):  # llama.cpp uses this key to say that there is no RoPE
        raise UnsuitableRunner("it is a Granite without RoPE")
    return _biased(keys) | keys.renamed(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )


def _experts(keys: Keys, count_name: str = "num_experts") -> Settings:
    return {count_name: keys["expert_count"], "num_experts_per_tok": keys["expert_used_count"]}


def _qwen_experts(keys: Keys, normalises: bool) -> Settings:
    """Returns the experts' settings. `normalises` says whether the chosen ones' weights add up to 1."""
    keys.require("expert_weights_norm", normalises)
    settings = _experts(keys) | {"norm_topk_prob": normalises}
    for name, tensor in keys.tensors.items():
        if name.endswith("ffn_down_exps.weight"):
            settings["moe_intermediate_size"] = tensor.shape[-1]
        if name.endswith("ffn_down_shexp.weight"):
            settings["shared_expert_intermediate_size"] = tensor.shape[-1]
    return settings


def _windows(keys: Keys, period: int, usual_window: int) -> Settings:
    """Returns the window and the layers that have it. The last layer of each period sees the whole context."""
    pattern = keys.get("attention.sliding_window_pattern", period)
    slides = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(keys.layers)]
    window = keys.get("attention.sliding_window", usual_window)
    kinds = [SLIDING if window and layer_slides else FULL for layer_slides in slides]
    return {"layer_types": kinds, "sliding_window": window or keys["context_length"]}


def _gemma(keys: Keys, period: int, layers_of_27b: int = 0, usual_window: int = 0) -> Settings:
    """Returns the settings that the Gemmas share from Gemma 2 on.

    The file doesn't say how the attention's scores are scaled. Only the 27B models differ in that, and they are
    recognised by their number of layers.
    """
    width_per_head = keys["embedding_length"] // keys["attention.head_count"]
    scalar = width_per_head if keys.layers == layers_of_27b else keys.head_size
    settings = _biased(keys) | _windows(keys, period, usual_window)
    settings["final_logit_softcapping"] = keys.get("final_logit_softcapping") or None
    if layers_of_27b:
        settings["query_pre_attn_scalar"] = scalar
    return settings


def _local_rope(keys: Keys) -> Settings:
    """Returns the RoPE settings of the layers with a sliding window."""
    return {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 1e4)}


def _gemma2(keys: Keys) -> Settings:
    """Returns the settings of a Gemma 2. The first files lack its window and its caps, which all sizes share."""
    keys.require("rope.freq_base_swa", keys.get("rope.freq_base", 1e4))
    return _gemma(keys, period=2, layers_of_27b=46, usual_window=4096) | {
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(keys: Keys) -> Settings:
    settings = _gemma(keys, period=6, layers_of_27b=62)
    return settings | {"rope_parameters": {FULL: _rope(keys), SLIDING: _local_rope(keys)}}


def _embedding_gemma(keys: Keys) -> Settings:
    keys.get("attention.causal")  # only marks the key as taken: llama.cpp looks both ways, whatever it says
    return _gemma3(keys) | {"use_bidirectional_attention": True}


def _gemma4(keys: Keys) -> Settings:
    if keys.get("expert_count"):
        raise UnsuitableRunner("it is a Gemma 4 with experts")
    keys.require("rope.dimension_count", keys.head_size)
    keys.require("rope.dimension_count_swa", keys["attention.key_length_swa"])
    settings = _gemma(keys, period=6)
    kinds = settings["layer_types"]
    kv_heads = dict(zip(kinds, keys.by_layer("attention.head_count_kv"), strict=True))
    divisors = keys.numbers("rope_freqs")  # 1 for a pair that rotates, and huge for one that doesn't
    rotated = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    first_full = f"blk.{kinds.index(FULL)}"
    keys_are_values = (
        f"{first_full}.attn_k.weight" in keys.tensors and f"{first_full}.attn_v.weight" not in keys.tensors
    )
    per_layer_table = keys.tensors.get("per_layer_token_embd.weight", keys.tensors["token_embd.weight"])
    return settings | {
        "rope_parameters": {FULL: rotated | {"rope_theta": keys["rope.freq_base"]}, SLIDING: _local_rope(keys)},
        "head_dim": keys["attention.key_length_swa"],
        "global_head_dim": keys.head_size,
        "num_key_value_heads": kv_heads.get(SLIDING, kv_heads[FULL]),
        "num_global_key_value_heads": kv_heads[FULL],
        "attention_k_eq_v": keys_are_values,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(keys.by_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": per_layer_table.shape[0],
    }


def _olmo2(keys: Keys) -> Settings:
    if keys.get("attention.sliding_window"):
        raise UnsuitableRunner("it is an Olmo 3")
    return _biased(keys)


def _phi3(keys: Keys) -> Settings:
    original = keys.get("rope.scaling.original_context_length", keys["context_length"])
    window = keys.get("attention.sliding_window") or None
    return _llama_like(keys) | {"sliding_window": window, "original_max_position_embeddings": original}


def _gpt2(keys: Keys) -> Settings:
    sizes = _sizes(keys)
    names = {
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    }
    return {names.get(name, name): size for name, size in sizes.items()} | {
        "n_inner": keys.tensors["blk.0.ffn_up.weight"].shape[0],
        "layer_norm_epsilon": keys["attention.layer_norm_epsilon"],
    }


def _gpt_neox(keys: Keys) -> Settings:
    return _sizes(keys) | {
        "intermediate_size": keys["feed_forward_length"],
        "layer_norm_eps": keys["attention.layer_norm_epsilon"],
        "rope_parameters": {"partial_rotary_factor": 1.0} | _rope(keys),
        "use_parallel_residual": keys["use_parallel_residual"],
        "attention_bias": keys.has("attn_output.bias"),
    }


def _lfm2(keys: Keys) -> Settings:
    settings = _llama_like(keys)
    settings["norm_eps"] = settings.pop("rms_norm_eps")
    return settings | {
        "layer_types": [FULL if heads else "conv" for heads in keys.by_layer("attention.head_count_kv")],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": keys["shortconv.l_cache"],
        "conv_bias": keys.has("shortconv.conv.bias"),
    }


def _qwen3_5(keys: Keys) -> Settings:
    recurrent = (f"blk.{index}.ssm_a" in keys.tensors for index in range(keys.layers))
    return _biased(keys) | {
        "rope_parameters": {"partial_rotary_factor": 1.0} | _rope(keys),
        "layer_types": ["linear_attention" if is_recurrent else FULL for is_recurrent in recurrent],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_num_value_heads": keys["ssm.time_step_rank"],
        "linear_value_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
    }


def _bert(keys: Keys) -> Settings:
    keys.require("attention.causal", False)
    return _sizes(keys) | {
        "intermediate_size": keys["feed_forward_length"],
        "layer_norm_eps": keys["attention.layer_norm_epsilon"],
        "type_vocab_size": math.prod(keys.tensors["token_types.weight"].shape[:-1]),
    }


def _plain_bert(keys: Keys) -> Settings:
    activation = keys.get("hidden_activation", "gelu")
    return _bert(keys) | {"hidden_act": activation}


def _nomic_bert(keys: Keys) -> Settings:
    return _bert(keys) | {"head_dim": keys.head_size, "rope_parameters": _rope(keys), "pad_token_id": 0}


# By general.architecture: the model_type, and the function that gives the other settings.
ARCHITECTURES: dict[str, tuple[str, Callable[[Keys], Settings]]] = {
    "gemma": ("gemma", _biased),
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "gpt2": ("gpt2", _gpt2),
    "gptneox": ("gpt_neox", _gpt_neox),
    "granite": ("granite", lambda keys: _llama(keys) | _granite(keys)),
    "granitemoe": ("granitemoe", lambda keys: _granite(keys) | _experts(keys, "num_local_experts")),
    "lfm2": ("lfm2", _lfm2),
    "llama": ("llama", _llama),
    "olmo2": ("olmo2", _olmo2),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _llama_like),
    "qwen2moe": (
        "qwen2_moe",
        lambda keys: _llama_like(keys) | _qwen_experts(keys, normalises=False) | {"qkv_bias": keys.has("attn_q.bias")},
    ),
    "qwen3": ("qwen3", _biased),
    "qwen35": ("qwen3_5_text", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", lambda keys: _qwen3_5(keys) | _qwen_experts(keys, normalises=True)),
    "qwen3moe": ("qwen3_moe", lambda keys: _biased(keys) | _qwen_experts(keys, normalises=True)),
    "smollm3": ("smollm3", _smollm3),
    # These are embedding models.
    "bert": ("bert", _plain_bert),
    "gemma-embedding": ("gemma3_text", _embedding_gemma),
    "nomic-bert": ("nomic_bert", _nomic_bert),
}
