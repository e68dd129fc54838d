"""A LoRA adapter beside a quantized matrix: W x + B (A x).

The loader has cut A like the matrix's columns and B like its rows, so the ranks' sum needs no step of its own.
"""

from dataclasses import dataclass

from torch import Tensor

from qkernels import ExpertWeights, FusedWeight, Routes

from .narrowing import multiply_in


@dataclass(frozen=True, slots=True)
class AdaptedWeight:
    base: FusedWeight
    a: FusedWeight
    b: FusedWeight

    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        # Where the result may be too large for the compute type, so may A x.
        narrow, result = self.a.multiply(x, wide), self.base.multiply(x, wide)
        self.b.add_product(result, narrow)
        return result


@dataclass(frozen=True, slots=True)
class AdaptedExperts:
    base: ExpertWeights
    a: ExpertWeights
    b: ExpertWeights

    @property
    def waits_for_host(self) -> bool:
        return any(each.waits_for_host for each in (self.base, self.a, self.b))

    def multiply(self, x: Tensor, routes: Routes, wide: bool = False) -> Tensor:
        narrow = self.a.multiply(x, routes, wide)
        change = multiply_in(x.dtype, lambda each, wide: self.b.multiply(each, routes, wide), narrow, wide)
        return self.base.multiply(x, routes, wide).add_(change)
