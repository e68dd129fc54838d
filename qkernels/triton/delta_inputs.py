"""What comes before and after the delta rule itself: the convolution and the rates, and the gated norm."""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from ..delta import LENGTH_EPS, MOST_SAVING_TOKENS, DeltaShape
from .elementwise import inverse_rms, sigmoid
from .launch import next_power_of_2

_LENGTH_EPS = tl.constexpr(LENGTH_EPS)
# A program's tokens, unless it decodes. They must hold all those that may have a target.
CONVOLVED_TOKENS = next_power_of_2(MOST_SAVING_TOKENS)


@dataclass(frozen=True, slots=True)
class Sizes:
    """A layer's shape, as a compile-time constant. Lanes are widths rounded up."""

    key_heads: int
    group: int
    value_heads: int
    key_dim: int
    value_dim: int
    key_lanes: int
    value_lanes: int
    taps: int
    channels: int
    by_key_head: bool
    width: int  # of a token's projection


@functools.cache
def sizes_of(shape: DeltaShape, by_key_head: bool) -> Sizes:
    heads, dims = (shape.key_heads, shape.group_size, shape.value_heads), (shape.key_dim, shape.value_dim)
    key_lanes, value_lanes = (max(next_power_of_2(dim), 16) for dim in dims)
    width = shape.channels + shape.value_heads * shape.value_dim
    return Sizes(*heads, *dims, key_lanes, value_lanes, shape.taps, shape.channels, by_key_head, width)


