"""Paged attention for prefill and decode, over every kind of cache.

A head's features are taken in two planes. In FP8 they are the even and the odd features, which are the two bytes of an
int16. Otherwise they are its halves.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import FLOAT16_LIMIT, SCRATCH_BYTES
from ..cache import CACHE_WIDTHS, PAGE_TOKENS, AttentionShape, CacheKind, CacheLayout, KVCache, PagedBatch
from .attention_tiles import AttentionTile, attention_tile, latent_tile
from .elementwise import saturated, tanh
from .grid_cache import Grid, grid_for, load_levels, load_scales, unspread
from .launch import Launch, Target, cached_launch, cdiv, next_power_of_2, prepare, target_of
from .planes import E4M3_FACTOR, Coding, coding_for, decode_plane

_PAGE = tl.constexpr(PAGE_TOKENS)
_LIMIT = tl.constexpr(FLOAT16_LIMIT)
_LOG2_E = math.log2(math.e)
_TO_LOG2 = tl.constexpr(_LOG2_E)
# Few sequences are split into many short parts, to fill the card. In a large batch only long ones are split, so that
# the others do not wait for them.
_MOST_PARTS, _SHORT_PART_TOKENS = 128, 128
_CROWD_PARTS, _CROWD_PART_TOKENS = 4, 1024
_FP8_KINDS = ("fp8", "fp8_e5m2")


@dataclass(frozen=True, slots=True)
class _Heads:
    """The shape and format of the heads, as a compile-time constant."""

    coding: Coding | None  # of FP8
    is_scaled: bool
    key_grid: Grid | None
    value_grid: Grid | None
    group: int
    window: int | None
    log2_cap: float | None
    half: int  # half of a head's features
    lanes: int  # `half`, rounded up


class _Layer(NamedTuple):
    """What a layer's launches depend on."""

    target: Target
    kind: CacheKind
    kv_heads: int
    head_dim: int
    turned_dim: int | None  # of the keys of latent attention
    dtype: torch.dtype
    shape: AttentionShape


def attend(
    queries: Tensor,
    cache: KVCache,
    batch: PagedBatch,
    shape: AttentionShape,
    sinks: Tensor | None,
    turned: Tensor | None = None,
) -> Tensor:
    """queries, result: [tokens, heads, head_dim], contiguous.

    In latent attention, `queries` are multiplied by the values, and `turned` by the keys. A score is the sum of both.

    A decoding sequence is split into parts, each with its own softmax, which a second launch merges. The number of
    parts depends on the number of sequences alone, and their length is worked out on the device.
    """
    (_, heads, head_dim), result, decoding = queries.shape, torch.empty_like(queries), batch.decode_count
    if not heads:
        return result
    keys, values, turned_dim = cache.keys, cache.values, None if turned is None else turned.shape[2]
    layer = _Layer(target_of(queries.device), cache.kind, keys.shape[1], head_dim, turned_dim, queries.dtype, shape)
    if cache.kind in _FP8_KINDS:
        keys, values = keys.view(torch.int16), values.view(torch.int16)
    arguments = (
        *(queries, heads, shape.head_offset, shape.scale * _LOG2_E, keys, cache.key_scales, values, cache.value_scales),
        *(batch.query_starts, batch.context_lengths, batch.pages, batch.page_starts, turned),
    )
    if decoding:
        launch, merge, blocks, parts, shortest_part = _decoding_launches(layer, heads, decoding)
        sums = queries.new_empty(decoding, heads, parts, head_dim, dtype=torch.float32)
        log2_totals = sums.new_empty(decoding, heads, parts)
        launch(sums, log2_totals, *arguments, None, 0, blocks, shortest_part)
        merge(result, sums, log2_totals, sinks, heads, decoding * heads, parts)
    if prefilling := batch.context_lengths.shape[0] - decoding:
        launch, blocks = _prefill_launch(layer, prefilling, batch.longest_query)
        launch(result, None, *arguments, sinks, decoding, blocks, 0)
    return result


