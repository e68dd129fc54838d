"""The weight of a fused linear layer, whose rows may be held in several formats and column orders."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .matrix import AddingMatrix, Block, InPlaceMatrix, Matrix


@dataclass(frozen=True, slots=True)
class WeightSegment:
    """Rows that share a format. The input is put in `input_order`, then gets `zero_columns` zeros before and after."""

    matrix: Matrix
    input_order: Tensor | None
    zero_columns: tuple[int, int]
    blocks: tuple[Block, ...] = ()  # for `add_product`

    @property
    def matrix_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.matrix.tensors)

    def multiply(self, x: Tensor, wide: bool) -> Tensor:
        return self.matrix.multiply(self.arranged(x), wide)

    def arranged(self, x: Tensor) -> Tensor:
        """Return the input as the matrix needs it."""
        if self.input_order is not None:
            x = x.index_select(1, self.input_order)
        return F.pad(x, self.zero_columns) if any(self.zero_columns) else x


@dataclass(frozen=True, slots=True)
class FusedWeight:
    """Segments whose outputs are concatenated. There are several only where the parts' formats differ."""

    segments: tuple[WeightSegment, ...]

    @property
    def rows(self) -> int:
        return sum(segment.matrix.layout.rows for segment in self.segments)

    @property
    def nbytes(self) -> int:
        # An order may be a view into a larger tensor, which several segments share.
        orders = [segment.input_order.untyped_storage() for segment in self.segments if segment.input_order is not None]
        order_bytes = sum({order.data_ptr(): order.nbytes() for order in orders}.values())
        return order_bytes + sum(segment.matrix_bytes for segment in self.segments)

    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        if len(self.segments) == 1:
            return self.segments[0].multiply(x, wide)
        matrices = [segment.matrix for segment in self.segments if isinstance(segment.matrix, InPlaceMatrix)]
        if len(matrices) < len(self.segments):
            return torch.cat([segment.multiply(x, wide) for segment in self.segments], dim=1)
        result = x.new_empty(x.shape[0], self.rows, dtype=torch.float32 if wide else x.dtype)
        parts = result.split_with_sizes([matrix.layout.rows for matrix in matrices], dim=1)
        for segment, matrix, part in zip(self.segments, matrices, parts, strict=True):
            matrix.multiply_into(part, segment.arranged(x))
        return result

    def add_product(self, result: Tensor, x: Tensor) -> None:
        """Add x @ W.T to `result`. The weight must be a single dense segment."""
        [segment] = self.segments
        assert isinstance(segment.matrix, AddingMatrix)
        if segment.blocks and len(x):
            segment.matrix.add_product(result, x, segment.blocks)

    def read_rows(self, rows: Tensor) -> Tensor:
        """Look up rows of an embedding, which must be a single segment with whole rows and no input order."""
        [segment] = self.segments
        values = segment.matrix.read_rows(rows)
        return values[:, : values.shape[1] - segment.zero_columns[1]]