@triton.jit(do_not_specialize=["first_sequence", "blocks"])
def convolve(
    directions_ptr: tl.tensor,
    values_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    log_decays_ptr: tl.tensor,
    decay_biases_ptr: tl.tensor,
    recent_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    first_sequence: tl.tensor,
    blocks: tl.tensor,
    SIZES: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One program takes [HEADS, TOKENS] of the queries, keys and values. `delta_rule` describes the results.

    Only a sequence's first program reads its source, so that one also writes its targets, which may be the source.
    """
    KEY_HEADS: tl.constexpr = SIZES.key_heads
    TAPS: tl.constexpr = SIZES.taps
    LANES: tl.constexpr = max(SIZES.key_lanes, SIZES.value_lanes)
    sequence, first = first_sequence + tl.program_id(0) // blocks, tl.program_id(0) % blocks * TOKENS
    start, length = own_tokens(starts_ptr, sequence)
    if first >= length:
        return
    heads, lanes = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None, None], tl.arange(0, LANES)[None, None, :]
    value_heads = tl.minimum(tl.maximum(heads - 2 * KEY_HEADS, 0), SIZES.value_heads - 1)
    is_value = heads == 2 * KEY_HEADS + value_heads
    is_direction = (heads < 2 * KEY_HEADS) & (lanes < SIZES.key_dim)
    is_lane = is_direction | (is_value & (lanes < SIZES.value_dim))
    channels = tl.minimum(heads, 2 * KEY_HEADS) * SIZES.key_dim + value_heads * SIZES.value_dim + lanes
    columns = channels
    if SIZES.by_key_head:
        key_columns = heads % KEY_HEADS * (SIZES.width // KEY_HEADS) + heads // KEY_HEADS * SIZES.key_dim
        columns = tl.where(is_value, _value_column(value_heads, SIZES), key_columns) + lanes
    source = tl.load(sources_ptr + sequence + tl.zeros((1, 1, 1), tl.int32)).to(tl.int64)
    new_ptrs = projected_ptr + start * SIZES.width + columns
    old_ptrs = recent_ptr + (source + 1) * (TAPS - 1) * SIZES.channels + channels

    places = (first + tl.arange(0, TOKENS))[None, :, None]
    tokens, real = start + places, places < length
    x = tl.zeros((HEADS, TOKENS, LANES), tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _inputs_at(new_ptrs, old_ptrs, places + (tap + 1 - TAPS), real & is_lane, source, SIZES)
        x += inputs * tl.load(weights_ptr + channels * TAPS + tap, is_lane, other=0.0)
    x *= sigmoid(x)
    directions = x * tl.rsqrt(tl.sum(x * x, axis=2, keep_dims=True) + _LENGTH_EPS)
    tl.store(directions_ptr + (tokens * 2 * KEY_HEADS + heads) * SIZES.key_dim + lanes, directions, real & is_direction)
    entries, is_entry = tokens * SIZES.value_heads + value_heads, real & is_value
    tl.store(values_ptr + entries * SIZES.value_dim + lanes, x, is_entry & is_lane)

    TOGETHER: tl.constexpr = SIZES.group if SIZES.by_key_head else SIZES.value_heads
    rate_ptrs = rates_ptr + 2 * entries - value_heads % TOGETHER
    decays = _softplus(tl.load(rate_ptrs + TOGETHER, real, other=0.0) + tl.load(decay_biases_ptr + value_heads))
    decays *= -tl.exp(tl.load(log_decays_ptr + value_heads))
    tl.store(steps_ptr + 2 * entries, sigmoid(tl.load(rate_ptrs, real, other=0.0)), is_entry)
    tl.store(steps_ptr + 2 * entries + 1, decays, is_entry)

    if first == 0:
        last = tl.maximum(length - TOKENS, 0) + tl.arange(0, TOKENS)
        own = tl.load(targets_ptr + start + last, last < length, other=-1)
        # Of several tokens with one target, the last counts.
        is_replaced = tl.max(((own[None, :] == own[:, None]) & (last[None, :] > last[:, None])).to(tl.int32), axis=1)
        targets = tl.where(is_replaced != 0, -1, own).to(tl.int64)[None, :, None]
        saves = (targets >= 0) & is_lane
        for age in tl.static_range(TAPS - 1):
            inputs = _inputs_at(new_ptrs, old_ptrs, last[None, :, None] + (age + 2 - TAPS), saves, source, SIZES)
            # Every thread must have read what this overwrites. Later rounds read only later inputs.
            tl.debug_barrier()
            tl.store(recent_ptr + (targets * (TAPS - 1) + age) * SIZES.channels + channels, inputs, saves)


@triton.jit(do_not_specialize=["row_count"])
def gated_norm(
    result_ptr: tl.tensor,
    outputs_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    row_count: tl.tensor,
    SIZES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row is one value head of one token. The queries' scale, which was left out so far, is applied here."""
    rows, lanes = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, SIZES.value_lanes)[None, :]
    tokens, heads = (rows // SIZES.value_heads).to(tl.int64), rows % SIZES.value_heads
    places, inside = rows.to(tl.int64) * SIZES.value_dim + lanes, (rows < row_count) & (lanes < SIZES.value_dim)
    if SIZES.by_key_head:
        columns = _value_column(heads, SIZES) + SIZES.group * SIZES.value_dim
    else:
        columns = SIZES.channels + heads * SIZES.value_dim
    gates = tl.load(projected_ptr + tokens * SIZES.width + columns + lanes, inside, other=0.0).to(tl.float32)
    x = tl.load(outputs_ptr + places, inside, other=0.0) * SIZES.key_dim**-0.5
    x *= inverse_rms(x, eps, SIZES.value_dim) * tl.load(weight_ptr + lanes, lanes < SIZES.value_dim, other=0.0)
    tl.store(result_ptr + places, x * gates * sigmoid(gates), inside)


@triton.jit
def own_tokens(starts_ptr: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a sequence's first token as int64, and how many it has."""
    start = tl.load(starts_ptr + sequence)
    return start.to(tl.int64), tl.load(starts_ptr + sequence + 1) - start


@triton.jit
def _inputs_at(
    new_ptrs: tl.tensor, old_ptrs: tl.tensor, places: tl.tensor, real: tl.tensor, source: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """Place 0 is the sequence's first token of this step. Negative places are in its source."""
    new = tl.load(new_ptrs + places.to(tl.int64) * SIZES.width, real & (places >= 0), other=0.0)
    old = tl.load(old_ptrs + tl.minimum(places, 0) * SIZES.channels, real & (places < 0) & (source >= 0), other=0.0)
    return new.to(tl.float32) + old


@triton.jit
def _value_column(head: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Return where a value head begins in a projection that is ordered by key head."""
    within = 2 * SIZES.key_dim + head % SIZES.group * SIZES.value_dim
    return head // SIZES.group * (SIZES.width // SIZES.key_heads) + within


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The series keeps the slowest decays exact, which a sum with 1 would round away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.02, series, tl.log(1 + small))
