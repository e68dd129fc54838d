"""How close does the cpu backend come to the memory's bandwidth, and to llama.cpp? Each MODEL must be a Llama.

All contenders are loaded at once and take turns, since a shared machine's speed drifts. Figures are medians.
"""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import click
import torch

from qkernels import GRID_KINDS, WeightKind, WeightLayout, load_backend
from qkernels.codecs import BlockKind
from qkernels.samples import least_seconds, packed, random_weight, usual_layout

from .contenders import Contender, Loaded, Qinfer, Transformers, describe_machine, in_fresh_process
from .llama_cpp_peer import LlamaCpp, as_gguf, describe_llama_cpp
from .loading import measure as measure_loading
from .models import as_gptq, model_folder

_DECODED_TOKENS = 32
# The type of llama.cpp that is nearest in size to each width.
_NEAREST_PEERS = {
    "int2": "Q2_K",
    "int3": "Q3_K_S",
    "int4": "Q4_0",
    "int5": "Q5_K_S",
    "int6": "Q6_K",
    "int7": "Q6_K",
    "int8": "Q8_0",
}
# Far more than a processor's caches hold.
_STREAMED_BYTES = 512 << 20
_CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class _Workload:
    prefill_tokens: int
    contexts: tuple[int, ...]
    rounds: int
    files: tuple[str, ...]

    @property
    def longest(self) -> int:
        return max(self.prefill_tokens, *self.contexts)


