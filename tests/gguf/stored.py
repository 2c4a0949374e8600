"""What write_files.py has put in files/."""

import random
from pathlib import Path

from tests import tiny

FILES = Path(__file__).with_name("files")
PROBE = random.Random(0).choices(range(tiny.VOCAB), k=60)
# write_embedders.py has stored the vectors of these.
EMBEDDED_TEXTS = ["A bento is a lunch in a box.", "Héllo  WORLD 😀 東京", "a [PAD] b [SEP] c", "x", "many words " * 20]

_CONVERTED = ["llama", "llama-biased", "llama3", "mistral", "qwen2", "qwen3", "gpt2", "gemma"]
_CONVERTED += ["gemma2", "gemma3", "gemma4", "gemma4-k-eq-v", "granite", "granite4", "smollm3", "phi3", "phi4-mini"]
_CONVERTED += ["olmo2", "gpt_neox", "lfm2", "qwen3_5", "qwen3_5_moe", "granitemoe", "qwen2_moe", "qwen3_moe"]

# In place of the models' settings that llama.cpp's files can't hold.
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None, "layer_types": ["full_attention"] * 2}
_SMALL_HEADS = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 16}
_PLAINER = {
    "llama-biased": {"hidden_act": "silu"},
    "mistral": {"sliding_window": None, "head_dim": 10},
    "qwen3": _NO_WINDOW,
    "qwen3_moe": {"mlp_only_layers": []},
    "qwen2_moe": _NO_WINDOW,
    "smollm3": _NO_WINDOW
    | {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4, "no_rope_layer_interval": 4},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "gemma2": {"query_pre_attn_scalar": 12},
    "gemma3": {"query_pre_attn_scalar": 12, "num_hidden_layers": 6, "layer_types": None},
    "gpt_neox": {"hidden_size": 48},
    "granite4": {"num_experts_per_tok": 0, "intermediate_size": 42},
    "granitemoe": {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 20},
    "qwen3_5": _SMALL_HEADS,
    "qwen3_5_moe": _SMALL_HEADS,
}

# By the file's name: the family, its changed settings, and the converter's flags.
CASES = {family: (family, _PLAINER.get(family, {}), ()) for family in _CONVERTED} | {
    "joined": ("qwen3_5_moe", _PLAINER["qwen3_5_moe"], ("--fuse-qkv", "--fuse-gate-up-exps")),
    "joined-llama": ("llama-biased", _PLAINER["llama-biased"], ("--fuse-qkv",)),
    "split": ("llama", {}, ("--split-max-tensors", "12", "--no-tensor-first-split")),
    "f16": ("llama", {}, ("--outtype", "f16")),
    "f32": ("llama", {}, ("--outtype", "f32")),
}


def _typed(**types):
    return [flag for tensor, kind in types.items() for flag in ("--tensor-type", f"{tensor}={kind}")]


_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 8}
_NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
_DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "linear_num_value_heads": 4, "head_dim": 16}
# The flags are the quantiser's.
QUANTISED = {
    "k-quants": ("llama", _WIDE, [*_typed(attn_q="q2_k", attn_k="q5_k", ffn_gate="q3_k", ffn_up="q3_k"), "Q4_K_M"]),
    "blocks-of-32": (
        "llama",
        _NARROW,
        [*_typed(attn_q="q4_1", attn_k="q5_0", attn_v="q5_1", ffn_down="iq4_nl", ffn_gate="q8_0"), "Q4_0"],
    ),
    "q8_0-hybrid": (
        "qwen3_5_moe",
        _NARROW | _DELTA | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
        ["Q8_0"],
    ),
    "q8_0-gemma4": (
        "gemma4",
        _NARROW | {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 32},
        ["Q8_0"],
    ),
    "q8_0-gpt2": ("gpt2", {"hidden_size": 64, "num_attention_heads": 4} | _PLAINER["gpt2"] | {"n_inner": 64}, ["Q8_0"]),
}
