"""The two thin matrices that run beside a quantized linear layer: y = W x + B (A x).

A fused layer has one pair too. A holds its modules' As one below the other, and each part's rows of B are zero outside
its module's columns.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F

from qkernels import Block, DenseWeight, Weight, WeightLayout, hadamard

from ..formats import Module, StoredMatrix
from ..stored import StoredTensor
from .update import LowRank, Update

# The C matmul takes blocks and matrices whose widths are multiples of this.
_RANK_UNIT = 8


def rank_spans(updates: Iterable[Update | None]) -> Mapping[LowRank, range]:
    """Return each product's rows in A, padded with zeros. Parts of one module share theirs."""
    spans, first = dict[LowRank, range](), 0
    for product in dict.fromkeys(update.low_rank for update in updates if update and update.low_rank):
        spans[product] = range(first, first := first + product.rank + -product.rank % _RANK_UNIT)
    return spans


def joint_rank(updates: Iterable[Update | None]) -> int:
    return sum(map(len, rank_spans(updates).values()))


def blocks_of(updates: Sequence[Update | None], heights: Sequence[int]) -> tuple[Block, ...]:
    """Return where B is not zero, if it has so many rows of each part."""
    starts, blocks = [0, *itertools.accumulate(heights)], []
    for product, span in rank_spans(updates).items():
        parts = [at for at, update in enumerate(updates) if update and update.low_rank == product]
        blocks.append(Block(range(starts[parts[0]], starts[parts[-1] + 1]), span))
    return tuple(block for block in blocks if block.rows)


@dataclass(frozen=True)
class FirstFactor(StoredMatrix):
    """A, made to read the input as the quantized matrix gets it: sorted like its columns, or rotated."""

    products: tuple[tuple[LowRank, range], ...]
    sorted_like: StoredMatrix | None
    input_factors: tuple[StoredTensor, range] | None

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        values = torch.zeros(self.layout.rows, self.module.columns, dtype=torch.float32, device="cpu")
        for product, span in self.products:
            values[span.start : span.start + product.rank] = product.read_a()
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
    def of(cls, module: Module, update: Update | None, spans: Mapping[LowRank, range]) -> Self:
        layout = WeightLayout("dense", module.rows, module.columns, torch.float32)
        return cls(module, layout, update, spans[update.low_rank].start if update and update.low_rank else 0)

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        values = torch.zeros(len(rows), self.layout.columns, dtype=torch.float32, device="cpu")
        if self.update and (product := self.update.low_rank):
            values[:, self.first_rank : self.first_rank + product.rank] = product.read_b(self.update.own_rows(rows))
        return DenseWeight(values.to(device))
