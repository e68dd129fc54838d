"""`qinfer plan`: what it prints."""

import itertools
import math
import textwrap
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..config.options import GIB
from ..utils.terminal import escape_controls
from ..workflows.plan import PlanReport, RankReport

# For each segment of a memory bar: its name, colour, character and ASCII fallback.
_PARTS = (
    ("weights", "blue", "█", "#"),
    ("cache", "green", "▓", "="),
    ("activations", "yellow", "▒", "+"),
    ("runtime", "magenta", "░", "~"),
    ("free", "bright_black", "·", "."),
)
_WIDEST_BAR, _NARROWEST_BAR, _NARROWEST_TEXT = 40, 8, 20
# The width of the five columns of numbers, with the space before each.
_FIGURES_WIDTH = 47
_WIDEST_LINE = 200
# Words for a KL divergence below each limit.
_LOSSES = (
    (0.003, "almost no loss"),
    (0.03, "a small loss"),
    (0.15, "a clear loss"),
    (math.inf, "a heavy loss, so a smaller model may do better"),
)
_LINKS = {
    "measured": "as `qinfer doctor` measured",
    "nvlink": "estimate for NVLink",
    "pcie": "estimate for peer-to-peer over PCIe",
    "host": "estimate for cards with no peer-to-peer",
}


def show(plan: PlanReport) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    setting = f"unquantized ({plan.dtype})" if plan.quant == "none" else f"in {escape_controls(plan.quant)}"
    setting = f"in {plan.bits:g} bits" if plan.bits else setting
    ranks = f"{len(plan.ranks)} rank{'s' * (len(plan.ranks) > 1)}" + f" in {plan.pp} stages" * (plan.pp > 1)
    verdict = ("fits", "bold green") if plan.fits else ("does not fit", "bold red")
    console.print(Text.assemble((plan.model, "bold"), " ", verdict, f" {setting} on {ranks}."), soft_wrap=True)
    console.print()
    # A terminal that is too narrow even for the figures wraps them. They are never cut.
    wide = Console(width=max(console.width, _WIDEST_LINE), markup=False, highlight=False, emoji=False)
    wide.print(_bars(plan, console))
    console.print()

    facts = list(_facts(plan))
    indent = max(len(label) for label, _ in facts) + 2
    for label, text in facts:
        lines = textwrap.wrap(
            escape_controls(text), max(console.width - indent, _NARROWEST_TEXT), break_on_hyphens=False
        )
        console.print(Text.assemble((label.ljust(indent), "bold"), f"\n{' ' * indent}".join(lines)), soft_wrap=True)
    if plan.command:
        # Unwrapped, so that it can be copied.
        console.print(Text.assemble("\n", (plan.command, "bold cyan")), soft_wrap=True)


def _bars(plan: PlanReport, console: Console) -> Table:
    marks = [each[3 if console.options.ascii_only else 2] for each in _PARTS]
    labels = [
        f"{index} {rank.name or 'CPU'}".replace("NVIDIA ", "").replace("GeForce ", "")
        for index, rank in enumerate(plan.ranks)
    ]
    width = max(min(console.width - _FIGURES_WIDTH - max(map(len, labels)) - 2, _WIDEST_BAR), _NARROWEST_BAR)
    largest = max(max(rank.total_bytes, rank.capacity_bytes) for rank in plan.ranks)
    unit, unit_name = (GIB, "GiB") if max(rank.total_bytes for rank in plan.ranks) >= GIB else (1 << 20, "MiB")

    table = Table(box=None, padding=(0, 0, 0, 1), pad_edge=False, header_style="")
    table.add_column(unit_name, no_wrap=True)
    table.add_column(no_wrap=True)
    for (name, colour, *_), mark in zip(_PARTS, marks, strict=True):
        table.add_column(Text.assemble((mark, colour), name), justify="right", no_wrap=True)
    for label, rank in zip(labels, plan.ranks, strict=True):
        sizes, bar = _sizes(rank), Text()
        edges = [round(width * edge / largest) for edge in itertools.accumulate(sizes, initial=0)]
        for (_, colour, *_), mark, (start, stop) in zip(_PARTS, marks, itertools.pairwise(edges), strict=True):
            bar.append(mark * (stop - start), colour)
        if rank.total_bytes > rank.capacity_bytes:
            bar.stylize("red", min(edges[-1], len(bar) - 1))
        table.add_row(label, bar, *(Text(f"{size / unit:.2f}", "red" if size < 0 else "") for size in sizes))
    return table


def _sizes(rank: RankReport) -> list[int]:
    free_bytes = rank.capacity_bytes - rank.total_bytes
    return [rank.weight_bytes, rank.kv_bytes, rank.activation_bytes, rank.overhead_bytes, free_bytes]


