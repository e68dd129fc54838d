"""Who holds which heads, columns and vocabulary rows, and the bytes that this takes. No weight is read."""

import itertools
import math
from dataclasses import dataclass

import torch

from qkernels import COLUMN_TILE, CacheLayout

from .loaders import Checkpoint, LayerShard, ModelSpec, RankCuts, Shard, WeightTypes, cut_checkpoint
from .options import Options

# Dense shards need no whole groups; this much keeps them aligned for tensor cores.
_DENSE_UNIT = 8


@dataclass(frozen=True, slots=True)
class RankPlan:
    shard: Shard
    cuts: RankCuts
    caches: tuple[CacheLayout, ...]  # one a layer
    weight_bytes: int
    page_bytes: int  # of one cache page, over all layers


def make_plan(spec: ModelSpec, checkpoint: Checkpoint, options: Options, dtype: torch.dtype) -> list[RankPlan]:
    types = WeightTypes(options.quantization, "fp8" if options.quantize_head else "dense", dtype)
    plans = []
    for shard in shard_model(spec, options.ranks, _DENSE_UNIT if types.layers == "dense" else COLUMN_TILE):
        cuts = cut_checkpoint(spec, checkpoint, shard, types)
        caches = tuple(CacheLayout(options.kv_cache, len(each.kv_heads), spec.head_dim, dtype) for each in shard.layers)
        plans.append(RankPlan(shard, cuts, caches, cuts.nbytes, sum(cache.page_bytes for cache in caches)))
    return plans


def shard_model(spec: ModelSpec, ranks: int, mlp_unit: int) -> list[Shard]:
    """Cut attention by query head. A rank holds every KV head that its query heads use, so some live on two ranks."""
    layers: list[list[LayerShard]] = [[] for _ in range(ranks)]
    for layer in range(spec.layer_count):
        head_ranges = split(spec.query_heads, ranks, turn=layer)
        mlp_ranges = split(spec.mlp_size, ranks, turn=layer + 1, unit=mlp_unit)
        for own_layers, heads, mlp in zip(layers, head_ranges, mlp_ranges, strict=True):
            kv_heads = range(heads[0] // spec.group_size, heads[-1] // spec.group_size + 1) if heads else range(0)
            own_layers.append(LayerShard(heads, kv_heads, mlp))
    vocabularies = split(spec.vocab_size, ranks, unit=_DENSE_UNIT)
    return [Shard(vocabulary, tuple(own)) for vocabulary, own in zip(vocabularies, layers, strict=True)]


def split(size: int, ranks: int, turn: int = 0, unit: int = 1) -> list[range]:
    """Cut range(size) into near-equal runs of whole units. Each turn gives the spare units to the next ranks."""
    share, spare = divmod(math.ceil(size / unit), ranks)
    units = (share + ((rank - turn * spare) % ranks < spare) for rank in range(ranks))
    edges = [min(edge * unit, size) for edge in itertools.accumulate(units, initial=0)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
