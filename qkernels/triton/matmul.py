"""Dequant-matmul for FP8 and NF4: one kernel for a single token and one for many, sharing a tile decoder.

Codes are held as int32 [columns / 64, rows, WORDS], so that a block of rows is one contiguous read. A *plane* is the
two weights that one mask takes from each of a row's words; `TiledMatrix` orders the codes so that a plane is a run of
2 * WORDS neighbouring columns. Weights are thus never shuffled: each plane meets its own slice of x.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..weights import COLUMN_TILE, NF4_LEVELS, Fp8Weight, Nf4Weight, Weight, WeightLayout
from .fp8 import E4M3_FACTOR, decode_e4m3_pairs
from .launch import launch, target_of
from .nf4 import decode_nf4_pairs, level_words
from .tiles import matmul_tile, matvec_tile

_TILE = tl.constexpr(COLUMN_TILE)


class TiledMatrix:
    """An FP8 or NF4 weight in the order that the kernels read.

    words:  [columns / 64, rows, 16 or 8] int32
    scales: [groups, rows]; FP8 has one group
    """

    def __init__(self, layout: WeightLayout, device: torch.device) -> None:
        if layout.columns % COLUMN_TILE:
            raise ValueError(f"a quantized matrix needs a multiple of {COLUMN_TILE} columns, not {layout.columns}")
        self._layout = layout
        words, groups = (16, 1) if layout.kind == "fp8" else (8, layout.columns // layout.group_size)
        self._words = torch.empty(layout.columns // COLUMN_TILE, layout.rows, words, dtype=torch.int32, device=device)
        self._scales = torch.empty(groups, layout.rows, dtype=layout.dtype, device=device)
        self._levels = torch.tensor(NF4_LEVELS, device=device) if layout.kind == "nf4" else None

    @property
    def nbytes(self) -> int:
        return self._words.nbytes + self._scales.nbytes

    def write_rows(self, first_row: int, band: Weight) -> None:
        assert isinstance(band, Fp8Weight | Nf4Weight)
        rows = slice(first_row, first_row + band.shape[0])
        in_column_order = self._in_column_order(self._words[:, rows])
        in_column_order.copy_(band.codes.reshape(in_column_order.shape))
        self._scales[:, rows] = band.scales.reshape(band.shape[0], len(self._scales)).T

    def read_rows(self, rows: Tensor) -> Tensor:
        codes = self._in_column_order(self._words[:, rows].contiguous()).flatten(1)
        scales = self._scales[:, rows]
        if self._layout.kind == "fp8":
            return Fp8Weight(codes, scales[0]).decode()
        return Nf4Weight(codes, scales.T, self._layout.group_size).decode()

    def multiply(self, x: Tensor) -> Tensor:
        tiles, rows, words = self._words.shape
        tokens = len(x)
        if 0 in (tiles, rows, tokens):
            return x.new_zeros(tokens, rows)
        result = x.new_empty(tokens, rows)
        target = target_of(x.device)
        arguments = (result, x.contiguous(), self._words, self._scales, self._levels, rows, tiles)
        decoding = {
            "KIND": self._layout.kind,
            "WORDS": words,
            "GROUP": self._layout.group_size,
            "LEVELS": level_words(x.dtype) if self._layout.kind == "nf4" and target.ptx and x.itemsize == 2 else None,
        }
        if tokens == 1:
            tile = matvec_tile(target)
            grid = (triton.cdiv(rows, tile.rows),)
            launch(_matvec, grid, *arguments, **decoding, ROWS=tile.rows, TILES=tile.width, **tile.options(target))
        else:
            tile = matmul_tile(target, x.dtype, tokens)
            grid = (triton.cdiv(rows, tile.rows) * triton.cdiv(tokens, tile.width),)
            launch(
                _matmul, grid, *arguments, tokens, **decoding, ROWS=tile.rows, TOKENS=tile.width, **tile.options(target)
            )
        return result

    def _in_column_order(self, words: Tensor) -> Tensor:
        """View the bytes of [tiles, rows, WORDS] so that, flattened, they are the row-major codes."""
        code_bytes = torch.unflatten(words.view(torch.uint8), 2, (-1, 4)).transpose(0, 1)
        if self._layout.kind == "nf4":
            return code_bytes.transpose(2, 3)  # rows, tiles, plane, word
        return torch.unflatten(code_bytes, 3, (2, 2)).permute(0, 1, 4, 2, 3)  # rows, tiles, plane, word, half


@triton.jit
def _decode_plane(
    words: tl.tensor,
    levels_ptr: tl.tensor,
    PLANE: tl.constexpr,
    KIND: tl.constexpr,
    LEVELS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the unscaled weights of the plane's even and odd columns, each shaped like `words`."""
    if KIND == "fp8":
        even, odd = _split_pairs(decode_e4m3_pairs(words, PLANE), tl.float16)
    elif LEVELS is not None:
        even, odd = _split_pairs(decode_nf4_pairs(words, PLANE, LEVELS), DTYPE)
    else:
        even = tl.load(levels_ptr + ((words >> (8 * PLANE + 4)) & 0xF))
        odd = tl.load(levels_ptr + ((words >> (8 * PLANE)) & 0xF))
    return even, odd


