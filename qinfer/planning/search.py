"""Searches for the best split ratios, and for the format if --quant is auto."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..config.options import FEWEST_BITS, GIB, MOST_BITS, Options
from ..loaders import OutOfMemoryError, Sizer
from .budget import Budget
from .formats import layer_kind
from .hardware import Machine
from .host_experts import expert_layers, refuse_host_experts, why_no_host_experts
from .placement import Placement, place
from .ranks import keeps_its_shards, plan_ranks
from .runtime import HOST_PROCESS_BYTES
from .sharding import SplitRatios, group_length
from .widths import quantizable_weights

# `auto` would rather quantize than leave less context than this.
_USEFUL_CONTEXT = 4096
# `--cpu-experts auto` would rather move experts to RAM than leave less context than this, which costs it little.
_AMPLE_CONTEXT = 16384
# The bits that `--quant auto` tries for experts in RAM, in turn. More would cost speed in proportion, and gain little.
HOST_EXPERT_BITS = (4.25, 3.25, FEWEST_BITS)
# How far the shares move from those that balance time toward those that balance memory.
_BLENDS = (0.25, 0.5, 0.75)
_REFINEMENTS = 3
# Shares within this fraction count as equal: GPUs of one model differ by a few MiB.
_SAME = 0.01
# `auto` bisects after this many guesses, and stops once no more than this share of the memory is left.
_GUESSES, _NEGLIGIBLE = 4, 0.005


def best_budget(sizer: Sizer, options: Options, machines: Sequence[Machine]) -> Budget:
    """Return the budget of the best format and split or, if nothing fits, of the one that comes nearest."""
    spec = sizer.model.spec
    if options.cpu_experts:
        reason = why_no_host_experts(spec, options, machines, place(options, machines, sizer.model.dtype))
        if not reason:
            return _with_host_experts(sizer, options, machines)
        if options.cpu_experts != "auto":
            raise refuse_host_experts(reason)
        options = replace(options, cpu_experts=None)
    if options.quantization != "auto":
        return _best_split(sizer, options, machines)
    layer_kind(spec, options)
    wanted = options.max_model_len or min(_USEFUL_CONTEXT, spec.max_context)
    as_stored = _best_split(sizer, options.quantized_as(None if spec.format else "none"), machines)
    if spec.format or as_stored.longest_context >= wanted:
        return as_stored
    return _most_bits(sizer, options, as_stored, wanted)


def _with_host_experts(sizer: Sizer, options: Options, machines: Sequence[Machine]) -> Budget:
    if options.quantization != "auto":
        return _fewest_host_experts(sizer, options, machines)
    if sizer.model.spec.format:
        return _fewest_host_experts(sizer, options.quantized_as(None), machines)
    if options.cpu_experts == "auto":
        on_cards = best_budget(sizer, replace(options, cpu_experts=None), machines)
        if on_cards.fits and (on_cards.options.average_bits or math.inf) >= HOST_EXPERT_BITS[0]:
            return on_cards
    for bits in HOST_EXPERT_BITS:
        if (budget := _fewest_host_experts(sizer, options.quantized_as("int", bits), machines)).fits:
            break
    return budget


def _fewest_host_experts(sizer: Sizer, options: Options, machines: Sequence[Machine]) -> Budget:
    """Turn "auto" into the fewest layers that leave room for an ample context or, if RAM is short, for any."""
    if options.cpu_experts != "auto":
        return _best_split(sizer, options, machines)
    spec, roomy_hosts = sizer.model.spec, [replace(machine, free_host_bytes=None) for machine in machines]

    def fewest_for(context: int) -> Budget:
        def is_enough(layers: int) -> bool:
            budget = _best_split(sizer, replace(options, cpu_experts=layers or None), roomy_hosts, context)
            return budget.longest_context >= context

        # Planning with any layer would refuse experts that the C kernels cannot read, though none need move.
        count = 0 if is_enough(0) else bisect.bisect_left(range(len(expert_layers(spec))), True, lo=1, key=is_enough)
        return _best_split(sizer, replace(options, cpu_experts=count or None), machines)

    budget = fewest_for(options.max_model_len or min(_AMPLE_CONTEXT, spec.max_context))
    return fewest_for(budget.least_context) if budget.host_shortage else budget


def _most_bits(sizer: Sizer, options: Options, budget: Budget, context: int) -> Budget:
    """Return the most precise mix of widths that holds the context, or else the smallest.

    A plan is slow, so each guess comes from the memory that the last one left over or lacked. Bits are in hundredths.
    """
    weights = quantizable_weights(sizer.model)
    least, most = round(100 * FEWEST_BITS), round(100 * MOST_BITS)
    fitting, too_many, best = least - 1, most + 1, None
    bits = 800 * budget.placement.dtype.itemsize
    for turn in itertools.count():
        sharers = budget.placement.sharers
        spare = [budget.allowed_bytes(ranks[0]) - budget.needed_bytes(ranks, context) for ranks in sharers]
        # Once it is near, the fullest device decides.
        change = math.floor(800 * (min(spare) * len(spare) if turn and budget is not best else sum(spare)) / weights)
        is_full = budget is best and sum(spare) < _NEGLIGIBLE * sum(budget.allowed_bytes(own[0]) for own in sharers)
        if is_full or too_many - fitting <= 1:
            break
        bits = min(max(bits + (change or 1), least), most)
        if turn >= _GUESSES or not fitting < bits < too_many:
            bits = (fitting + too_many) // 2
        budget = _best_split(sizer, options.quantized_as("int", bits / 100), budget.machines)
        if budget.longest_context >= context:
            fitting, best = bits, budget
        else:
            too_many = bits
    return best or budget


def check_worker_count(options: Options, machine: Machine) -> None:
    """Raise if host memory cannot hold the worker processes. Call it before planning, which is slow for many ranks."""
    ranks, free_bytes = machine.ranks or options.ranks, machine.free_host_bytes
    if free_bytes is not None and ranks * HOST_PROCESS_BYTES > free_bytes:
        raise OutOfMemoryError(
            f"Out of memory: this machine's {free_bytes / GIB:.1f} GiB of free memory cannot hold {ranks} "
            "worker(s). Try a lower --tp, or closing other programs."
        )


def _best_split(sizer: Sizer, options: Options, machines: Sequence[Machine], wanted: int | None = None) -> Budget:
    """Return the fastest split that holds the wanted context, or else the one that holds the longest."""
    placement = place(options, machines, sizer.model.dtype)
    wanted, tried = wanted or options.max_model_len or sizer.model.spec.max_context, []
    if keeps_its_shards(sizer.model, options) and not options.tensor_split:
        # Each rank then reads only its own files, which is what the folder was made for.
        as_converted = _budget(sizer, options, machines, placement, None)
        if as_converted.fits and _are_alike(_speeds(as_converted)):
            return as_converted
    for budget in _candidates(sizer, options, machines, placement):
        if budget.longest_context >= wanted:
            return budget
        tried.append(budget)
    return max(tried, key=lambda budget: (budget.longest_context, -_worst_excess(budget)))


def _candidates(sizer: Sizer, options: Options, machines: Sequence[Machine], placement: Placement) -> Iterator[Budget]:
    """Yield splits from the fastest to the roomiest. They ignore --max-model-len, so the longest can be asked for."""

    def budget(shares: Sequence[float], whole_groups: bool = False) -> Budget:
        return _budget(sizer, options, machines, placement, SplitRatios(tuple(shares), options.pp_size, whole_groups))

    even = budget(options.tensor_split or [1] * options.ranks)
    if options.tensor_split or len(placement.sharers) == 1:
        yield even
        return
    by_time = _normalized(_speeds(even))
    fastest = even if _are_alike(by_time) else budget(by_time)
    yield fastest

    by_memory = _normalized([max(_room(even, rank), 1) for rank in range(options.ranks)])
    if not _are_alike([memory / time for memory, time in zip(by_memory, by_time, strict=True)]):
        for blend in _BLENDS:
            yield budget([(1 - blend) * time + blend * memory for time, memory in zip(by_time, by_memory, strict=True)])
    has_groups = placement.tp_size > 1 and any(
        group_length(layer, axis) > 1 for layer in even.spec.layers for axis in layer.axes
    )
    for whole_groups in (False, True) if has_groups else (False,):
        shares = [1.0] * options.ranks if _are_alike(by_memory) and options.pp_size == 1 else by_memory
        for _ in range(1 if _are_alike(shares) and options.pp_size == 1 else _REFINEMENTS):
            yield (latest := budget(shares, whole_groups))
            shares = _normalized([share * _slack(latest, rank) for rank, share in enumerate(shares)])


def _budget(
    sizer: Sizer, options: Options, machines: Sequence[Machine], placement: Placement, ratios: SplitRatios | None
) -> Budget:
    return Budget(sizer.model.spec, options, machines, placement, plan_ranks(sizer, options, placement.dtype, ratios))


def _speeds(budget: Budget) -> list[float]:
    """Return each rank's relative decode speed: its memory bandwidth or, if unknown, its GPU's size or its threads."""
    rank_devices = budget.placement.rank_devices
    if all(rank_device.gpu and rank_device.gpu.bytes_per_s for rank_device in rank_devices):
        speeds = [rank_device.gpu.bytes_per_s or 0 for rank_device in rank_devices if rank_device.gpu]
    else:
        speeds = [
            rank_device.gpu.total_bytes if rank_device.gpu else rank_device.threads for rank_device in rank_devices
        ]
    return [speed / (_sharer_count(budget, rank) if rank_devices[rank].gpu else 1) for rank, speed in enumerate(speeds)]


def _room(budget: Budget, rank: int) -> float:
    """Return the bytes that a rank has for weights and KV cache."""
    fixed = budget.rank_bytes(rank, 0)
    return budget.allowed_bytes(rank) / _sharer_count(budget, rank) - fixed.overhead_bytes - fixed.activation_bytes


def _slack(budget: Budget, rank: int) -> float:
    """Return the factor by which a rank's share could grow, at the longest context that fits."""
    held, offload = budget.rank_bytes(rank, budget.longest_context), budget.plans[rank].offload
    return max(_room(budget, rank) + offload.host_bytes, 1) / (held.weight_bytes + held.kv_bytes + offload.host_bytes)


def _worst_excess(budget: Budget) -> int:
    return max(budget.needed_bytes(ranks, 0) - budget.allowed_bytes(ranks[0]) for ranks in budget.placement.sharers)


def _sharer_count(budget: Budget, rank: int) -> int:
    return sum(
        rank_device.memory == budget.placement.rank_devices[rank].memory
        for rank_device in budget.placement.rank_devices
    )


def _normalized(values: Sequence[float]) -> list[float]:
    total = sum(values)
    return [value / total for value in values]


def _are_alike(values: Sequence[float]) -> bool:
    return max(values) <= (1 + _SAME) * min(values)
