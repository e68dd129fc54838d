"""Dequant-matmul: a kernel for single tokens, one for `tl.dot`, and one that only decodes.

Their arguments come in groups:

weight: (codes, scales, zeros, table of groups, the 16 levels), as `PlaneMatrix` holds them. Those that a format lacks
        are never read
size:   (rows, columns, group offset)
routes: None, or what `routing.py` describes

A scale is applied as late as its group allows: to a row's sum, to the sum of one step of the loop, or to each weight.
Axis 1 of a grid splits the columns, and gives each part a result of its own. The tokens of a result lie `result_stride`
apart, so it may be some columns of a wider one.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..groups import WHOLE_ROW
from ..weights import COLUMN_TILE
from .planes import E4M3_FACTOR, Coding, decode_plane
from .routing import is_served, own_tokens, own_weight

_TILE = tl.constexpr(COLUMN_TILE)
_WHOLE_ROW = tl.constexpr(WHOLE_ROW)


@dataclass(frozen=True, slots=True)
class Format:
    coding: Coding
    run: int  # int16 in a row of a tile, and so columns in a plane
    group: int | None  # column c is in group (c + offset) // group; if None, the table says
    shared: int  # every aligned run of this many columns has one scale


@triton.jit
def group_values(
    weight: tl.tuple, size: tl.tuple, rows: tl.tensor, columns: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the scales as stored and the zero points, which are the scales again if there are none."""
    groups = tl.load(weight[3] + columns) if FORMAT.group is None else (columns + size[2]) // FORMAT.group
    scales = tl.load(weight[1] + groups * size[0] + rows)
    return scales, tl.load(weight[2] + groups * size[0] + rows) if FORMAT.coding.has_zeros else scales