@cached_launch
def _decoding_launches(layer: _Layer, heads: int, sequences: int) -> tuple[Launch, Launch, int, int, int]:
    """Return the two launches, the blocks of rows and the parts of each sequence, and the least length of a part."""
    target, head_dim, (tile, constants) = layer.target, layer.head_dim, _constants(layer, decoding=True)
    blocks = cdiv(layer.shape.group_size, tile.rows)
    wanted = cdiv(tile.programs(target), sequences * blocks * layer.kv_heads)
    fitting = max(SCRATCH_BYTES["triton"] // (sequences * heads * (head_dim + 1) * torch.float32.itemsize), 1)
    parts = 1 if target.interpreted else min(max(wanted, _CROWD_PARTS), _MOST_PARTS, fitting)
    launch = prepare(_attend, (sequences * blocks, layer.kv_heads, parts), **constants)

    few = (64 if target.interpreted else 4, _CROWD_PARTS, max(next_power_of_2(head_dim), 32))
    rows, most_parts, features = few if parts <= _CROWD_PARTS else (1, _MOST_PARTS, 32)
    merge_grid = (cdiv(sequences * heads, rows), cdiv(head_dim, features))
    merge = prepare(_merge_parts, merge_grid, HEAD_DIM=head_dim, ROWS=rows, PARTS=most_parts, FEATURES=features)
    return launch, merge, blocks, parts, _SHORT_PART_TOKENS if wanted > 1 else _CROWD_PART_TOKENS


@cached_launch
def _prefill_launch(layer: _Layer, sequences: int, longest_query: int) -> tuple[Launch, int]:
    """Return the prefill launch, and the number of row blocks for each sequence."""
    tile, constants = _constants(layer, decoding=False)
    blocks = cdiv(longest_query * layer.shape.group_size, tile.rows)
    return prepare(_attend, (sequences * blocks, layer.kv_heads, 1), **constants), blocks


def _constants(layer: _Layer, decoding: bool) -> tuple[AttentionTile, dict[str, Hashable]]:
    layout, widths = CacheLayout(layer.kind, layer.kv_heads, layer.head_dim, layer.dtype), CACHE_WIDTHS.get(layer.kind)
    if layer.turned_dim is None:
        tile = attention_tile(layer.target, layout, layer.shape.group_size, decoding)
        heads, turned = _heads(layer, layer.head_dim, widths), None
    else:
        tile = latent_tile(layer.target, layout, layer.shape.group_size, decoding)
        heads = _heads(layer, layer.head_dim, widths and (widths[1], widths[1]))
        turned = _heads(layer, layer.turned_dim, widths)
    return tile, {"HEADS": heads, "TURNED": turned, **tile.constants(layer.target)}


def _heads(layer: _Layer, head_dim: int, widths: tuple[int, int] | None) -> _Heads:
    grids = [grid_for(bits, head_dim, layer.dtype, layer.target) for bits in widths or ()]
    return _Heads(
        coding=coding_for(layer.kind, layer.dtype, layer.target) if layer.kind in _FP8_KINDS else None,
        is_scaled=layer.kind == "fp8",
        key_grid=grids[0] if grids else None,
        value_grid=grids[1] if grids else None,
        group=layer.shape.group_size,
        window=layer.shape.window,
        log2_cap=layer.shape.soft_cap and layer.shape.soft_cap * _LOG2_E,
        half=head_dim // 2,
        lanes=max(next_power_of_2(head_dim) // 2, 16),
    )


@triton.jit(do_not_specialize=["head_count", "head_offset", "first_sequence", "blocks", "shortest_part"])
def _attend(
    result_ptr: tl.tensor,
    log2_totals_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    head_count: tl.tensor,
    head_offset: tl.tensor,
    log2_scale: tl.tensor,
    keys_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    context_lengths_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    page_starts_ptr: tl.tensor,
    turned_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    first_sequence: tl.tensor,
    blocks: tl.tensor,
    shortest_part: tl.tensor,
    HEADS: tl.constexpr,
    TURNED: tl.constexpr,
    ROWS: tl.constexpr,
    CACHED: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """One program takes ROWS (token, head) pairs that share a KV head, and reads that head once for all of them."""
    GROUP: tl.constexpr = HEADS.group
    DTYPE: tl.constexpr = queries_ptr.dtype.element_ty
    LANES: tl.constexpr = HEADS.lanes
    KEYS: tl.constexpr = HEADS if TURNED is None else TURNED
    VALUE_GRID: tl.constexpr = HEADS.value_grid
    ROTATED: tl.constexpr = VALUE_GRID is not None
    DECODING: tl.constexpr = log2_totals_ptr is not None
    # Unless a tile is wider than it is tall, its warps divide the rows, and each needs every key and value.
    # A latent is needed twice in any case.
    DECODE_ONCE: tl.constexpr = TURNED is not None if DECODING else ROWS >= LANES
    sequence = first_sequence + tl.program_id(0) // blocks
    first_row = tl.program_id(0) % blocks * ROWS
    kv_head, kv_heads, part, parts = tl.program_id(1), tl.num_programs(1), tl.program_id(2), tl.num_programs(2)
    query_start = tl.load(query_starts_ptr + sequence)
    query_length = tl.load(query_starts_ptr + sequence + 1) - query_start
    if first_row >= query_length * GROUP:
        return
    history = tl.load(context_lengths_ptr + sequence) - query_length
    pages_ptr += tl.load(page_starts_ptr + sequence)

    rows = first_row + tl.arange(0, ROWS)
    positions, heads = (history + rows // GROUP)[:, None], kv_head * GROUP + rows % GROUP - head_offset
    own_heads = (query_start + rows // GROUP).to(tl.int64) * head_count + heads
    real_rows = (rows < query_length * GROUP) & (heads >= 0) & (heads < head_count)
    queries = _load_queries(queries_ptr + own_heads[:, None] * (2 * HEADS.half), real_rows[:, None], HEADS)
    queries = _sliced(queries[0], SLICES), _sliced(queries[1], SLICES)
    if TURNED is not None:
        turned = _load_queries(turned_ptr + own_heads[:, None] * (2 * TURNED.half), real_rows[:, None], TURNED)

    start = 0
    if HEADS.window is not None:
        start = tl.maximum(history + first_row // GROUP - HEADS.window + 1, 0)
    stop = history + tl.minimum((first_row + ROWS - 1) // GROUP + 1, query_length)
    if DECODING:
        length = tl.maximum(tl.cdiv(stop - start, parts * CACHED) * CACHED, shortest_part)
        start += part * length
        stop = tl.minimum(start + length, stop)
    # Finite, so that a row which sees nothing in a tile gets weights of zero rather than NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    first_sums = tl.zeros((ROWS, LANES), tl.float32)
    second_sums = tl.zeros((ROWS, LANES), tl.float32)
    for first_cached in range(start, stop, CACHED):
        cached = first_cached + tl.arange(0, CACHED)
        # The last token is read in the place of those past it, whose slots hold garbage.
        written = tl.minimum(cached, stop - 1).to(tl.uint32)
        # 32 bits count the heads in a layer's cache, though not their features.
        entries = (tl.load(pages_ptr + written // _PAGE) * kv_heads + kv_head) * _PAGE + (written % _PAGE).to(tl.int32)

        # With the values decoded only after the softmax, an A100 would spill.
        keys = _load_planes(keys_ptr, entries, KEYS, KEYS.key_grid, DTYPE, DECODE_ONCE)
        values = _load_planes(values_ptr, entries, HEADS, VALUE_GRID, DTYPE, DECODE_ONCE)
        if TURNED is None:
            scores = _scores(queries, keys, key_scales_ptr, entries, log2_scale, HEADS)
        else:
            scores = _scores(queries, values, value_scales_ptr, entries, log2_scale, HEADS)
            scores += _scores(turned, keys, key_scales_ptr, entries, log2_scale, TURNED)
        if HEADS.log2_cap is not None:
            scores = tanh(scores * (1 / HEADS.log2_cap)) * HEADS.log2_cap
        visible = cached[None, :] < stop if DECODING else cached[None, :] <= positions
        if HEADS.window is not None and not DECODING:
            visible &= cached[None, :] > positions - HEADS.window
        scores = tl.where(visible, scores, float("-inf"))

        heights = scores
        if ROTATED:
            scales = load_scales(value_scales_ptr, entries)
            if DTYPE.is_fp16():
                # Weights are multiplied by these scales. With the largest product near 1, float16 loses the fewest.
                larger = tl.maximum(tl.maximum(tl.abs(scales[0]), tl.abs(scales[1])), 2.0**-24)
                heights += ((larger.to(tl.int32, bitcast=True) >> 23) - 127).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(heights, axis=1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        peak = new_peak
        total = total * decay + tl.sum(weights, axis=1)
        if HEADS.is_scaled:
            weights *= (tl.load(value_scales_ptr + entries) * E4M3_FACTOR)[None, :]
        first, second = (weights * scales[0], weights * scales[1]) if ROTATED else (weights, weights)
        first_sums = tl.dot(first.to(DTYPE), values[0], first_sums * decay[:, None], input_precision="ieee")
        second_sums = tl.dot(second.to(DTYPE), values[1], second_sums * decay[:, None], input_precision="ieee")

    # A row that saw anything has a greater total: its peak's own weight is 1, or 1 over a float16.
    total = tl.maximum(total, 2.0**-17)
    if sinks_ptr is not None:
        total += _sink_weights(tl.load(sinks_ptr + heads, real_rows, other=0.0), peak)
    if DECODING:
        own_heads = own_heads * parts + part
        # An empty part weighs nothing, and its sums are not read. Padding has only such parts, so the first counts.
        counts = tl.broadcast_to(tl.where(part == 0, 1, stop - start), ROWS) > 0
        tl.store(log2_totals_ptr + own_heads, tl.where(counts, peak + tl.log2(total), float("-inf")), real_rows)
        real_rows &= counts
    result_ptrs = result_ptr + own_heads[:, None] * (2 * HEADS.half)
    first_means, second_means = first_sums / total[:, None], second_sums / total[:, None]
    if ROTATED:
        first_means, second_means = _restored(first_means, 0, HEADS, DTYPE), _restored(second_means, 1, HEADS, DTYPE)
    _store_planes(result_ptrs, first_means, second_means, real_rows[:, None], HEADS)


@triton.jit
def _scores(
    queries: tl.tuple,
    keys: tl.tuple,
    scales_ptr: tl.tensor,
    entries: tl.tensor,
    log2_scale: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    GRID: tl.constexpr = HEADS.key_grid
    scores = _products(queries[0], keys[0], None)
    if GRID is None:
        scores = _summed(_products(queries[1], keys[1], scores))
        scores *= (
            (tl.load(scales_ptr + entries) * (log2_scale * E4M3_FACTOR))[None, :] if HEADS.is_scaled else log2_scale
        )
    else:
        scales = load_scales(scales_ptr, entries)
        scores = _summed(scores * scales[0] + _products(queries[1], keys[1], None) * scales[1])
        scores *= log2_scale * (GRID.unit * (1 << GRID.stages))
    return scores


@triton.jit
def _sliced(plane: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """Return [rows, lanes] as [SLICES, rows, lanes / SLICES], so that each warp multiplies a slice of its own."""
    if SLICES > 1:
        plane = tl.permute(tl.reshape(plane, (plane.shape[0], SLICES, plane.shape[1] // SLICES)), (1, 0, 2))
    return plane


@triton.jit
def _products(queries: tl.tensor, keys: tl.tensor, sums: tl.tensor) -> tl.tensor:
    keys = tl.permute(_sliced(keys, queries.shape[0]), (0, 2, 1)) if len(queries.shape) == 3 else tl.trans(keys)
    return tl.dot(queries, keys, sums, input_precision="ieee")


@triton.jit
def _summed(products: tl.tensor) -> tl.tensor:
    if len(products.shape) == 3:
        products = tl.sum(products, axis=0)
    return products


@triton.jit
def _sink_weights(sinks: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """A sink joins only the final total, so that it counts once, and leaves float16's range to the tokens."""
    return tl.exp2(tl.minimum(sinks * _TO_LOG2 - peak, 100.0))


@triton.jit
def _restored(means: tl.tensor, PLANE: tl.constexpr, HEADS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Undo the values' rotation. It is linear, so the parts of a decoding sequence can be merged afterwards."""
    GRID: tl.constexpr = HEADS.value_grid
    means = unspread(means * GRID.unit, PLANE * HEADS.half + tl.arange(0, HEADS.lanes)[None, :], GRID)
    if DTYPE.is_fp16():
        # Rounding can lift a value past float16's largest.
        means = saturated(means, _LIMIT)
    return means


@triton.jit
def _load_queries(head_ptrs: tl.tensor, real: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if HEADS.coding is None:
        lanes = tl.arange(0, HEADS.lanes)[None, :]
        first = tl.load(head_ptrs + lanes, real & (lanes < HEADS.half), other=0.0)
        second = tl.load(head_ptrs + HEADS.half + lanes, real & (lanes < HEADS.half), other=0.0)
    else:
        # Every other feature cannot be one wide load, and the addresses of so many narrow ones would spill.
        features = tl.arange(0, 2 * HEADS.lanes)[None, :]
        both = tl.load(head_ptrs + features, real & (features < 2 * HEADS.half), other=0.0)
        first, second = tl.split(tl.reshape(both, (both.shape[0], HEADS.lanes, 2)))
    return first, second


@triton.jit
def _store_planes(
    head_ptrs: tl.tensor, first: tl.tensor, second: tl.tensor, real: tl.tensor, HEADS: tl.constexpr
) -> None:
    if HEADS.coding is None:
        lanes = tl.arange(0, HEADS.lanes)[None, :]
        tl.store(head_ptrs + lanes, first, real & (lanes < HEADS.half))
        tl.store(head_ptrs + HEADS.half + lanes, second, real & (lanes < HEADS.half))
    else:
        features = tl.arange(0, 2 * HEADS.lanes)[None, :]
        tl.store(head_ptrs + features, tl.interleave(first, second), real & (features < 2 * HEADS.half))


@triton.jit
def _load_planes(
    cache_ptr: tl.tensor,
    entries: tl.tensor,
    HEADS: tl.constexpr,
    GRID: tl.constexpr,
    DTYPE: tl.constexpr,
    ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    CODING: tl.constexpr = HEADS.coding
    entries, lanes = entries.to(tl.int64)[:, None], tl.arange(0, HEADS.lanes)[None, :]
    if GRID is not None:
        first, second = load_levels(cache_ptr, entries, GRID, HEADS.lanes, DTYPE, ONCE)
    elif CODING is None:
        first_ptrs = cache_ptr + entries * (2 * HEADS.half) + lanes
        first = tl.load(first_ptrs, lanes < HEADS.half, other=0.0)
        second = tl.load(first_ptrs + HEADS.half, lanes < HEADS.half, other=0.0)
    else:
        codes = tl.load(cache_ptr + entries * HEADS.half + lanes, lanes < HEADS.half, other=0)
        first = decode_plane(codes, None, None, 0, CODING, DTYPE, ONCE)
        second = decode_plane(codes, None, None, 1, CODING, DTYPE, ONCE)
    return first, second


@triton.jit(do_not_specialize=["head_count", "row_count", "part_count"])
def _merge_parts(
    result_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    log2_totals_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    head_count: tl.tensor,
    row_count: tl.tensor,
    part_count: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """result[rows, head_dim] is the mean of sums[rows, parts, head_dim], each part weighted by its softmax's total."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None, None]
    parts = tl.arange(0, PARTS)[None, :, None]
    features = (tl.program_id(1) * FEATURES + tl.arange(0, FEATURES))[None, None, :]
    entries = tl.minimum(rows, row_count - 1) * part_count + parts
    log2_totals = tl.load(log2_totals_ptr + entries, parts < part_count, other=float("-inf"))
    peak = tl.max(log2_totals, axis=1, keep_dims=True)
    weights = tl.exp2(log2_totals - peak)
    total = tl.sum(weights, axis=1, keep_dims=True)
    if sinks_ptr is not None:
        total += _sink_weights(tl.load(sinks_ptr + rows % head_count), peak)
    sums = tl.load(sums_ptr + entries * HEAD_DIM + features, (weights != 0) & (features < HEAD_DIM), other=0.0)
    result = tl.sum(sums * weights, axis=1, keep_dims=True) / total
    tl.store(result_ptr + rows * HEAD_DIM + features, result, (rows < row_count) & (features < HEAD_DIM))
