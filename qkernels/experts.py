"""The same matrix of every expert, multiplied in one call. A *choice* is one token's use of one expert."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from .fused_weight import FusedWeight

# Sigmoids can all round to zero, so this is added to their sum.
SMALLEST_TOTAL = 1e-20


@dataclass(frozen=True, slots=True)
class Routes:
    """Which tokens go to which experts. Choice c is token c // active's. All tensors are contiguous int32.

    chosen:  [tokens, active] each token's experts, the best first
    choices: [tokens, experts] column e begins with expert e's choices, in rising order. The rest is undefined
    counts:  [experts] how many choices each has
    """

    chosen: Tensor
    choices: Tensor
    counts: Tensor

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> Self:
        """Build the routes from each token's chosen experts, without a host synchronization."""
        numbers = torch.arange(chosen.numel(), dtype=torch.int32, device=chosen.device).view(chosen.shape)
        choices = numbers.new_full((len(chosen), experts), chosen.numel()).scatter_(1, chosen.long(), numbers)
        counts = (choices < chosen.numel()).sum(dim=0, dtype=torch.int32)
        return cls(chosen.int().contiguous(), choices.sort(dim=0).values.contiguous(), counts)


def choose_experts(scores: Tensor, active: int) -> Tensor:
    """Return the experts with the highest scores. Of equal ones the first wins, where `topk` would differ by device."""
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :active]


def expert_weights(
    scores: Tensor, chosen: Tensor, normalized: bool, sigmoid: bool = False, scales: Tensor | None = None
) -> Tensor:
    """Return the softmax, or the sigmoid, of the scores at the chosen experts: [tokens, active].

    If `normalized`, a row then sums to 1. Last, each weight is multiplied by its expert's float32 scale.
    """
    weights = (scores.float().sigmoid() if sigmoid else scores.softmax(1, torch.float32)).gather(1, chosen.long())
    if normalized:
        weights = weights / (weights.sum(dim=1, keepdim=True) + SMALLEST_TOTAL)
    return weights if scales is None else weights * scales[chosen]


@dataclass(frozen=True, slots=True)
class SigmoidRouter:
    """DeepSeek-V3's choice of experts. They form equal, consecutive groups, which are judged by their two best."""

    bias: Tensor  # [experts] float32. It counts for the choice, and not for the weights
    groups: int
    kept_groups: int

    def preferences(self, scores: Tensor) -> Tensor:
        """Return sigmoid(scores) + bias, or minus infinity outside the best groups, in plain PyTorch."""
        preferences = scores.float().sigmoid() + self.bias
        if self.kept_groups == self.groups:
            return preferences
        grouped = torch.unflatten(preferences, 1, (self.groups, -1))
        merits = grouped.topk(2).values.sum(2)
        penalties = torch.full_like(merits, -torch.inf).scatter_(1, choose_experts(merits, self.kept_groups), 0)
        return (grouped + penalties[..., None]).flatten(1)


@dataclass(frozen=True, slots=True)
class ExpertBias:
    """A bias for each row of a tensor, which is that of the row's expert.

    values:  [experts, width] contiguous float32
    experts: [rows] contiguous int32
    """

    values: Tensor
    experts: Tensor


class ExpertWeights(Protocol):
    """The same weight of all of a layer's experts."""

    @property
    def waits_for_host(self) -> bool:
        """Whether `multiply` synchronizes with the host, in which case a step cannot be recorded."""

    def multiply(self, x: Tensor, routes: Routes, wide: bool = False) -> Tensor:
        """Return [choices, rows], each by its own expert, in the dtype of x, or in float32 if `wide`.

        x has a row for each token, or one for each choice.
        """


class ExpertChunk(Protocol):
    """The same weight of some of a layer's experts."""

    def multiply_into(self, result: Tensor, x: Tensor, routes: Routes) -> None:
        """Write the rows of `ExpertWeights.multiply` that belong to these experts."""


@dataclass(frozen=True, slots=True)
class LoopedExperts:
    """Runs the experts one after another, with one matmul each."""

    experts: Sequence[FusedWeight]
    waits_for_host = True

    def multiply(self, x: Tensor, routes: Routes, wide: bool = False) -> Tensor:
        result = x.new_empty(routes.chosen.numel(), self.experts[0].rows, dtype=torch.float32 if wide else x.dtype)
        self.multiply_into(result, x, routes)
        return result

    def multiply_into(self, result: Tensor, x: Tensor, routes: Routes) -> None:
        sharers, wide = len(result) // len(x), result.dtype != x.dtype
        for expert, own_count in enumerate(routes.counts.tolist()):
            if own_count and self.experts[expert].segments:
                choices = routes.choices[:own_count, expert]
                result[choices] = self.experts[expert].multiply(x[choices // sharers], wide)
