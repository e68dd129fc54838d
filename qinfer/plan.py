"""Who holds which heads, columns and vocabulary rows, and the bytes that this takes. No weight is read."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from qkernels import COLUMN_TILE, CacheLayout, WeightKind

from .loaders import LayerShard, ModelSpec, QinferError, RankCuts, Shard, StoredModel, WeightTypes, cut_model
from .options import Options
from .paging import Window

# Dense shards need no whole tiles; this much keeps them aligned for tensor cores.
_DENSE_UNIT = 8
_QUANTIZED_WHILE_LOADING: dict[str, WeightKind] = {"auto": "dense", "none": "dense", "fp8": "fp8", "nf4": "nf4"}


@dataclass(frozen=True, slots=True)
class RankPlan:
    shard: Shard
    cuts: RankCuts
    caches: tuple[CacheLayout, ...]  # one a layer
    weight_bytes: int
    page_bytes: Mapping[Window, int]  # of one cache page, over all layers with that window

    def cache_bytes(self, pages: Mapping[Window, int]) -> int:
        return sum(count * self.page_bytes[window] for window, count in pages.items())


def make_plan(model: StoredModel, options: Options, dtype: torch.dtype) -> list[RankPlan]:
    spec = model.spec
    types = weight_types(spec, options, dtype)
    unit = _DENSE_UNIT if types.layers == "dense" and spec.format is None else COLUMN_TILE
    as_converted = len(model.shards) == options.ranks and _cover(model.shards, spec)
    plans = []
    for rank, shard in enumerate(model.shards if as_converted else shard_model(spec, options.ranks, unit)):
        cuts = cut_model(model.for_rank(rank, options.ranks), shard, types)
        caches = tuple(CacheLayout(options.kv_cache, len(each.kv_heads), spec.head_dim, dtype) for each in shard.layers)
        page_bytes = dict.fromkeys(spec.windows, 0)
        for layer, cache in zip(spec.layers, caches, strict=True):
            page_bytes[layer.window] += cache.page_bytes
        plans.append(RankPlan(shard, cuts, caches, cuts.nbytes, page_bytes))
    return plans


def weight_types(spec: ModelSpec, options: Options, dtype: torch.dtype) -> WeightTypes:
    return WeightTypes(layer_kind(spec, options), "fp8" if options.quantize_head else "dense", dtype)


def layer_kind(spec: ModelSpec, options: Options) -> WeightKind:
    """What the layers' unquantized matrices become. A checkpoint that is quantized runs as it is stored."""
    asked = options.quantization
    if asked == "gptq" and spec.format is None:
        return "int8" if options.gptq.bits == 8 else "int4"
    if flags := options.gptq.flags:
        way_out = f"{options.model} is already quantized, so leave" if spec.format else "Add --quant gptq, or leave"
        raise QinferError(f"{next(iter(flags))} is for calibrating GPTQ. {way_out} it out.")
    if spec.format is None:
        if asked not in _QUANTIZED_WHILE_LOADING:
            raise QinferError(
                f"--quant {asked} needs a checkpoint in that format, and {options.model} is not quantized. "
                "Use --quant fp8, nf4 or gptq, which quantize a 16-bit model."
            )
        return _QUANTIZED_WHILE_LOADING[asked]
    if asked not in ("auto", *spec.format.names):
        reason = "its 16-bit weights are gone" if asked == "none" else "quantizing twice loses quality"
        raise QinferError(
            f"{options.model} is already quantized ({spec.format.names[0]}), and {reason}. "
            f"Leave out --quant {asked}, or use the model's 16-bit checkpoint."
        )
    return "dense"


def shard_model(spec: ModelSpec, ranks: int, mlp_unit: int) -> list[Shard]:
    """Cut attention by query head. A rank holds every KV head that its query heads use, so some live on two ranks."""
    layers: list[list[LayerShard]] = [[] for _ in range(ranks)]
    for index, layer in enumerate(spec.layers):
        head_ranges = split(spec.query_heads, ranks, turn=index)
        mlp_ranges = split(layer.mlp_size, ranks, turn=index + 1, unit=mlp_unit)
        for own_layers, heads, mlp in zip(layers, head_ranges, mlp_ranges, strict=True):
            kv_heads = range(heads[0] // spec.group_size, heads[-1] // spec.group_size + 1) if heads else range(0)
            own_layers.append(LayerShard(heads, kv_heads, mlp))
    vocabularies = split(spec.vocab_size, ranks, unit=_DENSE_UNIT)
    return [Shard(vocabulary, tuple(own)) for vocabulary, own in zip(vocabularies, layers, strict=True)]


def _cover(shards: Sequence[Shard], spec: ModelSpec) -> bool:
    """Whether stored cuts are still those of the model: its config may have been edited since."""
    sizes = [(spec.query_heads, spec.kv_heads, layer.mlp_size) for layer in spec.layers]
    return sum(len(shard.vocabulary) for shard in shards) == spec.vocab_size and sizes == [
        (sum(len(s.query_heads) for s in own), max(s.kv_heads.stop for s in own), sum(len(s.mlp) for s in own))
        for own in zip(*(shard.layers for shard in shards), strict=True)
    ]


def split(size: int, ranks: int, turn: int = 0, unit: int = 1) -> list[range]:
    """Cut range(size) into near-equal runs of whole units. Each turn gives the spare units to the next ranks."""
    share, spare = divmod(math.ceil(size / unit), ranks)
    units = (share + ((rank - turn * spare) % ranks < spare) for rank in range(ranks))
    edges = [min(edge * unit, size) for edge in itertools.accumulate(units, initial=0)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
