"""The gated MLP. It is sharded along the intermediate size."""

from dataclasses import dataclass

from qkernels import Activation

from ..shard import LayerShard
from .block import Axis, BlockSpec, Dimension, LinearSpec
from .names import Part

MLP: tuple[Part, ...] = ("gate", "up", "down")
SHARED_MLP: tuple[Part, ...] = ("shared_gate", "shared_up", "shared_down")


@dataclass(frozen=True)
class MlpSpec(BlockSpec):
    intermediate_size: int
    activation: Activation
    is_shared_expert: bool = False  # it then has names of its own, since a layer has other experts too

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (Axis("shared_mlp" if self.is_shared_expert else "mlp", self.intermediate_size, in_tiles=True),)

    @property
    def linears(self) -> tuple[LinearSpec, ...]:
        hidden, neurons = Dimension(self.hidden_size), Dimension(1, *self.axes)
        gate, up, down = SHARED_MLP if self.is_shared_expert else MLP
        return (
            LinearSpec(f"{gate}_up", ((gate, neurons), (up, neurons)), hidden, sorted_like=down),
            LinearSpec(down, ((down, hidden),), neurons),
        )

    def activation_bytes(self, shard: LayerShard, itemsize: int) -> int:
        # The gate holds its input, which has two values for each neuron, and two results.
        return 4 * len(shard[self.axes[0].name]) * itemsize
