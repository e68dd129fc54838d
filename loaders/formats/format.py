"""What every format offers: a checkpoint's matrices, each read in bands as one of qkernels' few kinds."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from qkernels import Weight, WeightLayout

from ..checkpoint import Checkpoint


@dataclass(frozen=True)
class Module:
    """A linear module that the config promises."""

    name: str
    heights: tuple[int, ...]  # of the parts that it fuses
    columns: int

    @property
    def rows(self) -> int:
        return sum(self.heights)


@dataclass(frozen=True)
class StoredMatrix(ABC):
    """Making one reads no values. `layout` is that of the whole matrix in memory."""

    # Values read at a time. With the copies that converting them makes, this is all the staging memory there is.
    band_values: ClassVar[int] = 1 << 20

    module: Module
    layout: WeightLayout

    @abstractmethod
    def read_rows(self, rows: range, device: torch.device) -> Weight:
        """Return whole rows, their columns in `column_order`."""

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

    def corrected(self, samples: Iterable[StoredMatrix]) -> Self:
        """Put right the settings that a few of the checkpoint's matrices prove wrong."""
        return self
