"""Unquantized matrices, and changing a matrix's kind as it is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from qkernels import CODECS, DenseWeight, Groups, Weight, WeightKind, WeightLayout, quantize_as
from qkernels import SCALE_DTYPE as SCALE_DTYPE

from ..checkpoint import Checkpoint
from ..stored import FLOATS, StoredTensor
from .format import Module, StoredMatrix


def quantized_layout(dense: WeightLayout, kind: WeightKind, groups: Groups) -> WeightLayout:
    """Return the layout that qinfer's own quantizers give a matrix."""
    dtype, groups = CODECS[kind].quantized_format(dense.columns, dense.dtype, groups)
    return replace(dense, kind=kind, dtype=dtype, groups=groups)


def read_quantized(layout: WeightLayout, rows: range, read: Callable[[range], torch.Tensor]) -> Weight:
    """Return these rows as the layout's kind. A few more are read if its blocks run on from row to row."""
    unit = layout.codec.row_alignment(layout.columns)
    first, stop = rows.start - rows.start % unit, min(rows.stop + -rows.stop % unit, layout.rows)
    return quantize_as(layout.kind, read(range(first, stop))).slice_rows(slice(rows.start - first, rows.stop - first))


@dataclass(frozen=True)
class PlainMatrix(StoredMatrix):
    """A float matrix, quantized to `layout.kind` as it is read. Scales come from whole rows, before any cut."""

    values: StoredTensor

    @classmethod
    def open(cls, checkpoint: Checkpoint, module: Module) -> "PlainMatrix":
        values = checkpoint[f"{module.name}.weight"].expect(FLOATS, (module.rows, module.columns))
        return cls(module, WeightLayout("dense", module.rows, module.columns, values.dtype), values)

    def quantized(self, kind: WeightKind, groups: Groups) -> "PlainMatrix":
        return replace(self, layout=quantized_layout(self.layout, kind, groups))

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        return read_quantized(self.layout, rows, lambda band: self.values.read_rows(band).to(device))

    def read_window(self, rows: range, columns: range, device: torch.device) -> Weight:
        if not self.layout.codec.is_quantized:
            return DenseWeight(self.values.read_window(rows, columns).to(device))
        return super().read_window(rows, columns, device)


@dataclass(frozen=True)
class DecodedMatrix(StoredMatrix):
    """A quantized matrix that is needed dense, with its columns in their true order."""

    source: StoredMatrix

    @classmethod
    def of(cls, source: StoredMatrix) -> "DecodedMatrix":
        return cls(
            source.module, WeightLayout("dense", source.layout.rows, source.layout.columns, torch.float32), source
        )

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        return DenseWeight(self.source.read_unsorted(rows, device).decode())
