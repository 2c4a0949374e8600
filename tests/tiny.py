"""Tiny random models of every family, saved as real folders."""

import copy
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from kobento.runners.base import RunnerOptions
from kobento.runners.hf.loading import options_for_experts
from kobento.runners.loading.plan import plan_load

SPECIAL = ["<pad>", "<eos>", "<bos>", "<start>", "<end>"]
PAD, EOS, BOS, START, END = range(5)
VOCAB = 256 + len(SPECIAL)
WINDOW = 8
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)

# No size is a multiple of a vector or a panel.
_SIZES = {"hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 6, "max_position_embeddings": 640}
_MODERN = _SIZES | {"intermediate_size": 50, "num_key_value_heads": 2}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
_GEMMA4 = _MODERN | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "head_dim": 8,
    "global_head_dim": 40,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 22,  # with only a few, all gates may close, and the norm then magnifies any noise
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 3.0,
}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 48, "hidden_size": 48}
_MULTIPLIERS = {
    "embedding_multiplier": 3,
    "logits_scaling": 0.7,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
}
_GRANITE4 = _MODERN | _MULTIPLIERS | {"layer_types": ["attention"] * 2, "num_local_experts": 0}
_GRANITE4 |= {"shared_intermediate_size": 42, "mamba_n_heads": 6}
_QWEN3_5 = _MODERN | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
_QWEN3_5 |= {"linear_key_head_dim": 19, "linear_num_key_heads": 2}
_QWEN3_5 |= {"linear_value_head_dim": 83, "linear_num_value_heads": 6}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
_SHARED_EXPERT = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 28}
_LFM3 = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "conv", "full_attention"], "head_dim": 12}
_LFM3 |= {"sliding_window": WINDOW}
_MINISTRAL3_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 16}
_MINISTRAL3_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.2}
BOUNDARY = 44
_LONGROPE = {
    "original_max_position_embeddings": BOUNDARY,
    "rope_parameters": {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.2, 1.5],
        "long_factor": [2.0, 5.0, 9.0],
    },
}

