"""A matrix product for one or two rows, with the norm before it and the activation or the sum after it.

With so few rows, the time goes on reading the weights and on launches. Each program reads a few whole rows of the
matrix at once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kobento.runners.cpu.ops.activations import ACTIVATIONS
from kobento.runners.cuda import cards
from kobento.runners.cuda.rowwise import DeviceNorm, activated, normalised
from kobento.runners.models.config import Activation

FEW_ROWS = 2
TILE = 16384  # how many weights a program reads, which is also the most inputs that a matrix may have


class DeviceLinear(NamedTuple):
    matrix: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None
    scale: float


@triton.jit
def _dot(x, column, matrix, bias, output, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr):
    """Returns the products of `x` with the matrix's rows `output`, plus their biases."""
    at = matrix + output.to(tl.int64)[:, None] * INPUTS + column[None, :]
    weights = tl.load(at, mask=(output < OUTPUTS)[:, None] & (column < INPUTS)[None, :], other=0.0)
    sums = tl.sum(weights.to(tl.float32) * x[None, :], 1)
    if bias is not None:
        sums += tl.load(bias + output, mask=output < OUTPUTS, other=0.0).to(tl.float32)
    return sums


@triton.jit
def _multiply(
    source, matrix, bias, scale, residual, target, norm_weight, norm_bias, epsilon,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    CENTRED: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    """Computes SPAN outputs of one row in each program.

    Neighbouring programs take the same weights for different rows, so the later ones find them in the cache.
    """
    row = tl.program_id(0) % ROWS
    output, column = tl.program_id(0) // ROWS * SPAN + tl.arange(0, SPAN), tl.arange(0, PADDED)
    x = tl.load(source + row * INPUTS + column, mask=column < INPUTS, other=0.0).to(tl.float32)
    if norm_weight is not None:
        x = normalised(x, column, norm_weight, norm_bias, epsilon, INPUTS, CENTRED)
    y = activated(_dot(x, column, matrix, bias, output, WIDTH, INPUTS) * scale, FUNCTION)
    if GATED:
        y *= _dot(x, column, matrix, bias, WIDTH + output, 2 * WIDTH, INPUTS) * scale
    if residual is not None:
        y += tl.load(residual + row * WIDTH + output, mask=output < WIDTH, other=0.0).to(tl.float32)
    tl.store(target + row * WIDTH + output, y, mask=output < WIDTH)


def multiply(
    source: torch.Tensor,
    norm: DeviceNorm | None,
    linear: DeviceLinear,
    *,
    activation: Activation = "identity",
    gated: bool = False,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns activation(linear(norm(source))), plus any residual. All the tensors must be contiguous.

    If it is `gated`, the product with the matrix's second half multiplies the activation of that with its first.
    """
    rows, inputs = source.shape
    halves = 2 if gated else 1
    width = len(linear.matrix) // halves
    target = source.new_empty(rows, width, dtype=linear.matrix.dtype if residual is None else torch.float32)
    padded = triton.next_power_of_2(inputs)
    # A program computes `span` outputs: no more than fit in a tile, and few enough to keep every processor busy.
    fitting = max(1, TILE // padded // halves)
    even_share = triton.cdiv(width, 2 * cards.card_of(source.device).processors)
    span = min(fitting, triton.next_power_of_2(even_share))
    norm_weight, norm_bias, epsilon, centred = norm or (None, None, 0.0, False)
    _multiply[(rows * triton.cdiv(width, span),)](
        source, linear.matrix, linear.bias, linear.scale, residual, target, norm_weight, norm_bias, epsilon,
        rows, inputs, padded, width, span, bool(centred), ACTIVATIONS[activation], gated, num_warps=8,
    )  # fmt: skip
    return target
