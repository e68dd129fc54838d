"""The routed experts of one layer, each a gated MLP."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from qkernels import Activation, Backend, ExpertBias, ExpertWeights, InputTransform, Routes, expert_weights

from .narrowing import multiply_in


@dataclass(frozen=True, slots=True)
class Routing:
    """Which experts each token goes to, and what `expert_weights` needs to weigh their results."""

    routes: Routes
    scores: Tensor
    normalized: bool
    sigmoid: bool
    scales: Tensor | None

    def shares(self) -> Tensor:
        """Return each token's weight for each expert, which is zero for those that it does not use."""
        weights = expert_weights(self.scores, self.routes.chosen, self.normalized, self.sigmoid, self.scales)
        return torch.zeros_like(self.scores, dtype=weights.dtype).scatter_(1, self.routes.chosen.long(), weights)


# It returns this rank's partial weighted sum over the experts.
Experts = Callable[[Tensor, Routing], Tensor]


@dataclass(frozen=True, slots=True)
class ExpertLinear:
    """The same linear layer of every expert."""

    matrices: ExpertWeights
    transform: InputTransform | None  # which its input must have had
    bias: Tensor | None  # [experts, rows]


@dataclass(frozen=True, slots=True)
class PackedExperts:
    gate_up: ExpertLinear
    down: ExpertLinear
    activation: Activation
    dtype: torch.dtype  # of the matmuls. A float32 input, and their results, may exceed it
    backend: Backend

    @property
    def waits_for_host(self) -> bool:
        return self.gate_up.matrices.waits_for_host or self.down.matrices.waits_for_host

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        return self.combined(self.results(self.transformed(x), routing.routes), routing)

    def transformed(self, x: Tensor) -> Tensor:
        return self.backend.transform(x, self.gate_up.transform) if self.gate_up.transform else x

    def results(self, x: Tensor, routes: Routes) -> Tensor:
        """Return a row for each choice, without the last bias."""
        backend, gate_up, down, experts = self.backend, self.gate_up, self.down, routes.chosen.view(-1)
        both = multiply_in(self.dtype, partial(_multiply, gate_up.matrices, routes), x)
        then = down.transform and replace(down.transform, experts=experts)
        gated = backend.gate(
            both, self.activation, then, None if gate_up.bias is None else ExpertBias(gate_up.bias, experts)
        )
        return multiply_in(self.dtype, partial(_multiply, down.matrices, routes), gated)

    def combined(self, results: Tensor, routing: Routing) -> Tensor:
        weighting = routing.normalized, routing.sigmoid, routing.scales
        return self.backend.combine(results, routing.scores, routing.routes, *weighting, self.down.bias)


def _multiply(matrices: ExpertWeights, routes: Routes, x: Tensor, wide: bool) -> Tensor:
    return matrices.multiply(x, routes, wide)
