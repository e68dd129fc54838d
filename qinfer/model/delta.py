"""The gated delta rule, over each sequence's recurrent state."""

from torch import Tensor

from qkernels import DeltaRule, RecurrentState

from ..loaders import DeltaSpec, LayerShard
from .rank import Rank, StepContext
from .weights import WeightSource, required


class Delta:
    # The matrix of the rates is never rotated, and reads the same input.
    input_transform = None

    def __init__(
        self, spec: DeltaSpec, shard: LayerShard, weights: WeightSource, state: RecurrentState, rank: Rank
    ) -> None:
        self._project, self._rates, self._out = map(weights.linear, spec.linears)
        convolution, log_decays, decay_biases = (required(weights.vector(each.name)) for each in spec.vectors)
        norm = required(weights.norm("delta"))
        self._rule = DeltaRule(
            spec.shape_of(shard), spec.by_key_head, convolution[:, 0], log_decays, decay_biases, norm
        )
        self._state, self._backend = state, rank.backend

    def __call__(self, x: Tensor, step: StepContext) -> Tensor:
        """Return this rank's partial output, from its own heads, before the all-reduce."""
        projected = self._project(x)
        if not projected.shape[1]:  # this rank has no head
            return self._out(projected)
        batch = required(step.batch.states)
        return self._out(self._backend.delta_rule(projected, self._rates(x), self._rule, self._state, batch))
