"""The interface of a checkpoint format. It reads each matrix in bands, as one of qkernels' kinds of weight."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from qkernels import Groups, QuantizedWeight, Weight, WeightKind, WeightLayout

from ..checkpoint import Checkpoint


@dataclass(frozen=True)
class Module:
    """A linear module that the checkpoint must have, according to its config."""

    name: str
    heights: tuple[int, ...]  # of the parts that it fuses
    columns: int

    @property
    def rows(self) -> int:
        return sum(self.heights)


@dataclass(frozen=True)
class StoredMatrix(ABC):
    """A matrix in a checkpoint, which is read on demand. `layout` describes the whole matrix in memory."""

    # Values read at a time. With the copies that converting them makes, this is all the staging memory there is.
    band_values: ClassVar[int] = 1 << 20

    module: Module
    layout: WeightLayout

    @abstractmethod
    def read_rows(self, rows: range, device: torch.device) -> Weight:
        """Return whole rows, their columns in `column_order`."""

    def read_window(self, rows: range, columns: range, device: torch.device) -> Weight:
        """Return these of the columns that `read_rows` returns. Any past the edge are padding."""
        return self.read_rows(rows, device).slice_columns(columns)

    def read_scattered(self, rows: range, columns: range, device: torch.device) -> QuantizedWeight:
        """Return these true columns of a reordered matrix, sorted by group."""
        band, order = self.read_rows(rows, device), self.column_order().to(device)
        assert isinstance(band, QuantizedWeight)
        return band.take_columns(((order >= columns.start) & (order < columns.stop)).nonzero().flatten())

    def read_unsorted(self, rows: range, device: torch.device) -> Weight:
        """Return whole rows, their columns in the true order."""
        band = self.read_rows(rows, device)
        if isinstance(band, QuantizedWeight) and self.is_reordered:
            return band.take_columns(self.column_order().argsort().to(device))
        return band

    def column_groups(self) -> Tensor:
        """The group of each true column."""
        assert isinstance(self.layout.groups, Groups)
        return self.layout.groups.of(self.column_order().argsort())

    def quantized(self, kind: WeightKind, groups: Groups) -> "StoredMatrix":
        """Return the matrix as this kind, if it is stored unquantized. Integers can be planned for, but not read."""
        return self

    def bands(self, rows: range) -> Iterator[range]:
        height = max(self.band_values // self.layout.columns, 1)
        return (range(start, min(start + height, rows.stop)) for start in rows[::height])

    @property
    def is_reordered(self) -> bool:
        """Whether groups may be scattered over the columns (act-order), so that reading sorts them."""
        return False

    def column_order(self) -> Tensor:
        """For each column that `read_rows` returns, the column of the true matrix."""
        return torch.arange(self.layout.columns, device="cpu")


class Format(ABC):
    """A checkpoint's quantization, as its settings describe it."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The values of --quant that mean this format, the usual one first."""

    @abstractmethod
    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        """Return None for a module that was left unquantized. Tensors tell that better than a config's lists."""

    def usual_layout(self, module: Module, dtype: torch.dtype) -> tuple[WeightLayout, bool]:
        """Return a module's layout, and whether it has act-order, going by the settings alone."""
        return WeightLayout("dense", module.rows, module.columns, dtype), False

    def lists_head(self, head: str) -> bool:
        """True if the settings name the head, so that `usual_layout` knows of it. Most quantizers leave it alone."""
        return False

    def corrected(self, samples: Iterable[StoredMatrix]) -> Self:
        """Correct any settings that a sample of the checkpoint's matrices contradicts."""
        return self
