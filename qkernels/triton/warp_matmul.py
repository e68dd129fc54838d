"""Dequant-matmul on the tensor cores of a T4, which `tl.dot` does not use there.

The kernel is written for one thread, as in CUDA. A tensor has exactly one element for each thread, so it is a register,
and a fragment is a tuple of them. A thread takes its role from its own number, and not from where Triton puts an
element. Such tensors must meet only elementwise operations, loads and stores, which give them no other layout.

`mma.m16n8k8` multiplies 16 rows of W by 8 tokens over 8 columns. A warp is eight quads of four threads:

W:    quad q holds rows q and q + 8, and each of its threads two columns of both
x:    quad q holds token q, and each of its threads the same two columns
sums: quad q holds rows q and q + 8, and its thread t tokens 2t and 2t + 1 of both

It does not matter which columns they are. So a thread decodes whichever codes one wide load gives it, and loads the x
that goes with them. Nothing passes through shared memory.
"""

import triton
import triton.language as tl

from ..weights import COLUMN_TILE
from .matmul import factors_of, group_values, own_columns
from .planes import decode_register
from .routing import own_tokens, own_weight

_TILE = tl.constexpr(COLUMN_TILE)
# A program must have one warp for this many of its rows. With 64, the sums of 32 tokens would spill.
WARP_ROWS = tl.constexpr(32)


