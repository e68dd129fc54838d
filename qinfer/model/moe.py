"""A mixture of experts. Every rank routes alike, and runs its own shard of each chosen expert."""

import torch
from torch import Tensor

from qkernels import InputTransform, Norm, SigmoidRouter

from ..loaders import MoeSpec
from .experts import Routing
from .mlp import Mlp
from .rank import Rank, StepContext
from .weights import WeightSource, required


class MixtureOfExperts:
    """Its steps are methods, so that the probe and calibration can put their own way to run experts between them."""

    # The router reads the input as it is.
    input_transform = None

    def __init__(self, spec: MoeSpec, weights: WeightSource, rank: Rank) -> None:
        self._spec, self._rank, experts = spec.experts, rank, spec.experts
        self._router, self._switch = weights.linear(spec.router), spec.switch and weights.linear(spec.switch)
        self._shared, self.experts = Mlp(spec.shared, weights, rank) if spec.shared else None, weights.experts(spec)
        groups = experts.sigmoid_groups
        self._sigmoid = groups and SigmoidRouter(required(weights.vector("choice_bias")), *groups)
        self._scales = weights.vector("expert_scales")
        if experts.factor != 1:
            self._scales = torch.full((experts.count,), experts.factor, dtype=torch.float32, device=rank.device)

    def __call__(self, x: Tensor, step: StepContext) -> Tensor:
        return self.finish(x, self.experts(self.expert_input(x), self.routing(x)))

    def routing(self, x: Tensor) -> Routing:
        rank, scores = self._rank, self._router(x)
        preferences = rank.backend.preferences(scores, self._sigmoid) if self._sigmoid else scores
        if rank.shares_routers:
            # A broadcast written as an all-reduce: adding zeros is exact, and every backend can capture it.
            preferences = rank.all_reduce(torch.zeros_like(preferences) if rank.tp_rank else preferences)
            scores = scores if self._sigmoid else preferences
        routes = rank.backend.route(preferences, self._spec.active)
        return Routing(routes, scores, self._spec.normalized, bool(self._sigmoid), self._scales)

    def expert_input(self, x: Tensor) -> Tensor:
        return x

    def shared(self, x: Tensor) -> Tensor:
        """Return this rank's partial output of the shared expert."""
        mlp = required(self._shared)
        return mlp(self._rank.backend.transform(x, mlp.input_transform) if mlp.input_transform else x)

    def finish(self, x: Tensor, routed: Tensor) -> Tensor:
        """Add the shared expert to the routed experts' sum. The result is this rank's, before the all-reduce."""
        if self._switch:
            return routed.addcmul_(self.shared(x), self._switch(x).sigmoid_())
        return routed.add_(self.shared(x)) if self._shared else routed


class NormedMixture(MixtureOfExperts):
    """Gemma 4's: it reads the residual stream through three norms, and sums and normalizes its two results apart."""

    def __init__(self, spec: MoeSpec, weights: WeightSource, rank: Rank) -> None:
        super().__init__(spec, weights, rank)
        self._router_norm = Norm(required(weights.vector("router_scale")) * spec.hidden_size**-0.5, weights.norm_eps)
        self._before_shared, self._after_shared, self._before_experts, self._after_experts = (
            required(weights.norm(name)) for name in ("before_mlp", "after_shared", "before_experts", "after_experts")
        )

    def routing(self, x: Tensor) -> Routing:
        return super().routing(self._normalized(x, self._router_norm))

    def expert_input(self, x: Tensor) -> Tensor:
        return self._normalized(x, self._before_experts)

    def shared(self, x: Tensor) -> Tensor:
        mlp = required(self._shared)
        return mlp(self._normalized(x, self._before_shared, mlp.input_transform))

    def finish(self, x: Tensor, routed: Tensor) -> Tensor:
        """Return the whole result, which is the same on every rank."""
        rms_norm, all_reduce = self._rank.backend.rms_norm, self._rank.all_reduce
        routed = rms_norm(all_reduce(routed), self._after_experts, torch.float32)
        return routed.add_(rms_norm(all_reduce(self.shared(x)), self._after_shared, torch.float32))

    def _normalized(self, x: Tensor, norm: Norm, then: InputTransform | None = None) -> Tensor:
        return self._rank.backend.rms_norm(x, norm, self._rank.activation_dtype, None, then)
