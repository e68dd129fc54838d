"""qinfer's own format, which is the row-major form of qkernels' weights. docs/format.md defines it.

codes: [rows, columns * bits / 8] uint8   scales, zeros: [rows, groups]   groups: [columns] int32, with act-order only
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from qkernels import CODECS, Groups, PerGroup, QuantizedKind, QuantizedWeight, RaggedGroups, Weight, WeightLayout

from ..checkpoint import Checkpoint
from ..stored import FLOATS, MISMATCH, TYPE_NAMES, StoredTensor
from .format import Format, Module, StoredMatrix
from .rotated import rotated_layout


@dataclass(frozen=True, slots=True)
class Scheme:
    kind: QuantizedKind
    groups: Groups


@dataclass(frozen=True)
class NativeMatrix(StoredMatrix):
    band_values: ClassVar[int] = 1 << 22

    tensors: Mapping[str, StoredTensor]  # by the suffixes of `tensors_of`
    group_index: StoredTensor | None = None

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        columns = range(self.layout.columns)
        if self.group_index is None:
            return self.read_window(rows, columns, device)
        return replace(self.read_scattered(rows, columns, device), groups=self.layout.groups, column_groups=None)

    def read_window(self, rows: range, columns: range, device: torch.device) -> Weight:
        if self.group_index is not None:
            return super().read_window(rows, columns, device)
        weight, first = self._read_around(rows, columns, device)
        return weight.slice_columns(range(columns.start - first, columns.stop - first))

    def read_scattered(self, rows: range, columns: range, device: torch.device) -> QuantizedWeight:
        weight, first = self._read_around(rows, columns, device)
        assert self.group_index is not None
        groups = self.group_index.read()[first : columns.stop].to(device)
        skipped = columns.start - first
        ragged = replace(weight, groups=RaggedGroups(weight.scales.shape[1]), column_groups=groups)
        return ragged.take_columns(skipped + groups[skipped:].argsort(stable=True))

    @property
    def is_reordered(self) -> bool:
        return self.group_index is not None

    def column_order(self) -> Tensor:
        return super().column_order() if self.group_index is None else self.group_index.read().argsort(stable=True)

    def _read_around(self, rows: range, columns: range, device: torch.device) -> tuple[QuantizedWeight, int]:
        """Return the whole bytes that hold these columns, and the first column among them."""
        layout, windows = self.layout, stored_columns(self.layout, columns, self.is_reordered)
        assert layout.kind != "dense"
        assert isinstance(layout.groups, Groups)
        first = _aligned_start(layout, columns)
        parts = {suffix: each.read_window(rows, windows[suffix]).to(device) for suffix, each in self.tensors.items()}
        width, groups = min(columns.stop, layout.columns) - first, layout.groups.from_column(first)[0]
        return QuantizedWeight.of(layout.kind, width, groups, parts), first


@dataclass(frozen=True)
class Native(Format):
    quantization: str
    schemes: Mapping[str, Scheme]  # by module

    @property
    def names(self) -> tuple[str, ...]:
        return (self.quantization,)

    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        if not (scheme := self.schemes.get(module.name)):
            return None
        if CODECS[scheme.kind].is_rotated:
            layout = rotated_layout(scheme.kind, module.rows, module.columns)
        else:
            scales = checkpoint[f"{module.name}.scales"].expect([*FLOATS, "U8"] if scheme.kind == "mxfp4" else FLOATS)
            layout = WeightLayout(scheme.kind, module.rows, module.columns, scales.dtype, scheme.groups)
        tensors = {
            suffix: checkpoint[f"{module.name}.{suffix}"].expect([TYPE_NAMES[each.dtype]], tuple(each.shape))
            for suffix, each in blanks_of(layout).items()
        }
        index = checkpoint.get(f"{module.name}.groups")
        if index and not layout.has_zeros:
            raise index.error("belongs to no matrix of integers", MISMATCH)
        return NativeMatrix(module, layout, tensors, index and index.expect(["I32"], (module.columns,)))


def tensors_of(weight: Weight) -> dict[str, Tensor]:
    return dict(weight.named_tensors)


def blanks_of(layout: WeightLayout) -> dict[str, Tensor]:
    return tensors_of(layout.empty(torch.device("meta")))


def stored_columns(layout: WeightLayout, columns: range, scattered: bool) -> dict[str, range]:
    """Return, for each stored tensor, the range of its columns that holds these columns of the matrix.

    `scattered` columns may belong to any group, so they need all of every per-group tensor.
    """
    assert isinstance(layout.groups, Groups)
    held, whole = range(_aligned_start(layout, columns), min(columns.stop, layout.columns)), range(layout.columns)
    return {
        name: spec.span(whole if scattered and isinstance(spec, PerGroup) else held, layout.groups)
        for name, spec in layout.codec.tensors.items()
    }


def _aligned_start(layout: WeightLayout, columns: range) -> int:
    """Round the first column down to one that begins a whole element in every tensor."""
    return columns.start - columns.start % math.lcm(*(spec.alignment for spec in layout.codec.tensors.values()))
