"""The `torch` backend's latent attention."""

import torch
from torch import Tensor

from .backend import Rotation
from .cache import CACHE_WIDTHS, AttentionShape, KVCache, PagedBatch
from .codecs.grid_cache import spread, unspread
from .latent import LatentAttention
from .reference_attention import attend_to, cached_runs, rotated, store


def latent_attention(
    queries: Tensor, compressed: Tensor, layer: LatentAttention, rotation: Rotation, cache: KVCache, batch: PagedBatch
) -> Tensor:
    def turned(heads: Tensor) -> Tensor:
        return rotated(torch.cat([heads[..., 0::2], heads[..., 1::2]], dim=2) if layer.interleaved else heads, rotation)

    is_spread, (heads, _, latent_dim) = cache.kind in CACHE_WIDTHS, layer.expansion.shape
    if not heads:
        return queries.new_empty(len(queries), 0, layer.expansion.shape[1] - layer.plain_dim)
    new_latents, new_keys = compressed.float()[:, None].tensor_split([latent_dim], dim=2)
    new = turned(new_keys), layer.norm.apply(new_latents)
    store(cache, batch.slots, *(spread(each) if is_spread else each.to(cache.dtype) for each in new))

    plain, turning = queries.float().tensor_split([layer.plain_dim], dim=2)
    to_keys, to_values = layer.expansion.float().tensor_split([layer.plain_dim], dim=1)
    absorbed = torch.cat([turned(turning), torch.einsum("thp,hpl->thl", plain, to_keys)], dim=2)
    result = queries.new_empty(len(queries), heads, to_values.shape[1])
    for tokens, keys, latents, ages in cached_runs(cache, batch, None, new_keys.shape[2], latent_dim):
        keys, latents = (unspread(each) if is_spread else each for each in (keys, latents))
        own, shape = absorbed[tokens].unflatten(0, (len(ages), -1)), AttentionShape(heads, 0, layer.scale, None)
        attended = attend_to(own, torch.cat([keys, latents], dim=3), latents, ages, shape)
        result[tokens] = torch.einsum("thl,hvl->thv", attended, to_values)
    return result
