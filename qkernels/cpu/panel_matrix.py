"""A weight in the order that the C matmul reads, which c/panels.h describes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..arena import Memory
from ..codecs import GRID_KINDS
from ..codecs.blocks import BlockCodec, NestedCodec
from ..codecs.grid import GridCodec
from ..groups import WHOLE_ROW, Groups
from ..matrix import AddingMatrix, Block
from ..weights import DenseWeight, Rows, Weight, WeightLayout
from .graph import KernelLauncher
from .library import FLOAT_TYPES, Argument, Codes

# These are in the order of c/blocks.h.
_SCHEMES = (
    *GRID_KINDS.values(),
    *("sym4", "sym5", "sym8", "affine4", "affine5", "nonlinear4"),
    *("sym3_nested", "sym6_nested", "affine2_nested", "affine4_nested", "affine5_nested", "nonlinear4_nested"),
    *("mxfp4", "nvfp4"),
)
# The C type of each kind's codes.
_CODE_TYPES = {
    **{kind: kind for kind in ("fp8", "nf4", "int4", "int8")},
    "fp4": "nf4",
    **dict.fromkeys(("int2", "int3", "int5", "int6", "int7", *_SCHEMES), "packed"),
}
# The kinds that the C matmul reads. Any other is decoded in bands by its codec.
KERNEL_KINDS = ("dense", *_CODE_TYPES)
# In the order of `Matrix` in c/panels.h, after the codes.
_TENSOR_NAMES = ("scales", "zeros", "offsets", "subscales", "suboffsets")
# As in c/packed.h.
_RUN_COLUMNS = 32
# This is the widest instruction set's lane count. Loads from a short panel overrun it, so a full one must follow.
_FEWEST_ROWS = 16
# As in c/products.h.
_X_PADDING = 32


def fits_in_panels(layout: WeightLayout) -> bool:
    codec, groups, run = layout.codec, layout.groups, _RUN_COLUMNS if _CODE_TYPES.get(layout.kind) == "packed" else 8
    if layout.rows < _FEWEST_ROWS or not layout.columns or layout.columns % run:
        return False
    if layout.kind not in _SCHEMES:
        return layout.dtype in FLOAT_TYPES
    if layout.dtype != codec.scale_dtype or not isinstance(groups, Groups):
        return False
    if isinstance(codec, NestedCodec):
        return groups.size.bit_count() == 1 and groups.size % run == groups.offset % run == 0
    return groups == codec.usual_groups


class PanelMatrix(AddingMatrix):
    def __init__(self, layout: WeightLayout, memory: Memory, launcher: KernelLauncher) -> None:
        self.layout, self._launcher = layout, launcher
        # These tensors have the row-major weight's sizes, but hold its data in panel order.
        self._storage = layout.empty(memory)
        for tensor in self.tensors:
            launcher.library.functions.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        groups = layout.groups
        size, offset = (groups.size, groups.offset) if isinstance(groups, Groups) else (1, 0)
        table = None if isinstance(self._storage, DenseWeight) else self._storage.column_groups
        shape = (
            layout.rows,
            layout.columns,
            size,
            offset,
            groups.count(layout.columns),
            math.gcd(size, offset, WHOLE_ROW),
        )
        codec = layout.codec
        bits = codec.bits if codec.is_quantized else 8 * layout.dtype.itemsize
        scheme = _SCHEMES.index(layout.kind) if layout.kind in _SCHEMES else -1
        subscales = self._storage.named_tensors.get("subscales")
        coding = (bits, scheme, int(layout.kind == "fp4"), 0 if subscales is None else subscales.shape[1])
        zero = float(codec.zero) if isinstance(codec, GridCodec | BlockCodec) else 0.0
        unit = codec.unit if isinstance(codec, GridCodec) else 1.0
        # The fields of `Matrix` in c/panels.h.
        self.fields: tuple[Argument, ...] = (*_arrays(self._storage, layout), table, *shape, *coding, zero, unit)

    @property
    def tensors(self) -> list[Tensor]:
        return self._storage.tensors

    def write_rows(self, rows: Rows, band: Weight) -> None:
        places = torch.arange(*rows.indices(self.layout.rows)) if isinstance(rows, slice) else rows.long().contiguous()
        assert band.shape == (len(places), self.layout.columns)
        self._launcher("write_rows", *self.fields, places, len(places), *_arrays(band, self.layout))
        if not isinstance(band, DenseWeight) and band.column_groups is not None:
            self.tensors[-1].copy_(band.column_groups)

    def read_rows(self, rows: Tensor) -> Tensor:
        result = self._launcher.empty((len(rows), self.layout.columns), torch.float32)
        self._launcher("read_rows", *self.fields, rows.int().contiguous(), len(rows), result)
        return result

    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        tokens, columns = x.shape
        assert columns == self.layout.columns
        result = self._launcher.empty((tokens, self.layout.rows), torch.float32 if wide else x.dtype)
        room = self._launcher.empty((tokens, columns + _X_PADDING), torch.float32)
        self._launcher("multiply", *self.fields, result, x.contiguous(), tokens, room)
        return result

    def add_product(self, result: Tensor, x: Tensor, blocks: Sequence[Block]) -> None:
        room = self._launcher.empty((len(x), self.layout.columns + _X_PADDING), torch.float32)
        for rows, columns in blocks:
            block = rows.start, rows.stop, columns.start, columns.stop
            self._launcher("add_product", *self.fields, result, x.contiguous(), len(x), room, *block)


def _arrays(weight: Weight, layout: WeightLayout) -> list[Argument]:
    """Return the codes and the other tensors, copied only if they are not contiguous or not of the layout's types."""
    specs = layout.codec.tensors
    own = {name: each.to(specs[name].dtype or layout.dtype).contiguous() for name, each in weight.named_tensors.items()}
    codes = own["weight"] if isinstance(weight, DenseWeight) else Codes(own["codes"], _CODE_TYPES[weight.kind])
    return [codes, *map(own.get, _TENSOR_NAMES)]
