"""With --cpu-experts, how near to the memory's bandwidth are the experts read, and what does a handover cost the host?

It times the very function that a card's driver calls, on one layer of a real shape, with other experts at each call.
Rounds of calls alternate with plain reads, and the lowest decile of each is shown. It needs no GPU, and so leaves out
the driver's own delay and the copies, which `benchmarks.gpu --match experts` measures.
"""

import statistics
import time
import timeit
from unittest import mock

import click
import torch

from qkernels import TorchBackend, WeightKind
from qkernels.cpu.library import Library

from .expert_layers import MIXTURES, ExpertLayer, Mixture

_CPU, _DTYPE = torch.device("cpu"), torch.bfloat16
_READ_BYTES, _CALLS_A_ROUND = 24 << 20, 24
# About what a small card takes between two layers' experts.
_ATTENTION_S = 200e-6
# Longer than either PyTorch's threads or the host function's spin after their work.
_SETTLING_S = 0.02
# Its weights are just enough for the threads to share.
_ALMOST_NOTHING = Mixture(128, 8, 128, 64)
_CASES = ("qwen3-30b-a3b grid4", "qwen3-30b-a3b affine4_nested", "qwen3.6-35b-a3b grid4", "gpt-oss-20b mxfp4")


def _layer(mixture: Mixture, kind: WeightKind) -> ExpertLayer:
    return ExpertLayer(mixture, kind, _DTYPE, TorchBackend(), _CPU, most_tokens=1)


def _call_seconds(layer: ExpertLayer, calls: int) -> list[float]:
    steps = [layer.random_step(1) for _ in range(calls)]
    time.sleep(_SETTLING_S)
    return layer.cpu_seconds(steps, _ATTENTION_S)


def _read_seconds(memory: torch.Tensor) -> list[float]:
    time.sleep(_SETTLING_S)
    return [timeit.timeit(piece.sum, number=1) for piece in memory]


def _undisturbed(seconds: list[float]) -> float:
    return statistics.quantiles(seconds, n=10)[0]


def _launch_seconds(layer: ExpertLayer) -> float:
    """Return Python's time to hand a layer over, which only a step without a graph pays."""
    [(work, _)], (x, routing) = layer.handover.jobs, layer.random_step(1)
    inputs = routing.routes.chosen, routing.routes.choices, routing.routes.counts, x
    with mock.patch.object(layer.handover, "compute", id):
        return statistics.median(timeit.repeat(lambda: layer.handover.run(work, *inputs), number=1, repeat=1000))


@click.command(help=__doc__)
@click.option("--case", "cases", multiple=True, default=_CASES, metavar='"MODEL KIND"', show_default=True)
@click.option("--rounds", default=9, show_default=True)
@torch.inference_mode()
def main(cases: tuple[str, ...], rounds: int) -> None:
    memory = torch.empty(_CALLS_A_ROUND, _READ_BYTES // 4)
    Library().functions.prefer_huge_pages(memory.data_ptr(), memory.nbytes)
    memory.fill_(1)
    click.echo(f"{torch.get_num_threads()} threads\n\n| Experts | Kind | µs | GB/s | Plain read | Share |")
    click.echo("|---" * 6 + "|")
    for model, kind in map(str.split, cases):
        layer, calls, reads = _layer(MIXTURES[model], kind), [], []  # type: ignore[arg-type]
        for _ in range(rounds):
            calls += _call_seconds(layer, _CALLS_A_ROUND)
            reads += _read_seconds(memory)
        seconds, limit = _undisturbed(calls), _READ_BYTES / _undisturbed(reads) / 1e9
        rate = MIXTURES[model].active * layer.expert_bytes / seconds / 1e9
        click.echo(f"| {model} | {kind} | {seconds * 1e6:.0f} | {rate:.1f} | {limit:.1f} | {rate / limit:.0%} |")
        del layer
    layer = _layer(_ALMOST_NOTHING, "grid4")
    seconds = statistics.median(_call_seconds(layer, 1000))
    click.echo(f"\nThe host function, for a layer with almost no weights: {seconds * 1e6:.0f} µs (median)")
    click.echo(f"Python's part, in a step without a graph: {_launch_seconds(layer) * 1e6:.0f} µs (median)")


if __name__ == "__main__":
    main()