def _facts(plan: PlanReport) -> Iterator[tuple[str, str]]:
    if plan.reason:
        yield "Why", plan.reason[0].upper() + plan.reason[1:]
        yield from (("or with" if index else "It fits with", remedy) for index, remedy in enumerate(plan.advice))
        if any("--kv-cache fp8" in remedy for remedy in plan.advice):
            yield "Cache", "int8 takes the same room as fp8, and loses less"
        if any("--cpu-offload-gb" in remedy for remedy in plan.advice):
            yield "Offload", "takes that much host memory for each rank, and is slow. Plan with it to see how slow"
        return
    most = (
        "all that the model has" if plan.max_context == plan.model_context else f"of the model's {plan.model_context:,}"
    )
    asked = f"{plan.context:,} tokens as asked; at most " if plan.context != plan.max_context else ""
    yield "Context", f"{asked}{plan.max_context:,} tokens, {most}"
    yield (
        "Memory",
        f"{plan.gpu_memory_utilization:.0%} may be used, and is shown; activations and runtime are estimates",
    )
    if plan.idle_gpus:
        yield "Idle", f"{plan.idle_gpus} more card(s), since --tp times --pp is {len(plan.ranks)}"
    if plan.pp > 1:
        yield "Layers", ", ".join(str(rank.layers) for rank in plan.ranks[:: plan.tp])
    short, full = plan.decode_tokens_per_s, plan.decode_tokens_per_s_at_context
    if short and full:
        basis = "bandwidth and links" if plan.links else "bandwidth"
        yield "Decode", f"estimate from {basis}: up to {_speed(short)} tokens/s, {_speed(full)} at full context"
    else:
        yield "Decode", "no estimate, since the bandwidth of the memory is not known"
    yield from _split_facts(plan)
    if state_bytes := sum(rank.state_bytes for rank in plan.ranks):
        counted = "the cache counts one, two snapshots, and any that --draft reserves"
        yield "State", f"{state_bytes / 2**20:,.0f} MiB for each sequence; {counted}"
    if experts := plan.cpu_experts:
        ram = f"{experts.ram_bytes / GIB:.1f} GiB of RAM, taken to be read at {experts.ram_bytes_per_s / 1e9:.0f} GB/s"
        yield "Experts", f"on the CPU for {experts.layers} of {experts.expert_layers} layers, with {ram}"
    elif offloaded := sum(rank.offloaded_bytes for rank in plan.ranks):
        without = plan.decode_tokens_per_s_without_offload
        cost = f", which costs {1 - short / without:.0%} of the speed (estimate)" if short and without else ""
        yield "Offload", f"{offloaded / GIB:.2f} GiB in host memory{cost}"
    if plan.estimated_kl:
        words = next(words for limit, words in _LOSSES if plan.estimated_kl < limit)
        yield "Quality", f"estimate from size and widths: {words}, a KL of about {plan.estimated_kl:.1g}"
    if other := plan.alternative:
        speed = (
            f", at up to {_speed(other.decode_tokens_per_s)} tokens/s (estimate)" if other.decode_tokens_per_s else ""
        )
        room = f"with experts in {other.ram_bytes / GIB:.1f} GiB of RAM it keeps {other.bits:g} bits{speed}"
        yield "Better", f"{room}: {other.command}"


def _split_facts(plan: PlanReport) -> Iterator[tuple[str, str]]:
    if not (plan.links and plan.splits):
        return
    links, own = plan.links, plan.splits[0]
    costs = f"a sum takes {links.small_seconds * 1e6:.0f} microseconds, and large ones move"
    cure = ". `qinfer doctor` measures yours" * (links.source != "measured")
    yield "Links", f"{_LINKS[links.source]}: {costs} {links.large_bytes_per_s / 1e9:.1f} GB/s{cure}"
    decode, prompts = plan.quickest_for_decode, plan.quickest_for_prompts
    verdict = "both for decoding and" if decode == prompts else f"for decoding, and {prompts}"
    yield "Split", f"expect {decode} to be quicker {verdict} for long prompts"
    for other in plan.splits[1:]:
        decoding = other.decode_tokens_per_s / own.decode_tokens_per_s
        reading = other.prefill_tokens_per_s / own.prefill_tokens_per_s
        speeds = f"{decoding:.2f} times this plan's speed in decoding, and {reading:.2f} times"
        room = f"; its context is {other.context:,} tokens" * (other.context < own.context)
        room = room if other.fits else "; but it does not fit with these options"
        yield "", f"estimate for {other.flags}: {speeds} for a prompt of {other.prompt_tokens:,} tokens{room}"


def _speed(tokens_per_s: float) -> str:
    return f"{tokens_per_s:,.0f}" if tokens_per_s >= 10 else f"{tokens_per_s:.2g}"
