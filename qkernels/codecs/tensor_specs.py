"""The ways in which a weight's tensors can follow its columns. Every tensor has one row for each row of the weight."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..groups import Groups, RaggedGroups
from ..packing import column_window, pack_bits, unpack_bits


class TensorSpec(Protocol):
    """How one of a weight's tensors is shaped and sliced. A codec with an unusual packing can bring its own."""

    @property
    def dtype(self) -> torch.dtype | None:
        """The tensor's type, or None for the float type of the weight's layout."""

    @property
    def alignment(self) -> int:
        """A stored tensor can be read starting at any multiple of this many of the weight's columns."""

    def width(self, columns: int, groups: Groups | RaggedGroups) -> int:
        """Return the tensor's width in a weight with this many columns."""

    def span(self, columns: range, groups: Groups) -> range:
        """Return the tensor's columns that hold these columns of the weight."""

    def slice(self, tensor: Tensor, columns: range, groups: Groups | RaggedGroups) -> Tensor:
        """Return the tensor for these columns of the weight, padded with zeros past the last one."""

    def take(self, tensor: Tensor, columns: Tensor) -> Tensor:
        """Return the tensor for these columns in this order, in a weight that keeps all its groups."""


@dataclass(frozen=True, slots=True)
class PerColumn:
    """One element for each column."""

    dtype: torch.dtype | None = None
    alignment = 1

    def width(self, columns: int, groups: Groups | RaggedGroups) -> int:
        return columns

    def span(self, columns: range, groups: Groups) -> range:
        return columns

    def slice(self, tensor: Tensor, columns: range, groups: Groups | RaggedGroups) -> Tensor:
        return column_window(tensor, columns.start, len(columns))

    def take(self, tensor: Tensor, columns: Tensor) -> Tensor:
        return tensor[:, columns]


@dataclass(frozen=True, slots=True)
class PackedBits:
    """A field of 1 to 8 bits for each column, packed as by `pack_bits`."""

    bits: int
    dtype = torch.uint8

    @property
    def alignment(self) -> int:
        return 8 // math.gcd(self.bits, 8)

    def width(self, columns: int, groups: Groups | RaggedGroups) -> int:
        return math.ceil(columns * self.bits / 8)

    def span(self, columns: range, groups: Groups) -> range:
        return range(columns.start * self.bits // 8, self.width(columns.stop, groups))

    def slice(self, tensor: Tensor, columns: range, groups: Groups | RaggedGroups) -> Tensor:
        if columns.start % self.alignment:
            return pack_bits(column_window(unpack_bits(tensor, self.bits), columns.start, len(columns)), self.bits)
        return column_window(tensor, columns.start * self.bits // 8, self.width(len(columns), groups))

    def take(self, tensor: Tensor, columns: Tensor) -> Tensor:
        return pack_bits(unpack_bits(tensor, self.bits)[:, columns], self.bits)


@dataclass(frozen=True, slots=True)
class PerGroup:
    """One element for each group of columns, such as a scale, a zero point or an offset."""

    dtype: torch.dtype | None = None
    alignment = 1

    def width(self, columns: int, groups: Groups | RaggedGroups) -> int:
        return groups.count(columns)

    def span(self, columns: range, groups: Groups) -> range:
        return range(groups.from_column(columns.start)[1], groups.count(columns.stop))

    def slice(self, tensor: Tensor, columns: range, groups: Groups | RaggedGroups) -> Tensor:
        if isinstance(groups, RaggedGroups):
            return tensor
        kept, first = groups.from_column(columns.start)
        return column_window(tensor, first, kept.count(len(columns)))

    def take(self, tensor: Tensor, columns: Tensor) -> Tensor:
        return tensor


@dataclass(frozen=True, slots=True)
class PerSubgroup:
    """A field of 4 or 8 bits for every `size` columns, whatever the groups. A cut cannot fall inside a byte's share."""

    size: int
    dtype: torch.dtype
    bits: int = 8

    @property
    def alignment(self) -> int:
        return self.size * 8 // self.bits

    def width(self, columns: int, groups: Groups | RaggedGroups) -> int:
        return math.ceil(columns / self.alignment)

    def span(self, columns: range, groups: Groups) -> range:
        return range(columns.start // self.alignment, self.width(columns.stop, groups))

    def slice(self, tensor: Tensor, columns: range, groups: Groups | RaggedGroups) -> Tensor:
        if columns.start % self.alignment:
            raise ValueError(f"This weight can be cut only every {self.alignment} columns, not at {columns.start}.")
        return column_window(tensor, columns.start // self.alignment, self.width(len(columns), groups))

    def take(self, tensor: Tensor, columns: Tensor) -> Tensor:
        raise ValueError(f"This weight's columns can be reordered only in runs of {self.alignment}.")
