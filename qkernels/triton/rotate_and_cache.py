"""One kernel from the qkv matmul to attention: norms of the heads, RoPE, and the quantized write to the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import FLOAT16_LIMIT, HeadPlaces, Norm, Rotation
from ..cache import CACHE_WIDTHS, PAGE_TOKENS, CacheKind, KVCache
from ..codecs.fp8 import E4M3_MAX, E5M2_MAX, SMALLEST_SCALE
from .elementwise import inverse_rms, saturated
from .fp8 import encode_fp8
from .grid_cache import encode_halves, grid_for, spread, store_entries
from .launch import Launch, Target, cached_launch, cdiv, next_power_of_2, prepare, target_of
from .tiles import rows_at_once

_PAGE = tl.constexpr(PAGE_TOKENS)
_E4M3_MAX = tl.constexpr(E4M3_MAX)
_E5M2_MAX = tl.constexpr(E5M2_MAX)
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
_LIMIT = tl.constexpr(FLOAT16_LIMIT)


def rotate_and_cache(
    qkv: Tensor, norms: tuple[Norm, Norm] | None, rotation: Rotation, cache: KVCache, slots: Tensor, places: HeadPlaces
) -> Tensor:
    (tokens, all_heads, head_dim), kv_heads = qkv.shape, 0 if places.first_key is None else cache.keys.shape[1]
    queries = qkv.new_empty(tokens, places.queries, head_dim, dtype=cache.dtype)
    if rows := tokens * (places.queries + 2 * kv_heads):
        _launch(target_of(qkv.device), rows, head_dim, rotation.cos.shape[1], cache.kind, cache.dtype)(
            *(queries, qkv, tokens, all_heads, places.queries, places.query_step, kv_heads),
            *(places.first_key or 0, places.first_value or 0, rotation.cos, rotation.sin, rotation.query_scales),
            norms and (norms[0].weight, norms[1].weight, norms[0].eps),
            *(places.value_eps, cache.keys, cache.key_scales, cache.values, cache.value_scales, slots),
        )
    return queries


@cached_launch
def _launch(target: Target, all_rows: int, head_dim: int, turned: int, kind: CacheKind, dtype: torch.dtype) -> Launch:
    rows = rows_at_once(target, all_rows, next_power_of_2(head_dim))
    keys, values = [grid_for(bits, head_dim, dtype, target) for bits in CACHE_WIDTHS.get(kind, ())] or (None, None)
    sizes = {"HEAD_DIM": head_dim, "TURNED": turned, "ROWS": rows}
    return prepare(_rotate_and_cache, (cdiv(all_rows, rows),), KIND=kind, KEY_GRID=keys, VALUE_GRID=values, **sizes)


@triton.jit(do_not_specialize=["token_count", "all_heads", "query_heads", "kv_heads", "first_key", "first_value"])
def _rotate_and_cache(
    queries_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    token_count: tl.tensor,
    all_heads: tl.tensor,
    query_heads: tl.tensor,
    query_step: tl.tensor,
    kv_heads: tl.tensor,
    first_key: tl.tensor,
    first_value: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_scales_ptr: tl.tensor,
    norms: tl.tuple,
    value_eps: tl.tensor,
    keys_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    KIND: tl.constexpr,
    KEY_GRID: tl.constexpr,
    VALUE_GRID: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TURNED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row is one head of one token, of any of the three kinds. `norms` is (queries' weights, keys', eps)."""
    DTYPE: tl.constexpr = queries_ptr.dtype.element_ty
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens, heads = (rows // (query_heads + 2 * kv_heads)).to(tl.int64), rows % (query_heads + 2 * kv_heads)
    real, is_query, is_value = tokens < token_count, heads < query_heads, heads >= query_heads + kv_heads
    features, is_feature = features_of(HEAD_DIM, KEY_GRID)
    partners = tl.where(features < TURNED, features + TURNED, features - TURNED)
    turns = real & ~is_value & is_feature & (features < 2 * TURNED)

    kv_head = heads - query_heads - tl.where(is_value, kv_heads, 0)
    places = tl.where(is_query, heads * query_step, kv_head + tl.where(is_value, first_value, first_key))
    head_ptrs = qkv_ptr + (tokens * all_heads + places) * HEAD_DIM
    x = tl.load(head_ptrs + features, real & is_feature, other=0.0).to(tl.float32)
    partner = tl.load(head_ptrs + partners, turns, other=0.0).to(tl.float32)
    if norms is not None:
        factors, weight_ptrs = inverse_rms(x, norms[2], HEAD_DIM), tl.where(is_query, norms[0], norms[1])
        x = tl.where(is_value, x, x * factors * tl.load(weight_ptrs + features, is_feature, other=0.0))
        partner *= factors * tl.load(weight_ptrs + partners, turns, other=0.0)
    if value_eps is not None:
        x = tl.where(is_value, x * inverse_rms(x, value_eps, HEAD_DIM), x)
    angles = tokens * TURNED + tl.minimum(features, partners)
    cos, sin = tl.load(cos_ptr + angles, turns, other=1.0), tl.load(sin_ptr + angles, turns, other=0.0)
    x = tl.where(turns, x * cos + partner * tl.where(features < TURNED, -sin, sin), x)
    if query_scales_ptr is not None:
        x *= tl.load(query_scales_ptr + tokens, real & is_query, other=1.0)
    if qkv_ptr.dtype.element_ty != DTYPE:
        x = saturated(x, _LIMIT)
    x = x.to(DTYPE).to(tl.float32) if KEY_GRID is None else spread(x, features, KEY_GRID)
    tl.store(queries_ptr + (tokens * query_heads + heads) * HEAD_DIM + features, x, real & is_query & is_feature)

    slots = tl.load(slots_ptr + tokens, real & ~is_query, other=-1).to(tl.int64)
    entries = (slots // _PAGE * kv_heads + kv_head) * _PAGE + slots % _PAGE
    if KEY_GRID is not None:
        bits = tl.where(is_value, VALUE_GRID.bits, KEY_GRID.bits)
        pairs, scales = encode_halves(tl.reshape(x, (ROWS, 2, x.shape[1] // 2)), bits)
        scale_ptrs = tl.where(is_value, value_scales_ptr, key_scales_ptr) + 2 * entries + tl.arange(0, 2)[None, :]
        tl.store(scale_ptrs, scales, slots >= 0)
        store_entries(keys_ptr, entries, pairs, (slots >= 0) & ~is_value, KEY_GRID)
        store_entries(values_ptr, entries, pairs, (slots >= 0) & is_value, VALUE_GRID)
    else:
        scale_ptrs = tl.where(is_value, value_scales_ptr, key_scales_ptr) if KIND == "fp8" else None
        store_floats(tl.where(is_value, values_ptr, keys_ptr), scale_ptrs, entries, x, slots >= 0, KIND, HEAD_DIM)


@triton.jit
def features_of(HEAD_DIM: tl.constexpr, GRID: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the feature of a head that each lane holds, [1, lanes], and which lanes hold one."""
    LANES: tl.constexpr = max(triton.next_power_of_2(HEAD_DIM), 4)
    features = tl.arange(0, LANES)[None, :]
    is_feature = features < HEAD_DIM
    if GRID is not None and HEAD_DIM < LANES:
        # Each half of a head is padded on its own.
        is_feature = features % (LANES // 2) < HEAD_DIM // 2
        features -= features // (LANES // 2) * ((LANES - HEAD_DIM) // 2)
    return features, is_feature


@triton.jit
def store_floats(
    cache_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    entries: tl.tensor,
    x: tl.tensor,
    real: tl.tensor,
    KIND: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Store float32 [rows, lanes] in a cache that is not rotated. `entries` and `real` are [rows, 1]."""
    if KIND == "fp8":
        # `/` is approximate on a GPU, and the codes would then differ from the reference's.
        scales = tl.maximum(tl.div_rn(tl.max(tl.abs(x), axis=1, keep_dims=True), _E4M3_MAX), _SMALLEST_SCALE)
        # A NaN's code reads as a number, so its scale carries it on.
        scales += tl.sum(tl.where(x != x, x, 0.0), axis=1, keep_dims=True)
        tl.store(scales_ptr + entries, scales, real)
        x = encode_fp8(tl.div_rn(x, scales), 3, _E4M3_MAX)
    elif KIND == "fp8_e5m2":
        x = encode_fp8(x, 2, _E5M2_MAX)
    features = tl.arange(0, x.shape[1])[None, :]
    tl.store(cache_ptr + entries * HEAD_DIM + features, x, real & (features < HEAD_DIM))
