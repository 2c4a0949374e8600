"""Float32 arithmetic over 16-bit weights, which are widened as they are used."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kobento.runners.native.target import HOST_FEATURES

SLAB_VALUES = 1 << 20  # how many of a matrix's values are widened at a time
FEWEST_ROWS = 8  # below this, a step only waits for memory, and widening would add to that

HAS_BFLOAT16 = bool(HOST_FEATURES & {"avx512bf16", "amx-bf16", "bf16"})

# The torch functions that are computed in float32, beside `linear`.
_PRODUCTS = {
    "addmm",
    "baddbmm",
    "bmm",
    "conv1d",
    "matmul",
    "mm",
    "grouped_mm",
    "_grouped_mm",
    "layer_norm",
    "scaled_dot_product_attention",
}


class Widening(TorchFunctionMode):
    """A torch mode that computes products in float32.

    A product is rounded again only if all its inputs had 16 bits. With `from_the_start`, embeddings are widened too, so
    nothing is ever rounded.
    """

    def __init__(self, *, from_the_start: bool = False) -> None:
        super().__init__()
        self._from_the_start = from_the_start
        # One buffer serves every slab, because the heap would not reuse freed ones that lie between the outputs.
        self._slab = torch.empty(0)

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear and isinstance(args[1], torch.Tensor):  # a streamed matrix widens itself
            return self._linear(*args, **kwargs)
        if getattr(function, "__name__", "") in _PRODUCTS:
            dtypes = {value.dtype for value in (*args, *kwargs.values()) if _is_float(value)}
            result = function(*map(_widen, args), **{key: _widen(value) for key, value in kwargs.items()})
            return result.to(dtypes.pop()) if len(dtypes) == 1 else result
        result = function(*args, **kwargs)
        return result.float() if self._from_the_start and function is functional.embedding else result

    def _linear(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Computes a linear layer, widening its matrix a slab at a time."""
        few_rows = input.numel() < FEWEST_ROWS * input.shape[-1]
        if weight.dtype == torch.float32 or (few_rows and input.dtype == weight.dtype):
            return functional.linear(input, weight, bias)
        slabs = weight.split(max(1, SLAB_VALUES // weight.shape[1]))
        self._slab.resize_(slabs[0].shape)
        wide = input.float()
        outputs = torch.cat([functional.linear(wide, self._slab[: len(slab)].copy_(slab)) for slab in slabs], dim=-1)
        return (outputs if bias is None else outputs + bias).to(input.dtype)


def fastest_arithmetic(hf_model: Any, rows: int) -> contextlib.AbstractContextManager[Any]:
    """Returns the context in which the model computes this many rows fastest.

    That may be Widening: on a CPU without bfloat16 instructions torch emulates them, several times slower than float32.
    """
    emulated = hf_model.device.type == "cpu" and hf_model.dtype == torch.bfloat16 and not HAS_BFLOAT16
    return Widening() if emulated and rows >= FEWEST_ROWS else contextlib.nullcontext()


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _widen(value: Any) -> Any:
    return value.float() if _is_float(value) else value
