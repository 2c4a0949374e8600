"""These are the readers of the families with a mixture of experts."""

from dataclasses import replace
from typing import NamedTuple

from kobento.runners.base import UnsuitableRunner
from kobento.runners.models.config import MLP, Experts, Layer, Linear, ModelConfig, SharedExpert
from kobento.runners.models.families import parts
from kobento.runners.models.families.llama import granite_with
from kobento.runners.models.reader import Reader

_QWEN_DEFAULTS = parts.DEFAULTS | {"max_position_embeddings": 32768, "sliding_window": 4096, "decoder_sparse_step": 1}


class _Names(NamedTuple):
    """These are the names of a layer's router, and of its experts' matrices where they are stacked."""

    router: str
    gate_and_up: str
    down: str


_GRANITE_NAMES = _Names("router.layer.weight", "input_linear.weight", "output_linear.weight")
# transformers uses these in memory, and a training loop may save them.
_NAMES_IN_MEMORY = _Names("router.weight", "experts.gate_up_proj", "experts.down_proj")


def granite_moe(r: Reader) -> ModelConfig:
    r.defaults(**parts.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2})
    count = r["num_local_experts"]

    def experts(i: int) -> Experts:
        at = f"model.layers.{i}.block_sparse_moe"
        names = _GRANITE_NAMES if r.has(f"{at}.{_GRANITE_NAMES.router}") else _NAMES_IN_MEMORY
        mlps = _routed(r, at, count, r["intermediate_size"], names)
        return Experts(_router(r, f"{at}.{names.router}", count), mlps, r["num_experts_per_tok"], renormalised=True)

    return granite_with(r, parts.rope(r), experts)


def mixtral(r: Reader) -> ModelConfig:
    r.defaults(**parts.DEFAULTS | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5})
    r.defaults(num_key_value_heads=8, sliding_window=None, num_experts_per_tok=2)
    r.ignore(settings=["router_jitter_noise"])  # which is for training
    r.rename(".block_sparse_moe.", ".mlp.")
    rope = parts.rope(r, theta=1e6)
    count = r.get("num_experts", r.get("num_local_experts", 8))
    inner = r["intermediate_size"]

    def experts(i: int) -> Experts:
        at = f"model.layers.{i}.mlp"
        if r.has(f"{at}.experts.0.w1.weight"):
            activation = r.activation("hidden_act")
            mlps = tuple(parts.numbered_mlp(r, f"{at}.experts.{number}", inner, activation) for number in range(count))
        else:
            mlps = _routed(r, at, count, inner)
        return Experts(_router(r, f"{at}.gate.weight", count), mlps, r["num_experts_per_tok"], renormalised=True)

    def layer(i: int) -> Layer:
        return parts.layer(r, i, parts.attention(r, i, rope, bias=False, window=r["sliding_window"]), experts(i))

    return parts.model(r, layer)


def qwen2_moe(r: Reader) -> ModelConfig:
    r.defaults(**_QWEN_DEFAULTS, num_key_value_heads=16, qkv_bias=True, num_experts=60, num_experts_per_tok=4)
    rope = parts.rope(r)
    slides = r.get("use_sliding_window", False)
    window_layers = r.get("max_window_layers", 28)
    windows = parts.windows(r, lambda i: slides and i % 2 == 0 and i < window_layers)
    if any(window is not None for window in windows) and not slides:
        raise UnsuitableRunner("it lists sliding layers, but has no window")

    def layer(i: int) -> Layer:
        attention = parts.attention(r, i, rope, r["qkv_bias"], output_bias=False, window=windows[i])
        return parts.layer(r, i, attention, _qwen_mlp(r, i, r["num_experts"], has_shared=True))

    return parts.model(r, layer)


def qwen3_moe(r: Reader) -> ModelConfig:
    r.defaults(**_QWEN_DEFAULTS, num_key_value_heads=4, num_experts_per_tok=8)
    rope = parts.rope(r)
    stated = r["sliding_window"]  # it counts as read even if it is not used
    window = stated if r.get("use_sliding_window") else None
    count = r.get("num_experts", r.get("num_local_experts", 128))

    def layer(i: int) -> Layer:
        attention = parts.attention(r, i, rope, r["attention_bias"], norms=parts.head_norms(r, i), window=window)
        return parts.layer(r, i, attention, _qwen_mlp(r, i, count, has_shared=False))

    return parts.model(r, layer)


def _qwen_mlp(r: Reader, index: int, count: int, has_shared: bool) -> MLP | Experts:
    """Returns a layer's experts, or its MLP if the layer is dense. The tensors' shapes check the sizes in use."""
    r.ignore(settings=[".*intermediate_size", "num_experts_per_tok"])
    renormalise = r.get("norm_topk_prob", False)
    if (index + 1) % r["decoder_sparse_step"] != 0 or index in r.get("mlp_only_layers", ()) or not count:
        return parts.mlp(r, index)
    return qwen_experts(r, index, count, renormalise, has_shared)


def qwen_experts(r: Reader, index: int, count: int, renormalise: bool, has_shared: bool) -> Experts:
    at = f"model.layers.{index}.mlp"
    router = _router(r, f"{at}.gate.weight", count)
    mlps = _routed(r, at, count, r["moe_intermediate_size"])
    experts = Experts(router, mlps, r["num_experts_per_tok"], renormalised=renormalise)
    if not has_shared:
        return experts
    mlp = parts.mlp_at(r, f"{at}.shared_expert", r["shared_expert_intermediate_size"])
    return replace(experts, shared=SharedExpert(mlp, _router(r, f"{at}.shared_expert_gate.weight", count=1)))


def _router(r: Reader, name: str, count: int) -> Linear:
    return Linear(r.tensor(name, count, r["hidden_size"]), sensitive=True)


def _routed(r: Reader, at: str, count: int, inner: int, names: _Names = _NAMES_IN_MEMORY) -> tuple[MLP, ...]:
    """Returns the experts that a router chooses among. They are stored one by one, or stacked under `names`."""
    gate_and_up = f"{at}.{names.gate_and_up}"
    if not r.has(gate_and_up):
        return tuple(parts.mlp_at(r, f"{at}.experts.{number}", inner) for number in range(count))
    joined = r.tensor(gate_and_up, count, 2 * inner, r["hidden_size"]).unstacked()
    outputs = r.tensor(f"{at}.{names.down}", count, r["hidden_size"], inner).unstacked()
    halves = (Linear(weight).split(inner, inner) for weight in joined)
    activation = r.activation("hidden_act")
    return tuple(MLP(gate, up, Linear(out), activation) for (gate, up), out in zip(halves, outputs, strict=True))
