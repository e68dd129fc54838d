"""What the blocks need to know of the rank that runs them, and of the step."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qkernels import Backend, Rotation

from ..loaders import Rope
from .batch import Batch
from .host_experts import ExpertHost
from .rotary import Rotary


@dataclass(frozen=True, slots=True)
class Rank:
    """One rank's backend, device and all-reduce. The defaults are for a model without tensor parallelism."""

    backend: Backend
    device: torch.device
    activation_dtype: torch.dtype = torch.float32
    tp_rank: int = 0
    all_reduce: Callable[[Tensor], Tensor] = lambda partial: partial
    shares_routers: bool = False  # use the first rank's router scores, since the ranks may round differently
    expert_host: ExpertHost | None = None  # if some layers keep their experts in RAM
    _rotaries: dict[Rope, Rotary] = field(default_factory=dict)

    def rotary(self, rope: Rope) -> Rotary:
        """Return the `Rotary` for `rope`, shared by all the layers that use it."""
        if rope not in self._rotaries:
            self._rotaries[rope] = Rotary(rope, self.device)
        return self._rotaries[rope]


class StepContext:
    """One step's batch, with the values that several layers compute from it."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        # In a model whose layers have embeddings of their own, it gives those of one layer.
        self.layer_input: Callable[[int], Tensor] | None = None
        self._rotations: dict[Rotary, Rotation] = {}

    def rotation(self, rotary: Rotary) -> Rotation:
        if rotary not in self._rotations:
            self._rotations[rotary] = rotary.factors(self.batch.positions, self.batch.rope_lengths)
        return self._rotations[rotary]
