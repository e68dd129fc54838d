"""A matrix with an adapter merged into it as it is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from qkernels import DenseWeight, Groups, InputTransform, QuantizedWeight, Weight, WeightKind, WeightLayout

from ..formats import StoredMatrix
from ..formats.plain import quantized_layout, read_quantized
from ..stored import StoredTensor
from .update import Update


@dataclass(frozen=True)
class MergedMatrix(StoredMatrix):
    """The merged values are float32. They are rounded once: to `layout.kind`, or to the type that they are held in."""

    source: StoredMatrix
    updates: tuple[tuple[range, Update], ...]  # each with its rows in the matrix

    @classmethod
    def of(cls, source: StoredMatrix, updates: Sequence[tuple[range, Update]], dtype: torch.dtype) -> Self:
        """`dtype` is for a source that is quantized."""
        dtype = dtype if source.layout.codec.is_quantized else source.layout.dtype
        layout = WeightLayout("dense", source.module.rows, source.module.columns, dtype)
        return cls(source.module, layout, source, tuple(updates))

    def quantized(self, kind: WeightKind, groups: Groups) -> Self:
        return replace(self, layout=quantized_layout(self.layout, kind, groups))

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        weight = read_quantized(self.layout, rows, lambda band: self._merged(band, device))
        # NF4's scales have the type of the stored weights, whatever the backend or the writer.
        if isinstance(weight, QuantizedWeight) and weight.kind == "nf4":
            return replace(weight, scales=weight.scales.to(self.layout.dtype))
        return weight

    def _merged(self, band: range, device: torch.device) -> Tensor:
        values = self.source.read_unsorted(band, device).decode()
        for place, update in self.updates:
            if shared := range(max(band.start, place.start), min(band.stop, place.stop)):
                own = values[shared.start - band.start : shared.stop - band.start]
                _apply(update, update.own_rows(range(shared.start - place.start, shared.stop - place.start)), own)
        return values


@dataclass(frozen=True)
class RestoredMatrix(StoredMatrix):
    """The true values of a rotated matrix."""

    source: StoredMatrix
    factors: StoredTensor

    @classmethod
    def of(cls, source: StoredMatrix, factors: StoredTensor, dtype: torch.dtype) -> Self:
        module = source.module
        return cls(module, WeightLayout("dense", module.rows, module.columns, dtype), source, factors)

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        transform = InputTransform(self.factors.read().to(device, torch.float32))
        return DenseWeight(transform.restore(self.source.read_rows(rows, device).decode(), self.layout.columns))


def _apply(update: Update, rows: range, values: Tensor) -> None:
    """Change `values` in place. They stand for these rows of the adapter's tensors."""
    if update.weight:
        values.copy_(update.weight.read_rows(range(rows.start, rows[-1] + 1))[:: rows.step])
    if update.tokens:
        for place, token in enumerate(update.tokens[0]):
            if token in rows:
                values[token - rows.start] = update.tokens[1].read_rows(range(place, place + 1))[0]
    if update.low_rank:
        # In float64, the float32 result does not depend on the band's height or on the device.
        b, a = update.low_rank.read_b(rows).to(values.device), update.low_rank.read_a().to(values.device)
        merged = values.double().addmm_(b, a)
        if update.magnitudes:
            lengths = merged.norm(dim=1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
            merged *= update.magnitudes.read_rows(rows).to(values.device)[:, None] / lengths
        values.copy_(merged)
