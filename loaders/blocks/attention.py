"""Grouped-query attention with RoPE. It is sharded by query head, so ranks may hold copies of one KV head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from qkernels import CacheKind, CacheLayout

from ..rope import Rope
from ..shard import LayerShard
from .block import Axis, Dimension, LinearSpec, MixerSpec, Pool, VectorSpec
from .names import NormName, Part


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    soft_cap: float | None
    window: int | None  # how many positions a token sees, its own included
    rope: Rope

    # The norms of queries and keys: with weights if the family names any, without weights, or none in any case.
    head_norms: Literal["named", "plain", "none"] = "named"
    norms_values: bool = False  # without weights
    keys_are_values: bool = False  # before the keys' norm and RoPE
    has_sinks: bool = False
    # The rows whose sigmoid multiplies the output: after each head's query rows, or in a matrix of their own.
    output_gate: Literal["in_query", "apart"] | None = None

    @property
    def queries_per_kv_head(self) -> int:
        return self.query_heads // self.kv_heads

    @property
    def axes(self) -> tuple[Axis, ...]:
        queries = Axis("query_heads", self.query_heads, as_in_layer=self.cache_owner)
        return queries, Axis("kv_heads", self.kv_heads, follows=queries)

    @property
    def linears(self) -> tuple[LinearSpec, ...]:
        hidden, (queries, kv) = Dimension(self.hidden_size), (Dimension(self.head_dim, axis) for axis in self.axes)
        parts: list[tuple[Part, Dimension]] = [
            ("query", Dimension(2 * self.head_dim, queries.axis) if self.output_gate == "in_query" else queries)
        ]
        if self.cache_owner is None:
            parts += [("key", kv)] if self.keys_are_values else [("key", kv), ("value", kv)]
        if self.output_gate == "apart":
            parts.append(("out_gate", queries))
        return LinearSpec("qkv", tuple(parts), hidden), LinearSpec("out", (("out", hidden),), queries)

    @property
    def norms(self) -> Mapping[NormName, int]:
        names: tuple[NormName, ...] = ("query", "key") if self.cache_owner is None else ("query",)
        return {**super().norms, **dict.fromkeys(names if self.head_norms == "named" else (), self.head_dim)}

    @property
    def vectors(self) -> tuple[VectorSpec, ...]:
        return (VectorSpec("sinks", (Dimension(1, self.axes[0]),)),) if self.has_sinks else ()

    @property
    def pool(self) -> Pool:
        return self.window

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def cache_layout(self, shard: LayerShard, kind: CacheKind, dtype: torch.dtype) -> CacheLayout:
        return CacheLayout(kind, len(shard["kv_heads"]), self.head_dim, dtype)

    def activation_bytes(self, shard: LayerShard, itemsize: int) -> int:
        # RoPE and the cache's encoding make a few float32 copies of the heads.
        heads = len(shard["query_heads"]) + 2 * len(shard["kv_heads"])
        gates = 2 * len(shard["query_heads"]) if self.output_gate else 0
        return (4 * heads * torch.float32.itemsize + gates * itemsize) * self.head_dim
