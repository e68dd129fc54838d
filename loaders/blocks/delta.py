"""The gated delta rule. It is sharded by key head, each with its value heads, and keeps a state for each sequence."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from qkernels import CacheKind, DeltaShape

from ..shard import LayerShard
from .block import STATE, Axis, Dimension, LinearSpec, MixerSpec, Pool, VectorSpec
from .names import NormName, Part


@dataclass(frozen=True)
class DeltaSpec(MixerSpec):
    shape: DeltaShape  # of the whole layer
    by_key_head: bool  # its projections hold all that belongs to one key head, and then all of the next

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (Axis("key_heads", self.shape.key_heads),)

    @property
    def linears(self) -> tuple[LinearSpec, ...]:
        hidden, (keys, values, heads) = Dimension(self.hidden_size), self._dimensions
        projected: dict[Part, Dimension] = {
            "delta_query": keys,
            "delta_key": keys,
            "delta_value": values,
            "delta_gate": values,
        }
        rates: dict[Part, Dimension] = {"delta_strength": heads, "delta_decay": heads}
        if self.by_key_head:
            projected = {"delta_heads": Dimension(2 * (keys.width + values.width), keys.axis)}
            rates = {"delta_rates": Dimension(2 * heads.width, keys.axis)}
        return (
            LinearSpec("delta_in", tuple(projected.items()), hidden),
            LinearSpec("delta_rates", tuple(rates.items()), hidden, quantizable=False, wide=True),
            LinearSpec("delta_out", (("delta_out", hidden),), values),
        )

    @property
    def norms(self) -> Mapping[NormName, int]:
        return {**super().norms, "delta": self.shape.value_dim}

    @property
    def vectors(self) -> tuple[VectorSpec, ...]:
        keys, values, heads = self._dimensions
        return (
            VectorSpec("convolution", (keys, keys, values), (1, self.shape.taps)),
            VectorSpec("log_decays", (heads,)),
            VectorSpec("decay_biases", (heads,)),
        )

    @property
    def pool(self) -> Pool:
        return STATE

    def shape_of(self, shard: LayerShard) -> DeltaShape:
        return self.shape._replace(key_heads=len(shard["key_heads"]))

    def cache_layout(self, shard: LayerShard, kind: CacheKind, dtype: torch.dtype) -> DeltaShape:
        return self.shape_of(shard)

    def activation_bytes(self, shard: LayerShard, itemsize: int) -> int:
        # The projection and the result, and a few float32 copies of each value head's vectors.
        shape = self.shape_of(shard)
        copies = shape.channels + shape.value_heads * 2 * (shape.key_dim + shape.value_dim)
        return (shape.channels + 3 * shape.value_heads * shape.value_dim) * itemsize + copies * torch.float32.itemsize

    @property
    def _dimensions(self) -> tuple[Dimension, Dimension, Dimension]:
        """The features of the keys, those of the values, and the value heads."""
        shape, [axis] = self.shape, self.axes
        group = shape.group_size
        return Dimension(shape.key_dim, axis), Dimension(group * shape.value_dim, axis), Dimension(group, axis)
