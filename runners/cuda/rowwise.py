"""Norms, RoPE and activations, each as one kernel: a small model's step is bound by launches. Sums are float32."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kobento.runners.cpu.ops.activations import ACTIVATIONS, GELU_ERF, GELU_TANH, RELU, SIGMOID, SILU
from kobento.runners.hf.attention import Pages
from kobento.runners.hf.device_batch import DeviceBatch
from kobento.runners.models.config import Activation

_SILU = tl.constexpr(SILU)
_GELU_TANH = tl.constexpr(GELU_TANH)
_GELU_ERF = tl.constexpr(GELU_ERF)
_RELU = tl.constexpr(RELU)
_SIGMOID = tl.constexpr(SIGMOID)
ACTIVATION_WIDTH = 1024  # how many columns a program activates


class DeviceNorm(NamedTuple):
    weight: torch.Tensor  # float32
    bias: torch.Tensor
    epsilon: float
    centred: bool


class DeviceRope(NamedTuple):
    frequencies: torch.Tensor  # [2, pair]: for a short sequence, and for a long one
    scale: float


@triton.jit
def normalised(x, column, weight, bias, epsilon, WIDTH: tl.constexpr, CENTRED: tl.constexpr):
    """Returns the norm of one row. `x` must be 0 past the width, and so is the result."""
    if CENTRED:
        x = tl.where(column < WIDTH, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * tl.load(weight + column, mask=column < WIDTH, other=0.0)
    return x + tl.load(bias + column, mask=column < WIDTH, other=0.0)


@triton.jit
def _normalise(
    source, addend, summed, residual, output, weight, bias, epsilon,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, CENTRED: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, PADDED)
    at = tl.program_id(0) * WIDTH + column
    inside = column < WIDTH
    x = tl.load(source + at, mask=inside, other=0.0).to(tl.float32)
    if addend is not None:
        x += tl.load(addend + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(summed + at, x, mask=inside)
    x = normalised(x, column, weight, bias, epsilon, WIDTH, CENTRED)
    if residual is not None:
        x += tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(output + at, x, mask=inside)


def normalise(
    source: torch.Tensor,
    addend: torch.Tensor | None,
    norm: DeviceNorm,
    residual: torch.Tensor | None,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns source + addend, and the norm of that sum plus the residual. All the tensors must be contiguous."""
    summed = source if addend is None else torch.empty_like(source, dtype=torch.float32)
    output = torch.empty_like(source, dtype=dtype if residual is None else torch.float32)
    width = len(norm.bias)
    _normalise[(source.numel() // width,)](
        source, addend, summed, residual, output, norm.weight, norm.bias, norm.epsilon,
        width, triton.next_power_of_2(width), norm.centred,
    )  # fmt: skip
    return summed, output


@triton.jit
def _rope_and_store_kv(
    qkv, queries, keys, values, slots, positions, past_boundary,
    frequencies, rope_scale, norms, epsilon, row_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEADS_PADDED: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    NORMED: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Normalises, rotates and stores heads.

    A program takes one token's heads of one kind: 0 is its queries, 1 its keys and 2 its values.
    """
    row, kind = tl.program_id(0), tl.program_id(1)
    head, column = tl.arange(0, HEADS_PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    real = head < tl.where(kind == 0, HEADS, KV_HEADS)
    is_rotated = column < 2 * PAIRS
    partner = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)
    source = qkv + row * row_stride + (tl.where(kind == 0, 0, HEADS + (kind - 1) * KV_HEADS) + head) * SIZE
    x = tl.load(source + column, mask=real & (column < SIZE), other=0.0).to(tl.float32)
    partner_x = tl.load(source + partner, mask=real & is_rotated, other=0.0).to(tl.float32)
    if NORMED:  # noqa: SIM102 (the first test is made when it is compiled)
        if kind < NORMED:
            scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
            x *= scale * tl.load(norms + kind * SIZE + column, mask=column < SIZE, other=0.0)
            partner_x *= scale * tl.load(norms + kind * SIZE + partner, mask=is_rotated, other=0.0)
    if PAIRS:
        frequency_at = frequencies + tl.load(past_boundary + row) * PAIRS + tl.minimum(column, partner)
        angle = tl.load(positions + row).to(tl.float32) * tl.load(frequency_at, mask=is_rotated, other=0.0)
        rotated = x * tl.cos(angle) + partner_x * tl.sin(tl.where(column < PAIRS, -angle, angle))
        x = tl.where(column < tl.where(kind < 2, 2 * PAIRS, 0), rotated * rope_scale, x)
    target = queries + row * HEADS * SIZE
    if kind == 1:
        target = keys + tl.load(slots + row) * KV_HEADS * SIZE
    if kind == 2:
        target = values + tl.load(slots + row) * KV_HEADS * SIZE
    tl.store(target + head * SIZE + column, x, mask=real & (column < SIZE))


def rope_and_store_kv(
    qkv: torch.Tensor, heads: int, pages: Pages, batch: DeviceBatch, rope: DeviceRope | None, norms: DeviceNorm | None
) -> torch.Tensor:
    """Normalises and rotates the heads, writes any keys and values to their slots, and returns the queries.

    `norms.weight` has a row for queries, and perhaps for keys and values.
    """
    _, kv_heads, size = pages.keys.shape
    queries = qkv.new_empty(len(qkv), heads, size)
    kinds = 1 if qkv.shape[1] == heads * size else 3  # only queries, or keys and values too
    frequencies, rope_scale = rope or (None, 1.0)
    pairs = rope.frequencies.shape[1] if rope else 0
    norm_weights = norms.weight if norms else None
    epsilon = norms.epsilon if norms else 0.0
    normed_kinds = len(norms.weight) if norms else 0
    _rope_and_store_kv[len(qkv), kinds](
        qkv, queries, pages.keys, pages.values, batch.slots, batch.positions, batch.past_rope_boundary,
        frequencies, rope_scale, norm_weights, epsilon, qkv.stride(0),
        heads, kv_heads, triton.next_power_of_2(heads), size, triton.next_power_of_2(size), normed_kinds, pairs,
    )  # fmt: skip
    return queries


@triton.jit
def activated(x, FUNCTION: tl.constexpr):
    if FUNCTION == _SILU:
        x *= tl.sigmoid(x)
    elif FUNCTION == _GELU_TANH:  # (1 + tanh(z)) / 2 is sigmoid(2 * z), so the factor is 2 * sqrt(2 / pi)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == _GELU_ERF:
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif FUNCTION == _RELU:
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == _SIGMOID:
        x = tl.sigmoid(x)
    return x


@triton.jit
def _activate(source, factors, output, source_stride, factor_stride, width, FUNCTION: tl.constexpr, SPAN: tl.constexpr):
    row = tl.program_id(0)
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    x = activated(
        tl.load(source + row * source_stride + column, mask=column < width, other=0.0).to(tl.float32), FUNCTION
    )
    if factors is not None:
        x *= tl.load(factors + row * factor_stride + column, mask=column < width, other=0.0).to(tl.float32)
    tl.store(output + row * width + column, x, mask=column < width)


def activate(activation: Activation, source: torch.Tensor, factors: torch.Tensor | None = None) -> torch.Tensor:
    """Returns activation(source), times `factors` if there are any."""
    rows, width = source.shape
    output = source.new_empty(rows, width)
    _activate[rows, triton.cdiv(width, ACTIVATION_WIDTH)](
        source, factors, output, source.stride(0), 0 if factors is None else factors.stride(0), width,
        ACTIVATIONS[activation], ACTIVATION_WIDTH,
    )  # fmt: skip
    return output
