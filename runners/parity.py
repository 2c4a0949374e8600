"""Compares a runner with the transformers forward pass on a short prompt, before it first serves a model."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kobento.runners.base import Chunk, Logits, Runner, blocks_for

PROBE_TOKENS = 20  # more than a block
DECODED_TOKENS = 3  # its last tokens are fed one at a time
WIDENED_ROWS = 4096

# Of `relative_error`. 16-bit and 8-bit runners round their inputs and their keys and values, not only their weights.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.05, torch.float16: 0.05, torch.int8: 0.15}


def probe_tokens(vocab_size: int, context: int) -> list[int]:
    return random.Random(0).choices(range(vocab_size), k=min(PROBE_TOKENS, context))


class _Float32Arithmetic(TorchFunctionMode):
    """Widens 16-bit weights as they are used, a slab at a time, so that the reference adds no rounding of its own."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.embedding:
            return function(*args, **kwargs).float()
        if function is functional.linear:
            inputs = args[0]
            weight = args[1]
            bias = args[2] if args[2:] else kwargs.get("bias")
            # One buffer for all slabs: the heap would not reuse freed ones that lie between the outputs.
            slabs = weight.split(WIDENED_ROWS)
            wide = torch.empty_like(weight[:WIDENED_ROWS], dtype=torch.float32)
            outputs = torch.cat([function(inputs, wide[: len(slab)].copy_(slab)) for slab in slabs], dim=-1)
            return outputs if bias is None else outputs + bias
        if function in (torch.addmm, functional.layer_norm):
            args = [_widen(value) for value in args]
            kwargs = {key: _widen(value) for key, value in kwargs.items()}
        return function(*args, **kwargs)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) else value


@torch.inference_mode()
def hf_logits(hf_model: Any, tokens: list[int], last: int = DECODED_TOKENS + 1, *, widen: bool = True) -> Logits:
    """[last, vocabulary]. With `widen`, in float32 arithmetic whatever the weights are stored in."""
    with _Float32Arithmetic() if widen else torch.no_grad():
        output = hf_model(torch.tensor([tokens], device=hf_model.device), use_cache=False)
    logits: Logits = output.logits[0, -last:].float().cpu().numpy()
    return logits


def on_host(logits: Any) -> Logits:
    return logits.cpu().numpy() if isinstance(logits, torch.Tensor) else logits.copy()


def runner_logits(runner: Runner, tokens: list[int], last: int = DECODED_TOKENS + 1) -> Logits:
    """The same rows from an idle runner: a prefill, then single tokens."""
    blocks = list(range(blocks_for(len(tokens))))
    prefill = max(1, len(tokens) - last + 1)
    spans = [(0, prefill), *((start, start + 1) for start in range(prefill, len(tokens)))]
    try:
        return np.array([on_host(runner.forward([Chunk(-1, tokens[a:b], a, blocks, 1)]))[0] for a, b in spans])
    finally:
        runner.release(-1)


def relative_error(logits: Logits, reference: Logits) -> float:
    """The largest difference, as a share of the largest logit (or of 1). NaN if either has one."""
    return float(np.abs(logits - reference).max() / max(1, np.abs(reference).max()))
