"""Finds out what a transformers model asks of its attention function, by running it on two tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from kobento.runners.base import UnsuitableRunner
from kobento.runners.hf.loading import use_attention

_PROBE = "kobento_probe"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
_UNDERSTOOD = ("position_ids", "s_aux", "probe")  # the tensors that an attention call may bring


@dataclass(frozen=True)
class AttentionCall:
    """What one call of the attention function needs from the KV cache."""

    store: int  # the call that writes its keys and values: itself, or an earlier one that it shares with
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None


@dataclass
class _Mask:
    """Stands in for a mask. Some models give their window only to the mask's builder."""

    window: int | None


def _record(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """Stands in for the attention function: it notes the call in `probe`, and returns zeros."""
    unknown = [name for name, item in kwargs.items() if isinstance(item, torch.Tensor) and name not in _UNDERSTOOD]
    if unknown or not isinstance(attention_mask, _Mask) or not getattr(module, "is_causal", True):
        raise UnsuitableRunner(f"its attention needs {', '.join(unknown) or 'a mask of its own'}")
    calls: list[tuple[AttentionCall, torch.Tensor, torch.Tensor]] = kwargs["probe"]
    store = len(calls)
    for earlier, earlier_key, earlier_value in calls:
        if earlier_key is key and earlier_value is value:
            store = earlier.store
            break
    call = AttentionCall(
        store=store,
        kv_heads=key.shape[1],
        key_size=key.shape[3],
        value_size=value.shape[3],
        window=attention_mask.window,
    )
    calls.append((call, key, value))
    return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(_PROBE, _record)
AttentionMaskInterface.register(_PROBE, lambda local_size=None, **_: _Mask(local_size))


def refuse_unpackable(hf_model: Any) -> None:
    """Raises UnsuitableRunner if the model would be wrong with several sequences in one row."""
    config = hf_model.config
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if set(kinds) - _ATTENTION_LAYERS or any(isinstance(module, torch.nn.Conv1d) for module in hf_model.modules()):
        raise UnsuitableRunner("it mixes tokens outside plain attention")
    if config.get_text_config() is not config:
        raise UnsuitableRunner("it is a multimodal model")
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise UnsuitableRunner("its RoPE would change with the longest sequence in a batch")
    probe(hf_model)


@torch.inference_mode()
def probe(hf_model: Any) -> list[AttentionCall]:
    """Returns the attention calls of a forward pass, in order. It leaves the model with no usable attention."""
    calls: list[tuple[AttentionCall, torch.Tensor, torch.Tensor]] = []
    use_attention(hf_model, _PROBE)
    try:
        zeros = torch.zeros(2, dtype=torch.long, device=hf_model.device)
        hf_model(zeros[None], use_cache=False, logits_to_keep=zeros, probe=calls)
    except (TypeError, AttributeError, KeyError, ValueError) as error:
        raise UnsuitableRunner("it doesn't leave attention to a replaceable function") from error
    if len(calls) < hf_model.config.num_hidden_layers:
        raise UnsuitableRunner("not all its layers use a replaceable attention function")
    return [call for call, _, _ in calls]
