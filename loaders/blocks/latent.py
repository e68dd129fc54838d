"""Latent attention. It is sharded by head. Every rank computes the latents that all heads share, and caches them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from qkernels import CacheKind, CacheLayout

from ..rope import Rope
from ..shard import LayerShard
from .block import Axis, Dimension, LinearSpec, MixerSpec, Pool
from .names import NormName


@dataclass(frozen=True)
class LatentAttentionSpec(MixerSpec):
    heads: int
    query_rank: int | None  # the width that queries pass through, if they do
    latent_dim: int
    plain_dim: int  # a query's features that RoPE leaves alone
    rope_dim: int
    value_dim: int
    scale: float
    rope: Rope
    interleaved: bool  # RoPE turns neighbouring features

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (Axis("query_heads", self.heads),)

    @property
    def linears(self) -> tuple[LinearSpec, ...]:
        hidden, latent = Dimension(self.hidden_size), Dimension(self.latent_dim + self.rope_dim)
        queries, expanded, values = (
            Dimension(width, *self.axes)
            for width in (self.plain_dim + self.rope_dim, self.plain_dim + self.value_dim, self.value_dim)
        )
        rest = (
            # It is multiplied head by head, and from both sides, which no quantized kernel does.
            LinearSpec(
                "expansion", (("expansion", expanded),), Dimension(self.latent_dim), quantizable=False, row_major=True
            ),
            LinearSpec("out", (("out", hidden),), values),
        )
        if self.query_rank is None:
            return LinearSpec("compress", (("query", queries), ("latent", latent)), hidden), *rest
        narrow = Dimension(self.query_rank)
        compress = LinearSpec("compress", (("query_down", narrow), ("latent", latent)), hidden)
        return compress, LinearSpec("query_up", (("query_up", queries),), narrow), *rest

    @property
    def norms(self) -> Mapping[NormName, int]:
        norms: dict[NormName, int] = {**super().norms, "latent": self.latent_dim}
        return norms | {"query_latent": self.query_rank} if self.query_rank else norms

    @property
    def pool(self) -> Pool:
        return None

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def cache_layout(self, shard: LayerShard, kind: CacheKind, dtype: torch.dtype) -> CacheLayout:
        return CacheLayout(kind, 1 if shard["query_heads"] else 0, self.rope_dim, dtype, self.latent_dim)

    def activation_bytes(self, shard: LayerShard, itemsize: int) -> int:
        # Each head's query and result are as wide as a latent, in a few float32 copies.
        head = 4 * (self.latent_dim + self.rope_dim) + 2 * (self.plain_dim + self.value_dim)
        shared = 3 * (self.query_rank or 0) + 4 * (self.latent_dim + self.rope_dim)
        return (len(shard["query_heads"]) * head + shared) * torch.float32.itemsize
