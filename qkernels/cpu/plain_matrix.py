"""A dense matrix that is too short or too odd for panels, such as a shared expert's gate. c/row_major.h reads it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..matrix import Block
from ..reference import RowMajorMatrix
from ..weights import Rows, Weight
from .panel_matrix import _X_PADDING, PanelMatrix

# With more tokens than this, PyTorch's matmul is quicker.
_FEW_TOKENS = 8


class PlainMatrix(PanelMatrix):
    """It has a dense panel matrix's tensors and fields, but keeps its rows in their order."""

    def write_rows(self, rows: Rows, band: Weight) -> None:
        self._storage.write_rows(rows, band)

    def read_rows(self, rows: Tensor) -> Tensor:
        return self._storage.slice_rows(rows).decode()

    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        tokens, columns = x.shape
        if tokens > _FEW_TOKENS:
            return RowMajorMatrix(self.layout, self._storage).multiply(x, wide)
        assert columns == self.layout.columns
        result = self._launcher.empty((tokens, self.layout.rows), torch.float32 if wide else x.dtype)
        room = self._launcher.empty((tokens, columns + _X_PADDING), torch.float32)
        self._launcher("multiply_row_major", *self.fields, result, x.contiguous(), tokens, room)
        return result

    def add_product(self, result: Tensor, x: Tensor, blocks: Sequence[Block]) -> None:
        result.add_(self.multiply(x))
