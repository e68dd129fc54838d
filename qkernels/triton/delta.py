"""The gated delta rule. Short sequences go token by token in float32, and so do all where there are no tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..delta import MOST_SAVING_TOKENS, DeltaRule, RecurrentState, StateBatch
from .delta_chunks import CHUNK_TOKENS, recur_by_chunks, solve_chunks, state_at
from .delta_inputs import CONVOLVED_TOKENS, Sizes, convolve, gated_norm, own_tokens, sizes_of
from .launch import Launch, Target, cached_launch, cdiv, next_power_of_2, prepare, target_of
from .tiles import MANY, Tile, rows_at_once


def delta_rule(projected: Tensor, rates: Tensor, rule: DeltaRule, state: RecurrentState, batch: StateBatch) -> Tensor:
    """The kernels hand these to one another:

    directions: [tokens, 2 * key_heads, key_dim] in the compute type: the queries and then the keys, of length 1
    values:     [tokens, value_heads, value_dim] float32, which the rule replaces by its outputs
    steps:      [tokens, value_heads, 2] float32: the strength of the write, and the logarithm of the decay
    """
    sizes, target, tokens = sizes_of(rule.shape, rule.by_key_head), target_of(projected.device), projected.shape[0]
    result = projected.new_empty(tokens, sizes.value_heads * sizes.value_dim)
    if not result.numel():
        return result
    directions = projected.new_empty(tokens, 2 * sizes.key_heads, sizes.key_dim)
    values, steps = rates.new_empty(tokens, sizes.value_heads, sizes.value_dim), torch.empty_like(rates)
    slots, decoding = (batch.query_starts, batch.sources, batch.targets), batch.decode_count
    prefilling = batch.sources.shape[0] - decoding

    inputs = (projected, rates, rule.convolution, rule.log_decays, rule.decay_biases, state.recent_inputs, *slots)
    if decoding:
        _convolution_launch(target, sizes, decoding, 1)(directions, values, steps, *inputs, 0, 1)
    if prefilling:
        blocks = cdiv(batch.longest_query, CONVOLVED_TOKENS)
        launch = _convolution_launch(target, sizes, prefilling * blocks, CONVOLVED_TOKENS)
        launch(directions, values, steps, *inputs, decoding, blocks)

    operands = (values, directions, steps, state.matrices, *slots)
    has_chunks = target.interpreted or target.has_tensor_cores_for(projected.dtype)
    _recurrence_launch(target, sizes, decoding + prefilling)(*operands, MOST_SAVING_TOKENS if has_chunks else MANY)
    if has_chunks and batch.longest_query > MOST_SAVING_TOKENS:
        chunks = cdiv(batch.longest_query, CHUNK_TOKENS)
        solve, recur = _chunk_launches(target, sizes, prefilling, chunks)
        mixers = projected.new_empty(tokens, sizes.value_heads, 2, CHUNK_TOKENS)
        solve(mixers, directions, steps, batch.query_starts, decoding, chunks)
        recur(*operands, mixers, decoding)

    rows = tokens * sizes.value_heads
    _norm_launch(target, sizes, rows)(result, values, projected, rule.norm.weight, rule.norm.eps, rows)
    return result


@cached_launch
def _convolution_launch(target: Target, sizes: Sizes, blocks: int, tokens: int) -> Launch:
    all_heads = 2 * sizes.key_heads + sizes.value_heads
    heads = next_power_of_2(all_heads) if target.interpreted else 1
    grid = (blocks, cdiv(all_heads, heads))
    return prepare(convolve, grid, SIZES=sizes, HEADS=heads, TOKENS=tokens, num_warps=1 if tokens == 1 else 4)


@cached_launch
def _recurrence_launch(target: Target, sizes: Sizes, sequences: int) -> Launch:
    # A single warp waits for no other to finish a sum, and even one sequence then fills the card.
    tile = Tile(next_power_of_2(sizes.value_heads), sizes.value_lanes) if target.interpreted else Tile(1, 16, warps=1)
    grid = (sequences * cdiv(sizes.value_dim, tile.width), cdiv(sizes.value_heads, tile.rows))
    return prepare(_recur_by_tokens, grid, SIZES=sizes, HEADS=tile.rows, COLUMNS=tile.width, **tile.options(target))


@cached_launch
def _chunk_launches(target: Target, sizes: Sizes, sequences: int, chunks: int) -> tuple[Launch, Launch]:
    options = Tile(CHUNK_TOKENS, CHUNK_TOKENS, warps=2).options(target)
    solve = prepare(solve_chunks, (sequences * chunks, sizes.key_heads), SIZES=sizes, **options)
    # Triton gives each warp 16 columns of its own only if there are as many columns as a key has features.
    columns = min(sizes.value_lanes, 128)
    options = Tile(columns, CHUNK_TOKENS, warps=columns // 16, stages=2).options(target)
    grid = (sequences, sizes.value_heads, cdiv(sizes.value_dim, columns))
    return solve, prepare(recur_by_chunks, grid, SIZES=sizes, COLUMNS=columns, **options)


@cached_launch
def _norm_launch(target: Target, sizes: Sizes, all_rows: int) -> Launch:
    rows = rows_at_once(target, all_rows, sizes.value_lanes)
    return prepare(gated_norm, (cdiv(all_rows, rows),), SIZES=sizes, ROWS=rows)


@triton.jit(do_not_specialize=["most_tokens"])
def _recur_by_tokens(
    values_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    most_tokens: tl.tensor,
    SIZES: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program keeps COLUMNS of each of HEADS states in registers. No other touches them, in any slot."""
    BLOCKS: tl.constexpr = triton.cdiv(SIZES.value_dim, COLUMNS)
    sequence = tl.program_id(0) // BLOCKS
    start, length = own_tokens(starts_ptr, sequence)
    if length > most_tokens:
        return
    heads, lanes = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, SIZES.key_lanes)[None, :]
    # Heads past the last one repeat its work.
    heads = tl.minimum(heads, SIZES.value_heads - 1)
    columns = (tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    own = heads[:, :, None], lanes[:, :, None], columns[:, None, :]
    state_ptrs, inside = state_at(matrices_ptr, tl.load(sources_ptr + sequence), own[0], own[1], own[2], SIZES)
    state = tl.load(state_ptrs, inside, other=0.0)
    for place in range(length):
        token = start + place
        entries, target = token * SIZES.value_heads + heads, tl.load(targets_ptr + token)
        query_ptrs = directions_ptr + (token * 2 * SIZES.key_heads + heads // SIZES.group) * SIZES.key_dim + lanes
        key_ptrs, value_ptrs = (
            query_ptrs + SIZES.key_heads * SIZES.key_dim,
            values_ptr + entries * SIZES.value_dim + columns,
        )
        queries = tl.load(query_ptrs, lanes < SIZES.key_dim, other=0.0).to(tl.float32)[:, :, None]
        keys = tl.load(key_ptrs, lanes < SIZES.key_dim, other=0.0).to(tl.float32)[:, :, None]
        values = tl.load(value_ptrs, columns < SIZES.value_dim, other=0.0)
        strengths, decays = tl.load(steps_ptr + 2 * entries), tl.exp(tl.load(steps_ptr + 2 * entries + 1))

        state *= decays[:, :, None]
        state += keys * (strengths * (values - tl.sum(keys * state, axis=1)))[:, None, :]
        tl.store(value_ptrs, tl.sum(queries * state, axis=1), columns < SIZES.value_dim)
        if target >= 0:
            state_ptrs, inside = state_at(matrices_ptr, target, own[0], own[1], own[2], SIZES)
            tl.store(state_ptrs, state, inside)
