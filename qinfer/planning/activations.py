"""An estimate from above of the memory that one step needs for a while. It grows with the step, not the context."""

from ..loaders import ModelSpec
from .placement import Placement
from .ranks import RankPlan

# A step computes logits for at most this many positions of a sequence that wants them all.
LOGIT_ROWS = 128
_FLOAT = 4
# The reference backend's bands of decoded weights and of attention scores, with their copies.
_REFERENCE_SCRATCH_BYTES = 64 << 20
# The sampler's float64 copies of one row of logits.
_SAMPLER_COPIES = 8


def step_bytes(spec: ModelSpec, plan: RankPlan, placement: Placement, tokens: int, sequences: int) -> int:
    """The layers' tensors are gone when the logits are made, so the larger of the two counts."""
    in_float32 = placement.dtype.itemsize == _FLOAT or spec.family.outgrows_float16
    heads = max(len(each.query_heads) + 2 * len(each.kv_heads) for each in plan.shard.own_layers.values())
    # RoPE and the cache's encoding work in float32. The gate holds its input, and two results of half that size.
    attention, mlp = 4 * heads * spec.head_dim * _FLOAT, 2 * plan.widest * (_FLOAT if in_float32 else 2)
    layers = tokens * (6 * spec.hidden_size * _FLOAT + max(attention, mlp))

    logits = 0
    if plan.shard.has_tables:
        # Its own columns, capped and padded; on rank 0 also everyone's, joined, and then as float32.
        columns = 3 * len(plan.shard.vocabulary) if placement.width > 1 else spec.vocab_size
        columns += spec.vocab_size * (0 if plan.place[0] else 3 if placement.width > 1 else 1)
        logits = min(sequences + LOGIT_ROWS, tokens) * columns * (_FLOAT if spec.logit_cap or in_float32 else 3)
        logits += 3 * tokens * spec.hidden_size * _FLOAT + _SAMPLER_COPIES * spec.vocab_size * 8
    return max(layers, logits) + (_REFERENCE_SCRATCH_BYTES if placement.backend == "torch" else 0)


def attention_copy_bytes(spec: ModelSpec, plan: RankPlan, placement: Placement) -> int:
    """For each token of context. The reference backend makes float32 copies of one layer's keys and values."""
    kv_heads = max(cache.kv_heads for cache in plan.caches.values())
    return 3 * kv_heads * spec.head_dim * _FLOAT if placement.backend == "torch" else 0
