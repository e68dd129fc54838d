"""The kinds of weight that a model's unquantized matrices are loaded as."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from qkernels import CODECS, Groups, WeightKind

from .blocks import Part

PartKinds = tuple[tuple[Part, WeightKind], ...]


@dataclass(frozen=True, slots=True)
class WeightTypes:
    layers: WeightKind
    head: WeightKind
    embedding: WeightKind  # if it is not the head too
    dtype: torch.dtype  # of matrices that stay unquantized
    groups: Groups = field(default_factory=Groups)  # of layers that are quantized to integers with zero points
    # With mixed widths, each layer's kinds in place of `layers`.
    mixed: tuple[PartKinds, ...] = ()

    @property
    def rotates(self) -> bool:
        return any(CODECS[kind].is_rotated for kind in (self.layers, self.head, self.embedding))

    def kind_of(self, layer: int, part: str) -> WeightKind:
        return dict[str, WeightKind](self.mixed[layer])[part] if self.mixed else self.layers

    def of_layer(self, layer: int) -> Hashable:
        """Return all that decides the kinds of a layer's matrices."""
        return self.mixed[layer] if self.mixed else self.layers, self.dtype, self.groups
