"""The third block of Gemma 4 E2B and E4B, which lets in a small embedding of the token that is the layer's own."""

from dataclasses import dataclass

import torch

from qkernels import Activation

from ..shard import LayerShard
from .block import Axis, BlockSpec, Dimension, LinearSpec
from .names import NormName


@dataclass(frozen=True)
class LayerInputSpec(BlockSpec):
    """It is small, so every rank runs all of it, unquantized."""

    layer: int
    width: int
    activation: Activation

    @property
    def norm_before(self) -> None:
        return None

    @property
    def norm_after(self) -> NormName:
        return "after_input"

    @property
    def is_partial(self) -> bool:
        return False

    @property
    def axes(self) -> tuple[Axis, ...]:
        return ()

    @property
    def linears(self) -> tuple[LinearSpec, ...]:
        hidden, own = Dimension(self.hidden_size), Dimension(self.width)
        return (
            LinearSpec("input_gate", (("input_gate", own),), hidden, quantizable=False),
            LinearSpec("input_out", (("input_out", hidden),), own, quantizable=False),
        )

    def activation_bytes(self, shard: LayerShard, itemsize: int) -> int:
        return 6 * self.width * torch.float32.itemsize
