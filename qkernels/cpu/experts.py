"""The same weight of all of a layer's experts, multiplied in one call of c/experts.h."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import SCRATCH_BYTES
from ..experts import Routes
from ..fused_weight import FusedWeight, WeightSegment
from ..weights import WeightLayout
from .graph import KernelLauncher
from .library import FLOAT_TYPES, Argument, Codes, pack
from .panel_matrix import _X_PADDING, KERNEL_KINDS, PanelMatrix, fits_in_panels
from .plain_matrix import PlainMatrix


@dataclass(frozen=True, slots=True)
class Table(Codes):
    """An array of C structs, with the arguments whose addresses it holds."""

    arguments: tuple[Argument, ...]

    @classmethod
    def of(cls, arguments: Sequence[Argument]) -> "Table":
        return cls(torch.frombuffer(bytearray(pack(tuple(arguments))), dtype=torch.uint8), "table", tuple(arguments))


def has_kernel(segment: WeightSegment) -> bool:
    return isinstance(segment.matrix, PanelMatrix) or not segment.matrix.layout.rows * segment.matrix.layout.columns


def has_kernel_for(layout: WeightLayout) -> bool:
    """Whether a segment will have a kernel once it is allocated."""
    is_plain = layout.kind == "dense" and layout.dtype in FLOAT_TYPES
    return is_plain or (layout.kind in KERNEL_KINDS and fits_in_panels(layout)) or not layout.rows * layout.columns


def joined_scratch_bytes(tokens: int, rows: int, columns: int) -> int:
    """Return the most that `JoinedExperts.multiply` allocates besides its result."""
    return max(tokens * (_X_PADDING + columns + rows) * torch.float32.itemsize, SCRATCH_BYTES["cpu"] // 2)


class JoinedExperts:
    """Each expert may have segments, kinds and column orders of its own."""

    waits_for_host = False

    def __init__(self, experts: Sequence[FusedWeight], launcher: KernelLauncher) -> None:
        self._launcher, self._rows = launcher, experts[0].rows
        fields: list[Argument] = []
        input_forms: dict[object, int] = {}
        for expert in experts:
            first_row = 0
            for segment in expert.segments:
                matrix, layout, order = segment.matrix, segment.matrix.layout, segment.input_order
                if not isinstance(matrix, PanelMatrix):  # it is empty
                    empty = WeightLayout("dense", layout.rows, layout.columns, torch.float32)
                    matrix = PlainMatrix(empty, torch.device("cpu"), launcher)
                assert order is None or order.dtype == torch.int32
                form = (layout, segment.zero_columns, order if order is None else order.data_ptr())
                fields += (*matrix.fields, isinstance(matrix, PlainMatrix), order, *segment.zero_columns, first_row)
                fields.append(input_forms.setdefault(form, len(input_forms)))
                first_row += layout.rows
        counts = [len(expert.segments) for expert in experts]
        starts = torch.tensor(list(itertools.accumulate(counts, initial=0)), dtype=torch.int32, device="cpu")
        self._fields, self._most_segments = (Table.of(fields), starts, len(experts)), max(counts)
        self._room_width = _X_PADDING + max(each.matrix.layout.columns for own in experts for each in own.segments)

    def multiply(self, x: Tensor, routes: Routes, wide: bool = False) -> Tensor:
        choices, dtype = routes.chosen.numel(), torch.float32 if wide else x.dtype
        result = self._launcher.empty((choices, self._rows), dtype)
        if not result.numel():
            return result
        # One expert may have every token. More rows than that save parallel regions, if the scratch memory has them.
        spare_rows = SCRATCH_BYTES["cpu"] // 2 // ((self._room_width + self._rows) * torch.float32.itemsize)
        rows = max(len(routes.chosen), min(choices * self._most_segments, spare_rows))
        room = self._launcher.empty((rows, self._room_width), torch.float32)
        products = self._launcher.empty((rows, self._rows), dtype)
        operands = routes.choices, routes.counts, result, x.contiguous(), self._rows, x.shape[1], choices // len(x)
        self._launcher("multiply_experts", *self._fields, *operands, room, products, rows, self._room_width)
        return result
