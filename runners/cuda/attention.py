"""Attention over a whole packed batch and its paged KV, in one kernel call."""

import torch
import triton
import triton.language as tl

from kobento.runners.base import BLOCK_SIZE
from kobento.runners.batch import QUERY_GROUP
from kobento.runners.hf.attention import DeviceBatch, Pages, Scoring

ROWS = 16  # (token, query head) pairs in one program; the least that tl.dot takes
NO_WINDOW = 1 << 30


@triton.jit
def _attend(
    queries, keys, values, output, sinks, positions, table_starts, tables, groups,
    token_stride, head_stride, scale, cap, window,
    KV_HEADS: tl.constexpr, GQA_GROUP_SIZE: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_PADDED: tl.constexpr, VALUE_PADDED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, CAPPED: tl.constexpr, HAS_SINKS: tl.constexpr,
):  # fmt: skip
    """A program takes some rows of one query group against one KV head, with a running softmax over the keys."""
    first = tl.load(groups + tl.program_id(0))
    stop = tl.load(groups + tl.program_id(0) + 1)
    kv_head = tl.program_id(1)
    if tl.program_id(2) * ROWS < (stop - first) * GQA_GROUP_SIZE:
        pair = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
        real = first + pair // GQA_GROUP_SIZE < stop
        token = tl.minimum(first + pair // GQA_GROUP_SIZE, stop - 1)
        head = kv_head * GQA_GROUP_SIZE + pair % GQA_GROUP_SIZE
        along_key, along_value = tl.arange(0, KEY_PADDED)[None, :], tl.arange(0, VALUE_PADDED)[None, :]
        position = tl.load(positions + token)
        table = tables + tl.load(table_starts + first)
        query_at = queries + (token * token_stride + head * head_stride)[:, None] + along_key
        query = tl.load(query_at, mask=along_key < KEY_SIZE, other=0.0).to(keys.dtype.element_ty)

        highest = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        attended = tl.zeros([ROWS, VALUE_PADDED], tl.float32)
        if HAS_SINKS:
            highest = tl.load(sinks + head).to(tl.float32)
            total = total + 1
        start, end = tl.maximum(tl.min(position) + 1 - window, 0), tl.max(position) + 1
        while start < end:
            seen = start + tl.arange(0, KEYS)
            block = tl.load(table + seen // BLOCK_SIZE, mask=seen < end, other=0)
            slot = ((block * BLOCK_SIZE + seen % BLOCK_SIZE) * KV_HEADS + kv_head)[:, None]
            written = (seen < end)[:, None]
            key = tl.load(keys + slot * KEY_SIZE + along_key, mask=written & (along_key < KEY_SIZE), other=0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if CAPPED:
                scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
            distance = position[:, None] - seen[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
            raised = tl.maximum(highest, tl.max(scores, 1))
            weights = tl.exp(scores - raised[:, None])
            decay = tl.exp(highest - raised)
            value = tl.load(
                values + slot * VALUE_SIZE + along_value, mask=written & (along_value < VALUE_SIZE), other=0.0
            )
            attended = attended * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            highest = raised
            total = total * decay + tl.sum(weights, 1)
            start += KEYS
        output_at = output + ((token * KV_HEADS * GQA_GROUP_SIZE + head) * VALUE_SIZE)[:, None] + along_value
        tl.store(output_at, attended / total[:, None], mask=real[:, None] & (along_value < VALUE_SIZE))


def triton_attention(queries: torch.Tensor, pages: Pages, batch: DeviceBatch, scoring: Scoring) -> torch.Tensor:
    """`queries` is [row, head, size]."""
    queries = queries if queries.stride(2) == 1 else queries.contiguous()
    (rows, heads, key_size) = queries.shape
    (_, kv_heads, value_size) = pages.values.shape
    output = queries.new_empty(rows, heads, value_size)
    groups = len(batch.query_groups) - 1
    key_padded, value_padded = (max(16, triton.next_power_of_2(size)) for size in (key_size, value_size))
    tokens_in_group = 1 if groups == rows else QUERY_GROUP
    gqa_group_size = heads // kv_heads
    keys_at_once = max(16, min(64, 16384 // (key_padded * pages.keys.element_size())))  # to fit shared memory
    _attend[groups, kv_heads, triton.cdiv(tokens_in_group * gqa_group_size, ROWS)](
        queries, *pages, output, queries if scoring.sinks is None else scoring.sinks,
        batch.positions, batch.table_starts, batch.tables, batch.query_groups,
        *queries.stride()[:2], float(scoring.scale), float(scoring.cap or 0), scoring.window or NO_WINDOW,
        kv_heads, gqa_group_size, key_size, value_size, key_padded, value_padded, ROWS, keys_at_once,
        BLOCK_SIZE, bool(scoring.cap), scoring.sinks is not None,
    )  # fmt: skip
    return output
