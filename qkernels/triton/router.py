"""The kernels around a layer's experts, which send the tokens to them and sum their results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..experts import SMALLEST_TOTAL, Routes, SigmoidRouter
from .elementwise import sigmoid
from .launch import Launch, Target, cached_launch, cdiv, next_power_of_2, prepare, target_of
from .tiles import rows_at_once

_SCORES_AT_ONCE = 4096
# `_route` reads every score once for each expert. With more experts and tokens than this, two launches are quicker.
_FEW = 32
_SMALLEST_TOTAL = tl.constexpr(SMALLEST_TOTAL)


def preferences(scores: Tensor, router: SigmoidRouter) -> Tensor:
    (tokens, experts), result = scores.shape, torch.empty_like(scores, dtype=torch.float32)
    launch = _preferences_launch(target_of(scores.device), tokens, experts, router.groups, router.kept_groups)
    launch(result, scores, router.bias, tokens)
    return result


def route(scores: Tensor, active: int) -> Routes:
    tokens, experts = scores.shape
    chosen = scores.new_empty(tokens, active, dtype=torch.int32)
    choices, counts = chosen.new_empty(tokens, experts), chosen.new_empty(experts)
    if min(tokens, experts) <= _FEW:
        _route_launch(experts, active)(chosen, choices, counts, scores, tokens)
    else:
        choose, collect = _route_launches(target_of(scores.device), tokens, experts, active)
        choose(chosen, scores, tokens)
        collect(choices, counts, chosen, tokens * active)
    return Routes(chosen, choices, counts)


def combine(
    results: Tensor,
    scores: Tensor,
    routes: Routes,
    normalized: bool,
    is_sigmoid: bool,
    scales: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    (tokens, active), width = routes.chosen.shape, results.shape[1]
    total = results.new_empty(tokens, width)
    launch = _combine_launch(target_of(total.device), tokens, width, scores.shape[1], active, normalized, is_sigmoid)
    launch(total, results, scores, routes.chosen, scales, bias, tokens)
    return total


@cached_launch
def _preferences_launch(target: Target, tokens: int, experts: int, groups: int, kept: int) -> Launch:
    rows, sizes = rows_at_once(target, tokens, next_power_of_2(experts)), {"GROUPS": groups, "SIZE": experts // groups}
    return prepare(_preferences, (cdiv(tokens, rows),), **sizes, KEPT=kept, ROWS=rows)


@cached_launch
def _route_launches(target: Target, tokens: int, experts: int, active: int) -> tuple[Launch, Launch]:
    lanes = next_power_of_2(experts)
    rows = rows_at_once(target, tokens, lanes)
    # In one warp, a token's best score is found without shared memory.
    choose = prepare(
        _choose, (cdiv(tokens, rows),), EXPERTS=experts, ACTIVE=active, LANES=lanes, ROWS=rows, num_warps=1
    )
    return choose, prepare(_collect, (experts,), EXPERTS=experts, BLOCK=_SCORES_AT_ONCE, num_warps=8)


@cached_launch
def _route_launch(experts: int, active: int) -> Launch:
    lanes = next_power_of_2(experts)
    # With twice as many, the compiler passes two tokens' flags through local memory.
    tokens = min(max(_SCORES_AT_ONCE // 2 // lanes, 1), 128)
    return prepare(_route, (experts,), EXPERTS=experts, ACTIVE=active, LANES=lanes, TOKENS=tokens, num_warps=8)


@cached_launch
def _combine_launch(
    target: Target, tokens: int, width: int, experts: int, active: int, normalized: bool, is_sigmoid: bool
) -> Launch:
    block = min(next_power_of_2(width), 1024)
    rows = rows_at_once(target, tokens, block)
    return prepare(
        _combine,
        (cdiv(tokens, rows), cdiv(width, block)),
        WIDTH=width,
        EXPERTS=experts,
        ACTIVE=active,
        NORMALIZED=normalized,
        SIGMOID=is_sigmoid,
        LANES=next_power_of_2(experts),
        BLOCK=block,
        ROWS=rows,
    )


@triton.jit(do_not_specialize=["token_count"])
def _preferences(
    result_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    token_count: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[None, :, None]
    members = tl.arange(0, triton.next_power_of_2(SIZE))[None, None, :]
    experts, is_expert = groups * SIZE + members, (groups < GROUPS) & (members < SIZE)
    places, inside = tokens * (GROUPS * SIZE) + experts, is_expert & (tokens < token_count)
    result = sigmoid(tl.load(scores_ptr + places, inside, other=0.0).to(tl.float32))
    result += tl.load(bias_ptr + experts, is_expert, other=float("-inf"))
    if KEPT < GROUPS:
        best, its_place = tl.max(result, axis=2, return_indices=True, keep_dims=True)
        merits = best + tl.max(tl.where(members == its_place, float("-inf"), result), axis=2, keep_dims=True)
        others, other_groups = tl.permute(merits, (0, 2, 1)), tl.permute(groups, (0, 2, 1))
        beats = tl.where(other_groups < groups, others >= merits, others > merits)
        result = tl.where(tl.sum(beats.to(tl.int32), axis=2, keep_dims=True) < KEPT, result, float("-inf"))
    tl.store(result_ptr + places, result, inside)


@triton.jit(do_not_specialize=["token_count"])
def _route(
    chosen_ptr: tl.tensor,
    choices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    token_count: tl.tensor,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One program collects one expert's tokens: those for which fewer than ACTIVE others beat it. Nothing is sorted."""
    expert, others, count = tl.program_id(0), tl.arange(0, LANES)[None, :], 0
    for first in range(0, token_count, TOKENS):
        tokens = first + tl.arange(0, TOKENS)
        row_ptrs = scores_ptr + tl.minimum(tokens, token_count - 1) * EXPERTS
        scores = _comparable(tl.load(row_ptrs[:, None] + others, others < EXPERTS, other=float("-inf")))
        own = _comparable(tl.load(row_ptrs + expert))[:, None]
        beaten_by = tl.sum(tl.where(others < expert, scores >= own, scores > own).to(tl.int32), axis=1)
        is_chosen = (beaten_by < ACTIVE) & (tokens < token_count)
        choices, places = tokens * ACTIVE + beaten_by, count + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        tl.store(chosen_ptr + choices, expert, is_chosen)
        tl.store(choices_ptr + places * EXPERTS + expert, choices, is_chosen)
        count += tl.sum(is_chosen.to(tl.int32))
    tl.store(counts_ptr + expert, count)


