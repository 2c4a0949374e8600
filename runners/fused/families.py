"""The model families of the fused decoder, as data: where each one's stock class keeps its parts.

Sizes, biases, epsilons, scales and RoPE frequencies are read from those parts, so they can't differ from
what transformers would use. A part that a model lacks is skipped.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

from runners.fused.rowwise import GELU_ERF, GELU_TANH, RELU, SILU


@dataclass(frozen=True)
class Family:
    # Paths from the model's body.
    body: str = "model"
    embedding: str = "embed_tokens"
    positions: str | None = None  # learned positions; RoPE if there are none
    layers: str = "layers"
    final_norm: str = "norm"
    # Paths from a layer. Projections that are listed together become one matrix.
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # with two, the first gates the second
    mlp_out: str = "mlp.down_proj"
    # The norms on a branch's input, and on its output before that is added to the residual stream.
    attention_norms: tuple[str, str | None] = ("input_layernorm", None)
    mlp_norms: tuple[str, str | None] = ("post_attention_layernorm", None)
    norm_offset: float = 0  # a norm scales by its weight plus this
    # Keys of the config.
    activation: str = "hidden_act"
    window: str | None = None  # a window on every layer; otherwise each attention module knows its own
    attention_cap: str | None = None
    logit_cap: str | None = None


_LLAMA = Family()
_GEMMA = replace(_LLAMA, norm_offset=1)
_GEMMA2 = replace(
    _GEMMA,
    attention_norms=("input_layernorm", "post_attention_layernorm"),
    mlp_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    activation="hidden_activation",
    attention_cap="attn_logit_softcapping",
    logit_cap="final_logit_softcapping",
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, window="sliding_window"),
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": replace(_GEMMA2, attention_cap=None),
    "gemma4_text": replace(_GEMMA2, attention_cap=None, norm_offset=0),
    "gpt2": Family(
        body="transformer",
        embedding="wte",
        positions="wpe",
        layers="h",
        final_norm="ln_f",
        attention="attn",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
        attention_norms=("ln_1", None),
        mlp_norms=("ln_2", None),
        activation="activation_function",
    ),
    "opt": Family(
        body="model.decoder",
        positions="embed_positions",
        final_norm="final_layer_norm",
        attention_out="self_attn.out_proj",
        mlp_in=("fc1",),
        mlp_out="fc2",
        attention_norms=("self_attn_layer_norm", None),
        mlp_norms=("final_layer_norm", None),
        activation="activation_function",
    ),
}

ACTIVATIONS = {
    "silu": SILU,
    "swish": SILU,
    "gelu": GELU_ERF,
    "gelu_new": GELU_TANH,
    "gelu_fast": GELU_TANH,
    "gelu_pytorch_tanh": GELU_TANH,
    "relu": RELU,
}


def part(module: Any, path: str | None) -> Any:
    """The attribute at a dotted path, or None."""
    try:
        return operator.attrgetter(path)(module) if path else None
    except AttributeError:
        return None


def unsupported_part(config: Any) -> str | None:
    """What the fused decoder lacks for this model, if anything."""
    if (family := FAMILIES.get(config.model_type)) is None:
        return f"the family {config.model_type}"
    if (activation := getattr(config, family.activation)) not in ACTIVATIONS:
        return f"the activation {activation}"
    if getattr(config, "enable_moe_block", False):
        return "mixtures of experts"
    return None
