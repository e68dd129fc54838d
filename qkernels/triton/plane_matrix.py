"""FP8, NF4, FP4, and integers of 4 and 8 bits, in the order that the kernels of matmul.py read.

Codes are held as int16 [columns / 64, rows, RUN], so that a block of rows is one contiguous read. Field p of int16 j
is the tile's column p * RUN + j. Weights are thus never shuffled: each plane meets its own slice of x.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..arena import Memory, device_of, empty_in
from ..codecs import CODE_BITS, QuantizedKind
from ..groups import WHOLE_ROW, Groups
from ..packing import unpack_nibbles
from ..weights import COLUMN_TILE, QuantizedWeight, Rows, Weight, WeightLayout
from .grid_matrix import GridMatrix
from .launch import Target
from .matmul import Format, decode_rows, matmul, matvec
from .planes import LEVELS, OWN_KINDS, coding_for
from .tile_cache import Tuned, tuned_key
from .tiled_matrix import Form, TiledMatrix
from .tiles import Tile, matmul_tile
from .warp_matmul import warp_matmul

_KERNELS = {"matmul": matmul, "matvec": matvec, "warp_matmul": warp_matmul, "decode_rows": decode_rows}


@dataclass(frozen=True, slots=True, eq=False)
class _PlaneForm(Form):
    kind: QuantizedKind
    group: int | None
    shared: int
    tuned: frozenset[tuple[str, Tile]]

    @property
    def run(self) -> int:
        return COLUMN_TILE * CODE_BITS[self.kind] // 16

    def kernel(self, name: str) -> object:
        return _KERNELS[name]

    def format(self, dtype: torch.dtype, target: Target, tile: Tile) -> Format:
        return Format(coding_for(self.kind, dtype, target), self.run, self.group, self.shared)

    def tile(self, target: Target, dtype: torch.dtype, most_tokens: int) -> Tile:
        scale_per_column = self.shared < self.run
        tuned = None if scale_per_column else dict(self.tuned).get(tuned_key(self.kind, dtype, most_tokens))
        return tuned or matmul_tile(target, dtype, self.rows, CODE_BITS[self.kind], most_tokens, scale_per_column)

    def step(self, tile: Tile) -> int:
        is_wide = self.shared >= 2 * COLUMN_TILE and not self.columns % (2 * COLUMN_TILE) and tile.width <= 32
        # In `warp_matmul`, a thread's codes for a step must fit one load.
        is_wide &= tile.kernel != "warp_matmul" or CODE_BITS[self.kind] == 4
        return 2 * COLUMN_TILE if is_wide and tile.kernel != "decode_rows" else COLUMN_TILE


_shared_form = functools.cache(_PlaneForm)


class PlaneMatrix(TiledMatrix):
    """codes: [columns / 64, rows, 32 or 16] int16. scales, zeros: [groups, rows]."""

    def __new__(cls, layout: WeightLayout, memory: Memory, tuned: Tuned) -> TiledMatrix:  # type: ignore[misc]
        return super().__new__(cls) if layout.kind in OWN_KINDS else GridMatrix(layout, memory)

    def __init__(self, layout: WeightLayout, memory: Memory, tuned: Tuned) -> None:
        if layout.kind not in OWN_KINDS or layout.columns % COLUMN_TILE:
            raise ValueError(f"Tiling needs a kind with a kernel and a multiple of {COLUMN_TILE} columns: {layout}")
        groups, rows, columns = layout.groups, layout.rows, layout.columns
        group, offset = (groups.size, groups.offset) if isinstance(groups, Groups) else (None, 0)
        shared = WHOLE_ROW if group == WHOLE_ROW else math.gcd(group or 1, offset, 128)
        form = _shared_form(rows, columns, layout.kind, group, shared, frozenset(tuned.items()))

        self._codes = empty_in(memory, (columns // COLUMN_TILE, rows, form.run), torch.int16)
        self._scales = empty_in(memory, (groups.count(columns), rows), layout.dtype)
        self._zeros = empty_in(memory, self._scales.shape, torch.uint8) if layout.has_zeros else None
        self._column_groups = None if group else empty_in(memory, (columns,), torch.int32).zero_()
        levels = _levels(layout.kind, device_of(memory)) if layout.kind in LEVELS else None
        super().__init__(layout, form, (self._codes, self._scales, self._zeros, self._column_groups, levels), offset)

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self._codes, self._scales, self._zeros, self._column_groups) if each is not None]

    def write_rows(self, rows: Rows, band: Weight) -> None:
        assert isinstance(band, QuantizedWeight)
        self._codes[:, rows] = self._tiled(band.codes.to(self._codes.device)).transpose(0, 1)
        for own, new in ((self._scales, band.scales), (self._zeros, band.zeros)):
            if own is not None and new is not None:
                own[:, rows] = new.T.to(own)
        if self._column_groups is not None and band.column_groups is not None:
            self._column_groups.copy_(band.column_groups)

    def _tiled(self, codes: Tensor) -> Tensor:
        """Rearrange row-major codes to [rows, tiles, RUN]."""
        tiles, _, run = self._codes.shape
        shape = (len(codes), tiles, COLUMN_TILE // run, run)
        if CODE_BITS[self.layout.kind] == 4:
            planes = unpack_nibbles(codes).view(shape)
            fields = planes[:, :, 0::2] | (planes[:, :, 1::2] << 4)
        else:
            fields = codes.reshape(shape)
        return fields.transpose(2, 3).flatten().view(torch.int16).view(*shape[:2], run)


@functools.cache
def _levels(kind: QuantizedKind, device: torch.device) -> Tensor:
    return torch.tensor(LEVELS[kind], device=device)
