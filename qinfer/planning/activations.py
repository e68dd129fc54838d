"""An upper bound on one step's activation memory. It grows with the step's tokens, not with the context."""

from collections.abc import Sequence

from qkernels import REPLAYED_SIZES, SCRATCH_BYTES, SORTED_ROWS, CacheLayout, band_bytes

from ..loaders import STATE, ModelSpec
from .drafts import state_rows, verified_rows
from .placement import Placement
from .ranks import RankPlan

# A step computes logits for at most this many positions of a sequence that wants them all.
LOGIT_ROWS = 128
_FLOAT = 4
# The sampler's float64 copies of a row of logits.
_SAMPLER_COPIES = 8
# The rows that typical sampling, XTC and top-n-sigma take at once, in PyTorch even where Triton samples.
TRUNCATED_ROWS = 4
# CUDA graphs keep the tensors of their largest step for themselves. The driver's own share is an estimate.
_GRAPH_LAYER_BYTES = 2 << 20
# On a CPU each captured graph keeps its own tensors, and tensors of different sizes do not share memory.
_CPU_GRAPH_COPIES = 3


def step_bytes(
    spec: ModelSpec, plans: Sequence[RankPlan], placement: Placement, rank: int, tokens: int, sequences: int
) -> int:
    """Return a rank's peak activation bytes. A draft runs between the model's steps, and has graphs of its own."""
    passing, kept = _step_bytes(spec, plans, placement, rank, tokens, sequences)
    if not (draft := plans[rank].draft):
        return passing + kept
    drafts = [plan.draft for plan in plans if plan.draft]
    own_passing, own_kept = _step_bytes(draft.model.spec, drafts, placement, rank, tokens, sequences)
    states = state_rows(tokens) * spec.hidden_size * _FLOAT if draft.model.predicts else 0
    return max(passing, own_passing) + kept + own_kept + states


def _step_bytes(
    spec: ModelSpec, plans: Sequence[RankPlan], placement: Placement, rank: int, tokens: int, sequences: int
) -> tuple[int, int]:
    """Return the bytes during a step, and those of graphs. The layers' tensors are freed before the logits."""
    plan, gpu = plans[rank], placement.rank_devices[rank].gpu
    runs_triton = gpu is not None and placement.backend == "triton"
    itemsize = _FLOAT if spec.family.outgrows_float16 else placement.dtype.itemsize
    token_bytes = _token_bytes(spec, plan, itemsize)
    if placement.backend == "cpu" and itemsize > placement.dtype.itemsize:
        # A matmul's input is then scaled and narrowed, and the C kernel makes a copy of its own.
        token_bytes += 2 * spec.hidden_size * _FLOAT

    logits = 0
    if plan.shard.has_tables:
        vocabularies = [len(each.shard.vocabulary) for each in plans[: placement.tp_size]]
        row_bytes = _logit_row_bytes(spec, vocabularies, rank, itemsize)
        if gpu:
            # A small tensor of the next step may split the largest freed block, which must then be allocated again.
            row_bytes += _FLOAT * (vocabularies[rank] if rank else spec.vocab_size)
        logits = min(sequences + LOGIT_ROWS, tokens) * row_bytes + 3 * tokens * spec.hidden_size * _FLOAT
        if not rank:
            sorted_rows = min(sequences, TRUNCATED_ROWS) if runs_triton else SORTED_ROWS if gpu else 1
            logits += sorted_rows * _SAMPLER_COPIES * spec.vocab_size * 8

    scratch = SCRATCH_BYTES[placement.backend]
    if placement.backend == "triton":
        scratch += band_bytes(gpu.arch if gpu else 0)
    # A captured graph ends with the rank's own logits, and copies them to a buffer.
    recorded, own_logits = 0, 2 * len(plan.shard.vocabulary) * itemsize
    # With recurrent states, steps with drafts have graphs of their own.
    graph_sets = 2 if STATE in spec.pools else 1
    if placement.replays and runs_triton:
        rows = min(max(2 * sequences, verified_rows(sequences, tokens)), max(REPLAYED_SIZES["triton"]))
        recorded = rows * (token_bytes + own_logits) + scratch
        recorded += graph_sets * len(plan.shard.own_layers) * _GRAPH_LAYER_BYTES
    elif placement.replays and placement.backend == "cpu":
        recorded = graph_sets * sum(REPLAYED_SIZES["cpu"]) * (_CPU_GRAPH_COPIES * token_bytes + own_logits)
    return max(tokens * token_bytes, logits) + scratch, recorded


def _token_bytes(spec: ModelSpec, plan: RankPlan, itemsize: int) -> int:
    """Return activation bytes per token: a few copies of the hidden state, plus what the largest block needs."""
    own = plan.shard.own_layers.items()
    in_blocks = (block.activation_bytes(shard, itemsize) for index, shard in own for block in spec.layers[index].blocks)
    return (2 * spec.hidden_size + 4 * spec.embedded_width) * _FLOAT + max(in_blocks)


def _logit_row_bytes(spec: ModelSpec, vocabularies: Sequence[int], rank: int, itemsize: int) -> int:
    """Return peak bytes per row of logits: while they are gathered, or while rank 0 samples, whichever is more."""
    capped_size = _FLOAT if spec.logit_cap else itemsize
    gathering = vocabularies[rank] * (itemsize + (_FLOAT if spec.logit_cap else 0))
    if len(vocabularies) > 1:
        # Each rank pads its logits to the largest shard. Rank 0 receives them all, and concatenates them.
        received = 0 if rank else len(vocabularies) * max(vocabularies) + spec.vocab_size
        gathering += (max(vocabularies) + received) * capped_size
    # Penalties are applied to a float32 copy.
    return gathering if rank else max(gathering, spec.vocab_size * (capped_size + _FLOAT))


def attention_copy_bytes(plan: RankPlan, placement: Placement) -> int:
    """Return bytes per token of context for the torch backend's float32 copies of one layer's keys and values."""
    caches = [*plan.caches.values(), *(plan.draft.caches.values() if plan.draft else ())]
    paged = (cache for cache in caches if isinstance(cache, CacheLayout))
    features = max((cache.kv_heads * (cache.head_dim + (cache.value_dim or 0)) for cache in paged), default=0)
    return 3 * features * _FLOAT if placement.backend == "torch" else 0
