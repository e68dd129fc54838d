"""The calls of c/rotate_and_cache.h, c/attention.h and c/latent.h, with the fields of their structs in order."""

import torch
from torch import Tensor

from ..backend import HeadPlaces, Norm, Rotation
from ..cache import CACHE_WIDTHS, AttentionShape, KVCache, PagedBatch
from ..latent import LatentAttention
from .graph import KernelLauncher
from .library import Argument, Codes
from .pointwise import span_of

_NO_NORMS = (None, None, 0.0, 0.0)


def rotate_and_cache(
    launcher: KernelLauncher,
    qkv: Tensor,
    norms: tuple[Norm, Norm] | None,
    rotation: Rotation,
    cache: KVCache,
    slots: Tensor,
    places: HeadPlaces,
) -> Tensor:
    tokens, all_heads, head_dim = qkv.shape
    queries = launcher.empty((tokens, places.queries, head_dim), cache.dtype)
    firsts = (-1, -1) if places.first_key is None else (places.first_key, places.first_value)
    value_eps = -1.0 if places.value_eps is None else float(places.value_eps)
    norm_fields = (norms[0].weight, norms[1].weight, float(norms[0].eps), float(norms[1].eps)) if norms else _NO_NORMS
    launcher(
        "rotate_and_cache",
        *(queries, qkv, tokens, all_heads, places.queries, places.query_step, *firsts, value_eps, *norm_fields),
        *(*_rotation_fields(rotation), *_cache_fields(cache, head_dim, head_dim), slots),
    )
    return queries


def attend(
    launcher: KernelLauncher,
    queries: Tensor,
    cache: KVCache,
    batch: PagedBatch,
    shape: AttentionShape,
    sinks: Tensor | None,
    latent_dim: int = 0,
) -> Tensor:
    """With a `latent_dim`, the values are that wide, and that many last features of a query are multiplied by them."""
    tokens, heads, query_dim = queries.shape
    value_dim = latent_dim or query_dim
    result = launcher.empty((tokens, heads, value_dim), queries.dtype)
    arguments = (
        *(result, queries, heads, shape.group_size, shape.head_offset, shape.window or 0),
        *(float(shape.scale), float(shape.soft_cap or 0), sinks, latent_dim > 0),
        *_cache_fields(cache, query_dim - latent_dim, value_dim),
        *(batch.query_starts, batch.context_lengths, batch.pages, batch.page_starts),
    )
    if decoding := batch.decode_count:
        # A task for each KV head reads the cache least, but a few such tasks would leave threads idle.
        tasks, threads = decoding * cache.keys.shape[1], launcher.threads
        is_uneven = tasks < 4 * threads and tasks % threads and 2 * decoding <= threads
        launcher("attend", *arguments, 0, decoding, 1, threads // decoding if is_uneven else 0)
    if prefilling := len(batch.context_lengths) - decoding:
        launcher("attend", *arguments, decoding, prefilling, batch.longest_query, 0)
    return result


def latent_attention(
    launcher: KernelLauncher,
    queries: Tensor,
    compressed: Tensor,
    layer: LatentAttention,
    rotation: Rotation,
    cache: KVCache,
    batch: PagedBatch,
) -> Tensor:
    (tokens, width), (heads, rows, latent_dim) = compressed.shape, layer.expansion.shape
    result = launcher.empty((tokens, heads, rows - layer.plain_dim), queries.dtype)
    if not result.numel():
        return result
    fields = (
        *(tokens, heads, layer.expansion, layer.plain_dim, rows - layer.plain_dim, layer.interleaved),
        *(*_rotation_fields(rotation), *_cache_fields(cache, width - latent_dim, latent_dim)),
    )
    norm = layer.norm.weight, float(layer.norm.eps)
    launcher("store_latents", *fields, span_of(compressed), compressed.stride(0), *norm, batch.slots)
    absorbed = launcher.empty((tokens, heads, width), torch.float32)
    launcher("absorb_queries", *fields, absorbed, queries)
    means = attend(launcher, absorbed, cache, batch, AttentionShape(heads, 0, layer.scale, None), None, latent_dim)
    launcher("expand_latents", *fields, result, means)
    return result


def _rotation_fields(rotation: Rotation) -> tuple[Argument, ...]:
    return rotation.cos, rotation.sin, rotation.cos.shape[1], rotation.query_scales


def _cache_fields(cache: KVCache, key_dim: int, value_dim: int) -> tuple[Argument, ...]:
    key_bits, value_bits = CACHE_WIDTHS.get(cache.kind, (0, 0))
    is_fp8 = cache.kind in ("fp8", "fp8_e5m2")
    keys, values = (Codes(each, cache.kind) if is_fp8 else each for each in (cache.keys, cache.values))
    sides = (keys, cache.key_scales, key_bits, key_dim, values, cache.value_scales, value_bits, value_dim)
    return *sides, cache.keys.shape[1]
