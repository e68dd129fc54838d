"""The two thin matrices that run beside a quantized linear layer: y = W x + B (A x).

A fused layer has one pair too. A holds its modules' As one below the other, and each part's rows of B are zero outside
its module's columns.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F

from qkernels import DenseWeight, Weight, WeightLayout, hadamard

from ..formats import Module, StoredMatrix
from ..stored import StoredTensor
from .update import LowRank, Update

# The C matmul is quickest if the width is a multiple of this.
_RANK_UNIT = 8


def first_ranks(updates: Iterable[Update | None]) -> Mapping[LowRank, int]:
    """Return each product's first row in A. Parts of one module share theirs."""
    places: dict[LowRank, int] = {}
    for update in updates:
        if update and update.low_rank:
            places.setdefault(update.low_rank, sum(each.rank for each in places))
    return places


def joint_rank(updates: Iterable[Update | None]) -> int:
    rank = sum(each.rank for each in first_ranks(updates))
    return rank + -rank % _RANK_UNIT


@dataclass(frozen=True)
class FirstFactor(StoredMatrix):
    """A, made to read the input as the quantized matrix gets it: sorted like its columns, or rotated."""

    products: tuple[LowRank, ...]
    sorted_like: StoredMatrix | None
    input_factors: tuple[StoredTensor, range] | None

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        values = torch.zeros(self.layout.rows, self.module.columns, dtype=torch.float32, device="cpu")
        if self.products:
            stacked = torch.cat([each.read_a() for each in self.products])
            values[: len(stacked)] = stacked
        values = values[rows.start : rows.stop]
        if self.sorted_like:
            values = values[:, self.sorted_like.column_order()]
        if self.input_factors:
            tensor, run = self.input_factors
            values = hadamard(F.pad(values, (0, len(run) - values.shape[1])) / tensor.read_rows(run).float())
        return DenseWeight(values.to(device))


@dataclass(frozen=True)
class SecondFactor(StoredMatrix):
    """One part's rows of B."""

    update: Update | None
    first_rank: int

    @classmethod
    def of(cls, module: Module, update: Update | None, places: Mapping[LowRank, int]) -> Self:
        layout = WeightLayout("dense", module.rows, module.columns, torch.float32)
        return cls(module, layout, update, places[update.low_rank] if update and update.low_rank else 0)

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        values = torch.zeros(len(rows), self.layout.columns, dtype=torch.float32, device="cpu")
        if self.update and (product := self.update.low_rank):
            values[:, self.first_rank : self.first_rank + product.rank] = product.read_b(self.update.own_rows(rows))
        return DenseWeight(values.to(device))
