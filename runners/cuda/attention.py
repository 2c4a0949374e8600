"""Attention over a whole packed batch and its paged KV.

A step with few queries would leave most of the card idle. Their keys are then split among several programs, and a
second kernel merges the results by the logarithms of their softmax's sums.
"""

import torch
import triton
import triton.language as tl

from kobento.runners.base import BLOCK_SIZE
from kobento.runners.cuda import cards
from kobento.runners.hf.attention import Pages, Scoring
from kobento.runners.hf.device_batch import DeviceBatch

LEAST_TILE = 16  # that tl.dot takes
MOST_SPLITS = 32
NO_WINDOW = 1 << 30


@triton.jit
def _attend(
    queries, keys, values, output, log_totals, sinks, positions, lengths, table_starts, tables, groups,
    token_stride, head_stride, scale, cap, window,
    KV_HEADS: tl.constexpr, GQA_GROUP_SIZE: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_PADDED: tl.constexpr, VALUE_PADDED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_SIZE: tl.constexpr, CAPPED: tl.constexpr, HAS_SINKS: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """A program takes some (token, query head) pairs of one query group against a share of one KV head's keys."""
    first = tl.load(groups + tl.program_id(0)).to(tl.int32)
    stop = tl.load(groups + tl.program_id(0) + 1).to(tl.int32)
    kv_head, split = tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    if tl.program_id(2) * ROWS < (stop - first) * GQA_GROUP_SIZE:
        pair = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
        real = first + pair // GQA_GROUP_SIZE < stop
        token = tl.minimum(first + pair // GQA_GROUP_SIZE, stop - 1)
        head = kv_head * GQA_GROUP_SIZE + pair % GQA_GROUP_SIZE
        along_key, along_value = tl.arange(0, KEY_PADDED)[None, :], tl.arange(0, VALUE_PADDED)[None, :]
        last_seen = (tl.load(positions + token) if CAUSAL else tl.load(lengths + token) - 1).to(tl.int32)
        table = tables + tl.load(table_starts + first)
        query_at = queries + (token * token_stride + head * head_stride)[:, None] + along_key
        query = tl.load(query_at, mask=along_key < KEY_SIZE, other=0.0).to(keys.dtype.element_ty)

        highest = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        attended = tl.zeros([ROWS, VALUE_PADDED], tl.float32)
        if HAS_SINKS:
            highest = tl.load(sinks + head).to(tl.float32)
            total += (split == 0).to(tl.float32)
        start, end = tl.maximum(tl.min(last_seen) + 1 - window, 0), tl.max(last_seen) + 1
        share = tl.cdiv(end - start, SPLITS * KEYS) * KEYS
        start, end = start + split * share, tl.minimum(end, start + (split + 1) * share)
        for begin in range(start, end, KEYS):
            seen = begin + tl.arange(0, KEYS)
            block = tl.load(table + seen // BLOCK_SIZE, mask=seen < end, other=0)
            slot = ((block * BLOCK_SIZE + seen % BLOCK_SIZE) * KV_HEADS + kv_head)[:, None]
            written = (seen < end)[:, None]
            key = tl.load(keys + slot * KEY_SIZE + along_key, mask=written & (along_key < KEY_SIZE), other=0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if CAPPED:
                scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
            distance = last_seen[:, None] - seen[None, :]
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
        total = tl.maximum(total, 1e-37)  # a share may have no keys
        result = (token * KV_HEADS * GQA_GROUP_SIZE + head) * SPLITS + split
        output_at = output + (result * VALUE_SIZE)[:, None] + along_value
        tl.store(output_at, attended / total[:, None], mask=real[:, None] & (along_value < VALUE_SIZE))
        if SPLITS > 1:
            tl.store(log_totals + result, highest + tl.log(total), mask=real)


@triton.jit
def _merge(parts, log_totals, output, SIZE: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr):
    """A program takes one head of one token."""
    part, i = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, PADDED)
    logs = tl.load(log_totals + part)
    weights = tl.exp(logs - tl.max(logs))
    values = tl.load(parts + part[:, None] * SIZE + i[None, :], mask=i[None, :] < SIZE, other=0.0)
    tl.store(
        output + tl.program_id(0) * SIZE + i, tl.sum(values * weights[:, None], 0) / tl.sum(weights), mask=i < SIZE
    )


def triton_attention(queries: torch.Tensor, pages: Pages, batch: DeviceBatch, scoring: Scoring) -> torch.Tensor:
    """`queries` is [row, head, size]. The rows of padding are left as they come."""
    queries = queries if queries.stride(2) == 1 else queries.contiguous()
    (rows, heads, key_size) = queries.shape
    (_, kv_heads, value_size) = pages.values.shape
    card = cards.card_of(queries.device)
    key_padded, value_padded = (max(LEAST_TILE, triton.next_power_of_2(size)) for size in (key_size, value_size))
    pairs = batch.shape.group_size * heads // kv_heads
    tile_rows, tile_keys, stages = _tile(pairs, max(key_padded, value_padded) * pages.keys.element_size(), card)
    tiles = triton.cdiv(pairs, tile_rows)
    programs = batch.shape.groups * kv_heads * tiles
    splits = min(MOST_SPLITS, triton.next_power_of_2(triton.cdiv(card.processors, programs)))

    output = queries.new_empty(rows, heads, value_size)
    parts = queries.new_empty(rows, heads, splits, value_size, dtype=torch.float32) if splits > 1 else output
    log_totals = queries.new_empty(rows, heads, splits, dtype=torch.float32)
    _attend[batch.shape.groups, kv_heads * splits, tiles](
        queries, *pages, parts, log_totals, queries if scoring.sinks is None else scoring.sinks,
        batch.positions, batch.lengths, batch.table_starts, batch.tables, batch.query_groups,
        *queries.stride()[:2], float(scoring.scale), float(scoring.cap or 0), scoring.window or NO_WINDOW,
        kv_heads, heads // kv_heads, key_size, value_size, key_padded, value_padded, tile_rows, tile_keys,
        splits, BLOCK_SIZE, bool(scoring.cap), scoring.sinks is not None, scoring.causal, num_stages=stages,
        num_warps=8 if tile_rows * value_padded >= 16384 else 4,  # so that a tile's sums fit in the registers
    )  # fmt: skip
    if splits > 1:
        _merge[(rows * heads,)](parts, log_totals, output, value_size, value_padded, splits)
    return output


def _tile(pairs: int, head_bytes: int, card: cards.Card) -> tuple[int, int, int]:
    """Its queries and its keys, and the stages of its loop. Shared memory holds the queries, keys and values."""
    fitting = card.shared_bytes // head_bytes
    side = max(LEAST_TILE, min(64, triton.next_power_of_2(fitting // 6 + 1) // 2))
    return min(side, max(LEAST_TILE, triton.next_power_of_2(pairs))), side, 2 if fitting >= 6 * side else 1
