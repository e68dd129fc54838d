"""The model as one rank runs it: the embedding, its stage's layers, and the head. The residual stream is float32."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from ..loaders import LayerShard, RankWeights
from ..planning.ranks import Cache, RankPlan
from .batch import Batch
from .prediction import PredictionInput
from .rank import Rank, StepContext
from .sublayer import Sublayer, build_block
from .tables import Tables
from .weights import PackedWeights, required


class Offloader(Protocol):
    """Brings a layer's weights to the device in time, if they live in host memory."""

    def await_layer(self, layer: int) -> None: ...

    def release_layer(self, layer: int) -> None: ...


class Transformer:
    def __init__(
        self,
        plan: RankPlan,
        weights: RankWeights,
        caches: Mapping[int, Cache],
        offloader: Offloader,
        rank: Rank,
        shared_tables: Tables | None = None,
    ) -> None:
        """A prediction head has no tables of its own, and needs the model's as `shared_tables`."""
        spec, unused = plan.model.spec, RankWeights(dict(weights.matrices), dict(weights.vectors))
        self._offloader = offloader
        # True if a block synchronizes with the host, so that a step cannot be captured in a graph.
        self.waits_for_host = False

        def source(prefix: str, shard: LayerShard) -> PackedWeights:
            return PackedWeights(unused, prefix, shard, spec, plan.types.dtype, rank)

        self._layers: dict[int, tuple[list[Sublayer], Tensor | None]] = {}
        for index, shard in plan.shard.own_layers.items():
            own, layer = source(f"{index}.", shard), spec.layers[index]
            cache = caches[index if layer.mixer.cache_owner is None else layer.mixer.cache_owner]
            sublayers = [
                Sublayer(block, build_block(block, shard, own, cache, rank), own, rank) for block in layer.blocks
            ]
            self._layers[index] = sublayers, own.vector("layer_scale")
            self.waits_for_host |= own.waits_for_host
        if shared_tables:
            own = source("", LayerShard({}))
            self.prediction_input = PredictionInput(own, plan.types.dtype, rank)
            self.tables = shared_tables.ending_with(required(own.norm("final_norm")))
        elif plan.shard.has_tables:
            self.tables = Tables(plan, source("", LayerShard({})), rank)
        if names := [*unused.matrices, *unused.vectors]:
            raise NotImplementedError(f"{names[0]} was loaded, but no block uses it")

    def run_layers(self, hidden: Tensor, batch: Batch, layer_inputs: Tensor | None = None) -> Tensor:
        """Update `hidden` in place. Return the last update, not yet added, since often only a few rows need it."""
        step, update = StepContext(batch), None
        if layer_inputs is not None:
            step.layer_input = lambda layer: layer_inputs[:, layer]
        for index, (sublayers, scale) in self._layers.items():
            self._offloader.await_layer(index)
            for sublayer in sublayers:
                update = sublayer(hidden, update, step)
            self._offloader.release_layer(index)
            if scale is not None and update is not None:
                hidden.mul_(scale)
                update.mul_(scale)
        assert update is not None, "every stage has a layer"
        return update
