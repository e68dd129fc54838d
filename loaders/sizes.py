"""Computes a shard's weight bytes. Planning tries many shards, so identical layers and experts are measured once."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from .formats import StoredMatrix
from .model import StoredModel
from .shard import LayerShard
from .shard_slices import ShardPlanner, ShardSlices
from .weight_types import WeightTypes


@dataclass(frozen=True, slots=True)
class TableSize:
    nbytes: int  # with the final norm
    lookup_bytes: int  # of the embeddings that are not the head too


@dataclass(frozen=True, slots=True)
class LayerSize:
    nbytes: int
    matrix_bytes: int  # without vectors and column orders
    read_bytes: int  # for one token, which uses only some of the experts
    expert_bytes: int  # of the routed experts' matrices
    # Those of the first layer that is like this one: its own, and each kind of expert's with how many there are.
    slices: ShardSlices
    expert_slices: Sequence[tuple[ShardSlices, int]]


class Sizer:
    def __init__(self, model: StoredModel) -> None:
        self.model = model
        self.draft: Sizer | None = Sizer(model.draft) if model.draft else None
        self._tables: dict[tuple[range, WeightTypes], TableSize] = {}
        self._layers: dict[tuple[int, LayerShard, Hashable], LayerSize] = {}
        # `_like` maps a layer to the first identical one. `_experts` counts each layer's experts, by first identical.
        self._like: list[int] = []
        self._experts: dict[int, Counter[int | None]] = {}
        firsts: dict[Hashable, int] = {}
        for index, layer in enumerate(model.spec.layers):
            own_form, *expert_forms = (self._form(index, owner) for owner in layer.owners)
            first_experts: dict[Hashable, int] = {}
            self._experts[index] = Counter(first_experts.setdefault(form, at) for at, form in enumerate(expert_forms))
            form = (layer.linears, layer.vectors, *layer.norms.items(), layer.experts, own_form, *expert_forms)
            self._like.append(firsts.setdefault(form, index))

    def tables(self, vocabulary: range, types: WeightTypes) -> TableSize:
        if (key := (vocabulary, types)) not in self._tables:
            slices = ShardPlanner(self.model, types).add_tables(vocabulary)
            lookup_bytes = slices.matrices_of(*self.model.lookup_tables).nbytes
            self._tables[key] = TableSize(slices.nbytes, lookup_bytes)
        return self._tables[key]

    def layer(self, index: int, shard: LayerShard, types: WeightTypes) -> LayerSize:
        if (key := (self._like[index], shard, types.of_layer(index))) not in self._layers:
            self._layers[key] = self._measure(index, shard, types)
        return self._layers[key]

    def _measure(self, index: int, shard: LayerShard, types: WeightTypes) -> LayerSize:
        model, experts = self.model, self.model.spec.layers[index].experts
        own = ShardPlanner(model, types).add_parameters(index, None, shard)
        kinds = [
            (ShardPlanner(model, types).add_parameters(index, at, shard), n) for at, n in self._experts[index].items()
        ]
        expert_bytes = sum(slices.nbytes * count for slices, count in kinds)
        return LayerSize(
            nbytes=own.nbytes + expert_bytes,
            matrix_bytes=_matrix_bytes(own) + sum(_matrix_bytes(slices) * count for slices, count in kinds),
            read_bytes=own.nbytes + (expert_bytes * experts.active // experts.count if experts else 0),
            expert_bytes=expert_bytes,
            slices=own,
            expert_slices=kinds,
        )

    def _form(self, layer: int, expert: int | None) -> Hashable:
        linears = self.model.spec.layers[layer].linears_of(expert)
        matrices = (self.model.part(layer, part, expert).matrix for linear in linears for part in linear.part_names)
        return *map(_form_of, matrices), *(self.model.rank_beside(layer, linear) for linear in linears)


def _form_of(matrix: StoredMatrix) -> Hashable:
    return matrix.layout, matrix.is_reordered


def _matrix_bytes(slices: ShardSlices) -> int:
    return sum(segment.layout.nbytes for segments in slices.matrices.values() for segment in segments)
