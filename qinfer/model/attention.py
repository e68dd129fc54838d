"""Grouped-query attention over the paged cache."""

import torch
from torch import Tensor

from qkernels import AttentionShape, HeadPlaces, KVCache, Norm

from ..loaders import AttentionSpec, LayerShard
from .rank import Rank, StepContext
from .weights import WeightSource


class Attention:
    def __init__(
        self, spec: AttentionSpec, shard: LayerShard, weights: WeightSource, cache: KVCache, rank: Rank
    ) -> None:
        qkv, out = spec.linears
        (self._qkv, self.input_transform), self._out = weights.fused_linear(qkv), weights.linear(out)
        query_norm = weights.norm("query")
        if spec.head_norms == "plain":
            query_norm = Norm(torch.ones(spec.head_dim, dtype=torch.float32, device=rank.device), weights.norm_eps)
        self._norms = (query_norm, weights.norm("key") or query_norm) if query_norm else None
        head_offset = shard["query_heads"].start % spec.queries_per_kv_head
        self._shape = AttentionShape(spec.queries_per_kv_head, head_offset, spec.scale, spec.window, spec.soft_cap)
        self._places, self._sinks = _places(spec, shard, weights.norm_eps), weights.vector("sinks")
        self._gates = {
            None: None,
            "in_query": slice(1, 2 * self._places.queries, 2),
            "apart": slice(-self._places.queries, None),
        }[spec.output_gate]
        self._head_dim, self._rotary = spec.head_dim, rank.rotary(spec.rope)
        self._cache, self._backend = cache, rank.backend

    def __call__(self, x: Tensor, step: StepContext) -> Tensor:
        """Return this rank's partial output, from its own heads, before the all-reduce."""
        qkv = self._qkv(x)
        tokens, width = qkv.shape
        if not width:  # this rank has no head
            return self._out(qkv)
        heads, paged = qkv.view(tokens, -1, self._head_dim), step.batch.paged[self._shape.window]
        queries = self._backend.rotate_and_cache(
            heads, self._norms, step.rotation(self._rotary), self._cache, paged.slots, self._places
        )
        attended = self._backend.attend(queries, self._cache, paged, self._shape, self._sinks)
        if self._gates:
            attended.mul_(heads[:, self._gates].sigmoid_())
        attended = attended.view(tokens, -1)
        return self._out(attended if attended.dtype == qkv.dtype else attended.to(qkv.dtype))


def _places(spec: AttentionSpec, shard: LayerShard, eps: float) -> HeadPlaces:
    queries, step = len(shard["query_heads"]), 2 if spec.output_gate == "in_query" else 1
    if spec.cache_owner is not None:
        return HeadPlaces(queries, step, None, None)
    first_value = queries * step + (0 if spec.keys_are_values else len(shard["kv_heads"]))
    return HeadPlaces(queries, step, queries * step, first_value, eps if spec.norms_values else None)
