"""Suggests the smallest changes that make a model fit. Each is checked by planning with it."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch

from qkernels import PAGE_TOKENS

from ..config.options import FEWEST_BITS, GIB, Options
from ..loaders import OutOfMemoryError, QinferError, Sizer
from .budget import LEAST_CONTEXT, Budget
from .draft_models import has_draft_weights
from .formats import format_flags, format_name
from .hardware import Machine
from .host_experts import expert_layers
from .search import best_budget

_MOST_RANKS = 64
_USEFUL_CARD_BYTES = 3 * GIB // 2
_HIGH_UTILIZATION = 0.97
_SMALL_STEP_TOKENS, _FEW_SEQUENCES = 256, 8
_GOOD_BITS, _POOR_BITS = 4.25, 3.25

# A flag that saves memory, and the options that it sets.
_Saving = tuple[str, dict[str, object]]


@dataclass(frozen=True, slots=True)
class Remedy:
    """Options and machines to try instead, with the flags and words that describe the change."""

    options: Options
    machines: Sequence[Machine]
    flags: tuple[str, ...] = ()
    other_cards: str = ""

    def __str__(self) -> str:
        return " and ".join(filter(None, [self.other_cards, " ".join(self.flags)]))

    def with_flag(self, flag: str, **changes: object) -> "Remedy":
        return replace(self, options=replace(self.options, **changes), flags=(*self.flags, flag))  # type: ignore[arg-type]


def refusal(sizer: Sizer, budget: Budget) -> OutOfMemoryError:
    remedies = "; or ".join(map(str, advise(sizer, budget)))
    way_out = f"It would fit with {remedies}." if remedies else "Close other programs, or use a smaller model."
    return OutOfMemoryError(f"Out of memory: {shortage(budget)} {way_out}")


def shortage(budget: Budget) -> str:
    """Return a sentence that says why the model does not fit."""
    if budget.host_shortage:
        needed, free = budget.host_shortage
        return f"the workers need {needed / GIB:.1f} GiB of host memory, where {free / GIB:.1f} GiB are free."
    context = budget.context
    ranks = max(
        budget.placement.sharers, key=lambda own: budget.needed_bytes(own, context) - budget.allowed_bytes(own[0])
    )
    rank_device, name = budget.placement.rank_devices[ranks[0]], format_name(budget.spec, budget.options)
    name = f"{bits:g} bits" if (bits := budget.options.average_bits) else name
    where = f"{rank_device.device} ({rank_device.gpu.name})" if rank_device.gpu else "the CPU"
    where += f" of node {rank_device.node}" if len(budget.machines) > 1 else ""
    return (
        f"{'unquantized' if name == 'none' else f'in {name}'} and with a context of {context}, the model needs "
        f"{_amount(budget.needed_bytes(ranks, context))} on {where}, where {_amount(budget.allowed_bytes(ranks[0]))} "
        "may be used."
    )


def advise(sizer: Sizer, budget: Budget) -> list[Remedy]:
    """Return changes of which any one is enough. Those that lose much quality come last."""
    remedies = _Adviser(sizer, budget).remedies()
    return sorted(remedies, key=lambda remedy: (remedy.options.average_bits or math.inf) < _POOR_BITS)


def with_host_experts(sizer: Sizer, start: Remedy) -> Remedy | None:
    """Return `start` with experts in RAM, if that fits. An unquantized model gets the bits that suit them."""
    spec, options = sizer.model.spec, start.options
    if options.cpu_experts or not expert_layers(spec):
        return None
    remedy = start.with_flag("--cpu-experts auto", cpu_experts="auto")
    if not spec.format and options.quantization in (None, "none", "int"):
        remedy = replace(remedy, options=remedy.options.quantized_as("auto"))
    try:
        budget = best_budget(sizer, remedy.options, remedy.machines)
    except QinferError:  # the C kernels cannot read these experts
        return None
    if remedy.options.quantization == "auto" and not spec.format:
        flags = tuple(flag for flag in remedy.flags if not flag.startswith("--quant "))
        remedy = replace(remedy, flags=(format_flags(budget.options), *flags))
    return replace(remedy, options=budget.options) if budget.fits and budget.options.cpu_experts else None


class _Adviser:
    def __init__(self, sizer: Sizer, budget: Budget) -> None:
        self._sizer, self._budget = sizer, budget
        self._as_asked = Remedy(budget.options, budget.machines)
        # With torchrun, the ranks are given.
        self._may_change_ranks = budget.machines[0].ranks is None

    def remedies(self) -> list[Remedy]:
        """Return changes that fit. If no small one does, also try them on top of all the savings."""
        if self._budget.host_shortage and self._budget.options.cpu_experts:
            return list(self._for_short_ram())
        small = list(self._small_changes(self._as_asked))
        found = [*small, *self._large_changes(self._as_asked)]
        for start in () if small else self._frugal_starts():
            if small := [start] if self._fits(start) else list(self._small_changes(start)):
                return [*small, *found]
        if not small and (smaller := self._in_four_bits(self._as_asked)):
            found += self._large_changes(smaller)
        return list({str(remedy): remedy for remedy in found}.values())

    def _for_short_ram(self) -> Iterator[Remedy]:
        asked = self._as_asked
        if self._fits(fewer := asked.with_flag("--cpu-experts auto", cpu_experts="auto")):
            yield fewer
        roomy = replace(asked, machines=[replace(machine, free_host_bytes=None) for machine in asked.machines])
        if self._fits(roomy) and self._budget.host_shortage:
            yield replace(roomy, other_cards=f"{math.ceil(self._budget.host_shortage[0] / GIB)} GiB of free RAM")
        without = replace(asked, options=replace(asked.options, cpu_experts=None), other_cards="no --cpu-experts")
        if self._may_change_ranks and (count := self._cards_to_add(without)):
            yield self._with_more_cards(without, count)

    def _small_changes(self, start: Remedy) -> Iterator[Remedy]:
        if (spread := self._on_idle_cards(start)) and self._fits(spread):
            yield spread
        yield from self._fewest_savings(start)
        if fewer_bits := self._in_fewer_bits(start):
            yield fewer_bits
        longest = self._plan(start).longest_context // PAGE_TOKENS * PAGE_TOKENS
        if longest >= min(LEAST_CONTEXT, self._budget.least_context // 2) > 0:
            yield start.with_flag(f"--max-model-len {longest}", max_model_len=longest)

    def _fewest_savings(self, start: Remedy) -> list[Remedy]:
        """Return each saving that is enough alone or, if none is, the first of the smallest combinations that are."""
        savings = list(self._savings(start))

        def with_all(chosen: Sequence[_Saving]) -> Remedy:
            return reduce(lambda remedy, saving: remedy.with_flag(saving[0], **saving[1]), chosen, start)

        if not savings or not self._fits(with_all(savings)):
            return []
        if alone := [remedy for saving in savings if self._fits(remedy := with_all([saving]))]:
            return alone
        choices = (each for count in range(2, len(savings) + 1) for each in itertools.combinations(savings, count))
        return [next(filter(self._fits, map(with_all, choices)))]

    def _large_changes(self, start: Remedy) -> Iterator[Remedy]:
        if not self._budget.placement.on_gpu:
            return
        if self._fits(start := self._on_idle_cards(start) or start):
            return
        if in_ram := with_host_experts(self._sizer, start):
            yield in_ram
        all_gib = math.ceil(sum(plan.weight_bytes + plan.offload.host_bytes for plan in self._plan(start).plans) / GIB)
        # More offload always helps the GPUs, so search without the host's limit, and check that afterwards.
        roomy_hosts = [replace(machine, free_host_bytes=None) for machine in start.machines]

        def offloading(gib: int) -> Remedy:
            return start.with_flag(f"--cpu-offload-gb {gib}", cpu_offload_gb=gib)

        gib = _least(range(1, all_gib + 1), lambda gib: self._fits(replace(offloading(gib), machines=roomy_hosts)))
        if gib and self._fits(offloading(gib)):
            yield offloading(gib)
        if self._may_change_ranks and (count := self._cards_to_add(start)):
            yield self._with_more_cards(start, count)

    def _frugal_starts(self) -> Iterator[Remedy]:
        """Yield remedies to build on: all the cards, and then every saving too."""
        start = self._as_asked
        if spread := self._on_idle_cards(start):
            yield (start := spread)
        for flag, changes in list(self._savings(start)):
            start = start.with_flag(flag, **changes)
        if start.flags:
            yield start

    def _savings(self, start: Remedy) -> Iterator[_Saving]:
        options, budget = start.options, self._budget
        if has_draft_weights(options):
            yield "--draft lookup", {"draft": "lookup"}
        if options.kv_cache == "plain":
            yield "--kv-cache fp8", {"kv_cache": "fp8"}
        has_wide_tables = not (options.quantize_head or options.average_bits or options.head_bits)
        if has_wide_tables and self._sizer.model.embedding.layout.kind == "dense":
            yield "--quantize-head", {"quantize_head": True}
        if (options.dtype or budget.placement.dtype) == torch.float32:
            yield "--dtype float16", {"dtype": torch.float16}
        if (options.max_num_batched_tokens or budget.step_tokens) > _SMALL_STEP_TOKENS:
            sequences = min(options.max_num_seqs, _FEW_SEQUENCES)
            flags = f"--max-num-batched-tokens {_SMALL_STEP_TOKENS} --max-num-seqs {sequences}"
            yield flags, {"max_num_batched_tokens": _SMALL_STEP_TOKENS, "max_num_seqs": sequences}
        if options.gpu_memory_utilization < _HIGH_UTILIZATION:
            yield f"--gpu-memory-utilization {_HIGH_UTILIZATION}", {"gpu_memory_utilization": _HIGH_UTILIZATION}

    def _in_fewer_bits(self, start: Remedy) -> Remedy | None:
        """Return `start` with the most bits that fit, unless the checkpoint is quantized or none do."""
        if self._budget.spec.format or start.options.average_bits == FEWEST_BITS:
            return None
        start = self._with_head_as_asked(start)
        best = self._plan(replace(start, options=start.options.quantized_as("auto")))
        return self._in_format(start, best.options) if best.fits else None

    def _in_four_bits(self, start: Remedy) -> Remedy | None:
        """Return `start` in the smallest size that is still good, if it is now in 8 bits or more."""
        options = start.options
        if self._budget.spec.format or (options.average_bits or 16) < 8:
            return None
        is_large = options.quantization in (None, "none", "fp8", "int8", "int")
        return self._in_format(start, options.quantized_as("int", _GOOD_BITS)) if is_large else None

    def _in_format(self, start: Remedy, options: Options) -> Remedy:
        return replace(start, options=options).with_flag(format_flags(options))

    def _with_head_as_asked(self, start: Remedy) -> Remedy:
        """Take back the saving of --quantize-head, since mixed widths choose better for the head by themselves."""
        options = replace(start.options, quantize_head=self._budget.options.quantize_head)
        return replace(start, options=options, flags=tuple(flag for flag in start.flags if flag != "--quantize-head"))

    def _on_idle_cards(self, start: Remedy) -> Remedy | None:
        """Return `start` with one rank per GPU, leaving out GPUs that are too full to help."""
        if not self._may_change_ranks:
            return None
        [machine] = start.machines
        gpus = machine.gpus if self._budget.placement.on_gpu else ()
        roomy = [index for index, gpu in enumerate(gpus) if gpu.available_bytes >= _USEFUL_CARD_BYTES]
        if roomy and len(roomy) < len(gpus):
            fewer = replace(machine, gpus=tuple(gpus[index] for index in roomy))
            words = f"only GPU {', '.join(map(str, roomy))} (set CUDA_VISIBLE_DEVICES)"
            return self._on_ranks(replace(start, machines=[fewer], other_cards=words), len(roomy))
        cards = len(gpus) or 1
        return None if cards == start.options.ranks and not start.options.tensor_split else self._on_ranks(start, cards)

    def _cards_to_add(self, start: Remedy) -> int | None:
        """Return how many more GPUs make it fit. Large plans are slow, so search from where the weights just fit."""
        budget, gpus = self._plan(start), start.machines[0].gpus
        idle = budget.rank_bytes(0, 0)
        rooms = [gpu.total_bytes * start.options.gpu_memory_utilization - idle.overhead_bytes for gpu in gpus]
        if max(rooms) <= 0:
            return None
        lacking = sum(plan.weight_bytes for plan in budget.plans) - sum(rooms)
        first, step = 1 if start.options.cpu_offload_gb else max(math.floor(0.95 * lacking / max(rooms)), 1), 1
        while len(gpus) + (last := first + step - 1) <= _MOST_RANKS:
            if self._fits(self._with_more_cards(start, last)):
                return _least(range(first, last), lambda n: self._fits(self._with_more_cards(start, n))) or last
            first, step = last + 1, 2 * step
        return None

    def _with_more_cards(self, start: Remedy, count: int) -> Remedy:
        [machine] = start.machines
        card = replace(max(machine.gpus, key=lambda gpu: gpu.total_bytes), free_bytes=None, uuid="")
        larger = replace(machine, gpus=machine.gpus + (card,) * count)
        words = f"one more {card.name}" if count == 1 else f"{count} more {card.name}s"
        words = ", ".join(filter(None, [start.other_cards, words]))
        return self._on_ranks(replace(start, machines=[larger], other_cards=words), len(larger.gpus))

    def _on_ranks(self, start: Remedy, ranks: int) -> Remedy:
        asked = self._budget.options
        flag = f"--tp {ranks}" + " --pp 1" * (asked.pp_size > 1)
        if asked.tensor_split and "--tensor-split" not in start.other_cards:
            start = replace(start, other_cards=", ".join(filter(None, [start.other_cards, "no --tensor-split"])))
        others = replace(start, flags=tuple(each for each in start.flags if not each.startswith("--tp ")))
        return replace(others, options=start.options.on_ranks(ranks)).with_flag(flag)

    def _plan(self, remedy: Remedy) -> Budget:
        return best_budget(self._sizer, remedy.options, remedy.machines)

    def _fits(self, remedy: Remedy) -> bool:
        return self._plan(remedy).fits


def _least(numbers: range, holds: Callable[[int], bool]) -> int | None:
    place = bisect.bisect_left(numbers, True, key=holds)
    return numbers[place] if place < len(numbers) else None


def _amount(nbytes: int) -> str:
    return f"{nbytes / GIB:.1f} GiB" if nbytes >= GIB else f"{nbytes / 2**20:.0f} MiB"
