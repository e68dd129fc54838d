"""The same matrix of every expert, multiplied in one call. A *choice* is one token's use of one expert."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from .stack import Stack


@dataclass(frozen=True, slots=True)
class Routes:
    """Choice c is token c // active's.

    order:  [choices] int64, the choices sorted by expert
    starts: [experts + 1] int64, where each expert's begin in that order
    """

    order: Tensor
    starts: Tensor
    active: int

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> Self:
        """From each token's experts, [tokens, active]. The host does not wait for them."""
        in_order, order = chosen.flatten().sort(stable=True)
        starts = torch.searchsorted(in_order, torch.arange(experts + 1, device=chosen.device))
        return cls(order, starts, chosen.shape[1])


class Bank(Protocol):
    @property
    def waits_for_host(self) -> bool:
        """If so, a step that uses it cannot be recorded."""

    def multiply(self, x: Tensor, routes: Routes) -> Tensor:
        """Return [choices, rows], each by its own expert. x has a row for each token, or one for each choice."""


@dataclass(frozen=True, slots=True)
class LoopedBank:
    """One expert after another."""

    stacks: Sequence[Stack]
    waits_for_host = True

    def multiply(self, x: Tensor, routes: Routes) -> Tensor:
        result, sharers = x.new_empty(len(routes.order), self.stacks[0].rows), len(routes.order) // len(x)
        for stack, choices in zip(self.stacks, routes.order.split(routes.starts.diff().tolist()), strict=True):
            if len(choices):
                result[choices] = stack.multiply(x[choices // sharers])
        return result