def print_matmuls(rounds: int) -> None:
    """Print one-token matmul bandwidths. The figure for weights in the CPU cache shows the compute limit."""
    plain = torch.ones(_STREAMED_BYTES // 4)
    print("| One-token matmul | GB/s | Plain read, GB/s | Ratio | In the cache, GB/s |\n" + "|---" * 5 + "|")
    kinds: tuple[WeightKind, ...] = ("dense", "fp8", "nf4", "int4", "int8", *GRID_KINDS.values(), *get_args(BlockKind))
    for kind in kinds:
        large, small = (usual_layout(kind, rows, 2048, torch.bfloat16) for rows in (8192, 1024))
        streamed, cached = _matmuls(large, _STREAMED_BYTES // large.nbytes, 1), _matmuls(small, 1, 100)
        turns = [(streamed(), plain.nbytes / least_seconds(plain.sum, _CPU), cached()) for _ in range(3 * rounds)]
        own, limit, unbound = (statistics.median(each) / 1e9 for each in zip(*turns, strict=True))
        ratio = statistics.median(one / other for one, other, _ in turns)
        print(f"| {kind} | {own:.1f} | {limit:.1f} | {ratio:.2f} | {unbound:.0f} |", flush=True)


def _matmuls(layout: WeightLayout, copies: int, passes: int) -> Callable[[], float]:
    """Return a function that measures these matmuls, in bytes per second."""
    backend, weight, x = load_backend("cpu"), random_weight(layout, _CPU), torch.randn(1, layout.columns).bfloat16()
    matrices = [packed(backend, layout, weight) for _ in range(copies)] * passes

    def multiply() -> None:
        for matrix in matrices:
            matrix.multiply(x)

    step = backend.capture(multiply)
    return lambda: layout.nbytes * len(matrices) / least_seconds(step, _CPU)


def _speeds(loaded: dict[str, Loaded], slow: str, work: _Workload) -> dict[str, list[float]]:
    """Tokens a second: in prefill, and in decode at each context. The slow contender only decodes a little."""
    speeds, firsts = defaultdict[tuple[str, int], list[float]](list), itertools.count(1)
    for column, context in enumerate([work.prefill_tokens, *work.contexts]):
        for _, (label, own) in itertools.product(range(work.rounds if column else min(work.rounds, 3)), loaded.items()):
            if label == slow and column != 1:
                continue
            # A new first token defeats the prefix cache.
            prompt, began = [0 if column else next(firsts), *range(context - 1)], time.perf_counter()
            times = (
                own.generate(prompt[:8], 3)
                if label == slow
                else own.generate(prompt, 1 + _DECODED_TOKENS * bool(column))
            )
            speeds[label, column].append(
                (len(times) - 1) / (times[-1] - times[0]) if column else context / (times[0] - began)
            )
    columns = range(1 + len(work.contexts))
    return {label: [statistics.median(speeds[label, column] or [0]) for column in columns] for label in loaded}


def _print_pairs(pairs: list[tuple[Contender, Contender]], folder: Path, work: _Workload) -> None:
    with ExitStack() as stack:
        loaded = {}
        for each in dict.fromkeys(itertools.chain.from_iterable(pairs)):
            each.import_libraries()
            is_gptq = isinstance(each, Qinfer) and each.quant == "gptq"
            own_folder = stack.enter_context(as_gptq(folder)) if is_gptq else folder
            loaded[each.label] = stack.enter_context(each.load(own_folder, work.longest + 2 * _DECODED_TOKENS))
            loaded[each.label].generate([1, 2], 2)
        speeds = _speeds(loaded, Transformers(nf4=True).label, work)

    sizes = {label: sum(own.weight_bytes) for label, own in loaded.items()}
    decodes = [f"Decode at {context}" for context in work.contexts]
    _print_header("Tokens/s", "MB", "Prefill", *decodes)
    for label, own in speeds.items():
        print(f"| {label} | {sizes[label] / 1e6:.0f} | {' | '.join(f'{each:.1f}' if each else '' for each in own)} |")
    _print_header("Ratio", "Over", "Prefill", *decodes, f"In bytes read at {work.contexts[0]}")
    for one, other in ((one.label, other.label) for one, other in pairs):
        ratios = [own / peer if peer else 0 for own, peer in zip(speeds[one], speeds[other], strict=True)]
        ratios.append(ratios[1] * sizes[one] / sizes[other])
        print(f"| {one} | {other} | {' | '.join(f'{each:.2f}' if each else '' for each in ratios)} |", flush=True)


def _print_header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n" + "|---" * len(names) + "|")


def print_formats(folder: Path, work: _Workload) -> None:
    q4, q8, bitsandbytes = LlamaCpp("Q4_0"), LlamaCpp("Q8_0"), Transformers(nf4=True)
    nf4, integers, fp8 = (Qinfer(quant, quantize_head=True) for quant in ("nf4", "gptq", "fp8"))
    two_ranks = Qinfer("nf4", 2, quantize_head=True)
    _print_pairs([(nf4, q4), (integers, q4), (fp8, q8), (nf4, bitsandbytes), (two_ranks, nf4)], folder, work)
    ours, theirs = (in_fresh_process(measure_loading, each, folder).seconds for each in (nf4, bitsandbytes))
    print(f"\nLoading as NF4: {ours:.1f} s; {bitsandbytes.label} takes {theirs / ours:.1f} times as long.", flush=True)


def print_widths(folder: Path, work: _Workload) -> None:
    _print_pairs(
        [(Qinfer(quant, quantize_head=True), LlamaCpp(peer)) for quant, peer in _NEAREST_PEERS.items()], folder, work
    )


def print_files(folder: Path, work: _Workload) -> None:
    """Both engines load the same GGUF file. Which attention is llama.cpp's quicker depends on the machine."""
    for quant in work.files:
        with as_gguf(folder, quant) as file:
            _print_pairs([(Qinfer(None), LlamaCpp(quant, flash)) for flash in (True, False)], file, work)


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--only", type=click.Choice(["matmuls", "formats", "widths", "files"]), help="Measure just this part.")
@click.option("--prefill", default=512, show_default=True, help="The tokens of the prompt that is timed.")
@click.option("--context", "contexts", default=(128, 1280), multiple=True, show_default=True, help="Decode after this.")
@click.option("--rounds", default=7, show_default=True, help="Turns for each contender; at most 3 of them in prefill.")
@click.option("--file", "files", default=("Q4_K_M", "MXFP4"), multiple=True, show_default=True, help="A type of GGUF.")
def main(
    models: tuple[str, ...],
    only: str | None,
    prefill: int,
    contexts: tuple[int, ...],
    rounds: int,
    files: tuple[str, ...],
) -> None:
    print(describe_machine(), *[describe_llama_cpp()] if models else [], "", sep="\n")
    if only in (None, "matmuls"):
        print_matmuls(rounds)
    for model in models:
        print(f"\n{model}", flush=True)
        with model_folder(model) as folder:
            for part, print_part in (("formats", print_formats), ("widths", print_widths), ("files", print_files)):
                if only in (None, part):
                    print_part(folder, _Workload(prefill, contexts, rounds, files))


if __name__ == "__main__":
    main()
