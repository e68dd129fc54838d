"""The delta rule of a long sequence, on tensor cores. `reference_delta.py` has the same algebra in a few lines.

What a chunk's tokens do to one another does not depend on the state, so it is solved for all chunks at once. Only
products with the state are then left to do in turn.
"""

import triton
import triton.language as tl

from ..delta import MOST_SAVING_TOKENS
from .delta_inputs import own_tokens

CHUNK_TOKENS = 32
_CHUNK, _LEVELS = tl.constexpr(CHUNK_TOKENS), tl.constexpr(CHUNK_TOKENS.bit_length() - 1)
_SHORT = tl.constexpr(MOST_SAVING_TOKENS)
# As float16 operands, values and states are divided by this. What then underflows is far below the norm's epsilon.
_HEADROOM = tl.constexpr(64.0)


@triton.jit(do_not_specialize=["first_sequence", "chunks"])
def solve_chunks(
    mixers_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    first_sequence: tl.tensor,
    chunks: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """One program takes one chunk of one key head, with its value heads.

    mixers: [tokens, value_heads, 2, CHUNK_TOKENS]. A token's first row turns the chunk's errors into its write, and the
            second turns the chunk's writes into their share of its output
    steps:  become how much is left of the chunk's first state at a token, and of its write at the chunk's end
    """
    sequence, first = first_sequence + tl.program_id(0) // chunks, tl.program_id(0) % chunks * _CHUNK
    start, length = own_tokens(starts_ptr, sequence)
    if (first >= length) | (length <= _SHORT):
        return
    key_head, places = tl.program_id(1), tl.arange(0, _CHUNK)
    tokens, real, later, earlier = start + first + places, first + places < length, places[:, None], places[None, :]
    queries, keys = _directions(directions_ptr, start + first, tl.minimum(places, length - first - 1), key_head, SIZES)
    overlaps = tl.dot(keys, tl.trans(keys), input_precision="ieee")
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    for member in range(SIZES.group):
        entries = tokens * SIZES.value_heads + key_head * SIZES.group + member
        strengths = tl.load(steps_ptr + 2 * entries, real, other=0.0)
        log_decays = tl.load(steps_ptr + 2 * entries + 1, real, other=0.0)
        # Sums from each token on lose less than differences of sums would.
        since = tl.where(later > earlier, log_decays[:, None], 0.0)
        between = tl.exp(tl.cumsum(since, axis=0))
        from_start, to_end = tl.exp(tl.cumsum(log_decays, axis=0)), tl.exp(tl.sum(since, axis=0))
        # Every thread must have read what this overwrites.
        tl.debug_barrier()
        tl.store(steps_ptr + 2 * entries, from_start, real)
        tl.store(steps_ptr + 2 * entries + 1, to_end, real)
        mixer_ptrs = mixers_ptr + entries[:, None] * (2 * _CHUNK) + earlier
        tl.store(mixer_ptrs + _CHUNK, tl.where(later >= earlier, scores * between, 0.0), real[:, None])
        inverse = _inverse(tl.where(later > earlier, strengths[:, None] * overlaps * between, 0.0), keys.dtype)
        tl.store(mixer_ptrs, inverse * strengths[None, :], real[:, None])


@triton.jit(do_not_specialize=["first_sequence"])
def recur_by_chunks(
    values_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    mixers_ptr: tl.tensor,
    first_sequence: tl.tensor,
    SIZES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program takes COLUMNS of one head's values through the whole sequence, and replaces them by the outputs.

    Everything is transposed, so that a warp has columns of its own, and each result is the next left operand as it is.
    """
    DTYPE: tl.constexpr = directions_ptr.dtype.element_ty
    UNIT: tl.constexpr = _HEADROOM if DTYPE.is_fp16() else 1.0
    sequence, head = first_sequence + tl.program_id(0), tl.program_id(1)
    start, length = own_tokens(starts_ptr, sequence)
    if length <= _SHORT:
        return
    columns, places = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[:, None], tl.arange(0, _CHUNK)
    source = tl.load(sources_ptr + sequence)
    state_ptrs, inside = state_at(matrices_ptr, source, head, tl.arange(0, SIZES.key_lanes)[None, :], columns, SIZES)
    state = tl.load(state_ptrs, inside, other=0.0) * (1 / UNIT)
    for first in range(0, length, _CHUNK):
        # The last token stands in for those past it. The mixers give them no weight, and neither does `to_end`.
        token, real, last = start + first, first + places < length, tl.minimum(length - first, _CHUNK) - 1
        own, entry = tl.minimum(places, last), token * SIZES.value_heads + head
        queries, keys = _directions(directions_ptr, token, own, head // SIZES.group, SIZES)
        entries, step_ptr = own[None, :] * SIZES.value_heads, steps_ptr + 2 * entry
        mixer_ptrs = mixers_ptr + entry * (2 * _CHUNK) + (entries * (2 * _CHUNK) + places[:, None])
        value_ptrs = values_ptr + entry * SIZES.value_dim + (entries * SIZES.value_dim + columns)
        from_start, to_end = (
            tl.load(step_ptr + 2 * entries),
            tl.load(step_ptr + 2 * entries + 1, real[None, :], other=0.0),
        )

        narrowed = state.to(DTYPE)
        errors = tl.load(value_ptrs, columns < SIZES.value_dim, other=0.0) * (1 / UNIT)
        errors -= from_start * tl.dot(narrowed, tl.trans(keys), input_precision="ieee")
        writes = tl.dot(errors.to(DTYPE), tl.load(mixer_ptrs), input_precision="ieee")
        outputs = from_start * tl.dot(narrowed, tl.trans(queries), input_precision="ieee")
        outputs = tl.dot(writes.to(DTYPE), tl.load(mixer_ptrs + _CHUNK), outputs, input_precision="ieee")
        tl.store(value_ptrs, outputs * UNIT, real[None, :] & (columns < SIZES.value_dim))
        state *= tl.load(step_ptr + 2 * last * SIZES.value_heads)
        state = tl.dot((writes * to_end).to(DTYPE), keys, state, input_precision="ieee")
    target = tl.load(targets_ptr + start + length - 1)
    state_ptrs, inside = state_at(matrices_ptr, target, head, tl.arange(0, SIZES.key_lanes)[None, :], columns, SIZES)
    tl.store(state_ptrs, state * UNIT, inside)


@triton.jit
def state_at(
    matrices_ptr: tl.tensor, slot: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the addresses of a head's state in a slot, and which of them exist."""
    first_ptr = matrices_ptr + (slot.to(tl.int64) * SIZES.value_heads + head) * (SIZES.key_dim * SIZES.value_dim)
    inside = (tl.broadcast_to(slot, (1, 1)) >= 0) & (rows < SIZES.key_dim) & (columns < SIZES.value_dim)
    return first_ptr + (rows * SIZES.value_dim + columns), inside


@triton.jit
def _directions(
    directions_ptr: tl.tensor, first: tl.tensor, places: tl.tensor, key_head: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the queries and the keys of the tokens at these places after the first."""
    lanes = tl.arange(0, SIZES.key_lanes)[None, :]
    query_ptrs = directions_ptr + (first * 2 * SIZES.key_heads + key_head) * SIZES.key_dim
    query_ptrs += places[:, None] * (2 * SIZES.key_heads * SIZES.key_dim) + lanes
    queries = tl.load(query_ptrs, lanes < SIZES.key_dim, other=0.0)
    return queries, tl.load(query_ptrs + SIZES.key_heads * SIZES.key_dim, lanes < SIZES.key_dim, other=0.0)


@triton.jit
def _inverse(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Invert the identity plus a strictly lower triangle, in diagonal blocks that double in size.

    Keys have length 1, so no entry of any operand exceeds 1. They can be float16 in a bfloat16 model too.
    """
    NARROW: tl.constexpr = tl.float32 if DTYPE.is_fp32() else tl.float16
    apart = tl.arange(0, _CHUNK)[:, None] ^ tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, _LEVELS):
        blocks, corners = inverse.to(NARROW), tl.where(apart >> level == 1, -lower, 0.0).to(NARROW)
        left = tl.dot(blocks, corners, input_precision="ieee").to(NARROW)
        inverse = tl.dot(left, blocks, inverse, input_precision="ieee")
    return inverse
