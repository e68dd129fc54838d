"""How many tokens a decoding step may check at once, and an estimate of what each one costs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from qkernels import MOST_SAVING_TOKENS, PAGE_TOKENS, REPLAYED_SIZES

from ..config.options import Options
from ..loaders import STATE, ModelSpec
from .paging import Window
from .placement import Placement
from .ranks import RankPlan

# A recurrent state can be saved after each token of a step only for this many, and the token before them.
LONGEST_DRAFT = MOST_SAVING_TOKENS - 1
_MOST_VERIFIED_ROWS = 64
# In steps of one token: what a further row costs with 16-bit weights and with quantized ones, and what having any
# draft costs. On a GPU that is the lost overlap, and leaving the kernels for one token.
_CPU_COSTS, _GPU_COSTS = (0.08, 0.3, 0.03), (0.02, 0.04, 0.1)
# The C kernels multiply this many rows by each weight that they load, so every such group costs a whole step.
_CPU_GROUP_ROWS = 4
# About how many times longer a byte of weights takes from RAM than from a card's memory.
_HOST_SLOWNESS = 10
# On a GPU, the launches of a small layer take about as long as reading this much.
_LEAST_LAYER_BYTES = 32 << 20


def longest_draft(options: Options) -> int:
    return 0 if options.draft == "none" else min(options.longest_draft or LONGEST_DRAFT, LONGEST_DRAFT)


def verified_rows(sequences: int, step_tokens: int, longest: int = LONGEST_DRAFT) -> int:
    """Return the most tokens in a step with drafts."""
    return min(sequences * (1 + longest), step_tokens, _MOST_VERIFIED_ROWS) if longest else 0


def state_rows(step_tokens: int) -> int:
    """Return how many final states a prediction head may need of a step, which may have been padded."""
    return max(step_tokens, *map(max, REPLAYED_SIZES.values()))


def draft_pass_cost(plan: RankPlan, placement: Placement) -> float:
    """Return the time of one token of rank 0's draft model or prediction head, in steps of the model."""
    assert plan.draft

    def read_bytes(plan: RankPlan) -> int:
        launches = placement.on_gpu * _LEAST_LAYER_BYTES * len(plan.shard.own_layers)
        return max(plan.read_bytes + sum(_from_host(plan, placement)), launches, 1)

    return read_bytes(plan.draft) / (read_bytes(plan) * placement.pp_size)


def overlaps_steps(placement: Placement, plans: Sequence[RankPlan]) -> bool:
    """True if a step is to be launched before the last one's tokens are read. An embedding in RAM needs them first."""
    return placement.on_gpu and not any(plan.offload.embedding_bytes for plan in plans)


@dataclass(frozen=True, slots=True)
class StepCost:
    """The time of a decoding step, where reading the weights for one token takes 1. It involves no clock."""

    row: float
    any_draft: float
    expert_share: float  # of the weights that one token reads
    active_share: float  # of the experts
    context_token: Mapping[Window, float]
    state: float
    group_rows: float

    @classmethod
    def of(cls, plan: RankPlan, placement: Placement) -> Self:
        spec, (in_ram, streamed) = plan.model.spec, _from_host(plan, placement)
        read_bytes = max(plan.read_bytes + in_ram + streamed, 1)
        dense, quantized, any_draft = _GPU_COSTS if placement.on_gpu else _CPU_COSTS
        row = dense if plan.types.layers == "dense" and spec.format is None else quantized
        shares = [layer.experts.active / layer.experts.count for layer in spec.layers if layer.experts]
        context_token = {window: plan.page_bytes[window] / PAGE_TOKENS / read_bytes for window in spec.windows}
        state = plan.page_bytes.get(STATE, 0) / read_bytes
        expert_share = (_expert_share(spec) * plan.read_bytes + in_ram) / read_bytes
        group_rows = math.inf if placement.on_gpu else _CPU_GROUP_ROWS
        # Offloaded layers cross the bus whole, in the same time for any number of rows.
        row, any_draft = (each * (1 - streamed / read_bytes) for each in (row, any_draft))
        return cls(row, any_draft, expert_share, max(shares, default=1), context_token, state, group_rows)

    def per_row(self, context: int) -> float:
        cache = sum(cost * min(context, window or context) for window, cost in self.context_token.items())
        return self.row + self.state + cache

    def total(self, rows: int, per_row: float) -> float:
        """More rows also choose more experts, which must all be read."""
        experts = (1 - (1 - self.active_share) ** rows) / self.active_share
        groups = 1 + (rows - 1) // self.group_rows
        return groups * (1 - self.row) + self.expert_share * (experts - 1) + rows * per_row


def _from_host(plan: RankPlan, placement: Placement) -> tuple[int, int]:
    """Return the further time that one token takes for experts in RAM and for offloaded layers, in bytes of a card."""
    streamed = placement.on_gpu * sum(plan.offload.layer_bytes.values())
    return (_HOST_SLOWNESS - 1) * plan.host_read_bytes, (_HOST_SLOWNESS - 1) * streamed


def _expert_share(spec: ModelSpec) -> float:
    in_experts, others = 0, spec.vocab_size * spec.hidden_size
    for layer in spec.layers:
        for linear in layer.linears:
            weights = sum(math.prod(layer.shapes[part]) for part in linear.part_names)
            if linear.per_expert and layer.experts:
                in_experts += layer.experts.active * weights
            else:
                others += weights
    return in_experts / (in_experts + others)
