"""The kinds of weight held in memory, in a row-major form that is the same for every backend.

Rows and columns are always the logical ones of W[out, in], never units of packed storage.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .fp8 import decode_e4m3, encode_e4m3

WeightKind = Literal["dense", "fp8", "nf4"]

# Kernels read quantized weights this many columns at a time.
COLUMN_TILE = 64
NF4_BLOCK = 64
# The 16 values of 4-bit NormalFloat (Dettmers et al., QLoRA, appendix E).
NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


class Weight(ABC):
    """A matrix whose tensors all have its rows on their first axis."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def decode(self) -> Tensor:
        """Return the values as float32."""

    @abstractmethod
    def cut_columns(self, columns: range) -> Self:
        """Keep these columns, exactly. Columns past the last one read as zeros."""

    def cut_rows(self, rows: slice | Tensor) -> Self:
        changes: dict[str, Any] = {name: tensor[rows] for name, tensor in self._tensors().items()}
        return replace(self, **changes)  # type: ignore[type-var]

    def write_rows(self, first_row: int, band: "Weight") -> None:
        for name, source in band._tensors().items():
            self._tensors()[name][first_row : first_row + len(source)].copy_(source)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class DenseWeight(Weight):
    values: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def decode(self) -> Tensor:
        return self.values.float()

    def cut_columns(self, columns: range) -> Self:
        return replace(self, values=_window(self.values, columns.start, len(columns)))


@dataclass(frozen=True)
class Fp8Weight(Weight):
    """codes: [rows, columns] uint8, e4m3. scales: [rows] float32."""

    codes: Tensor
    scales: Tensor

    @classmethod
    def quantize(cls, values: Tensor) -> Self:
        return cls(*encode_e4m3(values))

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    def decode(self) -> Tensor:
        return decode_e4m3(self.codes, self.scales)

    def cut_columns(self, columns: range) -> Self:
        return replace(self, codes=_window(self.codes, columns.start, len(columns)))


@dataclass(frozen=True)
class Nf4Weight(Weight):
    """4-bit indices into NF4_LEVELS, with a scale for each group of columns.

    codes:  [rows, ceil(columns / 2)] uint8; byte j holds column 2j (high nibble) and 2j + 1 (low)
    scales: [rows, columns / group_size], in the type of the values that were quantized
    """

    codes: Tensor
    scales: Tensor
    group_size: int

    @classmethod
    def quantize(cls, values: Tensor) -> Self:
        """Quantize as bitsandbytes does, in blocks of 64 values that run on from one row into the next.

        Where the width is no multiple of 64, groups shrink until none straddles a block, and scales repeat.
        """
        rows, columns = values.shape
        blocks = _window(values.reshape(1, -1), 0, math.ceil(rows * columns / NF4_BLOCK) * NF4_BLOCK)
        blocks = blocks.view(-1, NF4_BLOCK).float()
        largest = blocks.abs().amax(dim=1)
        # A true division rounds differently, and would change a few codes.
        scaled = blocks * largest.clamp(min=1e-38).reciprocal()[:, None]
        codes = _nearest_level(scaled.view(-1))[: rows * columns].view(rows, columns)

        group_size = cls.group_size_for(columns)
        scales = largest.to(values.dtype).repeat_interleave(NF4_BLOCK // group_size)
        return cls(_pack_nibbles(codes), scales[: rows * columns // group_size].view(rows, -1), group_size)

    @staticmethod
    def group_size_for(columns: int) -> int:
        return math.gcd(columns, NF4_BLOCK)

    @property
    def shape(self) -> tuple[int, int]:
        return self.scales.shape[0], self.scales.shape[1] * self.group_size

    def decode(self) -> Tensor:
        rows, columns = self.shape
        levels = torch.tensor(NF4_LEVELS, device=self.codes.device)
        # Viewed as one int64, both of a byte's levels come from a single look-up.
        pairs = torch.cartesian_prod(levels, levels).view(torch.int64).view(256)
        values = pairs.index_select(0, self.codes.flatten().int()).view(torch.float32)
        values = values.view(rows, 2 * self.codes.shape[1])[:, :columns]
        groups = values.reshape(*self.scales.shape, self.group_size).mul_(self.scales.float()[..., None])
        return groups.reshape(rows, columns)

    def cut_columns(self, columns: range) -> Self:
        group_size = math.gcd(self.group_size, columns.start, len(columns), self.shape[1])
        scales = self.scales.repeat_interleave(self.group_size // group_size, dim=1)
        scales = _window(scales, columns.start // group_size, len(columns) // group_size)
        if columns.start % 2:
            nibbles = torch.stack([self.codes >> 4, self.codes & 0xF], dim=2).flatten(1)
            codes = _pack_nibbles(_window(nibbles, columns.start, len(columns)))
        else:
            codes = _window(self.codes, columns.start // 2, math.ceil(len(columns) / 2))
        return replace(self, codes=codes, scales=scales, group_size=group_size)


@dataclass(frozen=True, slots=True)
class WeightLayout:
    """All that decides a weight's storage, known before any value is read. Its size is the same on every backend."""

    kind: WeightKind
    rows: int
    columns: int
    dtype: torch.dtype  # of the values if dense, else of the scales
    group_size: int = NF4_BLOCK  # NF4 only

    @property
    def nbytes(self) -> int:
        return self.empty(torch.device("meta")).nbytes

    def empty(self, device: torch.device) -> Weight:
        def matrix(columns: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(self.rows, columns, dtype=dtype, device=device)

        if self.kind == "dense":
            return DenseWeight(matrix(self.columns, self.dtype))
        if self.kind == "fp8":
            return Fp8Weight(matrix(self.columns, torch.uint8), matrix(1, self.dtype).view(self.rows))
        codes = matrix(math.ceil(self.columns / 2), torch.uint8)
        return Nf4Weight(codes, matrix(self.columns // self.group_size, self.dtype), self.group_size)


def _window(matrix: Tensor, start: int, width: int) -> Tensor:
    """Return `width` columns from `start`, with zeros past the edge."""
    inside = matrix[:, start : start + width]
    return inside if inside.shape[1] == width else F.pad(inside, (0, width - inside.shape[1]))


def _nearest_level(scaled: Tensor) -> Tensor:
    """Count the midpoints between levels that lie below each value of [-1, 1].

    `torch.bucketize` does this too, but its branches make it several times slower on a CPU. Here the range is divided
    into cells too narrow to hold two midpoints, so that a value needs one comparison.
    """

    def cell_of(values: Tensor) -> Tensor:
        return values.mul(16).add_(16).int().clamp_(0, 32)

    levels = torch.tensor(NF4_LEVELS, device=scaled.device)
    midpoints = (levels[:-1] + levels[1:]) / 2
    in_earlier_cells = (cell_of(midpoints) < torch.arange(33, device=scaled.device)[:, None]).sum(dim=1)
    next_midpoint = F.pad(midpoints, (0, 1), value=math.inf)[in_earlier_cells]
    cells = cell_of(scaled)
    passes_next = scaled > next_midpoint.index_select(0, cells)
    return in_earlier_cells.to(torch.uint8).index_select(0, cells).add_(passes_next.view(torch.uint8))


def _pack_nibbles(codes: Tensor) -> Tensor:
    codes = _window(codes, 0, codes.shape[1] + codes.shape[1] % 2)
    return (codes[:, 0::2] << 4) | codes[:, 1::2]
