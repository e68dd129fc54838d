"""Builds the report of `qinfer plan`, from the same memory budget that `qinfer run` uses."""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from ..config.declarations import PLAIN_OPTIONS
from ..config.options import GIB, Options, as_flags, spelled
from ..config.validation import number
from ..loaders import STATE, QinferError, Sizer, open_headers_only, warn_of_requantizing
from ..planning.advice import Remedy, advise, shortage, with_host_experts
from ..planning.budget import Budget
from ..planning.cards import parse_gpus
from ..planning.draft_models import with_draft
from ..planning.formats import format_name
from ..planning.hardware import Machine, measure_host_bandwidth, this_machine
from ..planning.host_experts import expert_layers, host_expert_layers
from ..planning.links import LinkSource, link_cost
from ..planning.load_plan import budget_for, checked_spec, find_source
from ..planning.speed import USUAL_HOST_BYTES_PER_S, decode_bound
from ..planning.splits import Split, compare_splits
from ..planning.widths import estimated_kl

# The share of the loss that is left after calibration.
_GPTQ_GAIN = 0.5
# The share of --ram that the system and other programs are taken to leave free.
_USABLE_RAM, _MOST_RAM_GIB = 0.9, 100_000
# Below this, the loss of quality is worth more than the speed that experts in RAM cost.
_FEW_BITS = 4


@dataclass(frozen=True, slots=True)
class RankReport:
    device: str
    name: str | None  # of the card
    layers: int
    weight_bytes: int
    kv_bytes: int
    activation_bytes: int
    overhead_bytes: int
    total_bytes: int
    capacity_bytes: int  # the most that the rank may use
    offloaded_bytes: int
    state_bytes: int  # of one sequence's recurrent state. `kv_bytes` holds three, or more with --draft


@dataclass(frozen=True, slots=True)
class HostExpertReport:
    """Experts in RAM."""

    layers: int
    expert_layers: int  # that the model has
    ram_bytes: int  # that the workers need in all
    ram_bytes_per_s: float  # that the estimates assume


@dataclass(frozen=True, slots=True)
class Alternative:
    """A plan with experts in RAM, which keeps more bits than the cards alone can hold."""

    command: str
    bits: float | None
    ram_bytes: int
    decode_tokens_per_s: float | None


@dataclass(frozen=True, slots=True)
class LinkReport:
    """The cost of a sum over all the cards."""

    source: LinkSource  # "measured", or the kind of link that the estimate assumes
    small_seconds: float
    large_bytes_per_s: float


@dataclass(frozen=True, slots=True)
class PlanReport:
    """The result of `qinfer plan`. Speeds are upper bounds for one sequence, or None if a bandwidth is unknown."""

    model: str
    fits: bool
    quant: str
    bits: float | None  # the average of --quant int
    estimated_kl: float | None  # of the weights from the unquantized model
    dtype: str
    tp: int
    pp: int
    context: int  # the tokens that `kv_bytes` hold
    max_context: int
    model_context: int
    gpu_memory_utilization: float
    ranks: list[RankReport]
    idle_gpus: int
    decode_tokens_per_s: float | None
    decode_tokens_per_s_at_context: float | None
    decode_tokens_per_s_without_offload: float | None
    links: LinkReport | None
    splits: list[Split]  # its own first
    quickest_for_decode: str | None  # the flags of one of the splits that fit
    quickest_for_prompts: str | None
    cpu_experts: HostExpertReport | None
    alternative: Alternative | None
    command: str | None
    reason: str | None
    advice: list[str]


