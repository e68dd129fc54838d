"""How near to the memory's bandwidth does the cpu backend read experts and recurrent states? The shapes are real.

Each figure is the median of many replayed steps, on data that is far larger than the processor's caches. A plain read
is timed between the steps, so that other programs slow both alike.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import click
import torch

from qkernels import (
    CpuBackend,
    DeltaRule,
    DeltaShape,
    Norm,
    StateBatch,
    Step,
    WeightKind,
)
from qkernels.cpu.library import Library
from qkernels.samples import random_weight

from .expert_layers import MIXTURES, Mixture, copies_of

_CPU, _DTYPE = torch.device("cpu"), torch.bfloat16
_READ_BYTES, _READ_PIECES = 512 << 20, 32
_STATE_LAYERS = 96


class Case(NamedTuple):
    prepare: Callable[[], object]  # not timed
    step: Step
    bytes_moved: int


def _experts(backend: CpuBackend, mixture: Mixture, kind: WeightKind, tokens: int) -> Case:
    """One layer, from the router's scores to the weighted sum. The bytes are those of one token's experts."""
    (experts, active, hidden_size, _), layouts = mixture, mixture.layouts(kind, _DTYPE)
    gate_up, down = (
        backend.join_experts(copies_of(each, random_weight(each, _CPU), experts, backend, _CPU)) for each in layouts
    )
    x, scores = torch.randn(tokens, hidden_size, dtype=_DTYPE), torch.randn(tokens, experts)

    def step() -> None:
        routes = backend.route(scores, active)
        results = down.multiply(backend.gate(gate_up.multiply(x, routes), "silu"), routes)
        backend.combine(results, scores, routes, normalized=True)

    return Case(scores.normal_, backend.capture(step), active * sum(each.nbytes for each in layouts))


def _delta_rule(backend: CpuBackend, tokens: int) -> Case:
    """One layer of Qwen3.6-27B. The bytes are those of its state, which is read and written."""
    shape = DeltaShape(16, 3, 128, 128, 4)
    heads, norm = shape.value_heads, Norm(torch.ones(shape.value_dim), 1e-6)
    rule = DeltaRule(
        shape, False, torch.randn(shape.channels, shape.taps), torch.zeros(heads), torch.zeros(heads), norm
    )
    state, slots = shape.empty(_STATE_LAYERS, _CPU), itertools.cycle(range(_STATE_LAYERS))
    for tensor in state.tensors:
        tensor.fill_(0.1)
    projected = torch.randn(tokens, shape.channels + heads * shape.value_dim, dtype=_DTYPE)
    rates, targets = torch.randn(tokens, 2 * heads), torch.full((tokens,), -1, dtype=torch.int32)
    # The last target is also the source.
    batch = StateBatch(torch.tensor([0, tokens], dtype=torch.int32), targets[-1:], targets, int(tokens == 1), tokens)
    step = backend.capture(partial(backend.delta_rule, projected, rates, rule, state, batch))  # type: ignore[arg-type]
    return Case(lambda: batch.sources.fill_(next(slots)), step, 2 * shape.page_bytes)


def _seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


@click.command(help=__doc__)
@click.option("--kind", "kinds", multiple=True, default=("grid4", "mxfp4"), show_default=True)
@click.option("--model", "models", multiple=True, type=click.Choice(list(MIXTURES)), default=tuple(MIXTURES))
@click.option("--tokens", default=1, show_default=True, help="With more than one, it times a prefill.")
@click.option("--repeats", default=200, show_default=True)
def main(kinds: tuple[WeightKind, ...], models: tuple[str, ...], tokens: int, repeats: int) -> None:
    backend, memory = CpuBackend(), torch.empty(_READ_PIECES, _READ_BYTES // _READ_PIECES // 4)
    Library().functions.prefer_huge_pages(memory.data_ptr(), memory.nbytes)
    pieces = itertools.cycle(memory.fill_(1))
    cases = {"delta rule": partial(_delta_rule, backend, tokens)}
    for model, kind in itertools.product(models, kinds):
        cases[f"{model}, {kind}"] = partial(_experts, backend, MIXTURES[model], kind, tokens)
    click.echo(f"{torch.get_num_threads()} threads, {tokens} tokens\n")
    click.echo(f"{'':30}{'µs':>10}" + (f"{'GB/s':>8}{'plain read':>12}{'share':>8}" if tokens == 1 else ""))
    for name, make in cases.items():
        case, steps, reads = make(), [], []
        for _ in range(repeats):
            reads.append(_seconds(next(pieces).sum))
            case.prepare()
            steps.append(_seconds(case.step))
        seconds = statistics.median(steps)
        rate, limit = case.bytes_moved / seconds / 1e9, memory[0].nbytes / statistics.median(reads) / 1e9
        shares = f"{rate:8.1f}{limit:12.1f}{rate / limit:8.0%}" if tokens == 1 else ""
        click.echo(f"{name:30}{seconds * 1e6:10.0f}{shares}")
        del case


if __name__ == "__main__":
    main()
