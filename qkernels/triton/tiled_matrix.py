"""A quantized weight in the order that the matmul kernels read.

Codes are held as int32 [columns / 64, rows, WORDS], so that a block of rows is one contiguous read. A *plane* is the
two weights that one mask takes from each of a row's words; the codes are ordered so that a plane is a run of
2 * WORDS neighbouring columns. Weights are thus never shuffled: each plane meets its own slice of x.
"""

import math

import torch
import triton
from torch import Tensor

from ..groups import WHOLE_ROW, Groups
from ..nf4 import NF4_LEVELS
from ..packing import pack_nibbles, unpack_nibbles
from ..weights import CODE_BITS, COLUMN_TILE, QuantizedWeight, Rows, Weight, WeightLayout
from .launch import launch, target_of
from .matmul import matmul, matvec
from .nf4 import level_words
from .tiles import matmul_tile, matvec_tile


class TiledMatrix:
    """words: [columns / 64, rows, 16 or 8] int32. scales, zeros: [groups, rows]."""

    def __init__(self, layout: WeightLayout, device: torch.device) -> None:
        if layout.kind == "dense" or layout.columns % COLUMN_TILE:
            raise ValueError(f"only a quantized matrix with a multiple of {COLUMN_TILE} columns is tiled: {layout}")
        self._kind, self._groups = layout.kind, layout.groups
        words = (layout.columns // COLUMN_TILE, layout.rows, COLUMN_TILE * CODE_BITS[layout.kind] // 32)
        self._words = torch.empty(words, dtype=torch.int32, device=device)
        self._scales = torch.empty(layout.groups.count(layout.columns), layout.rows, dtype=layout.dtype, device=device)
        self._zeros = torch.empty_like(self._scales, dtype=torch.uint8) if layout.has_zeros else None
        self._column_groups = None if isinstance(layout.groups, Groups) else self._words.new_zeros(layout.columns)
        self._levels = torch.tensor(NF4_LEVELS, device=device) if layout.kind == "nf4" else None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self._words, self._scales, self._zeros, self._column_groups) if each is not None]

    def write_rows(self, rows: Rows, band: Weight) -> None:
        assert isinstance(band, QuantizedWeight)
        self._words[:, rows] = self._to_words(band.codes.to(self._words.device)).transpose(0, 1)
        for own, new in ((self._scales, band.scales), (self._zeros, band.zeros)):
            if own is not None and new is not None:
                own[:, rows] = new.T.to(own)
        if self._column_groups is not None and band.column_groups is not None:
            self._column_groups.copy_(band.column_groups)

    def read_rows(self, rows: Tensor) -> Tensor:
        codes = self._to_codes(self._words[:, rows].transpose(0, 1).contiguous())
        scales, zeros = self._scales[:, rows].T, None if self._zeros is None else self._zeros[:, rows].T
        columns = len(self._words) * COLUMN_TILE
        return QuantizedWeight(self._kind, columns, self._groups, codes, scales, zeros, self._column_groups).decode()

    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        tiles, rows, words = self._words.shape
        tokens, dtype = len(x), torch.float32 if wide else x.dtype
        if 0 in (tiles, rows, tokens):
            return x.new_zeros(tokens, rows, dtype=dtype)
        result = x.new_empty(tokens, rows, dtype=dtype)
        target = target_of(x.device)
        size, offset = (self._groups.size, self._groups.offset) if isinstance(self._groups, Groups) else (1, 0)
        weight = (self._words, self._scales, self._zeros, self._column_groups, self._levels)
        arguments = (result, x.contiguous(), *weight, rows, tiles, offset)
        shared = WHOLE_ROW if size == WHOLE_ROW and self._zeros is None else math.gcd(size, offset, COLUMN_TILE)
        decoding = {
            "KIND": self._kind,
            "WORDS": words,
            "GROUP": size,
            "SHARED": shared,
            "LEVELS": level_words(x.dtype) if self._kind == "nf4" and target.ptx and x.itemsize == 2 else None,
        }
        scale_per_column = shared < 2 * words
        # Gathering scales takes the one-token kernel three times the instructions that it takes the other.
        if tokens == 1 and not (scale_per_column and target.tensor_cores and x.itemsize == 2):
            tile = matvec_tile(target, rows)
            grid = (triton.cdiv(rows, tile.rows),)
            launch(matvec, grid, *arguments, **decoding, ROWS=tile.rows, TILES=tile.width, **tile.options(target))
        else:
            tile = matmul_tile(target, x.dtype, rows, tokens, scale_per_column)
            grid = (triton.cdiv(rows, tile.rows) * triton.cdiv(tokens, tile.width),)
            launch(
                matmul, grid, *arguments, tokens, **decoding, ROWS=tile.rows, TOKENS=tile.width, **tile.options(target)
            )
        return result

    def _to_words(self, codes: Tensor) -> Tensor:
        """Row-major codes to [rows, tiles, WORDS]."""
        rows, (tiles, _, words) = len(codes), self._words.shape
        if self._kind == "nf4":  # a plane is one byte of a word
            fields = codes.reshape(rows, tiles, 4, words).transpose(2, 3)
        elif self._kind == "int4":  # a plane is one nibble of each half of a word
            nibbles = unpack_nibbles(codes).view(rows, tiles, 4, words, 2).permute(0, 1, 3, 4, 2)
            fields = nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)
        else:  # a plane is one byte of each half
            fields = codes.reshape(rows, tiles, 2, words, 2).permute(0, 1, 3, 4, 2)
        return fields.flatten().view(torch.int32).view(rows, tiles, words)

    def _to_codes(self, words: Tensor) -> Tensor:
        fields = words.view(torch.uint8).view(*words.shape, 2, 2)  # rows, tiles, word, half, byte
        if self._kind == "nf4":
            return fields.flatten(3).transpose(2, 3).flatten(1)
        if self._kind == "int4":
            nibbles = torch.stack([fields & 0xF, fields >> 4], dim=-1).flatten(4)
            return pack_nibbles(nibbles.permute(0, 1, 4, 2, 3).flatten(1))
        return fields.permute(0, 1, 4, 2, 3).flatten(1)