DENSE = {
    "llama": ("llama", _MODERN | {"tie_word_embeddings": True}),
    "llama-biased": ("llama", _MODERN | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama3": ("llama", _MODERN | {"rope_parameters": _LLAMA3_ROPE | {"low_freq_factor": 1, "high_freq_factor": 4}}),
    "mistral": ("mistral", _MODERN | {"sliding_window": WINDOW, "head_dim": 70}),
    "ministral3": ("ministral3", _MODERN | {"head_dim": 10, "rope_parameters": _MINISTRAL3_ROPE}),
    "qwen2": ("qwen2", _MODERN | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}}),
    "qwen3": ("qwen3", _MODERN | _MIXED | {"use_sliding_window": True, "head_dim": 10}),
    "gpt2": ("gpt2", _SIZES | {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2-odd": ("gpt2", _SIZES | {"hidden_size": 15, "num_attention_heads": 3, "n_inner": 7}),
    "gemma": ("gemma", _MODERN | {"head_dim": 12}),
    "gemma2": ("gemma2", _MODERN | _MIXED | {"head_dim": 12, "attn_logit_softcapping": 0.3}),
    "gemma3": ("gemma3_text", _MODERN | _MIXED | {"head_dim": 12, "query_pre_attn_scalar": 20}),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4-k-eq-v": ("gemma4_text", _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "opt": ("opt", _SIZES | {"ffn_dim": 50, "word_embed_proj_dim": 36}),
    "opt-350m": ("opt", _SIZES | {"ffn_dim": 50, "word_embed_proj_dim": 20, "do_layer_norm_before": False}),
    "llama-dynamic": ("llama", _MODERN | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "granite": ("granite", _MODERN | _MULTIPLIERS | {"attention_bias": True, "mlp_bias": True}),
    "granite4": ("granitemoehybrid", _GRANITE4 | {"position_embedding_type": "rope"}),
    "smollm3": (
        "smollm3",
        _MODERN | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "phi3": ("phi3", _MODERN | {"sliding_window": WINDOW}),
    "phi4-mini": ("phi3", _MODERN | _LONGROPE | {"hidden_size": 48, "tie_word_embeddings": True}),
    "olmo2": ("olmo2", _MODERN),
    "gpt_neox": ("gpt_neox", _SIZES | {"intermediate_size": 50, "hidden_size": 96}),
}
HYBRID = {
    "lfm2": ("lfm2", _MODERN | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 7}),
    "lfm3": ("lfm3", _MODERN | _LFM3),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _QWEN3_5 | _SHARED_EXPERT | {"layer_types": ["full_attention", "linear_attention"]},
    ),
}
EXPERTS = {
    "granitemoe": (
        "granitemoe",
        _MODERN | _MULTIPLIERS | {"num_local_experts": 19, "num_experts_per_tok": 8, "intermediate_size": 52},
    ),
    "mixtral": ("mixtral", _MODERN | _EXPERTS | {"num_local_experts": 4, "sliding_window": WINDOW}),
    "qwen2_moe": ("qwen2_moe", _MODERN | _MIXED | _SHARED_EXPERT | {"use_sliding_window": True}),
    "qwen3_moe": (
        "qwen3_moe",
        _MODERN | _QWEN_EXPERTS | {"head_dim": 10, "norm_topk_prob": True, "mlp_only_layers": [1]},
    ),
}
FUSED = DENSE | HYBRID | EXPERTS
PACKED = {
    "olmo": ("olmo", _MODERN | {"hidden_size": 48}),
    "starcoder2": ("starcoder2", _MODERN | {"sliding_window": WINDOW}),
    "olmoe": ("olmoe", _MODERN | _EXPERTS | {"num_experts": 4}),
    "gpt_oss": ("gpt_oss", _MODERN | _MIXED | _EXPERTS | {"head_dim": 8, "num_local_experts": 4}),
}
PLAIN = {
    "mamba": ("mamba", {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "bloom": ("bloom", {"hidden_size": 36, "n_layer": 2, "n_head": 6}),
}
FAMILIES = FUSED | PACKED | PLAIN


def tokenizer(template=TEMPLATE, adds_bos=False, extra=()):
    """One token for each byte."""
    vocabulary = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([*SPECIAL, *extra])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    names = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def config(family, **changes):
    model_type, sizes = FAMILIES[family]
    ids = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": [EOS, END]}
    return AutoConfig.for_model(model_type, **copy.deepcopy(ids | sizes | changes))


def scramble(model):
    """No norm, bias or scalar keeps its neutral value, which would hide a mistake."""
    generator = torch.Generator().manual_seed(0)
    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    with torch.no_grad():
        for tensor in (*model.parameters(), *scalars):
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(tensor + 0.2 * noise if tensor.dim() == 1 else noise * tensor.shape[-1] ** -0.5)
        for name, tensor in model.named_parameters():
            if name.endswith("A_log"):
                tensor -= 6  # as they start, most heads would forget a token at once
        for name, norm in model.named_modules():
            if name.endswith("k_norm") and "Gemma4" in type(norm).__name__ and norm.with_scale:
                norm.weight *= len(norm.weight) ** -0.5  # Gemma 4 doesn't scale its scores, so this weight must
    return model.eval()


def model(family="llama", **changes):
    torch.manual_seed(0)
    settings = config(family, **changes)
    return scramble(AutoModelForCausalLM.from_config(settings, **options_for_experts(settings)))


def multimodal(family):
    """The class with a vision tower, around a text model of this family."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "qwen3_5":
        text = _QWEN3_5 | {"vocab_size": VOCAB, "eos_token_id": EOS}
        vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 36}
    else:
        text = config(family).to_dict()
    torch.manual_seed(0)
    whole = AutoConfig.for_model(family, text_config=copy.deepcopy(text), vision_config=vision)
    return scramble(AutoModelForImageTextToText.from_config(whole))


def save(folder, family="llama", *, words=None, dtype=torch.float32, **changes):
    model(family, **changes).to(dtype).save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def plan(family, weights="auto", threads=2, changed=lambda model: None, kv_bytes=1 << 24, **changes):
    """Its folder lasts as long as it does. For narrow weights, it is stored in bfloat16."""
    folder, made = tempfile.TemporaryDirectory(), model(family, **changes)
    changed(made)
    made.to(torch.float32 if weights in ("auto", "float32") else torch.bfloat16).save_pretrained(folder.name)
    opened = plan_load(Path(folder.name), RunnerOptions(weights, threads, kv_bytes, use_gpu=False))
    assert opened.description, opened.objection
    opened.description.weights.folder = folder
    return opened
