"""The kernel that quantizes new keys and values and stores them in their pages."""

import triton
import triton.language as tl
from torch import Tensor

from ..cache import PAGE_TOKENS, KVCache
from ..fp8 import E4M3_MAX, E5M2_MAX, SMALLEST_SCALE
from .fp8 import encode_fp8
from .launch import launch, target_of
from .tiles import cache_write_rows

_PAGE = tl.constexpr(PAGE_TOKENS)
_E4M3_MAX = tl.constexpr(E4M3_MAX)
_E5M2_MAX = tl.constexpr(E5M2_MAX)
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)


def write_cache(cache: KVCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """keys, values: [tokens, kv_heads, head_dim], contiguous within a token. slots: [tokens] int32."""
    tokens, kv_heads, head_dim = keys.shape
    assert keys[0].is_contiguous()
    assert values[0].is_contiguous()
    rows = cache_write_rows(target_of(keys.device))
    launch(
        _write_cache,
        (triton.cdiv(tokens * kv_heads, rows),),
        *(cache.keys, cache.key_scales, keys, keys.stride(0)),
        *(cache.values, cache.value_scales, values, values.stride(0)),
        *(slots, tokens, kv_heads),
        KIND=cache.kind,
        HEAD_DIM=head_dim,
        FEATURES=triton.next_power_of_2(head_dim),
        ROWS=rows,
    )


@triton.jit(do_not_specialize=["token_count", "kv_heads"])
def _write_cache(
    key_cache_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    keys_stride: tl.tensor,
    value_cache_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    values_stride: tl.tensor,
    slots_ptr: tl.tensor,
    token_count: tl.tensor,
    kv_heads: tl.tensor,
    KIND: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tokens, heads = (rows // kv_heads).to(tl.int64), rows % kv_heads
    real = tokens < token_count
    slots = tl.load(slots_ptr + tokens, real, other=0).to(tl.int64)
    entries = (slots // _PAGE * kv_heads + heads) * _PAGE + slots % _PAGE

    keys_ptrs = keys_ptr + tokens * keys_stride + heads * HEAD_DIM
    _copy_rows(key_cache_ptr, key_scales_ptr, entries, keys_ptrs, real, KIND, HEAD_DIM, FEATURES)
    values_ptrs = values_ptr + tokens * values_stride + heads * HEAD_DIM
    _copy_rows(value_cache_ptr, value_scales_ptr, entries, values_ptrs, real, KIND, HEAD_DIM, FEATURES)


@triton.jit
def _copy_rows(
    cache_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    entries: tl.tensor,
    source_ptrs: tl.tensor,
    real: tl.tensor,
    KIND: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    features = tl.arange(0, FEATURES)[None, :]
    inside = real[:, None] & (features < HEAD_DIM)
    x = tl.load(source_ptrs[:, None] + features, inside, other=0.0)
    if KIND == "fp8":
        x = x.to(tl.float32)
        # `/` is approximate on a GPU, and the codes would then differ from the reference's.
        scales = tl.maximum(tl.div_rn(tl.max(tl.abs(x), axis=1), _E4M3_MAX), _SMALLEST_SCALE)
        tl.store(scales_ptr + entries, scales, real)
        x = encode_fp8(tl.div_rn(x, scales[:, None]), 3, _E4M3_MAX)
    elif KIND == "fp8_e5m2":
        x = encode_fp8(x.to(tl.float32), 2, _E5M2_MAX)
    tl.store(cache_ptr + entries[:, None] * HEAD_DIM + features, x, inside)
