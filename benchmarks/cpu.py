"""How close does the cpu backend come to the memory's bandwidth, and to llama.cpp? Each MODEL must be a Llama.

All contenders are loaded at once and take turns, since a shared machine's speed drifts. Figures are medians.
"""

import itertools
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

import click
import torch

from qkernels import GRID_KINDS, WeightKind, WeightLayout, load_backend
from qkernels.codecs import BlockKind
from qkernels.samples import least_seconds, packed, random_weight, usual_layout

from .contenders import Contender, Qinfer, Transformers, describe_machine
from .llama_cpp_peer import LlamaCpp, as_gguf, describe_llama_cpp
from .models import as_gptq, model_folder
from .turns import Workload, print_pairs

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


def _compare(pairs: list[tuple[Contender, Contender]], folder: Path, work: Workload) -> None:
    with ExitStack() as stack:
        models = dict.fromkeys(itertools.chain.from_iterable(pairs), folder)
        for each in models:
            if isinstance(each, LlamaCpp):
                models[each] = stack.enter_context(as_gguf(folder, each.quant))
            elif isinstance(each, Qinfer) and each.quant == "gptq":
                models[each] = stack.enter_context(as_gptq(folder))
        print_pairs(pairs, models, work)


def print_formats(folder: Path, work: Workload) -> None:
    q4, q8 = LlamaCpp("Q4_0"), LlamaCpp("Q8_0")
    grid, nf4, integers, fp8 = (Qinfer(quant, quantize_head=True) for quant in ("int4", "nf4", "gptq", "fp8"))
    _compare([(grid, q4), (nf4, q4), (integers, q4), (fp8, q8)], folder, work)


def print_nf4(folder: Path, work: Workload) -> None:
    nf4, bitsandbytes = Qinfer("nf4", quantize_head=True), Transformers(nf4=True)
    _compare([(nf4, bitsandbytes), (Qinfer("nf4", 2, quantize_head=True), nf4)], folder, work)


def print_widths(folder: Path, work: Workload) -> None:
    _compare(
        [(Qinfer(quant, quantize_head=True), LlamaCpp(peer)) for quant, peer in _NEAREST_PEERS.items()], folder, work
    )


def print_file(folder: Path, quant: str, work: Workload) -> None:
    """Both engines load the same GGUF file."""
    with as_gguf(folder, quant) as file:
        pair = Qinfer(None), LlamaCpp(quant)
        print_pairs([pair], dict.fromkeys(pair, file), work)


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--only", type=click.Choice(["matmuls", "formats", "nf4", "widths", "files"]), help="Only this part.")
@click.option("--prefill", default=512, show_default=True, help="The tokens of the prompt that is timed.")
@click.option("--context", "contexts", default=(128, 1280), multiple=True, show_default=True, help="Decode after this.")
@click.option("--rounds", default=7, show_default=True, help="Turns for each contender.")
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
    work = Workload(prefill, contexts, rounds)
    for model in models:
        print(f"\n{model}", flush=True)
        with model_folder(model) as folder:
            for part, print_part in (("formats", print_formats), ("nf4", print_nf4), ("widths", print_widths)):
                if only in (None, part):
                    print_part(folder, work)
            for quant in files if only in (None, "files") else ():
                print_file(folder, quant, work)


if __name__ == "__main__":
    main()
