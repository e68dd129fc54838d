"""The tiles of attention: (token, head) pairs by cached tokens. They were chosen as those of `tiles.py` were."""

from dataclasses import dataclass, replace

import torch

from ..cache import CACHE_WIDTHS, CacheLayout
from .launch import Target, next_power_of_2
from .tiles import Tile


@dataclass(frozen=True, slots=True)
class AttentionTile(Tile):
    slices: int = 1  # a score is summed from this many slices of the features, each a warp's

    def constants(self, target: Target) -> dict[str, int]:
        return {"ROWS": self.rows, "CACHED": self.width, "SLICES": self.slices, **self.options(target)}


def attention_tile(target: Target, cache: CacheLayout, group_size: int, decoding: bool) -> AttentionTile:
    head_dim, dtype = cache.head_dim, cache.dtype
    group_rows = next_power_of_2(group_size)
    if target.interpreted:
        return AttentionTile(group_rows if decoding else 128, 128)
    if not target.has_tensor_cores_for(dtype):
        if head_dim > 256:
            # Whole dots of so many features would spill.
            return AttentionTile(
                min(group_rows, 8) if decoding else 32 // dtype.itemsize, 16, warps=8, waves=2, slices=8
            )
        # Four warps would leave each thread less than a 128-bit load of a narrow head.
        warps = 2 if head_dim <= 64 else 4
        return (
            AttentionTile(min(group_rows, 8), 16, warps=warps, waves=16 // warps)
            if decoding
            else AttentionTile(16, 16, warps=8)
        )
    if decoding:
        cached = 8192 // (next_power_of_2(head_dim) * (dtype.itemsize if cache.kind == "plain" else 1))
        # The look-up of the pages uses up stages. With fewer than five, keys and values get only one buffer.
        return AttentionTile(16, min(max(cached, 16), 64), stages=5, waves=4)
    # Triton gives each warp 16 rows of a tile or, if that is under half a head tall, 8 of its cached tokens.
    # Warps that are left over repeat the work of the others.
    if head_dim <= 64:
        return AttentionTile(64, 32, stages=2)
    if head_dim <= 128:
        # On sm_120, decoding 32 tokens at once would spill.
        return AttentionTile(128, 16 if target.arch >= 120 and cache.kind != "plain" else 32, warps=8, stages=2)
    if head_dim > 256:
        return AttentionTile(32, 16, warps=8, stages=2, slices=8)
    # The sums of 16 such rows leave a warp enough registers only if `wgmma` reads the operands from shared memory.
    return AttentionTile(128, 16, warps=8, stages=2) if target.arch == 90 else AttentionTile(32, 32, stages=2)


def latent_tile(target: Target, latents: CacheLayout, heads: int, decoding: bool) -> AttentionTile:
    if decoding and target.has_tensor_cores_for(latents.dtype):
        # With no values to keep beside the keys, there is room for 8 cached tokens for each warp.
        return AttentionTile(16, 32, stages=5, waves=2)
    tile = attention_tile(target, latents, heads, decoding)
    if target.arch == 75 and latents.dtype == torch.float32:
        return replace(tile, rows=min(tile.rows, 4))  # for want of shared memory
    if target.arch == 75 and latents.kind in CACHE_WIDTHS:
        return replace(tile, rows=min(tile.rows, 8))  # for want of registers
    return tile
