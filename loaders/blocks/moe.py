"""A mixture of experts, each a gated MLP. A rank holds the whole router, and a slice of every expert."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ..shard import LayerShard
from .block import Axis, BlockSpec, Dimension, Experts, LinearSpec, VectorSpec
from .mlp import MlpSpec
from .names import NormName


@dataclass(frozen=True)
class MoeSpec(BlockSpec):
    expert: MlpSpec
    experts: Experts

    @property
    def shared(self) -> MlpSpec | None:
        """The expert that every token passes."""
        size = self.experts.shared_size
        return replace(self.expert, intermediate_size=size, is_shared_expert=True) if size else None

    @property
    def norm_before(self) -> NormName | None:
        return None if self.experts.has_own_norms else "before_mlp"

    @property
    def is_partial(self) -> bool:
        return not self.experts.has_own_norms

    @property
    def sums(self) -> int:
        return 2 if self.experts.has_own_norms else 1

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.expert.axes, *(self.shared.axes if self.shared else ()))

    @property
    def router(self) -> LinearSpec:
        rows, is_wide = Dimension(self.experts.count), self.experts.sigmoid_groups is not None
        return LinearSpec("router", (("router", rows),), Dimension(self.hidden_size), quantizable=False, wide=is_wide)

    @property
    def switch(self) -> LinearSpec | None:
        """The one row whose sigmoid multiplies the shared expert's result."""
        row, hidden = Dimension(1), Dimension(self.hidden_size)
        switch = LinearSpec("shared_switch", (("shared_switch", row),), hidden, quantizable=False)
        return switch if self.experts.has_switch else None

    @property
    def expert_linears(self) -> tuple[LinearSpec, ...]:
        return tuple(replace(linear, per_expert=True) for linear in self.expert.linears)

    @property
    def linears(self) -> tuple[LinearSpec, ...]:
        shared = self.shared.linears if self.shared else ()
        return self.router, *filter(None, [self.switch]), *shared, *self.expert_linears

    @property
    def norms(self) -> Mapping[NormName, int]:
        own: tuple[NormName, ...] = ("before_mlp", "before_experts", "after_experts", "after_shared")
        return {**super().norms, **dict.fromkeys(own if self.experts.has_own_norms else (), self.hidden_size)}

    @property
    def vectors(self) -> tuple[VectorSpec, ...]:
        each = (Dimension(self.experts.count),)
        if self.experts.has_own_norms:
            return VectorSpec("router_scale", (Dimension(self.hidden_size),)), VectorSpec("expert_scales", each)
        return (VectorSpec("choice_bias", each),) if self.experts.sigmoid_groups else ()

    @property
    def routing(self) -> Experts:
        return self.experts

    def activation_bytes(self, shard: LayerShard, itemsize: int) -> int:
        # Each chosen expert also has a result of its own, which is weighted in float32.
        results = 2 * self.hidden_size * torch.float32.itemsize
        routed = self.experts.active * (self.expert.activation_bytes(shard, itemsize) + results)
        return max(routed, self.shared.activation_bytes(shard, itemsize) + 2 * results if self.shared else 0)
