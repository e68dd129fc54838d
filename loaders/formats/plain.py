"""Unquantized matrices, and changing a matrix's kind as it is read."""

from dataclasses import dataclass, replace

import torch

from qkernels import (
    NF4_BLOCK,
    DenseWeight,
    Groups,
    Weight,
    WeightKind,
    WeightLayout,
    nf4_groups,
    quantize_fp8,
    quantize_nf4,
)

from ..checkpoint import Checkpoint
from ..stored import FLOATS, StoredTensor
from .format import Module, StoredMatrix

# Of calibrated integers. It is what GPTQ's kernels elsewhere expect.
SCALE_DTYPE = torch.float16


def quantized_layout(dense: WeightLayout, kind: WeightKind, groups: Groups) -> WeightLayout:
    """What qinfer's own quantizers make of a matrix."""
    if kind == "dense":
        return dense
    if kind == "fp8":
        return replace(dense, kind=kind, dtype=torch.float32)
    if kind == "nf4":
        return replace(dense, kind=kind, groups=nf4_groups(dense.columns, NF4_BLOCK))
    return replace(dense, kind=kind, dtype=SCALE_DTYPE, groups=groups if groups.count(dense.columns) > 1 else Groups())


@dataclass(frozen=True)
class PlainMatrix(StoredMatrix):
    """Floats, quantized on the way to the kind of `layout`. Scales are taken over whole rows, whatever is cut later."""

    values: StoredTensor

    @classmethod
    def open(cls, checkpoint: Checkpoint, module: Module) -> "PlainMatrix":
        values = checkpoint[f"{module.name}.weight"].expect(FLOATS, (module.rows, module.columns))
        return cls(module, WeightLayout("dense", module.rows, module.columns, values.dtype), values)

    def quantized(self, kind: WeightKind, groups: Groups) -> "PlainMatrix":
        return replace(self, layout=quantized_layout(self.layout, kind, groups))

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        assert not self.layout.has_zeros, "integers come from a calibration"
        if self.layout.kind != "nf4":
            values = self.values.read_rows(rows).to(device)
            return quantize_fp8(values) if self.layout.kind == "fp8" else DenseWeight(values)
        # NF4's blocks run on across rows, so whole ones begin only every few rows.
        period = NF4_BLOCK // nf4_groups(self.layout.columns, NF4_BLOCK).size
        first, stop = rows.start - rows.start % period, min(rows.stop + -rows.stop % period, self.layout.rows)
        weight = quantize_nf4(self.values.read_rows(range(first, stop)).to(device))
        return weight.cut_rows(slice(rows.start - first, rows.stop - first))

    def read_window(self, rows: range, columns: range, device: torch.device) -> Weight:
        if self.layout.kind == "dense":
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
