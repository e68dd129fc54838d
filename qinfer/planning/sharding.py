"""Decides which layers, and which range of each axis, a rank holds, given each rank's share of the whole."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..loaders import Axis, LayerShard, LayerSpec, ModelSpec, Shard

# Dense shards need no whole tiles; a multiple of this keeps them aligned for tensor cores.
DENSE_UNIT = 8


@dataclass(frozen=True, slots=True)
class SplitRatios:
    """Each rank's share of the model. Ranks are numbered `stage * tp_size + tp_rank`."""

    shares: tuple[float, ...]  # one per rank, in any unit
    pp_size: int = 1
    # Keep each KV head on one rank. That fits more context, but each layer waits longer for its busiest rank.
    whole_groups: bool = False

    @property
    def tp_size(self) -> int:
        return len(self.shares) // self.pp_size

    def shares_of(self, stage: int) -> tuple[float, ...]:
        return self.shares[stage * self.tp_size : (stage + 1) * self.tp_size]


class Partitioner:
    """Splits ranges in proportion to shares. Rounding errors carry over, so the extra item moves between ranks."""

    def __init__(self, shares: Sequence[float], turn: int = 0) -> None:
        total = sum(shares)
        self._shares = [share / total for share in shares]
        self._owed = [0.0] * len(shares)
        # Ties for an extra item go to this rank first, then to those after it.
        self._turn = turn

    def partition(self, size: int, unit: int = 1) -> list[range]:
        units, ranks = math.ceil(size / unit), range(len(self._shares))
        counts = [math.floor(share * units + 1e-9) for share in self._shares]
        owed = [before + share * units - n for before, share, n in zip(self._owed, self._shares, counts, strict=True)]
        takers = (rank for rank in ranks if self._shares[rank])
        neediest = sorted(takers, key=lambda rank: (-round(owed[rank], 6), (rank - self._turn) % len(ranks)))
        for rank in neediest[: units - sum(counts)]:
            counts[rank] += 1
            owed[rank] -= 1
        self._owed = owed
        edges = [min(edge * unit, size) for edge in itertools.accumulate(counts, initial=0)]
        return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def shard_stage(spec: ModelSpec, shares: Sequence[float], tile: int, whole_groups: bool = False) -> list[Shard]:
    """Divide every axis of every layer among the ranks of a stage, and the vocabulary too."""
    partitioners: dict[str, Partitioner] = {}
    layers: list[list[LayerShard]] = [[] for _ in shares]
    for layer in spec.layers:
        ranges, earlier_items = dict[str, list[range]](), 0
        for axis in layer.axes:
            if axis.follows:
                ranges[axis.name] = [_items_serving(own, axis) for own in ranges[axis.follows.name]]
                continue
            if axis.as_in_layer is not None:
                ranges[axis.name] = [own[axis.as_in_layer][axis.name] for own in layers]
                continue
            # Start with the ranks that got no extra item on the earlier axes.
            partitioner = partitioners.setdefault(axis.name, Partitioner(shares, earlier_items % len(shares)))
            unit = math.lcm(tile if axis.in_tiles else 1, group_length(layer, axis) if whole_groups else 1)
            ranges[axis.name] = partitioner.partition(axis.length, unit)
            earlier_items += axis.length
        for rank, own in enumerate(layers):
            own.append(LayerShard({name: by_rank[rank] for name, by_rank in ranges.items()}))
    vocabularies = Partitioner(shares).partition(spec.vocab_size, DENSE_UNIT)
    return [Shard(vocabulary, tuple(own)) for vocabulary, own in zip(vocabularies, layers, strict=True)]


def group_length(layer: LayerSpec, axis: Axis) -> int:
    """Return how many of this axis's items share an item of another, as query heads share a KV head."""
    return math.lcm(*(axis.length // other.length for other in layer.axes if other.follows == axis))


def _items_serving(followed: range, axis: Axis) -> range:
    assert axis.follows is not None
    group = axis.follows.length // axis.length
    return range(followed[0] // group, followed[-1] // group + 1) if followed else range(0)


def stage_layers(layer_bytes: Sequence[int], table_bytes: int, shares: Sequence[float]) -> list[range]:
    """Split the layers into pipeline stages of at least one. The first stage also has the embedding and the head."""
    reached = list(itertools.accumulate(layer_bytes, initial=table_bytes))
    edges = [0]
    for stage, share in enumerate(itertools.accumulate(shares[:-1])):
        aim, latest = reached[-1] * share / sum(shares), len(layer_bytes) - (len(shares) - 1 - stage)
        edges.append(min((abs(reached[edge] - aim), edge) for edge in range(edges[-1] + 1, latest + 1))[1])
    return [range(start, stop) for start, stop in itertools.pairwise([*edges, len(layer_bytes)])]


def only_layers(shard: Shard, kept: range) -> Shard:
    layers = tuple(layer if index in kept else None for index, layer in enumerate(shard.layers))
    return replace(shard, layers=layers, vocabulary=range(0) if kept.start else shard.vocabulary)


def are_shards_of(shards: Sequence[Shard], spec: ModelSpec) -> bool:
    """True if a converted folder's shards still cover the model, whose config may have been edited since."""
    by_rank = [shard.own_layers for shard in shards]

    def covers(index: int, axis: Axis) -> bool:
        ranges = [layers[index].get(axis.name, range(0)) for layers in by_rank]
        return (max(each.stop for each in ranges) if axis.follows else sum(map(len, ranges))) == axis.length

    return (
        sum(len(shard.vocabulary) for shard in shards) == spec.vocab_size
        and all(len(shard.layers) == len(spec.layers) for shard in shards)
        and all(covers(index, axis) for index, layer in enumerate(spec.layers) for axis in layer.axes)
    )