@triton.jit
def factors_of(scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return scales.to(tl.float32) * E4M3_FACTOR if FORMAT.coding.kind == "fp8" else scales.to(tl.float32)


@triton.jit
def _scaled(
    codes: tl.tensor,
    weight: tl.tuple,
    size: tl.tuple,
    rows: tl.tensor,
    tile_start: tl.tensor,
    places: tl.tensor,
    PLANE: tl.constexpr,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """One plane of a tile in float32, each weight by its own scale. `places` are those of the codes in their tile."""
    CODING: tl.constexpr = FORMAT.coding
    FIRST: tl.constexpr = PLANE * FORMAT.run
    if FORMAT.shared < FORMAT.run:
        scales, zeros = group_values(weight, size, rows[:, None], tile_start + FIRST + places, FORMAT)
    else:
        # Loaded with two axes, they would send the weights through shared memory.
        scales, zeros = group_values(weight, size, rows, tile_start + FIRST - FIRST % FORMAT.shared, FORMAT)
        scales, zeros = scales[:, None], zeros[:, None]
    return decode_plane(codes, zeros, weight[4], PLANE, CODING, DTYPE).to(tl.float32) * factors_of(scales, FORMAT)


@triton.jit
def own_columns(column_count: tl.tensor, STEP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    steps, part, parts = tl.cdiv(column_count, STEP), tl.program_id(1), tl.num_programs(1)
    return steps * part // parts * STEP, steps * (part + 1) // parts * STEP


@triton.jit(do_not_specialize=["token_count"])
def matmul(
    result_ptr: tl.tensor,
    x_ptr: tl.tensor,
    token_count: tl.tensor,
    result_stride: tl.tensor,
    weight: tl.tuple,
    size: tl.tuple,
    routes: tl.tuple,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """result[part, tokens, rows] = x[tokens, columns] @ W.T, transposed so that W is the operand in registers.

    STEP columns are taken at a time. It divides the width; if it is more than one tile, they share their scale.
    """
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    RUN: tl.constexpr = FORMAT.run
    CODING: tl.constexpr = FORMAT.coding
    PER_ROW: tl.constexpr = FORMAT.shared == _WHOLE_ROW
    # With many tokens, scaling the weights costs less than a second set of sums.
    PER_STEP: tl.constexpr = not PER_ROW and FORMAT.shared >= STEP and TOKENS <= 32
    row_count, column_count = size[0], size[1]
    # Neighbouring programs share their rows of W, and find them in the L2 cache.
    token_blocks = tl.num_programs(0) // tl.cdiv(row_count, ROWS)
    expert, inputs, outputs, real_tokens = own_tokens(tl.program_id(0) % token_blocks, token_count, routes, TOKENS)
    if expert < 0:
        return
    weight = own_weight(weight, routes, expert)
    all_rows = (tl.program_id(0) // token_blocks * ROWS + tl.arange(0, ROWS))[:, None]
    rows = (tl.program_id(0) // token_blocks * ROWS + tl.arange(0, ROWS)) % row_count
    start, stop = own_columns(column_count, STEP)

    lanes = tl.arange(0, STEP // _TILE * RUN)
    tiles, places = lanes // RUN, lanes % RUN
    codes_ptrs = weight[0] + (start // _TILE).to(tl.int64) * row_count * RUN
    codes_offsets = (tiles[None, :] * row_count + rows[:, None]) * RUN + places[None, :]
    x_ptrs = x_ptr + inputs[None, :] * column_count + (start + tiles * _TILE + places)[:, None]
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    if PER_ROW or PER_STEP:
        next_scales, next_zeros = group_values(weight, size, rows, tl.minimum(start, column_count - 1), FORMAT)
    for column in range(start, stop, STEP):
        codes = tl.load(codes_ptrs + codes_offsets)
        if PER_ROW or PER_STEP:
            scales, zeros = next_scales[:, None], next_zeros[:, None]
        if PER_STEP:
            # Triton fetches the dot's operands ahead by itself, but not these.
            following = tl.minimum(column + STEP, column_count - 1)
            next_scales, next_zeros = group_values(weight, size, rows, following, FORMAT)
        products = tl.zeros((ROWS, TOKENS), tl.float32) if PER_STEP else sums
        for plane in tl.static_range(_TILE // RUN):
            x = tl.load(x_ptrs + plane * RUN, real_tokens[None, :], other=0.0)
            if PER_ROW or PER_STEP:
                weights = decode_plane(codes, zeros, weight[4], plane, CODING, DTYPE)
            else:
                weights = _scaled(codes, weight, size, rows, column, places[None, :], plane, FORMAT, DTYPE).to(DTYPE)
            products = tl.dot(weights, x, products, input_precision="ieee")
        sums = sums + products * factors_of(scales, FORMAT) if PER_STEP else products
        codes_ptrs += STEP // _TILE * RUN * row_count
        x_ptrs += STEP

    if PER_ROW:
        sums *= factors_of(next_scales, FORMAT)[:, None]
    outputs += tl.program_id(1) * token_count
    is_real = (all_rows < row_count) & real_tokens[None, :]
    tl.store(result_ptr + outputs[None, :] * result_stride + all_rows, sums, is_real)


@triton.jit(do_not_specialize=["token_count"])
def matvec(
    result_ptr: tl.tensor,
    x_ptr: tl.tensor,
    token_count: tl.tensor,
    result_stride: tl.tensor,
    weight: tl.tuple,
    size: tl.tuple,
    routes: tl.tuple,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """As `matmul`, but a program takes one token and uses no `tl.dot`, so that none is spent on padding."""
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    RUN: tl.constexpr = FORMAT.run
    CODING: tl.constexpr = FORMAT.coding
    PER_ROW: tl.constexpr = FORMAT.shared == _WHOLE_ROW
    PER_STEP: tl.constexpr = not PER_ROW and FORMAT.shared >= STEP
    row_count, column_count = size[0], size[1]
    token_blocks = tl.num_programs(0) // tl.cdiv(row_count, ROWS)
    expert, inputs, outputs, _ = own_tokens(tl.program_id(0) % token_blocks, token_count, routes, 1)
    if expert < 0:
        return
    weight = own_weight(weight, routes, expert)
    all_rows = (tl.program_id(0) // token_blocks * ROWS + tl.arange(0, ROWS))[:, None]
    rows = tl.minimum(all_rows, row_count - 1)
    start, stop = own_columns(column_count, STEP)

    # With the shape of the weights, x and the scales are loaded by the threads that need them and never moved.
    places = tl.arange(0, RUN)[None, :] + tl.zeros((ROWS, 1), tl.int32)
    own_places = places if FORMAT.shared < RUN else places * 0
    codes_ptrs = weight[0] + (start // _TILE).to(tl.int64) * row_count * RUN
    x_ptr += tl.sum(inputs) * column_count
    sums = tl.zeros((ROWS, RUN), tl.float32)
    for column in range(start, stop, STEP):
        if PER_ROW or PER_STEP:
            scales, zeros = group_values(weight, size, rows, column + own_places, FORMAT)
        products = tl.zeros((ROWS, RUN), tl.float32) if PER_STEP else sums
        for tile in tl.static_range(STEP // _TILE):
            codes = tl.load(codes_ptrs + (tile * row_count + rows) * RUN + places)
            for plane in tl.static_range(_TILE // RUN):
                x = tl.load(x_ptr + column + tile * _TILE + plane * RUN + places).to(tl.float32)
                if PER_ROW or PER_STEP:
                    products += decode_plane(codes, zeros, weight[4], plane, CODING, DTYPE).to(tl.float32) * x
                else:
                    scales, zeros = group_values(weight, size, rows, column + plane * RUN + own_places, FORMAT)
                    values = decode_plane(codes, zeros, weight[4], plane, CODING, DTYPE).to(tl.float32)
                    products += values * factors_of(scales, FORMAT) * x
        sums = sums + products * factors_of(scales, FORMAT) if PER_STEP else products
        codes_ptrs += STEP // _TILE * RUN * row_count

    result = tl.sum(sums, axis=1, keep_dims=True)
    if PER_ROW:
        result *= factors_of(tl.load(weight[1] + rows), FORMAT)
    output = tl.sum(outputs) + tl.program_id(1) * token_count
    tl.store(result_ptr + output * result_stride + all_rows, result, all_rows < row_count)


@triton.jit(do_not_specialize=["first_row", "count"])
def decode_rows(
    result_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    weight: tl.tuple,
    size: tl.tuple,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """result[count, columns] = W[rows], or W[first_row:] if there are none. A program takes ROWS rows of one tile."""
    DTYPE: tl.constexpr = result_ptr.dtype.element_ty
    RUN: tl.constexpr = FORMAT.run
    outputs, tile, places = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.arange(0, RUN)[None, :]
    rows = tl.minimum(outputs, count - 1)
    rows = first_row + rows if rows_ptr is None else tl.load(rows_ptr + rows)
    codes = tl.load(weight[0] + (tile.to(tl.int64) * size[0] + rows[:, None]) * RUN + places)
    result_ptrs = result_ptr + outputs.to(tl.int64)[:, None] * size[1] + tile * _TILE + places
    for plane in tl.static_range(_TILE // RUN):
        weights = _scaled(codes, weight, size, rows, tile * _TILE, places, plane, FORMAT, DTYPE)
        tl.store(result_ptrs + plane * RUN, weights, outputs[:, None] < count)


@triton.jit(do_not_specialize=["parts"])
def sum_parts(
    result_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    result_stride: tl.tensor,
    row_count: tl.tensor,
    parts: tl.tensor,
    routes: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """result[tokens, rows] = parts[parts, tokens, rows].sum(0), in a fixed order, which atomic adds would not keep."""
    token, rows = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if not is_served(token, routes):
        return
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, parts, 8):
        own = (first + tl.arange(0, 8))[:, None]
        own_ptrs = parts_ptr + (own * tl.num_programs(0) + token) * row_count + rows
        total += tl.sum(tl.load(own_ptrs, (own < parts) & (rows < row_count), other=0.0), axis=0)
    tl.store(result_ptr + token * result_stride + rows, total, rows < row_count)
