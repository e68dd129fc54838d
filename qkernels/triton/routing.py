"""How one launch serves all the experts: each program finds its expert and its tokens for itself.

routes: (choices, counts, table, number of experts, choices that share a row of x, chosen, whether any expert is left
        out). The tensors are those of `Routes`, except the table. That is int64, with a row for each expert: whether
        this launch serves it, and how many elements each of its tensors lies from those that the kernel is given
"""

import triton
import triton.language as tl

# The columns of the table. The kernels' `weight` begins with the codes, and has up to six tensors.
IS_SERVED, INPUT_ORDER, CODES = map(tl.constexpr, range(3))
TABLE_WIDTH = tl.constexpr(CODES.value + 6)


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
        counts = tl.load(routes[1] + experts, experts < routes[3], other=0)
        if routes[6]:
            counts *= tl.load(routes[2] + experts * TABLE_WIDTH + IS_SERVED, experts < routes[3], other=0).to(tl.int32)
        blocks = tl.cdiv(counts, TOKENS)
        own_block = block - (tl.cumsum(blocks, 0) - blocks)
        is_own = (own_block >= 0) & (own_block < blocks)
        expert = tl.max(tl.where(is_own, experts, -1))
        places = tl.sum(tl.where(is_own, own_block * TOKENS, 0)) + tl.arange(0, TOKENS)
        real = places < tl.sum(tl.where(is_own, counts, 0))
        outputs = tl.load(routes[0] + places * routes[3] + expert, real, other=-1).to(tl.int64)
        inputs = outputs // routes[4]
    return expert, inputs, outputs, real


@triton.jit
def is_served(choice: tl.tensor, routes: tl.tuple) -> tl.tensor:
    """Whether this launch writes this row of the result."""
    served = tl.full((), 1, tl.int64)
    if routes is not None:  # noqa: SIM102 - the second condition needs the first at compile time
        if routes[6]:
            served = tl.load(routes[2] + tl.load(routes[5] + choice) * TABLE_WIDTH + IS_SERVED)
    return served != 0


@triton.jit
def own_tensor(
    first_ptr: tl.tensor, routes: tl.tuple, expert: tl.tensor, WHICH: tl.constexpr, ALIGNMENT: tl.constexpr = 8
) -> tl.tensor:
    """Return the expert's tensor. Every expert's codes must be aligned to ALIGNMENT elements."""
    offset = tl.load(routes[2] + expert * TABLE_WIDTH + WHICH)
    # Without this promise, the codes would be loaded one at a time.
    return first_ptr + (tl.multiple_of(offset, ALIGNMENT) if WHICH == CODES else offset)


@triton.jit
def own_weight(weight: tl.tuple, routes: tl.tuple, expert: tl.tensor, ALIGNMENT: tl.constexpr = 8) -> tl.tuple:
    if routes is not None:
        weight = [own_tensor(weight[i], routes, expert, CODES + i, ALIGNMENT) for i in tl.tuple(range(len(weight)))]
    return weight
