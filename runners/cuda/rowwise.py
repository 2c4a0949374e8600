"""Norms, RoPE and activations, each as one kernel: a small model's step is bound by launches. Sums are float32."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kobento.runners.cpu.activations import ACTIVATIONS, GELU_ERF, GELU_TANH, SILU
from kobento.runners.hf.attention import Pages
from kobento.runners.models.config import Activation

_SILU, _GELU_TANH, _GELU_ERF = map(tl.constexpr, (SILU, GELU_TANH, GELU_ERF))
ACTIVATION_WIDTH = 1024


class DeviceNorm(NamedTuple):
    weight: torch.Tensor  # float32
    bias: torch.Tensor
    epsilon: float
    centered: bool


@triton.jit
def _add_and_normalize(
    stream, addend, output, weight, bias, epsilon,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ADDS: tl.constexpr, CENTERED: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, PADDED)
    at = tl.program_id(0) * WIDTH + column
    inside = column < WIDTH
    x = tl.load(stream + at, mask=inside, other=0.0).to(tl.float32)
    if ADDS:
        x += tl.load(addend + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(stream + at, x, mask=inside)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(output + at, x * tl.load(weight + column, mask=inside) + tl.load(bias + column, mask=inside), mask=inside)


def add_and_normalize(
    stream: torch.Tensor, addend: torch.Tensor | None, norm: DeviceNorm, dtype: torch.dtype
) -> torch.Tensor:
    """stream += addend, and returns norm(stream). Both are contiguous."""
    output = torch.empty_like(stream, dtype=dtype)
    width = len(norm.bias)
    if stream.numel():
        _add_and_normalize[(stream.numel() // width,)](
            stream, stream if addend is None else addend, output, norm.weight, norm.bias, norm.epsilon,
            width, triton.next_power_of_2(width), addend is not None, norm.centered,
        )  # fmt: skip
    return output


@triton.jit
def _rope_and_store_kv(
    qkv, queries, keys, values, slots, angles, norms, epsilon, row_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    NORMED: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one token. Kind 0 is a query, 1 a key and 2 a value."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    kind = (head >= HEADS).to(tl.int32) + (head >= HEADS + KV_HEADS).to(tl.int32)
    i = tl.arange(0, PADDED)
    turns = i < 2 * PAIRS
    partner = tl.where(i < PAIRS, i + PAIRS, i - PAIRS)
    source = qkv + row * row_stride + head * SIZE
    x = tl.load(source + i, mask=i < SIZE, other=0.0).to(tl.float32)
    y = tl.load(source + partner, mask=turns, other=0.0).to(tl.float32)
    if kind < NORMED:
        scale = tl.rsqrt(tl.sum(x * x) / SIZE + epsilon)
        x *= scale * tl.load(norms + kind * SIZE + i, mask=i < SIZE, other=0.0)
        y *= scale * tl.load(norms + kind * SIZE + partner, mask=turns, other=0.0)
    if kind < 2:
        angle = angles + row * 2 * PAIRS + tl.minimum(i, partner)
        sine = tl.load(angle + PAIRS, mask=turns, other=0.0)
        x = x * tl.load(angle, mask=turns, other=1.0) + y * tl.where(i < PAIRS, -sine, sine)
    target = queries + (row * HEADS + head) * SIZE
    if kind == 1:
        target = keys + (tl.load(slots + row) * KV_HEADS + head - HEADS) * SIZE
    if kind == 2:
        target = values + (tl.load(slots + row) * KV_HEADS + head - HEADS - KV_HEADS) * SIZE
    tl.store(target + i, x, mask=i < SIZE)


def rope_and_store_kv(
    qkv: torch.Tensor,
    heads: int,
    pages: Pages,
    slots: torch.Tensor,
    angles: torch.Tensor | None,
    norms: DeviceNorm | None,
) -> torch.Tensor:
    """Normalises and rotates the heads, writes keys and values to their slots, and returns the queries.

    `angles` has each row's cosines, then its sines. `norms.weight` has a row for queries, and perhaps keys and values.
    """
    _, kv_heads, size = pages.keys.shape
    queries = qkv.new_empty(len(qkv), heads, size)
    unused = qkv.new_empty(1, dtype=torch.float32)
    _rope_and_store_kv[len(qkv), qkv.shape[1] // size](
        qkv, queries, *pages, slots, unused if angles is None else angles, norms.weight if norms else unused,
        norms.epsilon if norms else 0.0, qkv.stride(0), heads, kv_heads, size, triton.next_power_of_2(size),
        len(norms.weight) if norms else 0, 0 if angles is None else angles.shape[1] // 2,
    )  # fmt: skip
    return queries


@triton.jit
def _activate(
    source, factors, output, source_stride, factor_stride, width,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    x = tl.load(source + row * source_stride + column, mask=column < width, other=0.0).to(tl.float32)
    if FUNCTION == _SILU:
        x *= tl.sigmoid(x)
    elif FUNCTION == _GELU_TANH:
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == _GELU_ERF:
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        x = tl.where(x < 0, 0.0, x)
    if GATED:
        x *= tl.load(factors + row * factor_stride + column, mask=column < width, other=0.0).to(tl.float32)
    tl.store(output + row * width + column, x, mask=column < width)


def activate(activation: Activation, source: torch.Tensor, factors: torch.Tensor | None = None) -> torch.Tensor:
    """activation(source), times `factors` if there are any."""
    (rows, width) = source.shape
    other = source if factors is None else factors
    output = source.new_empty(rows, width)
    _activate[rows, triton.cdiv(width, ACTIVATION_WIDTH)](
        source,
        other,
        output,
        source.stride(0),
        other.stride(0),
        width,
        ACTIVATIONS[activation],
        factors is not None,
        ACTIVATION_WIDTH,
    )
    return output
