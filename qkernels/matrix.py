"""A weight in the order that one backend reads best."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .weights import Rows, Weight, WeightLayout


class Matrix(Protocol):
    @property
    def layout(self) -> WeightLayout: ...

    @property
    def tensors(self) -> list[Tensor]:
        """The contiguous tensors that hold the matrix. Loading may move them, so do not keep views of them."""

    def write_rows(self, rows: Rows, band: Weight) -> None:
        """Pack a band of rows into place, so that loading never holds the matrix twice."""

    def read_rows(self, rows: Tensor) -> Tensor:
        """Return these rows as float32: an embedding look-up."""

    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        """Return x @ W.T: [tokens, columns] to [tokens, rows], in the dtype of x, or in float32 if `wide`."""


class InPlaceMatrix(ABC):
    """A matrix may also derive from this. Its product then needs no copy to be joined with those of others."""

    @abstractmethod
    def multiply_into(self, result: Tensor, x: Tensor) -> None:
        """Write x @ W.T to `result`, which may be some columns of a wider tensor. It has x's dtype, or float32."""


class Block(NamedTuple):
    """Some columns of a matrix, which begin and end at multiples of 4, and are zero outside these rows."""

    rows: range
    columns: range


class AddingMatrix(ABC):
    """A dense matrix may derive from this. Its product is then added to another with no tensor or pass of its own."""

    @abstractmethod
    def add_product(self, result: Tensor, x: Tensor, blocks: Sequence[Block]) -> None:
        """Add x @ W.T to contiguous `result`. Both have the matrix's dtype, or float32.

        The matrix is zero outside the blocks, which are not empty and share no column. A kernel may skip the rest.
        """
