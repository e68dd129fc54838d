"""Latent attention, over a paged cache of latents."""

from torch import Tensor

import qkernels
from qkernels import KVCache

from ..loaders import LatentAttentionSpec, LayerShard
from .rank import Rank, StepContext
from .weights import WeightSource, required

# The two inner norms have this whatever the config says.
_NORM_EPS = 1e-6


class LatentAttention:
    def __init__(
        self, spec: LatentAttentionSpec, shard: LayerShard, weights: WeightSource, cache: KVCache, rank: Rank
    ) -> None:
        compress, *query_up, expansion, out = spec.linears
        (self._compress, self.input_transform), self._out = weights.fused_linear(compress), weights.linear(out)
        self._query_up = weights.fused_linear(*query_up) if query_up else None
        self._query_norm = weights.norm("query_latent", _NORM_EPS)
        self._heads, self._compressed_width = len(shard["query_heads"]), spec.latent_dim + spec.rope_dim
        by_head = weights.matrix(expansion).view(self._heads, spec.plain_dim + spec.value_dim, spec.latent_dim)
        norm = required(weights.norm("latent", _NORM_EPS))
        self._layer = qkernels.LatentAttention(by_head, spec.plain_dim, norm, spec.scale, spec.interleaved)
        self._rotary, self._cache, self._backend = rank.rotary(spec.rope), cache, rank.backend

    def __call__(self, x: Tensor, step: StepContext) -> Tensor:
        """Return this rank's partial output, from its own heads, before the all-reduce."""
        if not self._heads:
            return self._out(x[:, :0])
        both = self._compress(x)
        queries, compressed = both[:, : -self._compressed_width].contiguous(), both[:, -self._compressed_width :]
        if self._query_up:
            linear, transform = self._query_up
            queries = linear(self._backend.rms_norm(queries, required(self._query_norm), x.dtype, None, transform))
        queries, rotation = queries.view(len(x), self._heads, -1), step.rotation(self._rotary)
        paged = step.batch.paged[None]
        attended = self._backend.latent_attention(queries, compressed, self._layer, rotation, self._cache, paged)
        return self._out(attended.view(len(x), -1))
