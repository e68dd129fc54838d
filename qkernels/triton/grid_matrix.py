"""Grids, blocks and integers of any width, in the order that the kernels of grid_matmul.py read.

grid_planes.py names the parts of the codes, and lane_scales.py those of the scales.
"""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..arena import Memory, empty_in
from ..codecs.codec import Codec
from ..packing import pack_bits, unpack_bits
from ..weights import COLUMN_TILE, QuantizedWeight, Rows, Weight, WeightLayout
from .grid_matmul import LaneFormat, grid_decode_rows, grid_matmul, grid_warp_matmul
from .grid_planes import LANES, PLANES, lane_coding
from .lane_scales import Scaling, scaling_of
from .launch import Target
from .tiled_matrix import Form, TiledMatrix
from .tiles import Tile, lane_tile

_KERNELS = {
    "matmul": grid_matmul,
    "matvec": grid_matmul,
    "warp_matmul": grid_warp_matmul,
    "decode_rows": grid_decode_rows,
}
_STEP: int = PLANES.value * LANES.value
# Repacking takes up to 18 bytes for each weight, so a large band is done in pieces.
_REPACKED_WEIGHTS = 1 << 19


@dataclass(frozen=True, slots=True, eq=False)
class _LaneForm(Form):
    codec: Codec
    scaling: Scaling

    def kernel(self, name: str) -> object:
        return _KERNELS[name]

    def format(self, dtype: torch.dtype, target: Target, tile: Tile) -> LaneFormat:
        # Offload packs tensors with no gaps, and so aligns each only as far as its size allows.
        alignment = math.gcd(self.rows * self.columns * self.codec.bits // 8, 16)
        coding, has_half_step = lane_coding(self.codec, target), self.columns % _STEP > 0
        return LaneFormat(coding, self.scaling, has_half_step, alignment, self._scales_sums(dtype, tile))

    def tile(self, target: Target, dtype: torch.dtype, most_tokens: int) -> Tile:
        scaling, bits = self.scaling, self.codec.bits
        scale_per_column, row_bytes = scaling.run < LANES.value, bits * LANES.value + 4 * scaling.fetched_words
        tile = lane_tile(target, dtype, self.rows, row_bytes, most_tokens, scale_per_column)
        if scaling.has_exponents and dtype == torch.float16:
            # These weights may lie outside float16's range, so they are never rounded to it.
            if scale_per_column:
                return lane_tile(target, torch.float32, self.rows, row_bytes, 1, scale_per_column)
            if tile.kernel == "cublas":
                return self.tile(target, dtype, 128)
        if tile.kernel == "matmul" and tile.width >= 64 and self._scales_sums(dtype, tile) and not target.interpreted:
            # A thread has room for two sets of 32 sums.
            return replace(tile, rows=128, width=64, warps=8)
        return tile

    def step(self, tile: Tile) -> int:
        return _STEP

    def _scales_sums(self, dtype: torch.dtype, tile: Tile) -> bool:
        scaling, has_dot = self.scaling, tile.kernel in ("matmul", "warp_matmul")
        if dtype != torch.float16 or not has_dot or scaling.run < LANES.value or scaling.has_offsets:
            return False
        # A T4's threads scale whichever is fewer: the sums, or the weights.
        return not scaling.fits_float16 or (tile.kernel == "warp_matmul" and tile.width <= scaling.run)


_shared_form = functools.cache(_LaneForm)


class GridMatrix(TiledMatrix):
    """The codes and the packed factors are flat. They hold all the whole steps, and then any half step:

    codes:          [steps, bits, rows, 16 lanes], then [bits, rows, 8 lanes] bytes
    packed factors: [steps, words, rows, 4], then [rows, 2 * words] bytes, in pairs as int16
    other factors:  [groups, rows]
    """

    def __init__(self, layout: WeightLayout, memory: Memory) -> None:
        codec, rows, columns, groups = layout.codec, layout.rows, layout.columns, layout.groups
        if columns % COLUMN_TILE:
            raise ValueError(f"Tiling needs a multiple of {COLUMN_TILE} columns: {layout}")
        scaling = scaling_of(layout)
        self._codes = empty_in(memory, (rows * columns * codec.bits // 8,), torch.uint8)
        self._grouped: dict[str, Tensor] = {}
        self._packed: dict[str, Tensor] = {}
        for name, spec in codec.tensors.items():
            if scaling.scales and name in ("scales", "offsets", "zeros"):
                self._grouped[name] = empty_in(memory, (groups.count(columns), rows), spec.dtype or layout.dtype)
            elif name != "codes":
                self._packed[name] = empty_in(memory, (rows * columns // COLUMN_TILE * scaling.words,), torch.int16)
        self._column_groups = None if scaling.group else empty_in(memory, (columns,), torch.int32).zero_()
        # A codec lists its scales before its offsets or zero points.
        grouped, packed = ([*each.values(), None, None][:2] for each in (self._grouped, self._packed))
        weight, offset = (self._codes, *grouped, self._column_groups, *packed), getattr(groups, "offset", 0)
        super().__init__(layout, _shared_form(rows, columns, codec, scaling), weight, offset)

    @property
    def tensors(self) -> list[Tensor]:
        table = [] if self._column_groups is None else [self._column_groups]
        return [self._codes, *self._grouped.values(), *self._packed.values(), *table]

    def write_rows(self, rows: Rows, band: Weight) -> None:
        assert isinstance(band, QuantizedWeight)
        for name, own in self._grouped.items():
            own[:, rows] = band.named_tensors[name].T.to(own)
        if self._column_groups is not None and band.column_groups is not None:
            self._column_groups.copy_(band.column_groups)
        whole = self.layout.columns // _STEP * _STEP
        for columns, step in ((range(whole), _STEP), (range(whole, self.layout.columns), COLUMN_TILE)):
            if columns and len(band.codes):
                self._write_steps(rows, band.slice_columns(columns), columns, step)

    def _write_steps(self, rows: Rows, band: QuantizedWeight, columns: range, step: int) -> None:
        bits, all_rows, lanes = self.layout.codec.bits, self.layout.rows, step // PLANES.value
        for name, own in self._packed.items():
            new = band.named_tensors[name].to(own.device, self.layout.codec.tensors[name].dtype or self.layout.dtype)
            new = new.contiguous().view(torch.uint8)
            word_bytes = min(new.shape[1] * step // len(columns), 4)
            words = self._share(own, columns).view(-1, all_rows, word_bytes)
            words[:, rows] = new.unflatten(1, (-1, word_bytes)).transpose(0, 1)
        codes = self._share(self._codes, columns).view(-1, bits, all_rows, lanes)
        height = max(_REPACKED_WEIGHTS // len(columns), 1)
        repacked = torch.cat([_by_lanes(each, bits, lanes) for each in band.codes.to(codes.device).split(height)])
        codes[:, :, rows] = repacked.permute(1, 3, 0, 2)

    def _share(self, flat: Tensor, columns: range) -> Tensor:
        """Return the bytes of a flat tensor that belong to these columns."""
        start, stop = (flat.nbytes * column // self.layout.columns for column in (columns.start, columns.stop))
        return flat.view(torch.uint8)[start:stop]


def _by_lanes(codes: Tensor, bits: int, lanes: int) -> Tensor:
    """Repack row-major codes as [rows, steps, lanes, bits] bytes."""
    planes = unpack_bits(codes, bits).reshape(len(codes), -1, PLANES.value, lanes)
    return pack_bits(planes.transpose(2, 3).flatten(1), bits).view(len(codes), -1, lanes, bits)
