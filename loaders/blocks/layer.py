"""A decoder layer: a block that mixes tokens, and then a feed-forward block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..shard import LayerShard
from .block import Axis, BlockSpec, Dimension, Experts, LinearSpec, MixerSpec, VectorSpec
from .names import NormName, Part


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    ffn: BlockSpec
    norm_names: tuple[NormName, ...]  # those that the family has
    more_blocks: tuple[BlockSpec, ...] = ()
    is_scaled: bool = False  # a stored number multiplies the whole residual stream at its end

    @property
    def blocks(self) -> tuple[BlockSpec, ...]:
        return self.mixer, self.ffn, *self.more_blocks

    @property
    def experts(self) -> Experts | None:
        return self.ffn.routing

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(axis for block in self.blocks for axis in block.axes)

    @cached_property
    def linears(self) -> tuple[LinearSpec, ...]:
        return tuple(linear for block in self.blocks for linear in block.linears)

    @cached_property
    def norms(self) -> Mapping[NormName, int]:
        """The layer's norms, with their lengths."""
        lengths = {name: length for block in self.blocks for name, length in block.norms.items()}
        return {name: lengths[name] for name in self.norm_names if name in lengths}

    @cached_property
    def vectors(self) -> tuple[VectorSpec, ...]:
        scale = [VectorSpec("layer_scale", (Dimension(1),))] * self.is_scaled
        return (*(vector for block in self.blocks for vector in block.vectors), *scale)

    @cached_property
    def shapes(self) -> Mapping[Part, tuple[int, int]]:
        return {part: (rows.size, linear.columns.size) for linear in self.linears for part, rows in linear.parts}

    @property
    def whole(self) -> LayerShard:
        """The shard of a rank that has all of the layer."""
        return LayerShard({axis.name: range(axis.length) for axis in self.axes})

    @property
    def owners(self) -> Sequence[int | None]:
        """The owners of the layer's parameters: None for the layer itself, then the index of each expert."""
        return (None, *range(self.experts.count if self.experts else 0))

    def linears_of(self, owner: int | None) -> list[LinearSpec]:
        return [linear for linear in self.linears if linear.per_expert == (owner is not None)]

    def quantizable_parts(self) -> list[tuple[Part, int | None]]:
        """Return each part that may be quantized, with its expert's index or None."""
        linears = ((linear, owner) for owner in self.owners for linear in self.linears_of(owner) if linear.quantizable)
        return [(part, owner) for linear, owner in linears for part in linear.part_names]