@triton.jit
def _split_pairs(pairs: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return pairs.to(tl.int16).to(DTYPE, bitcast=True), (pairs >> 16).to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def _load_pairs(x_ptr: tl.tensor, pairs: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return x[2 * pairs] and x[2 * pairs + 1] as float32. 16-bit pairs are read as int32, like the weights."""
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    if DTYPE.is_fp32():
        even, odd = tl.load(x_ptr + 2 * pairs, mask, other=0.0), tl.load(x_ptr + 2 * pairs + 1, mask, other=0.0)
    else:
        even, odd = _split_pairs(tl.load(x_ptr.to(tl.pointer_type(tl.int32)) + pairs, mask, other=0), DTYPE)
    return even.to(tl.float32), odd.to(tl.float32)


@triton.jit
def _matvec(
    result_ptr: tl.tensor,
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    row_count: tl.tensor,
    tile_count: tl.tensor,
    KIND: tl.constexpr,
    WORDS: tl.constexpr,
    GROUP: tl.constexpr,
    LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """result[rows] = W @ x[columns], with no `tl.dot`, so that a card without tensor cores pays for one token only.

    A program takes few rows but several column tiles at once, which keeps enough reads in flight on a narrow shard.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    # With the shape of the weights, x is loaded by the threads that need it and never moved between them.
    word = tl.arange(0, WORDS)[None, None, :] + tl.zeros((1, ROWS, 1), tl.int32)
    sums = tl.zeros((TILES, ROWS, 1), tl.float32)
    for first_tile in range(0, tile_count, TILES):
        tiles = (first_tile + tl.arange(0, TILES))[:, None, None]
        inside = (tiles < tile_count) & (rows < row_count)[None, :, None]
        tile_rows = tiles.to(tl.int64) * row_count + rows[None, :, None]
        words = tl.load(words_ptr + tile_rows * WORDS + word, inside, other=0)
        products = tl.zeros((TILES, ROWS, WORDS), tl.float32)
        for plane in tl.static_range(_TILE // (2 * WORDS)):
            pairs = tiles * (_TILE // 2) + plane * WORDS + word
            x_even, x_odd = _load_pairs(x_ptr, pairs, tiles < tile_count)
            even, odd = _decode_plane(words, levels_ptr, plane, KIND, LEVELS, x_ptr.dtype.element_ty)
            if KIND == "nf4" and GROUP < _TILE:
                scales_ptrs = scales_ptr + rows[None, :, None]
                x_even *= tl.load(scales_ptrs + (2 * pairs // GROUP).to(tl.int64) * row_count, inside, other=0.0)
                x_odd *= tl.load(scales_ptrs + ((2 * pairs + 1) // GROUP).to(tl.int64) * row_count, inside, other=0.0)
            products += even.to(tl.float32) * x_even
            products += odd.to(tl.float32) * x_odd
        tile_sums = tl.sum(products, axis=2, keep_dims=True)
        if KIND == "nf4" and GROUP == _TILE:
            tile_sums *= tl.load(scales_ptr + tile_rows, inside, other=0.0).to(tl.float32)
        sums += tile_sums

    result = tl.sum(tl.sum(sums, axis=2), axis=0)
    if KIND == "fp8":
        result *= tl.load(scales_ptr + rows, rows < row_count, other=0.0) * E4M3_FACTOR
    tl.store(result_ptr + rows, result, rows < row_count)


@triton.jit(do_not_specialize=["token_count"])
def _matmul(
    result_ptr: tl.tensor,
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    row_count: tl.tensor,
    tile_count: tl.tensor,
    token_count: tl.tensor,
    KIND: tl.constexpr,
    WORDS: tl.constexpr,
    GROUP: tl.constexpr,
    LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """result[tokens, rows] = x[tokens, columns] @ W.T, computed transposed so that W is the operand in registers."""
    RUN: tl.constexpr = 2 * WORDS
    SCALE_PER_TILE: tl.constexpr = KIND == "nf4" and GROUP == _TILE
    # Neighbouring programs share their rows of W, and find them in the L2 cache.
    token_blocks = tl.cdiv(token_count, TOKENS)
    rows = tl.program_id(0) // token_blocks * ROWS + tl.arange(0, ROWS)
    tokens = (tl.program_id(0) % token_blocks * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    real_rows, real_tokens = (rows < row_count)[:, None], tokens < token_count

    words_ptrs = words_ptr + rows[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
    scales_ptrs = scales_ptr + rows[:, None]
    x_ptrs = x_ptr + tokens * tile_count * _TILE + tl.arange(0, RUN)[:, None]
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for _ in range(tile_count):
        words = tl.load(words_ptrs, real_rows, other=0)
        # One scale for the whole tile is applied to the tile's product, which keeps the weights in registers.
        products = tl.zeros((ROWS, TOKENS), tl.float32) if SCALE_PER_TILE else sums
        for plane in tl.static_range(_TILE // RUN):
            x = tl.load(x_ptrs + plane * RUN, real_tokens, other=0.0)
            even, odd = _decode_plane(words, levels_ptr, plane, KIND, LEVELS, x.dtype)
            weights = tl.interleave(even, odd)
            if KIND == "nf4" and GROUP < _TILE:
                groups = (plane * RUN + tl.arange(0, RUN))[None, :] // GROUP
                weights = weights.to(tl.float32) * tl.load(scales_ptrs + groups * row_count, real_rows, other=0.0)
            products = tl.dot(weights.to(x.dtype), x, products, input_precision="ieee")
        sums = sums + products * tl.load(scales_ptrs, real_rows, other=0.0) if SCALE_PER_TILE else products
        words_ptrs += row_count * WORDS
        x_ptrs += _TILE
        if KIND == "nf4":
            scales_ptrs += row_count * (_TILE // GROUP)

    if KIND == "fp8":
        sums *= tl.load(scales_ptrs, real_rows, other=0.0) * E4M3_FACTOR
    tl.store(result_ptr + tokens * row_count + rows[:, None], sums, real_rows & real_tokens)
