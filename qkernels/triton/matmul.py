"""Dequant-matmul: one kernel for a single token and one for many, sharing a decoder. `TiledMatrix` launches them.

Every aligned run of SHARED columns has one scale, which is applied as late as that allows: to a row's sum, to a tile's,
to a plane, or to each weight. Column c is in group (c + group_offset) // GROUP, unless there is a table of groups.
"""

import triton
import triton.language as tl

from ..weights import COLUMN_TILE
from .fp8 import E4M3_FACTOR, decode_e4m3_pairs
from .nf4 import decode_nf4_pairs

_TILE = tl.constexpr(COLUMN_TILE)
# The bits of float16 1024, whose last place is 1: with an integer's bits set as well, it is exactly their sum.
_BIAS = tl.constexpr(0x6400)
_BIAS_PAIR = tl.constexpr(0x64006400)


@triton.jit
def _decode_plane(
    words: tl.tensor,
    levels_ptr: tl.tensor,
    PLANE: tl.constexpr,
    KIND: tl.constexpr,
    LEVELS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the unscaled weights of the plane's even and odd columns, each shaped like `words`.

    Integers come with 1024 added, as their zero points do.
    """
    if KIND == "fp8":
        even, odd = _split_pairs(decode_e4m3_pairs(words, PLANE), tl.float16)
    elif KIND == "int4":
        even, odd = _split_pairs((words >> (4 * PLANE)) & 0x000F000F | _BIAS_PAIR, tl.float16)
    elif KIND == "int8":
        even, odd = _split_pairs((words >> (8 * PLANE)) & 0x00FF00FF | _BIAS_PAIR, tl.float16)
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
def _group_of(
    columns: tl.tensor, column_count: tl.tensor, table_ptr: tl.tensor, group_offset: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    if table_ptr is None:
        groups = (columns + group_offset) // GROUP
    else:
        groups = tl.load(table_ptr + columns, columns < column_count, other=0)
    return groups


@triton.jit
def _load_scales(scales_ptr: tl.tensor, entries: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    scales = tl.load(scales_ptr + entries, mask, other=0.0).to(tl.float32)
    if KIND == "fp8":
        scales *= E4M3_FACTOR
    return scales


@triton.jit
def _less_zero_points(weights: tl.tensor, zeros_ptr: tl.tensor, entries: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if zeros_ptr is not None:
        weights -= (tl.load(zeros_ptr + entries, mask, other=0).to(tl.int16) | _BIAS).to(tl.float16, bitcast=True)
    return weights


@triton.jit(do_not_specialize=["group_offset"])
def matvec(
    result_ptr: tl.tensor,
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    row_count: tl.tensor,
    tile_count: tl.tensor,
    group_offset: tl.tensor,
    KIND: tl.constexpr,
    WORDS: tl.constexpr,
    GROUP: tl.constexpr,
    SHARED: tl.constexpr,
    LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """result[rows] = W @ x[columns], with no `tl.dot`, so that a card without tensor cores pays for one token only.

    A program takes few rows but several column tiles at once, which keeps enough reads in flight on a narrow shard.
    """
    RUN: tl.constexpr = 2 * WORDS
    PLANES: tl.constexpr = (SHARED if SHARED >= RUN and SHARED < _TILE else _TILE) // RUN  # that are summed together
    MIDPOINT: tl.constexpr = 8.0 if KIND == "int4" else 128.0
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own_rows, columns = rows[None, :, None], tile_count * _TILE
    # With the shape of the weights, x is loaded by the threads that need it and never moved between them.
    word = tl.arange(0, WORDS)[None, None, :] + tl.zeros((1, ROWS, 1), tl.int32)
    sums = tl.zeros((TILES, ROWS, 1), tl.float32)
    for first_tile in range(0, tile_count, TILES):
        tiles = (first_tile + tl.arange(0, TILES))[:, None, None]
        inside = (tiles < tile_count) & (own_rows < row_count)
        words = tl.load(words_ptr + (tiles.to(tl.int64) * row_count + own_rows) * WORDS + word, inside, other=0)
        for run in tl.static_range(_TILE // (PLANES * RUN)):
            products = tl.zeros((TILES, ROWS, WORDS), tl.float32)
            inputs = tl.zeros((TILES, ROWS, WORDS), tl.float32)
            for plane in tl.static_range(run * PLANES, (run + 1) * PLANES):
                pairs = tiles * (_TILE // 2) + plane * WORDS + word
                x_even, x_odd = _load_pairs(x_ptr, pairs, tiles < tile_count)
                even, odd = _decode_plane(words, levels_ptr, plane, KIND, LEVELS, x_ptr.dtype.element_ty)
                if SHARED < RUN:
                    entries = _group_of(2 * pairs, columns, table_ptr, group_offset, GROUP) * row_count + own_rows
                    even = _less_zero_points(even, zeros_ptr, entries, inside)
                    x_even *= _load_scales(scales_ptr, entries, inside, KIND)
                    entries = _group_of(2 * pairs + 1, columns, table_ptr, group_offset, GROUP) * row_count + own_rows
                    odd = _less_zero_points(odd, zeros_ptr, entries, inside)
                    x_odd *= _load_scales(scales_ptr, entries, inside, KIND)
                elif zeros_ptr is not None:
                    # Subtracting each row's own zero point here would send the weights through shared memory.
                    even, odd = even - (1024 + MIDPOINT), odd - (1024 + MIDPOINT)
                    inputs += x_even + x_odd
                products += even.to(tl.float32) * x_even
                products += odd.to(tl.float32) * x_odd
            run_sums = tl.sum(products, axis=2, keep_dims=True)
            if SHARED >= RUN and SHARED <= _TILE:
                first_column = tiles * _TILE + run * SHARED
                entries = _group_of(first_column, columns, table_ptr, group_offset, GROUP) * row_count + own_rows
                if zeros_ptr is not None:
                    zeros = tl.load(zeros_ptr + entries, inside, other=0).to(tl.float32)
                    run_sums -= (zeros - MIDPOINT) * tl.sum(inputs, axis=2, keep_dims=True)
                run_sums *= _load_scales(scales_ptr, entries, inside, KIND)
            sums += run_sums

    result = tl.sum(tl.sum(sums, axis=2), axis=0)
    if SHARED > _TILE:
        result *= _load_scales(scales_ptr, rows, rows < row_count, KIND)
    tl.store(result_ptr + rows, result, rows < row_count)


@triton.jit(do_not_specialize=["group_offset", "token_count"])
def matmul(
    result_ptr: tl.tensor,
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    row_count: tl.tensor,
    tile_count: tl.tensor,
    group_offset: tl.tensor,
    token_count: tl.tensor,
    KIND: tl.constexpr,
    WORDS: tl.constexpr,
    GROUP: tl.constexpr,
    SHARED: tl.constexpr,
    LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """result[tokens, rows] = x[tokens, columns] @ W.T, computed transposed so that W is the operand in registers."""
    RUN: tl.constexpr = 2 * WORDS
    # Neighbouring programs share their rows of W, and find them in the L2 cache.
    token_blocks = tl.cdiv(token_count, TOKENS)
    rows = (tl.program_id(0) // token_blocks * ROWS + tl.arange(0, ROWS))[:, None]
    tokens = (tl.program_id(0) % token_blocks * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    real_rows, real_tokens, columns = rows < row_count, tokens < token_count, tile_count * _TILE

    words_ptrs = words_ptr + rows * WORDS + tl.arange(0, WORDS)[None, :]
    x_ptrs = x_ptr + tokens * columns + tl.arange(0, RUN)[:, None]
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for tile in range(tile_count):
        words = tl.load(words_ptrs, real_rows, other=0)
        # One scale for the whole tile is applied to the tile's product, which keeps the weights in registers.
        products = tl.zeros((ROWS, TOKENS), tl.float32) if SHARED == _TILE else sums
        for plane in tl.static_range(_TILE // RUN):
            x = tl.load(x_ptrs + plane * RUN, real_tokens, other=0.0)
            even, odd = _decode_plane(words, levels_ptr, plane, KIND, LEVELS, x.dtype)
            if SHARED < RUN:
                run = tile * _TILE + plane * RUN + tl.arange(0, RUN)[None, :]
            else:
                run = tile * _TILE + plane * RUN // SHARED * SHARED
            entries = _group_of(run, columns, table_ptr, group_offset, GROUP) * row_count + rows
            weights = _less_zero_points(tl.interleave(even, odd), zeros_ptr, entries, real_rows)
            if SHARED < _TILE:
                weights = weights.to(tl.float32) * _load_scales(scales_ptr, entries, real_rows, KIND)
            products = tl.dot(weights.to(x.dtype), x, products, input_precision="ieee")
        sums = sums + products * _load_scales(scales_ptr, entries, real_rows, KIND) if SHARED == _TILE else products
        words_ptrs += row_count * WORDS
        x_ptrs += _TILE

    if SHARED > _TILE:
        sums *= _load_scales(scales_ptr, rows, real_rows, KIND)
    tl.store(result_ptr + tokens * row_count + rows, sums, real_rows & real_tokens)
