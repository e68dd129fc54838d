"""How a block gets its weights. Serving gives it packed ones, and calibration ones that record their inputs."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from qkernels import HADAMARD_BLOCK, Backend, ExpertWeights, FusedWeight, InputTransform, Norm

from ..loaders import LayerShard, LinearSpec, ModelSpec, MoeSpec, RankWeights
from .experts import ExpertLinear, Experts, PackedExperts
from .host_experts import HostExperts
from .lora import AdaptedExperts, AdaptedWeight
from .narrowing import multiply_in
from .rank import Rank

Linear = Callable[[Tensor], Tensor]
_Join = Callable[[Sequence[FusedWeight]], ExpertWeights]
_T = TypeVar("_T")


def required(value: _T | None) -> _T:
    """Return something that is optional in general, but that this block's declaration makes sure of."""
    assert value is not None
    return value


class WeightSource(Protocol):
    """One layer's weights."""

    norm_eps: float

    def linear(self, spec: LinearSpec) -> Linear: ...

    def fused_linear(self, spec: LinearSpec) -> tuple[Linear, InputTransform | None]:
        """Return a linear layer without its input's transform, for the kernel that makes the input to apply it."""

    def experts(self, spec: MoeSpec) -> Experts: ...

    def matrix(self, spec: LinearSpec) -> Tensor:
        """Return the values of a `row_major` layer."""

    def norm(self, name: str, eps: float | None = None) -> Norm | None:
        """Return None if the layer has no such norm."""

    def vector(self, name: str) -> Tensor | None:
        """Return None if the layer has no such vector."""


@dataclass(frozen=True, slots=True)
class PackedLinear:
    """A linear layer over packed weights that computes in `dtype`. A float32 input, and its result, may exceed that."""

    matrix: FusedWeight | AdaptedWeight
    bias: Tensor | None
    dtype: torch.dtype
    wide: bool = False  # its result is float32 in any case

    def __call__(self, x: Tensor) -> Tensor:
        y = multiply_in(self.dtype, self.matrix.multiply, x, self.wide)
        return y if self.bias is None else y.add_(self.bias)


class PackedWeights:
    """Hands out the loaded weights whose names begin with `prefix`, and removes each from `unused`."""

    def __init__(
        self, unused: RankWeights, prefix: str, shard: LayerShard, spec: ModelSpec, dtype: torch.dtype, rank: Rank
    ) -> None:
        self._unused, self._prefix, self._shard, self.norm_eps = unused, prefix, shard, spec.norm_eps
        self._backend, self._dtype, self._tp_rank = rank.backend, dtype, rank.tp_rank
        self._host = rank.expert_host if rank.expert_host and prefix in rank.expert_host.prefixes else None
        self.waits_for_host = False  # for the experts that it has handed out

    def linear(self, spec: LinearSpec) -> Linear:
        linear, transform = self.fused_linear(spec)
        return (lambda x: linear(self._backend.transform(x, transform))) if transform else linear

    def fused_linear(self, spec: LinearSpec) -> tuple[Linear, InputTransform | None]:
        matrix, adapter = self._unused.matrices.pop(self._prefix + spec.name), self._adapter(spec.name)
        weight = AdaptedWeight(matrix, *adapter) if adapter else matrix
        return PackedLinear(weight, self._bias(spec), self._dtype, spec.wide), self._transform(spec)

    def experts(self, spec: MoeSpec) -> Experts:
        if host := self._host:
            # The CPU takes the same matrices, and its own copies of the vectors.
            twin, cpu = copy.copy(self), host.handover.backend
            twin._unused = RankWeights(dict(self._unused.matrices), dict(host.vectors))
            on_cpu = twin._packed_experts(spec, cpu, cpu.join_experts)
            return HostExperts(self._packed_experts(spec, self._backend, host.sender.join), on_cpu, host)
        experts = self._packed_experts(spec, self._backend, self._backend.join_experts)
        self.waits_for_host |= experts.waits_for_host
        return experts

    def matrix(self, spec: LinearSpec) -> Tensor:
        [segment] = self._unused.matrices.pop(self._prefix + spec.name).segments
        [values] = segment.matrix.tensors
        return values

    def table(self, name: str) -> tuple[FusedWeight, InputTransform | None]:
        factors = self.vector(f"{name}.input_factors")
        return self._unused.matrices.pop(name), None if factors is None else InputTransform(factors)

    def norm(self, name: str, eps: float | None = None) -> Norm | None:
        weight = self.vector(name)
        return None if weight is None else Norm(weight, eps or self.norm_eps)

    def vector(self, name: str) -> Tensor | None:
        return self._unused.vectors.pop(self._prefix + name, None)

    def _packed_experts(self, spec: MoeSpec, backend: Backend, join: _Join) -> PackedExperts:
        gate_up, down = (self._expert_linear(linear, spec.experts.count, join) for linear in spec.expert_linears)
        return PackedExperts(gate_up, down, spec.expert.activation, self._dtype, backend)

    def _expert_linear(self, spec: LinearSpec, count: int, join: _Join) -> ExpertLinear:
        matrices = [self._unused.matrices.pop(f"{self._prefix}{expert}.{spec.name}") for expert in range(count)]
        transform, bias = self._transform(spec), self._bias(spec)
        if transform and spec.has_input_per_expert:
            transform = replace(transform, factors=transform.factors.view(count, -1))
        bias = None if bias is None else bias.view(count, matrices[0].rows)
        joined, adapters = join(matrices), [self._adapter(f"{expert}.{spec.name}") for expert in range(count)]
        if all(adapters):
            joined = AdaptedExperts(joined, *map(join, zip(*adapters, strict=True)))
        return ExpertLinear(joined, transform, bias)

    def _adapter(self, name: str) -> list[FusedWeight]:
        """Return the matrices A and B that run beside a quantized one, or nothing."""
        keys = (f"{self._prefix}{name}.lora_{factor}" for factor in "ab")
        return [self._unused.matrices.pop(key) for key in keys if key in self._unused.matrices]

    def _bias(self, spec: LinearSpec) -> Tensor | None:
        bias = self.vector(f"{spec.name}.bias")
        # A row-parallel layer's output is all-reduced, so only the first rank adds the bias.
        return None if spec.is_row_parallel and self._tp_rank else bias

    def _transform(self, spec: LinearSpec) -> InputTransform | None:
        factors = self.vector(f"{spec.name}.input_factors")
        offset = spec.columns.held_by(self._shard).start % HADAMARD_BLOCK
        return None if factors is None else InputTransform(factors, offset)
