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

LEAST_TILE = 16  # the shortest side that tl.dot takes
LARGEST_TILE = 64
MOST_SPLITS = 32
NO_WINDOW = 1 << 30
_MANY_SUMS = 16384  # a tile with this many takes twice the warps, so that its sums fit in the registers
_TWO_STAGE_TILES = 6  # a loop has two stages if shared memory has room for this many tiles


@triton.jit
def _attend(
    queries, keys, values, output, log_totals, sinks, positions, lengths, table_starts, tables, groups,
    token_stride, head_stride, scale, cap, window,
    KV_HEADS: tl.constexpr, GQA_GROUP_SIZE: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_PADDED: tl.constexpr, VALUE_PADDED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_SIZE: tl.constexpr, CAPPED: tl.constexpr, HAS_SINKS: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """Computes attention.

    A program takes some (token, query head) pairs of one query group against a share of one KV head's keys.
    """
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

        # An online softmax: `total` and `attended` are relative to the highest score so far.
        highest = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        attended = tl.zeros([ROWS, VALUE_PADDED], tl.float32)
        if HAS_SINKS:  # only the first share counts the sink
            highest = tl.load(sinks + head).to(tl.float32)
            total += (split == 0).to(tl.float32)
        start, end = tl.maximum(tl.min(last_seen) + 1 - window, 0), tl.max(last_seen) + 1
        share = tl.cdiv(end - start, SPLITS * KEYS) * KEYS
        start, end = start + split * share, tl.minimum(end, start + (split + 1) * share)
        for begin in range(start, end, KEYS):
            key_position = begin + tl.arange(0, KEYS)
            block = tl.load(table + key_position // BLOCK_SIZE, mask=key_position < end, other=0)
            slot = ((block * BLOCK_SIZE + key_position % BLOCK_SIZE) * KV_HEADS + kv_head)[:, None]
            written = (key_position < end)[:, None]
            key = tl.load(keys + slot * KEY_SIZE + along_key, mask=written & (along_key < KEY_SIZE), other=0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if CAPPED:  # cap * tanh(scores / cap)
                scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
            distance = last_seen[:, None] - key_position[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
            new_highest = tl.maximum(highest, tl.max(scores, 1))
            weights = tl.exp(scores - new_highest[:, None])
            decay = tl.exp(highest - new_highest)
            value = tl.load(
                values + slot * VALUE_SIZE + along_value, mask=written & (along_value < VALUE_SIZE), other=0.0
            )
            attended = attended * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            highest = new_highest
            total = total * decay + tl.sum(weights, 1)
        total = tl.maximum(total, 1e-37)  # a share may have no keys
        result = (token * KV_HEADS * GQA_GROUP_SIZE + head) * SPLITS + split
        output_at = output + (result * VALUE_SIZE)[:, None] + along_value
        tl.store(output_at, attended / total[:, None], mask=real[:, None] & (along_value < VALUE_SIZE))
        if SPLITS > 1:
            tl.store(log_totals + result, highest + tl.log(total), mask=real)


@triton.jit
def _merge(parts, log_totals, output, SIZE: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr):
    """Merges the results of the keys' shares. A program takes one head of one token."""
    part, column = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, PADDED)
    logs = tl.load(log_totals + part)
    weights = tl.exp(logs - tl.max(logs))
    values = tl.load(parts + part[:, None] * SIZE + column[None, :], mask=column[None, :] < SIZE, other=0.0)
    tl.store(
        output + tl.program_id(0) * SIZE + column,
        tl.sum(values * weights[:, None], 0) / tl.sum(weights),
        mask=column < SIZE,
    )


def triton_attention(queries: torch.Tensor, pages: Pages, batch: DeviceBatch, scoring: Scoring) -> torch.Tensor:
    """Returns the attention of `queries`, which are [row, head, size]. Rows of padding are left uninitialised."""
    queries = queries if queries.stride(2) == 1 else queries.contiguous()
    rows, heads, key_size = queries.shape
    _, kv_heads, value_size = pages.values.shape
    card = cards.card_of(queries.device)
    key_padded = max(LEAST_TILE, triton.next_power_of_2(key_size))
    value_padded = max(LEAST_TILE, triton.next_power_of_2(value_size))
    pairs = batch.shape.group_size * heads // kv_heads  # of a token and a query head, in a group, for one KV head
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
        splits, BLOCK_SIZE, bool(scoring.cap), scoring.sinks is not None, scoring.causal,
        num_stages=stages, num_warps=8 if tile_rows * value_padded >= _MANY_SUMS else 4,
    )  # fmt: skip
    if splits > 1:
        _merge[(rows * heads,)](parts, log_totals, output, value_size, value_padded, splits)
    return output


def _tile(pairs: int, head_bytes: int, card: cards.Card) -> tuple[int, int, int]:
    """Returns a tile's number of query rows, its number of keys, and the stages of its loop.

    They are chosen so that the card's shared memory holds the queries, keys and values.
    """
    fitting = card.shared_bytes // head_bytes
    roomiest = triton.next_power_of_2(fitting // _TWO_STAGE_TILES + 1) // 2  # rounded down to a power of 2
    keys = max(LEAST_TILE, min(LARGEST_TILE, roomiest))
    rows = min(keys, max(LEAST_TILE, triton.next_power_of_2(pairs)))
    stages = 2 if fitting >= _TWO_STAGE_TILES * keys else 1
    return rows, keys, stages
