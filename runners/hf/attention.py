"""The attention function that transformers models call in a packed step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface

from kobento.runners.base import BLOCK_SIZE
from kobento.runners.hf.device_batch import DeviceBatch
from kobento.runners.hf.probe import AttentionCall

PACKED = "kobento_packed"


class Pages(NamedTuple):
    """One layer's keys and values. Each is [block * BLOCK_SIZE + slot, KV head, size]."""

    keys: torch.Tensor
    values: torch.Tensor


class Scoring(NamedTuple):
    """How a layer turns queries and keys into the weights of its softmax."""

    scale: float
    window: int | None
    cap: float | None
    sinks: torch.Tensor | None  # [head]: a score that takes a share of the softmax, and has no value
    causal: bool = True  # or else a token sees its whole sequence, which only Triton's kernel does


Kernel = Callable[[torch.Tensor, Pages, DeviceBatch, Scoring], torch.Tensor]


@dataclass
class Step:
    """What a model needs for one forward pass: the batch, the KV cache, and the attention kernel."""

    batch: DeviceBatch
    pages: dict[int, Pages]
    kernel: Kernel


def _attend(
    _module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: None, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """Stores a layer's keys and values, and returns its attention.

    The inputs are [1, head, row, size], and the output is [1, row, head, size].
    """
    step: Step = kwargs["kobento_step"]
    calls: Iterator[tuple[int, AttentionCall]] = kwargs["kobento_calls"]
    index, call = next(calls)
    pages = step.pages[call.store]
    if call.store == index:  # otherwise it shares the keys and values of an earlier call
        pages.keys[step.batch.slots] = key[0].transpose(0, 1).to(pages.keys.dtype)
        pages.values[step.batch.slots] = value[0].transpose(0, 1).to(pages.values.dtype)
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, call.window, kwargs.get("softcap"), kwargs.get("s_aux"))
    return step.kernel(query[0].transpose(0, 1), pages, step.batch, scoring)[None], None


AttentionInterface.register(PACKED, _attend)


def torch_attention(queries: torch.Tensor, pages: Pages, batch: DeviceBatch, scoring: Scoring) -> torch.Tensor:
    """Returns the attention of `queries`, which are [row, head, size]. It takes a query group at a time, in float32."""
    rows, heads, size = queries.shape
    _, kv_heads, value_size = pages.values.shape
    output = queries.new_zeros(rows, heads, value_size)
    bounds = batch.query_groups.tolist()
    positions = batch.positions.tolist()
    starts = batch.table_starts.tolist()
    for first, stop in pairwise(bounds):
        if first == stop:
            continue
        begin = max(0, positions[first] + 1 - scoring.window) if scoring.window else 0
        key_positions = torch.arange(begin, positions[stop - 1] + 1, device=queries.device)
        slots = batch.tables[starts[first] + key_positions // BLOCK_SIZE] * BLOCK_SIZE + key_positions % BLOCK_SIZE
        grouped = queries[first:stop].reshape(stop - first, kv_heads, -1, size).float()
        scores = torch.einsum("qhgd,khd->hgqk", grouped, pages.keys[slots].float()) * scoring.scale
        if scoring.cap:
            scores = torch.tanh(scores / scoring.cap) * scoring.cap
        distance = batch.positions[first:stop, None] - key_positions
        scores = scores.masked_fill((distance < 0) | (distance >= (scoring.window or torch.inf)), -torch.inf)
        log_total = scores.logsumexp(dim=-1, keepdim=True)
        if scoring.sinks is not None:
            log_total = torch.logaddexp(log_total, scoring.sinks.float().view(kv_heads, -1, 1, 1))
        attended = torch.einsum("hgqk,khd->qhgd", (scores - log_total).exp(), pages.values[slots].float())
        output[first:stop] = attended.flatten(1, 2)
    return output
