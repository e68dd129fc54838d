"""Latent attention. The queries are brought into the latents' space, where `attend` reads the cache as it is."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Rotation
from ..cache import CACHE_WIDTHS, AttentionShape, CacheKind, KVCache, PagedBatch
from ..latent import LatentAttention
from .attention import attend
from .elementwise import inverse_rms
from .grid_cache import Grid, encode_halves, grid_for, spread, store_entries
from .launch import Launch, Target, cached_launch, cdiv, next_power_of_2, prepare, target_of
from .rotate_and_cache import features_of, store_floats
from .tiles import rows_at_once


def latent_attention(
    queries: Tensor, compressed: Tensor, layer: LatentAttention, rotation: Rotation, cache: KVCache, batch: PagedBatch
) -> Tensor:
    (tokens, heads, query_dim), plain_dim, latent_dim = queries.shape, layer.plain_dim, layer.expansion.shape[2]
    to_keys, to_values = layer.expansion.tensor_split([plain_dim], dim=1)
    result = queries.new_empty(tokens, heads, to_values.shape[1])
    if not heads:
        return result
    absorbed, turned = (queries.new_empty(tokens, heads, dim) for dim in (latent_dim, query_dim - plain_dim))
    torch.bmm(queries[..., :plain_dim].transpose(0, 1), to_keys, out=absorbed.transpose(0, 1))
    dims = (plain_dim, turned.shape[2], latent_dim)
    _launch(target_of(queries.device), tokens, heads, *dims, layer.interleaved, cache.kind, cache.dtype)(
        *(turned, absorbed, queries, compressed, compressed.stride(0), tokens, rotation.cos, rotation.sin),
        *(layer.norm.weight, layer.norm.eps),
        *(cache.keys, cache.key_scales, cache.values, cache.value_scales, batch.slots),
    )
    attended = attend(absorbed, cache, batch, AttentionShape(heads, 0, layer.scale, None), None, turned)
    torch.bmm(attended.transpose(0, 1), to_values.mT, out=result.transpose(0, 1))
    return result


@cached_launch
def _launch(
    target: Target,
    tokens: int,
    heads: int,
    plain_dim: int,
    key_dim: int,
    latent_dim: int,
    interleaved: bool,
    kind: CacheKind,
    dtype: torch.dtype,
) -> Launch:
    rows = rows_at_once(target, tokens, next_power_of_2(latent_dim))
    grids: list[Grid | None] = [None, None]
    if widths := CACHE_WIDTHS.get(kind):
        grids = [grid_for(*each, dtype, target) for each in zip(widths, (key_dim, latent_dim), strict=True)]
    sizes = {"PLAIN_DIM": plain_dim, "KEY_DIM": key_dim, "LATENT_DIM": latent_dim, "ROWS": rows}
    formats = {"INTERLEAVED": interleaved, "KIND": kind, "KEY_GRID": grids[0], "LATENT_GRID": grids[1]}
    return prepare(_rotate_and_cache_latents, (cdiv(tokens, rows), heads + 1), **formats, **sizes, num_warps=2)


@triton.jit(do_not_specialize=["token_count"])
def _rotate_and_cache_latents(
    turned_ptr: tl.tensor,
    absorbed_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    compressed_ptr: tl.tensor,
    compressed_stride: tl.tensor,
    token_count: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    keys_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    latents_ptr: tl.tensor,
    latent_scales_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    INTERLEAVED: tl.constexpr,
    KIND: tl.constexpr,
    KEY_GRID: tl.constexpr,
    LATENT_GRID: tl.constexpr,
    PLAIN_DIM: tl.constexpr,
    KEY_DIM: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program takes ROWS tokens of one query head or, after the last head, stores their keys and latents."""
    DTYPE: tl.constexpr = turned_ptr.dtype.element_ty
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    head, heads, real = tl.program_id(1), tl.num_programs(1) - 1, tokens < token_count
    key_features, is_key = features_of(KEY_DIM, KEY_GRID)
    features, is_feature = features_of(LATENT_DIM, LATENT_GRID)
    angles = tokens * (KEY_DIM // 2) + key_features % (KEY_DIM // 2)
    cos, sin = tl.load(cos_ptr + angles, real, other=0.0), tl.load(sin_ptr + angles, real, other=0.0)
    if head < heads:
        rows = tokens * heads + head
        query_ptrs = queries_ptr + rows * (PLAIN_DIM + KEY_DIM) + PLAIN_DIM
        turned = _turned(query_ptrs, key_features, real & is_key, cos, sin, KEY_DIM // 2, INTERLEAVED)
        if KEY_GRID is not None:
            turned, absorbed_ptrs = spread(turned, key_features, KEY_GRID), absorbed_ptr + rows * LATENT_DIM + features
            absorbed = tl.load(absorbed_ptrs, real & is_feature, other=0.0).to(tl.float32)
            tl.store(absorbed_ptrs, spread(absorbed, features, LATENT_GRID), real & is_feature)
        tl.store(turned_ptr + rows * KEY_DIM + key_features, turned, real & is_key)
    else:
        # With one KV head, a slot is also the number of its entry.
        row_ptrs, slots = compressed_ptr + tokens * compressed_stride, tl.load(slots_ptr + tokens, real, other=-1)
        keys = _turned(row_ptrs + LATENT_DIM, key_features, real & is_key, cos, sin, KEY_DIM // 2, INTERLEAVED)
        _store(keys_ptr, key_scales_ptr, slots, keys, KIND, KEY_GRID, KEY_DIM, DTYPE)
        latents = tl.load(row_ptrs + features, real & is_feature, other=0.0).to(tl.float32)
        latents = latents * inverse_rms(latents, eps, LATENT_DIM) * tl.load(norm_ptr + features, is_feature, other=0.0)
        _store(latents_ptr, latent_scales_ptr, slots, latents, KIND, LATENT_GRID, LATENT_DIM, DTYPE)


@triton.jit
def _turned(
    row_ptrs: tl.tensor,
    features: tl.tensor,
    inside: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    first_ptrs = row_ptrs + features % PAIRS * (2 if INTERLEAVED else 1)
    first = tl.load(first_ptrs, inside, other=0.0).to(tl.float32)
    second = tl.load(first_ptrs + (1 if INTERLEAVED else PAIRS), inside, other=0.0).to(tl.float32)
    return tl.where(features < PAIRS, first * cos - second * sin, second * cos + first * sin)


@triton.jit
def _store(
    cache_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    KIND: tl.constexpr,
    GRID: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    entries = slots.to(tl.int64)
    if GRID is None:
        store_floats(cache_ptr, scales_ptr, entries, x.to(DTYPE).to(tl.float32), slots >= 0, KIND, DIM)
    else:
        halves = tl.reshape(spread(x, features_of(DIM, GRID)[0], GRID), (x.shape[0], 2, x.shape[1] // 2))
        pairs, scales = encode_halves(halves, tl.full(slots.shape, GRID.bits, tl.int32))
        tl.store(scales_ptr + 2 * entries + tl.arange(0, 2)[None, :], scales, slots >= 0)
        store_entries(cache_ptr, entries, pairs, slots >= 0, GRID)
