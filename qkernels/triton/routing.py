"""How one launch serves all the experts: each program finds its expert and its tokens for itself.

routes: (order, starts, offsets, number of experts, choices that share a row of x). The first two are those of `Routes`.
        offsets is [experts, 5] int64: how many elements an expert's codes, scales, zeros, table of groups and
        input order each lie from the first expert's
"""

import triton
import triton.language as tl


@triton.jit
def own_tokens(
    block: tl.tensor, token_count: tl.tensor, routes: tl.tuple, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the block's expert, or -1 if it has no work; its rows of x and of the result; and which are real."""
    if routes is None:
        expert = tl.full((), 0, tl.int32)
        inputs = (block * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
        outputs, real = inputs, inputs < token_count
    else:
        experts = tl.arange(0, triton.next_power_of_2(routes[3]))
        starts = tl.load(routes[1] + experts, experts < routes[3], other=0).to(tl.int32)
        stops = tl.load(routes[1] + experts + 1, experts < routes[3], other=0).to(tl.int32)
        blocks = tl.cdiv(stops - starts, TOKENS)
        own_block = block - (tl.cumsum(blocks, 0) - blocks)
        is_own = (own_block >= 0) & (own_block < blocks)
        expert = tl.max(tl.where(is_own, experts, -1))
        places = tl.sum(tl.where(is_own, starts + own_block * TOKENS, 0)) + tl.arange(0, TOKENS)
        real = places < tl.sum(tl.where(is_own, stops, 0))
        outputs = tl.load(routes[0] + places, real, other=0)
        inputs = outputs // routes[4]
    return expert, inputs, outputs, real


@triton.jit
def own_tensor(first_ptr: tl.tensor, routes: tl.tuple, expert: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return first_ptr + tl.load(routes[2] + expert * 5 + WHICH)


@triton.jit
def own_weight(weight: tl.tuple, routes: tl.tuple, expert: tl.tensor) -> tl.tuple:
    if routes is not None:
        codes_ptr = weight[0] + tl.multiple_of(tl.load(routes[2] + expert * 5), 8)
        scales_ptr, zeros_ptr = own_tensor(weight[1], routes, expert, 1), own_tensor(weight[2], routes, expert, 2)
        weight = (codes_ptr, scales_ptr, zeros_ptr, own_tensor(weight[3], routes, expert, 3), weight[4])
    return weight
