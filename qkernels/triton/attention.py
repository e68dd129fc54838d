"""Paged attention for prefill and decode, over a plain or an FP8 cache."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..cache import PAGE_TOKENS, AttentionShape, KVCache, PagedBatch
from .fp8 import E4M3_FACTOR, decode_e4m3, decode_e5m2
from .launch import launch, target_of
from .tiles import attention_tile

_PAGE = tl.constexpr(PAGE_TOKENS)


def attend(queries: Tensor, cache: KVCache, batch: PagedBatch, shape: AttentionShape) -> Tensor:
    """queries, result: [tokens, heads, head_dim]. Decoding and prefilling sequences get a launch and a tile each."""
    _, heads, head_dim = queries.shape
    assert queries[0].is_contiguous()
    result = torch.empty_like(queries, memory_format=torch.contiguous_format)
    target = target_of(queries.device)
    decoding = range(batch.decode_count)
    prefilling = range(batch.decode_count, len(batch.context_lengths))
    for sequences, longest_query in ((decoding, 1), (prefilling, batch.longest_query)):
        if not sequences:
            continue
        tile = attention_tile(target, queries.dtype, head_dim, shape.group_size, decoding=sequences is decoding)
        blocks = triton.cdiv(longest_query * shape.group_size, tile.rows)
        launch(
            _attend,
            (len(sequences) * blocks, cache.keys.shape[1]),
            *(result, queries, queries.stride(0), heads, shape.head_offset, shape.scale * math.log2(math.e)),
            *(cache.keys, cache.key_scales, cache.values, cache.value_scales),
            *(batch.query_starts, batch.context_lengths, batch.page_table, batch.page_table.shape[1]),
            *(sequences.start, blocks),
            KIND=cache.kind,
            GROUP=shape.group_size,
            WINDOW=shape.window,
            LOG2_CAP=None if shape.soft_cap is None else shape.soft_cap * math.log2(math.e),
            HEAD_DIM=head_dim,
            FEATURES=max(triton.next_power_of_2(head_dim), 16),
            ROWS=tile.rows,
            CACHED=tile.width,
            **tile.options(target),
        )
    return result


@triton.jit(do_not_specialize=["head_count", "head_offset", "table_width", "first_sequence", "blocks"])
def _attend(
    result_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    queries_stride: tl.tensor,
    head_count: tl.tensor,
    head_offset: tl.tensor,
    log2_scale: tl.tensor,
    keys_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    context_lengths_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_width: tl.tensor,
    first_sequence: tl.tensor,
    blocks: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    LOG2_CAP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    CACHED: tl.constexpr,
) -> None:
    """One program takes ROWS (token, head) pairs that share a KV head, and reads that head once for all of them."""
    sequence = first_sequence + tl.program_id(0) // blocks
    first_row = tl.program_id(0) % blocks * ROWS
    kv_head, kv_heads = tl.program_id(1), tl.num_programs(1)
    query_start = tl.load(query_starts_ptr + sequence)
    query_length = tl.load(query_starts_ptr + sequence + 1) - query_start
    if first_row >= query_length * GROUP:
        return
    history = tl.load(context_lengths_ptr + sequence) - query_length

    rows = first_row + tl.arange(0, ROWS)
    positions = (history + rows // GROUP)[:, None]
    tokens = (query_start + rows // GROUP).to(tl.int64)[:, None]
    heads = (kv_head * GROUP + rows % GROUP - head_offset)[:, None]
    features = tl.arange(0, FEATURES)[None, :]
    real = (rows < query_length * GROUP)[:, None] & (heads >= 0) & (heads < head_count) & (features < HEAD_DIM)
    queries = tl.load(queries_ptr + tokens * queries_stride + heads * HEAD_DIM + features, real, other=0.0)

    start = 0
    if WINDOW is not None:
        start = tl.maximum(history + first_row // GROUP - WINDOW + 1, 0)
    stop = history + tl.minimum((first_row + ROWS - 1) // GROUP + 1, query_length)
    # Finite, so that a row which sees nothing in a tile gets weights of zero rather than NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, FEATURES), tl.float32)
    for first_cached in range(start, stop, CACHED):
        cached = first_cached + tl.arange(0, CACHED)
        written = cached < stop
        pages = tl.load(page_table_ptr + sequence * table_width + cached // _PAGE, written, other=0)
        entries = (pages.to(tl.int64) * kv_heads + kv_head) * _PAGE + cached % _PAGE
        offsets = entries[:, None] * HEAD_DIM + features
        inside = written[:, None] & (features < HEAD_DIM)

        keys = _decode(tl.load(keys_ptr + offsets, inside, other=0), KIND, queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * log2_scale
        if KIND == "fp8":
            scores *= (tl.load(key_scales_ptr + entries, written, other=0.0) * E4M3_FACTOR)[None, :]
        if LOG2_CAP is not None:
            scores = _tanh(scores * (1 / LOG2_CAP)) * LOG2_CAP
        visible = cached[None, :] <= positions
        if WINDOW is not None:
            visible &= cached[None, :] > positions - WINDOW
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        peak = new_peak
        total = total * decay + tl.sum(weights, axis=1)
        if KIND == "fp8":
            weights *= (tl.load(value_scales_ptr + entries, written, other=0.0) * E4M3_FACTOR)[None, :]
        values = _decode(tl.load(values_ptr + offsets, inside, other=0), KIND, queries.dtype)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee")

    # A real row's total is at least 1, its peak's own weight; the others are not stored.
    result = sums / tl.maximum(total, 1.0)[:, None]
    tl.store(result_ptr + (tokens * head_count + heads) * HEAD_DIM + features, result, real)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The interpreter has no libdevice, and the hardware's own tanh is too coarse once a cap multiplies it."""
    decay = tl.exp(-2 * tl.abs(x))
    magnitude = (1 - decay) / (1 + decay)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def _decode(stored: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if KIND == "fp8":
        stored = decode_e4m3(stored)
    elif KIND == "fp8_e5m2":
        stored = decode_e5m2(stored)
    return stored.to(DTYPE)