def forecast(
    options: Options, cards: str | None, ram_gib: float | None = None, ram_gb_per_s: float | None = None
) -> PlanReport:
    if cards is not None and options.device == "cpu":
        raise QinferError("--gpus and --device cpu contradict each other. Leave one out.")
    machine = this_machine(with_gpus=options.device != "cpu") if cards is None else Machine(parse_gpus(cards))
    if ram_gib is not None:
        ram_bytes = number("--ram", ram_gib, 0, _MOST_RAM_GIB, above_low=True) * GIB
        machine = replace(machine, free_host_bytes=int(ram_bytes * _USABLE_RAM))
    host_bandwidth = ram_gb_per_s and 1e9 * ram_gb_per_s
    if ram_gb_per_s is not None:
        number("--ram-bandwidth", ram_gb_per_s, 0, above_low=True)
    source = find_source(options, machine if cards else None)
    sizer = Sizer(with_draft(open_headers_only(source, checked_spec(source, options)), options, downloads=False))
    warn_of_requantizing(sizer.model.spec.gguf)
    options = replace(options, quantization=options.quantization or "auto")
    if machine.gpus and not options.tp_size_given:
        options = replace(options, tp_size=max(len(machine.gpus) // options.pp_size, 1), tp_size_given=True)

    budget = budget_for(sizer, options, [machine])
    # With a short context the split may favour speed, so the longest context needs a plan of its own.
    roomiest = (
        budget_for(sizer, replace(budget.options, max_model_len=None), [machine]) if options.max_model_len else budget
    )
    if not host_bandwidth and cards is None and (not machine.gpus or expert_layers(budget.spec)):
        host_bandwidth = measure_host_bandwidth()
    splits = compare_splits(sizer, budget) if budget.fits else []
    return PlanReport(
        model=options.model,
        fits=budget.fits,
        quant=format_name(budget.spec, budget.options),
        bits=budget.options.average_bits,
        estimated_kl=None if budget.spec.format else _estimated_kl(budget),
        dtype=spelled(budget.placement.dtype),
        tp=budget.options.tp_size,
        pp=options.pp_size,
        context=budget.context,
        max_context=roomiest.longest_context,
        model_context=budget.spec.max_context,
        gpu_memory_utilization=options.gpu_memory_utilization,
        ranks=list(_ranks(budget)),
        idle_gpus=max(len(machine.gpus) - len(budget.plans), 0),
        decode_tokens_per_s=decode_bound(budget, 0, host_bandwidth),
        decode_tokens_per_s_at_context=decode_bound(budget, budget.context, host_bandwidth),
        decode_tokens_per_s_without_offload=decode_bound(budget, 0, host_bandwidth, with_offload=False),
        links=_links(budget),
        splits=splits,
        quickest_for_decode=_quickest(splits, lambda split: split.decode_tokens_per_s),
        quickest_for_prompts=_quickest(splits, lambda split: split.prefill_tokens_per_s),
        cpu_experts=_host_experts(budget, host_bandwidth),
        alternative=_alternative(sizer, budget, host_bandwidth) if options.quantization == "auto" else None,
        command=_run_line(budget) if budget.fits else None,
        reason=None if budget.fits else shortage(budget),
        advice=[] if budget.fits else _advice(sizer, budget, options),
    )


def _host_experts(budget: Budget, host_bandwidth: float | None) -> HostExpertReport | None:
    if not (layers := host_expert_layers(budget.spec, budget.options)):
        return None
    bandwidth = host_bandwidth or USUAL_HOST_BYTES_PER_S
    return HostExpertReport(len(layers), len(expert_layers(budget.spec)), budget.host_bytes(0), bandwidth)


def _alternative(sizer: Sizer, budget: Budget, host_bandwidth: float | None) -> Alternative | None:
    bits = budget.options.average_bits or math.inf
    if not (budget.fits and budget.placement.on_gpu and bits < _FEW_BITS):
        return None
    remedy = with_host_experts(sizer, Remedy(budget.options, budget.machines))
    if not remedy or (remedy.options.average_bits or 0) <= bits:
        return None
    other = budget_for(sizer, remedy.options, remedy.machines)
    speed = decode_bound(other, 0, host_bandwidth)
    return Alternative(_run_line(other), other.options.average_bits, other.host_bytes(0), speed)


def _advice(sizer: Sizer, budget: Budget, asked: Options) -> list[str]:
    """Return ways to make the model fit. Each keeps --quant auto if the plan used it, since `run` does not unasked."""
    picked = asked.quantization == "auto" and budget.spec.format is None
    remedies = advise(sizer, budget)
    named = [each.with_flag("--quant auto") if picked and "--quant " not in str(each) else each for each in remedies]
    return list(map(str, named)) or ["a smaller model, or more memory"]


def _estimated_kl(budget: Budget) -> float | None:
    kl = estimated_kl(budget.plans[0].model, budget.plans[0].types)
    return kl * _GPTQ_GAIN if kl and budget.options.quantization == "gptq" else kl


def _links(budget: Budget) -> LinkReport | None:
    if not (cost := link_cost(budget.placement)):
        return None
    speed = cost.speed_over(len(budget.plans))
    return LinkReport(cost.source, speed.small_seconds, speed.large_bytes_per_s)


def _quickest(splits: Sequence[Split], speed: Callable[[Split], float]) -> str | None:
    return max((split for split in splits if split.fits), key=speed).flags if splits else None


def _ranks(budget: Budget) -> Iterator[RankReport]:
    """Yield each rank's report. Ranks that share a device divide its capacity in proportion to their needs."""
    sharers = {rank: ranks for ranks in budget.placement.sharers for rank in ranks}
    needs = [budget.rank_bytes(rank, budget.context) for rank in range(len(budget.plans))]
    for rank, (rank_device, plan, own) in enumerate(
        zip(budget.placement.rank_devices, budget.plans, needs, strict=True)
    ):
        together = sum(needs[other].total_bytes for other in sharers[rank])
        yield RankReport(
            device=str(rank_device.device),
            name=rank_device.gpu.name if rank_device.gpu else None,
            layers=len(plan.shard.own_layers),
            weight_bytes=own.weight_bytes,
            kv_bytes=own.kv_bytes,
            activation_bytes=own.activation_bytes,
            overhead_bytes=own.overhead_bytes,
            total_bytes=own.total_bytes,
            capacity_bytes=budget.allowed_bytes(rank) * own.total_bytes // together,
            offloaded_bytes=plan.offload.host_bytes,
            state_bytes=plan.page_bytes.get(STATE, 0),
        )


def _run_line(budget: Budget) -> str:
    """Return the `qinfer run` command that follows this plan."""
    options = budget.options
    flags = as_flags(
        quantization=None if options.quantization == "none" else options.quantization,
        **asdict(options.gptq) | {"bits": options.average_bits or options.gptq.bits},
        head_bits=options.head_bits,
        tensor_parallel_size=options.tp_size if max(options.tp_size, len(budget.plans[0].model.shards)) > 1 else None,
        pipeline_parallel_size=options.pp_size,
        tensor_split=options.tensor_split or None,
        kv_cache_dtype=None if options.kv_cache == "plain" else options.kv_cache,
        dtype=options.dtype,
        backend=options.backend,
        device=options.device,
        download_dir=options.download_dir,
        **{name: getattr(options, name) for name in PLAIN_OPTIONS},
    )
    return shlex.join(["qinfer", "run", options.model, *flags])
