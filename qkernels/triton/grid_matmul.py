"""Dequant-matmul for codes in lanes. The arguments are those of matmul.py, with the `weight` of `LaneMatrix`.

A step multiplies either each weight before the dot, or the float32 sums of its columns after it.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..weights import COLUMN_TILE
from .grid_planes import LANES, PLANES, LaneCoding
from .lane_scales import (
    Scaling,
    exact_weights,
    load_scales,
    row_factors,
    scaled_weights,
    steps_of,
    unscaled_weights,
    weight_registers,
    word_places,
)
from .matmul import own_columns
from .routing import own_tokens, own_weight
from .warp_matmul import WARP_ROWS, add_products, load_words, own_inputs, own_rows, store_sums, thread_id, warp_dot

_TILE = tl.constexpr(COLUMN_TILE)


@dataclass(frozen=True, slots=True)
class LaneFormat:
    coding: LaneCoding
    scaling: Scaling
    has_half_step: bool
    codes_alignment: int  # in bytes, for every expert
    scales_sums: bool  # whether the dot takes unscaled weights


@triton.jit(do_not_specialize=["token_count"])
def grid_matmul(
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
    """As `matmul`, or as `matvec` if TOKENS is 1."""
    row_count, column_count = size[0], size[1]
    token_blocks = tl.num_programs(0) // tl.cdiv(row_count, ROWS)
    expert, inputs, outputs, real_tokens = own_tokens(tl.program_id(0) % token_blocks, token_count, routes, TOKENS)
    if expert < 0:
        return
    weight = own_weight(weight, routes, expert, FORMAT.codes_alignment)
    first = tl.program_id(0) // token_blocks * ROWS
    all_rows = first + tl.arange(0, ROWS)
    block = first, word_places(weight, all_rows % row_count)
    start, stop = own_columns(column_count // STEP * STEP, STEP)

    codes_ptr = _codes_from(weight, size, start, FORMAT)
    # With no dot, each lane has a sum of its own.
    sums = tl.zeros((ROWS, LANES if TOKENS == 1 else TOKENS), tl.float32)
    for column in range(start, stop, STEP):
        sums = _add_step(sums, codes_ptr, weight, size, block, column, x_ptr, inputs, real_tokens, FORMAT, LANES)
        codes_ptr += FORMAT.coding.bits * LANES * row_count
    if FORMAT.has_half_step:
        # It runs once, in the last part. As a loop, it keeps its operands in shared memory, and spills no registers.
        for last in range(stop, tl.where(tl.program_id(1) == tl.num_programs(1) - 1, column_count, stop), STEP):
            sums = _add_step(sums, codes_ptr, weight, size, block, last, x_ptr, inputs, real_tokens, FORMAT, LANES // 2)

    if TOKENS == 1:
        sums = tl.sum(sums, axis=1, keep_dims=True)
    if FORMAT.scales_sums:
        sums *= 1 / FORMAT.coding.float16_gain
    SCALING: tl.constexpr = FORMAT.scaling
    sums *= row_factors(weight, all_rows % row_count, SCALING)[:, None]
    outputs += tl.program_id(1) * token_count
    is_real = (all_rows < row_count)[:, None] & real_tokens[None, :]
    tl.store(result_ptr + outputs[None, :] * result_stride + all_rows[:, None], sums, is_real)


@triton.jit
def _add_step(
    sums: tl.tensor,
    codes_ptr: tl.tensor,
    weight: tl.tuple,
    size: tl.tuple,
    block: tl.tuple,
    column: tl.tensor,
    x_ptr: tl.tensor,
    inputs: tl.tensor,
    real_tokens: tl.tensor,
    FORMAT: tl.constexpr,
    OWN_LANES: tl.constexpr,
) -> tl.tensor:
    """A dot needs 16 lanes. Half a step repeats its own 8, and gives the copies an x of zero.

    `block` is the program's first row, and its `word_places`.
    """
    SCALING: tl.constexpr = FORMAT.scaling
    ROWS: tl.constexpr = sums.shape[0]
    TOKENS: tl.constexpr = inputs.shape[0]
    RUN_PLANES: tl.constexpr = max(min(SCALING.run // OWN_LANES, PLANES), 1)
    first_row = block[0]
    rows, lanes = (first_row + tl.arange(0, ROWS)) % size[0], tl.arange(0, LANES)
    if SCALING.run >= LANES:
        scales = load_scales(weight, size, rows, column, SCALING, PLANES * OWN_LANES, block[1])
    if TOKENS == 1:
        codes = _load_codes(codes_ptr + rows[:, None] * OWN_LANES + lanes[None, :] % OWN_LANES, size, OWN_LANES, FORMAT)
        # With the shape of the weights, x is loaded by the threads that need it and never moved.
        x_ptrs = x_ptr + tl.sum(inputs) * size[1] + column + lanes[None, :] + tl.zeros((ROWS, 1), tl.int32)
        is_real = True if OWN_LANES == LANES else (lanes < OWN_LANES)[None, :]
    else:
        # Loaded with two axes, a thread would hold one whole row, and Triton would then not fetch the codes ahead.
        places = tl.arange(0, ROWS * LANES)
        offsets = (first_row + places // LANES) % size[0] * OWN_LANES + places % OWN_LANES
        codes = [tl.reshape(each, (ROWS, LANES)) for each in _load_codes(codes_ptr + offsets, size, OWN_LANES, FORMAT)]
        x_ptrs = x_ptr + column + inputs[None, :] * size[1] + lanes[:, None]
        is_real = real_tokens[None, :] if OWN_LANES == LANES else real_tokens[None, :] & (lanes < OWN_LANES)[:, None]

    for first in tl.static_range(0, PLANES, RUN_PLANES):
        if SCALING.run < LANES:
            columns = column + first * OWN_LANES + lanes[None, :] % OWN_LANES
            scales = load_scales(weight, size, rows[:, None], columns, SCALING, 1)
        sums = _add_run(sums, codes, scales, x_ptrs, is_real, first, RUN_PLANES, FORMAT, OWN_LANES, TOKENS)
    return sums


@triton.jit
def _add_run(
    sums: tl.tensor,
    codes: tl.tuple,
    scales: tl.tuple,
    x_ptrs: tl.tensor,
    is_real: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    FORMAT: tl.constexpr,
    OWN_LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """Add the products of COUNT planes, which share their scales."""
    DTYPE: tl.constexpr = x_ptrs.dtype.element_ty
    SCALING: tl.constexpr = FORMAT.scaling
    AT: tl.constexpr = FIRST * OWN_LANES if SCALING.run >= LANES else 0
    products = tl.zeros_like(sums) if FORMAT.scales_sums else sums
    for plane in tl.static_range(FIRST, FIRST + COUNT):
        x = tl.load(x_ptrs + plane * OWN_LANES, is_real, other=0.0)
        if TOKENS == 1:
            products += scaled_weights(codes, scales, plane, AT, FORMAT, tl.float32) * x
        elif FORMAT.scales_sums:
            products = tl.dot(unscaled_weights(codes, scales, plane, AT, FORMAT), x, products)
        else:
            weights = scaled_weights(codes, scales, plane, AT, FORMAT, DTYPE)
            products = tl.dot(weights, x, products, input_precision="ieee")
    return sums + products * steps_of(scales, AT, SCALING) if FORMAT.scales_sums else products


@triton.jit(do_not_specialize=["token_count"])
def grid_warp_matmul(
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
    """As `warp_matmul`. Each thread of a quad takes four lanes, so a warp's load is 128 bytes that lie together."""
    tl.static_assert(x_ptr.dtype.element_ty == tl.float16 and FORMAT.scaling.run >= LANES)
    row_count, column_count = size[0], size[1]
    token_blocks = tl.num_programs(0) // tl.cdiv(row_count, ROWS)
    expert, inputs, outputs, real_tokens = own_tokens(tl.program_id(0) % token_blocks, token_count, routes, TOKENS)
    if expert < 0:
        return
    weight = own_weight(weight, routes, expert, FORMAT.codes_alignment)
    start, stop = own_columns(column_count // STEP * STEP, STEP)

    thread = thread_id(ROWS // WARP_ROWS)
    first_row, rows = own_rows(tl.program_id(0) // token_blocks * ROWS, row_count, thread)
    x_ptrs = [x_ptr + token * column_count for token in own_inputs(inputs, real_tokens, thread, routes)]
    lane, zero = thread % 4 * 4, tl.zeros_like(thread).to(tl.float32)
    sums = [[(zero, zero, zero, zero) for _ in x_ptrs] for _ in rows[::2]]

    codes_ptr = _codes_from(weight, size, start, FORMAT)
    for column in range(start, stop, STEP):
        sums = _add_warp_step(sums, codes_ptr, weight, size, rows, column, x_ptrs, lane, FORMAT, LANES)
        codes_ptr += FORMAT.coding.bits * LANES * row_count
    if FORMAT.has_half_step:  # noqa: SIM102 - only this condition is known to the compiler
        if tl.program_id(1) == tl.num_programs(1) - 1:
            sums = _add_warp_step(sums, codes_ptr, weight, size, rows, stop, x_ptrs, lane, FORMAT, LANES // 2)

    outputs = tl.where(real_tokens, outputs, -1)
    result_ptr += tl.program_id(1) * token_count * result_stride
    SCALING: tl.constexpr = FORMAT.scaling
    GAIN: tl.constexpr = FORMAT.coding.float16_gain if FORMAT.scales_sums else 1.0
    factors = [row_factors(weight, row, SCALING) * (1 / GAIN) for row in rows]
    store_sums(result_ptr, result_stride, sums, factors, outputs, first_row, row_count, thread, routes)


@triton.jit
def _add_warp_step(
    sums: tl.tuple,
    codes_ptr: tl.tensor,
    weight: tl.tuple,
    size: tl.tuple,
    rows: tl.tuple,
    column: tl.tensor,
    x_ptrs: tl.tuple,
    lane: tl.tensor,
    FORMAT: tl.constexpr,
    OWN_LANES: tl.constexpr,
) -> tl.tuple:
    """As `_add_step`. `lane` is the first of the thread's four."""
    SCALING: tl.constexpr = FORMAT.scaling
    # The x and the weights of a longer run would take too many registers.
    RUN: tl.constexpr = min(SCALING.run, 32)
    words_ptr = codes_ptr.to(tl.pointer_type(tl.int32)) + lane % OWN_LANES // 4
    ptrs = [words_ptr + (byte * size[0] + rows[0]) * (OWN_LANES // 4) for byte in tl.tuple(range(FORMAT.coding.bits))]
    # With a mask in place of repeated rows, the addresses differ by constants and take no registers.
    codes = [
        [tl.load(each + row * (OWN_LANES // 4), rows[0] + row < size[0], other=0) for each in ptrs]
        for row in tl.tuple(range(0, WARP_ROWS, 8))
    ]
    scales = [load_scales(weight, size, row, column, SCALING, PLANES * OWN_LANES) for row in rows]
    for at in tl.static_range(0, PLANES * OWN_LANES, RUN):
        x = [_load_run(ptrs + column + at, lane, RUN, OWN_LANES) for ptrs in x_ptrs]
        sums = [
            _add_warp_run(sums[i], codes[2 * i : 2 * i + 2], scales[2 * i : 2 * i + 2], x, at, RUN, FORMAT, OWN_LANES)
            for i in tl.tuple(range(WARP_ROWS // 16))
        ]
    return sums


@triton.jit
def _add_warp_run(
    sums: tl.tuple,
    codes: tl.tuple,
    scales: tl.tuple,
    x: tl.tuple,
    AT: tl.constexpr,
    RUN: tl.constexpr,
    FORMAT: tl.constexpr,
    OWN_LANES: tl.constexpr,
) -> tl.tuple:
    """For 16 rows, over RUN columns from AT. The codes and scales are those of a thread's two rows."""
    SCALING: tl.constexpr = FORMAT.scaling
    upper = weight_registers(codes[0], scales[0], AT // OWN_LANES, RUN // OWN_LANES, AT, FORMAT)
    lower = weight_registers(codes[1], scales[1], AT // OWN_LANES, RUN // OWN_LANES, AT, FORMAT)
    if FORMAT.scales_sums:
        sums = add_products(sums, upper, lower, [steps_of(each, AT, SCALING) for each in scales], x)
    else:
        sums = [warp_dot(upper, lower, x[block], sums[block]) for block in tl.tuple(range(len(x)))]
    return sums


@triton.jit
def _load_run(ptrs: tl.tensor, lane: tl.tensor, RUN: tl.constexpr, OWN_LANES: tl.constexpr) -> tl.tuple:
    """Return the values of x that go with each of `weight_registers`."""
    words = []
    for first in tl.static_range(0, RUN, OWN_LANES):
        own = load_words(ptrs + first + lane % OWN_LANES, 2)
        words += [word if OWN_LANES == LANES else tl.where(lane < OWN_LANES, word, 0) for word in own]
    return words


@triton.jit(do_not_specialize=["first_row", "count"])
def grid_decode_rows(
    result_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    weight: tl.tuple,
    size: tl.tuple,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """As `decode_rows`. A program takes ROWS rows of one step."""
    outputs, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * (PLANES * LANES)
    rows = tl.minimum(outputs, count - 1)
    rows = first_row + rows if rows_ptr is None else tl.load(rows_ptr + rows)
    result_ptrs, is_real = result_ptr + outputs.to(tl.int64)[:, None] * size[1] + column, outputs[:, None] < count
    if FORMAT.has_half_step and column + _TILE == size[1]:
        _store_step(result_ptrs, is_real, weight, size, rows, column, FORMAT, LANES // 2)
    else:
        _store_step(result_ptrs, is_real, weight, size, rows, column, FORMAT, LANES)


@triton.jit
def _store_step(
    result_ptrs: tl.tensor,
    is_real: tl.tensor,
    weight: tl.tuple,
    size: tl.tuple,
    rows: tl.tensor,
    column: tl.tensor,
    FORMAT: tl.constexpr,
    OWN_LANES: tl.constexpr,
) -> None:
    SCALING: tl.constexpr = FORMAT.scaling
    rows, lanes = rows[:, None], tl.arange(0, OWN_LANES)[None, :]
    codes = _load_codes(_codes_from(weight, size, column, FORMAT) + rows * OWN_LANES + lanes, size, OWN_LANES, FORMAT)
    factors = row_factors(weight, rows, SCALING)
    if SCALING.run >= LANES:
        scales = load_scales(weight, size, rows, column, SCALING, PLANES * OWN_LANES)
    for plane in tl.static_range(PLANES):
        if SCALING.run < LANES:
            scales = load_scales(weight, size, rows, column + plane * OWN_LANES + lanes, SCALING, 1)
        steps = steps_of(scales, plane * OWN_LANES * (SCALING.run >= LANES), SCALING) * factors
        weights = exact_weights(codes, scales, steps, plane, plane * OWN_LANES * (SCALING.run >= LANES), FORMAT)
        tl.store(result_ptrs + plane * OWN_LANES + lanes, weights, is_real)


@triton.jit
def _codes_from(weight: tl.tuple, size: tl.tuple, column: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Return where the codes of the step at this column begin."""
    return weight[0] + (column // (PLANES * LANES)).to(tl.int64) * size[0] * (FORMAT.coding.bits * LANES)


@triton.jit
def _load_codes(ptrs: tl.tensor, size: tl.tuple, ROW_STRIDE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    """Load every byte of the lanes whose first byte is at `ptrs`."""
    return [tl.load(ptrs + byte * ROW_STRIDE * size[0]) for byte in tl.tuple(range(FORMAT.coding.bits))]
