"""The model families of the fused decoder, as data: where each one's transformers class keeps its parts.

Sizes, biases, epsilons, scales and RoPE frequencies are read from those parts, so they can't differ from
what transformers would use. A part that a model lacks is skipped.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from kobento.runners.cpu.activations import GELU_ERF, GELU_TANH, RELU, SILU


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


def weight_of(module: Any) -> torch.Tensor:
    """[outputs, inputs]"""
    return module.weight.detach().T if isinstance(module, Conv1D) else module.weight.detach()


def joined_bias(modules: Sequence[Any]) -> torch.Tensor:
    """Of projections that stand side by side, with zeros for one that has none."""
    return torch.cat([m.weight.new_zeros(len(weight_of(m))) if m.bias is None else m.bias for m in modules])


def epsilon_of(norm: Any) -> float:
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon


def qkv_projections(family: Family, layer: Any) -> list[Any]:
    """A Gemma 4 layer may have only queries, or take its values from the keys' projection."""
    projections = [module for path in family.qkv if (module := part(layer, path))]
    keys_are_values = part(layer, f"{family.attention}.use_alternative_attention") and projections[1:]
    return [*projections, projections[-1]] if keys_are_values else projections


class Rope(NamedTuple):
    name: str  # layers that turn by the same angles have the same name
    frequencies: torch.Tensor
    scale: float


def rope_of(body: Any, attention: Any) -> Rope:
    """Gemma 3 and 4 have frequencies for each kind of layer."""
    rotary = body.rotary_emb
    prefix = "" if hasattr(rotary, "inv_freq") else f"{attention.layer_type}_"
    return Rope(f"{prefix}angles", part(rotary, f"{prefix}inv_freq"), part(rotary, f"{prefix}attention_scaling"))


def why_not_fused(hf_model: Any) -> str | None:
    config = hf_model.config
    lacks = "the fused decoder lacks"
    if (family := FAMILIES.get(config.model_type)) is None:
        return f"{lacks} the family {config.model_type}"
    if (activation := getattr(config, family.activation)) not in ACTIVATIONS:
        return f"{lacks} the activation {activation}"
    if getattr(config, "enable_moe_block", False):
        return f"{lacks} mixtures of experts"
    return None