@triton.jit(do_not_specialize=["token_count"])
def _choose(
    chosen_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    token_count: tl.tensor,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    experts, real = tl.broadcast_to(tl.arange(0, LANES)[None, :], (ROWS, LANES)), tokens < token_count
    scores = _comparable(
        tl.load(scores_ptr + tokens * EXPERTS + experts, real & (experts < EXPERTS), other=float("-inf"))
    )
    for place in range(ACTIVE):
        is_best = scores == tl.max(scores, axis=1, keep_dims=True)
        first = tl.min(tl.where(is_best, experts, LANES), axis=1, keep_dims=True)
        tl.store(chosen_ptr + tokens * ACTIVE + place, first, real)
        # A chosen expert also gives up its number, since it still ties with any score of minus infinity.
        scores, experts = tl.where(experts == first, float("-inf"), scores), tl.where(experts == first, LANES, experts)


@triton.jit(do_not_specialize=["choice_count"])
def _collect(
    choices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    choice_count: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program lists one expert's choices."""
    expert, count = tl.program_id(0), 0
    for first in range(0, choice_count, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        is_own = tl.load(chosen_ptr + choices, choices < choice_count, other=-1) == expert
        tl.store(choices_ptr + (count + tl.cumsum(is_own.to(tl.int32), 0) - 1) * EXPERTS + expert, choices, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts_ptr + expert, count)


@triton.jit
def _comparable(scores: tl.tensor) -> tl.tensor:
    """NaN counts as the best score. Otherwise a token could get too many experts, and overrun the matmul's grid."""
    scores = scores.to(tl.float32)
    return tl.where(scores != scores, float("inf"), scores)


@triton.jit(do_not_specialize=["token_count"])
def _combine(
    total_ptr: tl.tensor,
    results_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    token_count: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SIGMOID: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    all_tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens = tl.minimum(all_tokens, token_count - 1).to(tl.int64)
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    row_ptrs = scores_ptr + tokens * EXPERTS
    best = tl.load(row_ptrs + tl.load(chosen_ptr + tokens * ACTIVE)).to(tl.float32)

    sums, total_weight = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for place in tl.static_range(ACTIVE):
        choices = tokens * ACTIVE + place
        expert = tl.load(chosen_ptr + choices)
        score = tl.load(row_ptrs + expert).to(tl.float32)
        weight = sigmoid(score) if SIGMOID else tl.exp(score - best)
        total_weight += weight
        if scales_ptr is not None:
            weight *= tl.load(scales_ptr + expert)
        own = tl.load(results_ptr + choices * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
        if bias_ptr is not None:
            own += tl.load(bias_ptr + expert * WIDTH + columns, columns < WIDTH, other=0.0)
        sums += weight * own
    if SIGMOID:
        total_weight = total_weight + _SMALLEST_TOTAL if NORMALIZED else 1.0
    elif not NORMALIZED:
        experts = tl.arange(0, LANES)[None, :]
        scores = tl.load(row_ptrs + experts, experts < EXPERTS, other=float("-inf")).to(tl.float32)
        total_weight = tl.sum(tl.exp(scores - best), axis=1, keep_dims=True)
    tl.store(total_ptr + tokens * WIDTH + columns, sums / total_weight, (all_tokens < token_count) & (columns < WIDTH))
