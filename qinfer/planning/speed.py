"""Estimates of one sequence's speed. A step takes each stage's slowest device, and the transfers between the cards."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ..loaders import STATE
from .budget import Budget
from .cards import link_bytes_per_s
from .links import link_cost

# The card table has no figures for arithmetic, so it is scaled from the bandwidth. In llama.cpp's published prefill
# of Llama-3-8B, an RTX 3090 does 58 operations for each byte of its bandwidth, and an RTX 4090 does 96.
_OPERATIONS_PER_BYTE = 80
_FLOAT32_BYTES = 4
# What a program reads from two channels of DDR4-3200: about 80% of their nominal speed.
USUAL_HOST_BYTES_PER_S = 40e9
# The share of RAM's bandwidth at which the C kernels read experts: the least that benchmarks/cpu_experts.py found.
_HOST_EXPERT_EFFICIENCY = 0.9
# An estimate for each layer whose experts are in RAM: the copies both ways, and the waking of the driver's thread.
_HANDOVER_SECONDS = 100e-6


def decode_bound(
    budget: Budget, context: int, host_bytes_per_s: float | None, with_offload: bool = True
) -> float | None:
    """Return an upper bound in tokens per second, with `context` tokens cached, or None if a bandwidth is unknown.

    Each token reads its weights and its cache once, and the stages take turns.
    """
    if not (bandwidths := _bandwidths(budget, host_bytes_per_s)):
        return None

    def read_seconds(rank: int) -> float:
        plan = budget.plans[rank]
        # A recurrent state is read and written.
        pages = {pool: 2 if pool == STATE else count for pool, count in budget.pages_of(context).items()}
        return (plan.read_bytes - plan.host_read_bytes + plan.cache_bytes(pages)) / bandwidths[rank]

    stages = (_stage_seconds(budget, stage, 1, read_seconds, bandwidths, with_offload) for stage in _stages(budget))
    return 1 / (sum(stages) + _gather_seconds(budget) + _host_expert_seconds(budget, host_bytes_per_s))


def _host_expert_seconds(budget: Budget, host_bytes_per_s: float | None) -> float:
    """Return one token's time in the experts that are in RAM. The cards wait for them, and all ranks share the RAM."""
    layers = {layer for plan in budget.plans for layer in plan.offload.expert_bytes}
    bandwidth = (host_bytes_per_s or USUAL_HOST_BYTES_PER_S) * _HOST_EXPERT_EFFICIENCY
    return sum(plan.host_read_bytes for plan in budget.plans) / bandwidth + len(layers) * _HANDOVER_SECONDS


def prefill_estimate(budget: Budget, tokens: int) -> float | None:
    """Return a rough speed for a prompt on GPUs, in tokens per second, to compare splits by. Attention is left out."""
    if not (bandwidths := _bandwidths(budget, None)):
        return None
    chunks = math.ceil(tokens / budget.step_tokens)
    chunk = math.ceil(tokens / chunks)

    def multiply_seconds(rank: int) -> float:
        gpu, expert_bytes = budget.placement.rank_devices[rank].gpu, budget.plans[rank].offload.expert_bytes
        sending = sum(expert_bytes.values()) / link_bytes_per_s(gpu) if gpu else 0
        return 2 * chunk * _active_weights(budget, rank) / (_OPERATIONS_PER_BYTE * bandwidths[rank]) + sending

    stages = [_stage_seconds(budget, stage, chunk, multiply_seconds, bandwidths, True) for stage in _stages(budget)]
    # The first chunk passes through every stage, and the others follow at the pace of the slowest.
    return tokens / (sum(stages) + (chunks - 1) * max(stages))


def step_sums(budget: Budget, rank: int) -> list[int]:
    """Return the bytes for each token of every all-reduce that this rank's stage makes in a step."""
    spec, shard, placement = budget.spec, budget.plans[rank].shard, budget.placement
    itemsize = placement.dtype.itemsize
    if spec.family.outgrows_float16 and placement.dtype == torch.float16:
        itemsize = _FLOAT32_BYTES
    layers = [spec.layers[index] for index in shard.own_layers]
    sums = [spec.embedded_width * _FLOAT32_BYTES] * shard.has_tables  # of the embedding
    sums += [spec.hidden_size * itemsize for layer in layers for block in layer.blocks for _ in range(block.sums)]
    if placement.may_round_apart(rank):
        sums += [layer.experts.count * itemsize for layer in layers if layer.experts]  # of the router's scores
    return sums if placement.tp_size > 1 else []


def _stage_seconds(
    budget: Budget,
    stage: range,
    tokens: int,
    work_seconds: Callable[[int], float],
    bandwidths: Sequence[float],
    with_offload: bool,
) -> float:
    """Return the time of one stage's part of a step, given the time of each rank's own work."""
    devices = [ranks for own in budget.placement.sharers if (ranks := [rank for rank in own if rank in stage])]
    working = max(sum(map(work_seconds, ranks)) for ranks in devices) + _link_seconds(budget, stage, tokens)
    copying = max(sum(_offload_seconds(budget, rank, bandwidths[rank]) for rank in ranks) for ranks in devices)
    # The copies overlap the work, so only the slower of the two counts.
    return max(working, copying) if with_offload else working


def _offload_seconds(budget: Budget, rank: int, bandwidth: float) -> float:
    gpu = budget.placement.rank_devices[rank].gpu
    return sum(budget.plans[rank].offload.layer_bytes.values()) / (link_bytes_per_s(gpu) if gpu else bandwidth)


def _link_seconds(budget: Budget, stage: range, tokens: int) -> float:
    """Return the time of a stage's sums and of its send to the next. Between CPU ranks they count as free."""
    if not (cost := link_cost(budget.placement)):
        return 0
    seconds = sum(cost.sum_seconds(tokens * nbytes, len(stage)) for nbytes in step_sums(budget, stage[0]))
    if budget.placement.pp_size > 1:
        # The last stage sends back only the row whose logits are wanted.
        rows = 1 if stage.stop == len(budget.plans) else tokens
        seconds += cost.send_seconds(rows * budget.spec.hidden_size * _FLOAT32_BYTES)
    return seconds


def _gather_seconds(budget: Budget) -> float:
    """Return the time that rank 0 takes to receive the other ranks' logits of one token."""
    cost, others = link_cost(budget.placement), budget.spec.vocab_size - len(budget.plans[0].shard.vocabulary)
    return cost.send_seconds(others * budget.placement.dtype.itemsize) if cost and others else 0


def _active_weights(budget: Budget, rank: int) -> float:
    """Return the number of this rank's weights that multiply each token of a prompt."""
    total = 0
    for layer in (budget.spec.layers[index] for index in budget.plans[rank].shard.own_layers):
        for linear in layer.linears:
            copies = layer.experts.active if layer.experts and linear.per_expert else 1
            total += copies * linear.columns.size * sum(rows.size for _, rows in linear.parts)
    stage = next(stage for stage in _stages(budget) if rank in stage)
    return total * budget.plans[rank].read_bytes / sum(budget.plans[each].read_bytes for each in stage)


def _stages(budget: Budget) -> Iterator[range]:
    tp_size = budget.placement.tp_size
    return (range(first, first + tp_size) for first in range(0, len(budget.plans), tp_size))


def _bandwidths(budget: Budget, host_bytes_per_s: float | None) -> list[float] | None:
    """Return the bandwidth of each rank's memory, or None if one is unknown."""
    found = [each.gpu.bytes_per_s if each.gpu else host_bytes_per_s for each in budget.placement.rank_devices]
    return list(filter(None, found)) if all(found) else None