@triton.jit(do_not_specialize=["token_count"])
def warp_matmul(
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
    """As `matmul`, for float16 x that is aligned to 16 bytes. The columns of a plane must share their scale."""
    tl.static_assert(x_ptr.dtype.element_ty == tl.float16 and FORMAT.shared >= FORMAT.run)
    RUN: tl.constexpr = FORMAT.run
    WORDS: tl.constexpr = STEP // _TILE * RUN // 8  # of a row's codes in a step, for each thread of a quad
    PLANES: tl.constexpr = min(FORMAT.shared, _TILE) // RUN  # that share a scale
    row_count, column_count = size[0], size[1]
    token_blocks = tl.num_programs(0) // tl.cdiv(row_count, ROWS)
    expert, inputs, outputs, real_tokens = own_tokens(tl.program_id(0) % token_blocks, token_count, routes, TOKENS)
    if expert < 0:
        return
    weight = own_weight(weight, routes, expert)
    start, stop = own_columns(column_count, STEP)

    thread = thread_id(ROWS // WARP_ROWS)
    first_row, rows = own_rows(tl.program_id(0) // token_blocks * ROWS, row_count, thread)
    tile, place = thread % 4 * 2 * WORDS // RUN, thread % 4 * 2 * WORDS % RUN
    codes_ptrs = weight[0] + (start // _TILE + tile).to(tl.int64) * row_count * RUN + place
    tokens = own_inputs(inputs, real_tokens, thread, routes)
    x_ptrs = [x_ptr + token * column_count + tile * _TILE + place for token in tokens]
    zero = tl.zeros_like(thread).to(tl.float32)
    # By 16 rows, then by 8 tokens, then the four of a fragment.
    sums = [[(zero, zero, zero, zero) for _ in tokens] for _ in rows[::2]]

    for column in range(start, stop, STEP):
        codes = [load_words(codes_ptrs + row * RUN, WORDS) for row in rows]
        for plane in tl.static_range(0, _TILE // RUN, PLANES):
            groups = [group_values(weight, size, row, column + plane * RUN, FORMAT) for row in rows]
            x = [_load_planes(ptrs + column + plane * RUN, PLANES, RUN, WORDS) for ptrs in x_ptrs]
            sums = [
                _add_planes(sums[i], codes[2 * i : 2 * i + 2], groups[2 * i : 2 * i + 2], x, plane, PLANES, FORMAT)
                for i in tl.tuple(range(WARP_ROWS // 16))
            ]
        codes_ptrs += STEP // _TILE * RUN * row_count

    outputs = tl.where(real_tokens, outputs, -1)
    result_ptr += tl.program_id(1) * token_count * result_stride
    store_sums(result_ptr, result_stride, sums, None, outputs, first_row, row_count, thread, routes)


@triton.jit
def own_rows(block_start: tl.tensor, row_count: tl.tensor, thread: tl.tensor) -> tl.tuple:
    """Return the thread's first row, and all that it reads. Padding repeats a real row, and is never stored."""
    first_row = block_start + thread // 32 * WARP_ROWS + thread % 32 // 4
    return first_row, [tl.minimum(first_row + each, row_count - 1) for each in tl.tuple(range(0, WARP_ROWS, 8))]


@triton.jit
def own_inputs(inputs: tl.tensor, real_tokens: tl.tensor, thread: tl.tensor, routes: tl.tuple) -> tl.tuple:
    """Return the row of x that the thread reads in each 8 tokens. Padding repeats a real one."""
    TOKENS: tl.constexpr = inputs.shape[0]
    inputs = tl.where(real_tokens, inputs, -1)
    return [tl.maximum(_pick(inputs, each, thread % 32 // 4, routes), 0) for each in tl.tuple(range(0, TOKENS, 8))]


@triton.jit
def store_sums(
    result_ptr: tl.tensor,
    result_stride: tl.tensor,
    sums: tl.tuple,
    factors: tl.tuple,
    outputs: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    thread: tl.tensor,
    routes: tl.tuple,
) -> None:
    """Each thread has sums for two of every 8 tokens, and for one of every 8 rows. `outputs` is -1 for padding.

    `factors` is None, or has one for each of the thread's rows.
    """
    for j in tl.static_range(2 * len(sums[0])):
        output = _pick(outputs, j // 2 * 8, thread % 4 * 2 + j % 2, routes)
        result_ptrs = result_ptr + output * result_stride + first_row
        for i in tl.static_range(WARP_ROWS // 8):
            is_real = (output >= 0) & (first_row + 8 * i < row_count)
            own = sums[i // 2][j // 2][i % 2 * 2 + j % 2]
            tl.store(result_ptrs + 8 * i, own if factors is None else own * factors[i], is_real)


@triton.jit
def _add_planes(
    sums: tl.tuple,
    codes: tl.tuple,
    groups: tl.tuple,
    x: tl.tuple,
    FIRST: tl.constexpr,
    PLANES: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """For 16 rows, over the planes from FIRST that share a scale. Codes and groups are those of a thread's two rows."""
    upper = _decode_planes(codes[0], groups[0][1], FIRST, PLANES, FORMAT)
    lower = _decode_planes(codes[1], groups[1][1], FIRST, PLANES, FORMAT)
    factors = factors_of(groups[0][0], FORMAT), factors_of(groups[1][0], FORMAT)
    return add_products(sums, upper, lower, factors, x)


@triton.jit
def add_products(sums: tl.tuple, upper: tl.tuple, lower: tl.tuple, factors: tl.tuple, x: tl.tuple) -> tl.tuple:
    """For 16 rows. `upper` and `lower` are the decoded registers of a thread's two rows, which have these factors."""
    result, zero = [], tl.zeros_like(factors[0])
    for block in tl.static_range(len(x)):
        products = warp_dot(upper, lower, x[block], (zero, zero, zero, zero))
        result += [[sums[block][i] + products[i] * factors[i // 2] for i in (0, 1, 2, 3)]]
    return result


@triton.jit
def _decode_planes(
    codes: tl.tuple, zeros: tl.tensor, FIRST: tl.constexpr, PLANES: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    CODING: tl.constexpr = FORMAT.coding
    words = []
    for plane in tl.static_range(FIRST, FIRST + PLANES):
        words += [decode_register(word, zeros, plane, CODING) for word in codes]
    return words


@triton.jit
def _load_planes(ptrs: tl.tensor, PLANES: tl.constexpr, RUN: tl.constexpr, WORDS: tl.constexpr) -> tl.tuple:
    """Return the values of x that go with each register of `_decode_planes`."""
    words = load_words(ptrs, WORDS)
    for plane in tl.static_range(1, PLANES):
        words += load_words(ptrs + plane * RUN, WORDS)
    return words


@triton.jit
def warp_dot(upper: tl.tuple, lower: tl.tuple, x: tl.tuple, sums: tl.tuple) -> tl.tuple:
    """Add the products of 16 rows and 8 tokens to their fragment of sums."""
    for i in tl.static_range(len(x)):
        # The whole warp must run it together, so it is not offered to the compiler as pure.
        sums = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {$0, $1, $2, $3}, {$4, $5}, {$6}, {$7, $8, $9, $10};",
            "=f,=f,=f,=f,r,r,r,f,f,f,f",
            [upper[i], lower[i], x[i], sums[0], sums[1], sums[2], sums[3]],
            dtype=(tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=False,
            pack=1,
        )
    return sums


@triton.jit
def load_words(ptrs: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    """Load two or four registers at once, for which `tl.load` would need a second axis."""
    return tl.inline_asm_elementwise(
        "ld.global.nc.v2.b32 {$0, $1}, [$2];" if WORDS == 2 else "ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4];",
        "=r,=r,l" if WORDS == 2 else "=r,=r,=r,=r,l",
        [ptrs],
        dtype=(tl.int32, tl.int32, tl.int32, tl.int32)[:WORDS],
        is_pure=False,
        pack=1,
    )


@triton.jit
def thread_id(WARPS: tl.constexpr) -> tl.tensor:
    shape = tl.arange(0, 32 * WARPS)
    return tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r,r", [shape], dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def _pick(tokens: tl.tensor, FIRST: tl.constexpr, places: tl.tensor, routes: tl.tuple) -> tl.tensor:
    """tokens[FIRST + places], for places under 8 and padding of -1. `tl.gather` may change a layout; scalars cannot."""
    tokens, own_places = tokens.to(tl.int32), tl.arange(0, tokens.shape[0])
    if routes is None:
        # They are consecutive, which saves a sum for each.
        result = tl.sum(tl.where(own_places == 0, tokens, 0)) + FIRST + places
        result = tl.where(result <= tl.max(tokens), result, -1)
    else:
        result = tl.zeros_like(places)
        for place in tl.static_range(8):
            result = tl.where(places == place, tl.sum(tl.where(own_places == FIRST + place, tokens, 0)), result)
    return result.to(tl.int64)
