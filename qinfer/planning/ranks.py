"""Each rank's shard and its size in bytes. The loader uses the same slices, so it allocates exactly this much."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from qkernels import COLUMN_TILE, Arena, CacheLayout, DeltaShape, KVCache, RecurrentState, WeightKind

from ..config.options import GIB, Options
from ..loaders import Pool, QinferError, Shard, ShardSlices, Sizer, StoredModel, WeightTypes, slice_model
from .draft_models import has_draft_weights, shared_pools
from .formats import weight_types
from .host_experts import ExpertBuffers, expert_buffers, host_expert_layers, spread
from .sharding import DENSE_UNIT, SplitRatios, are_shards_of, only_layers, shard_stage, stage_layers

Cache = KVCache | RecurrentState


@dataclass(frozen=True, slots=True)
class Offload:
    """The weights that stay in host memory. Each such layer is copied to one of `slots` device buffers to run."""

    embedding_bytes: int = 0
    layer_bytes: Mapping[int, int] = field(default_factory=dict)
    # The routed experts of these layers stay in host memory too, where the CPU computes them.
    expert_bytes: Mapping[int, int] = field(default_factory=dict)
    expert_buffers: ExpertBuffers = field(default_factory=ExpertBuffers)

    @property
    def slots(self) -> int:
        """The number of device buffers: one fills while another is in use. One per layer would save nothing."""
        return max(min(2, len(self.layer_bytes) - 1), 0)

    @property
    def slot_bytes(self) -> int:
        return max(self.layer_bytes.values(), default=0)

    @property
    def weight_bytes(self) -> int:
        return self.embedding_bytes + sum(self.layer_bytes.values()) + sum(self.expert_bytes.values())

    @property
    def host_bytes(self) -> int:
        return self.weight_bytes + self.expert_buffers.host_bytes

    @property
    def device_bytes(self) -> int:
        """The bytes of the buffers that these weights pass through."""
        return self.slots * self.slot_bytes + self.expert_buffers.device_bytes


@dataclass(frozen=True)
class RankPlan:
    model: StoredModel = field(repr=False)
    tp_rank: int  # its index within its pipeline stage
    tp_size: int
    shard: Shard
    types: WeightTypes
    caches: Mapping[int, CacheLayout | DeltaShape]  # by layer, for those with a cache of their own
    offload: Offload
    weight_bytes: int  # on its device
    read_bytes: int  # of weights read to decode one token
    host_read_bytes: int  # those of them that are experts in host memory
    page_bytes: Mapping[Pool, int]  # of one cache page, over all its layers of that pool
    # A draft model, or its shard of a prediction head. `weight_bytes` and `page_bytes` count it too.
    draft: "RankPlan | None" = None

    @cached_property
    def slices(self) -> ShardSlices:
        return slice_model(self.model.for_rank(self.tp_rank, self.tp_size), self.shard, self.types)

    @property
    def loaded_bytes(self) -> int:
        """The bytes of all its weights, on the device or offloaded."""
        return self.weight_bytes + self.offload.weight_bytes - self.offload.device_bytes

    def empty_caches(self, pages: Mapping[Pool, int], device: torch.device) -> dict[int, Cache]:
        layers = self.model.spec.layers
        counts = {index: pages[layers[index].mixer.pool] for index in self.caches}
        arena = Arena(
            (size for index, each in self.caches.items() for size in each.tensor_bytes(counts[index])), device
        )
        return {index: layout.empty(counts[index], arena) for index, layout in self.caches.items()}

    def cache_bytes(self, pages: Mapping[Pool, int]) -> int:
        return sum(count * self.page_bytes[pool] for pool, count in pages.items())


def plan_ranks(sizer: Sizer, options: Options, dtype: torch.dtype, ratios: SplitRatios | None = None) -> list[RankPlan]:
    """Plan every rank's shard. With no `ratios` they are even, or a converted folder's own if --tp matches it."""
    model, spec = sizer.model, sizer.model.spec
    if options.pp_size > len(spec.layers):
        raise QinferError(
            f"{options.model} has {len(spec.layers)} layers, too few for {options.pp_size} stages. Lower --pp."
        )
    if options.pp_size > 1 and spec.needs_one_stage:
        raise QinferError(
            f"The layers of {options.model} share caches or embeddings, so --pp cannot split them. Use --tp instead."
        )
    as_converted = ratios is None and keeps_its_shards(model, options)
    ratios = ratios or SplitRatios((1,) * options.ranks, options.pp_size)
    types = weight_types(model, options, dtype)
    unit = DENSE_UNIT if types.layers == "dense" and spec.format is None else COLUMN_TILE
    plans = []
    for stage, layers in enumerate(_stages(sizer, types, ratios)):
        shards = model.shards if as_converted else shard_stage(spec, ratios.shares_of(stage), unit, ratios.whole_groups)
        plans += [
            _plan_rank(sizer, options, types, only_layers(shard, layers), tp_rank, ratios.tp_size)
            for tp_rank, shard in enumerate(shards)
        ]
    if sizer.draft and has_draft_weights(options):
        drafts = _plan_drafts(sizer, sizer.draft, options, ratios, plans)
        plans[: len(drafts)] = map(_with_draft, plans, drafts)
    return plans


def keeps_its_shards(model: StoredModel, options: Options) -> bool:
    return len(model.shards) == options.tp_size and are_shards_of(model.shards, model.spec)


def _stages(sizer: Sizer, types: WeightTypes, ratios: SplitRatios) -> list[range]:
    spec = sizer.model.spec
    if ratios.pp_size == 1:
        return [range(len(spec.layers))]
    layer_bytes = [sizer.layer(index, layer.whole, types).nbytes for index, layer in enumerate(spec.layers)]
    shares = [sum(ratios.shares_of(stage)) for stage in range(ratios.pp_size)]
    return stage_layers(layer_bytes, sizer.tables(range(spec.vocab_size), types).nbytes, shares)


def _plan_rank(
    sizer: Sizer, options: Options, types: WeightTypes, shard: Shard, tp_rank: int, tp_size: int
) -> RankPlan:
    spec, own = sizer.model.spec, shard.own_layers
    sizes = {index: sizer.layer(index, layer, types) for index, layer in own.items()}
    tables = sizer.tables(shard.vocabulary, types) if shard.has_tables else None
    table_bytes, lookup_bytes = (tables.nbytes, tables.lookup_bytes) if tables else (0, 0)
    expert_bytes = {index: sizes[index].expert_bytes for index in host_expert_layers(spec, options) if index in own}
    matrix_bytes = {at: size.matrix_bytes for at, size in sizes.items() if size.matrix_bytes and at not in expert_bytes}
    offload = _offload(int(min(options.cpu_offload_gb, GIB) * GIB), lookup_bytes, matrix_bytes)
    routed = ((nbytes, experts) for at, nbytes in expert_bytes.items() if (experts := spec.layers[at].experts))
    buffers = expert_buffers(spec, {index: sizes[index] for index in expert_bytes}, types.dtype)
    offload = replace(offload, expert_bytes=expert_bytes, expert_buffers=buffers)

    caches, page_bytes = {}, dict.fromkeys(spec.pools, 0)
    for index, layer_shard in own.items():
        if (mixer := spec.layers[index].mixer).cache_owner is None:
            caches[index] = mixer.cache_layout(layer_shard, options.kv_cache, types.dtype)
            page_bytes[mixer.pool] += caches[index].page_bytes
    all_bytes = table_bytes + sum(size.nbytes for size in sizes.values())
    return RankPlan(
        model=sizer.model,
        tp_rank=tp_rank,
        tp_size=tp_size,
        shard=shard,
        types=types,
        caches=caches,
        offload=offload,
        weight_bytes=all_bytes - offload.weight_bytes + offload.device_bytes,
        read_bytes=table_bytes - lookup_bytes + sum(size.read_bytes for size in sizes.values()),
        host_read_bytes=sum(nbytes * experts.active // experts.count for nbytes, experts in routed),
        page_bytes=page_bytes,
    )


def _plan_drafts(
    sizer: Sizer, draft: Sizer, options: Options, ratios: SplitRatios, plans: Sequence[RankPlan]
) -> list[RankPlan]:
    """A draft model goes on rank 0, and a prediction head on the first stage. Nothing of them is offloaded."""
    spec, own_types, is_head = draft.model.spec, plans[0].types, draft.model.predicts
    options = replace(options, cpu_offload_gb=0, cpu_experts=None)
    # Beside a quantized model, 16 bits would cost too much. FP8 needs no probe.
    is_quantized = own_types.layers != "dense" or sizer.model.spec.format is not None
    kind: WeightKind = "fp8" if is_quantized else "dense"
    types, unit = WeightTypes(kind, kind, kind, own_types.dtype), COLUMN_TILE if is_quantized else DENSE_UNIT
    if not is_head:
        return [_plan_rank(draft, options, types, shard_stage(spec, [1], unit)[0], 0, 1)]
    heads = []
    for plan, shard in zip(plans, shard_stage(spec, ratios.shares_of(0), unit, ratios.whole_groups), strict=False):
        vocabulary, tables = plan.shard.vocabulary, sizer.tables(plan.shard.vocabulary, own_types)
        head = _plan_rank(draft, options, types, replace(shard, vocabulary=vocabulary), plan.tp_rank, plan.tp_size)
        heads.append(replace(head, read_bytes=head.read_bytes + tables.nbytes - tables.lookup_bytes))
    return heads


def _with_draft(plan: RankPlan, draft: RankPlan) -> RankPlan:
    page_bytes = dict(plan.page_bytes)
    for own, pool in shared_pools(draft.model.spec, plan.model.spec).items():
        page_bytes[pool] += draft.page_bytes[own]
    return replace(plan, draft=draft, weight_bytes=plan.weight_bytes + draft.weight_bytes, page_bytes=page_bytes)


def _offload(allowed_bytes: int, lookup_bytes: int, layer_bytes: Mapping[int, int]) -> Offload:
    """Choose what to offload. The embedding goes first, since a token needs only one row of it."""
    embedding_bytes = lookup_bytes if lookup_bytes <= allowed_bytes else 0
    room, indices = allowed_bytes - embedding_bytes, list(layer_bytes)
    for count in range(min(len(indices), room // min(layer_bytes.values(), default=1)), 1, -1):
        chosen = {index: layer_bytes[index] for index in spread(indices, count)}
        if sum(chosen.values()) <= room:
            return Offload(embedding_bytes, chosen)
    return Offload(embedding_bytes)
