"""How much work does the host do in a step, while a GPU would wait or race ahead? It needs no GPU.

Triton's real launcher runs over a driver whose functions do nothing, and cuBLAS is given empty matrices. So the times
are those of Python, PyTorch and Triton alone. A real driver adds some microseconds for each launch.
"""

import ctypes
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._distributed_c10d import HashStore
from torch.utils._python_dispatch import TorchDispatchMode

from qinfer import SamplingParams
from qinfer.model.batch import Chunk, pack_batch, page_table
from qinfer.model.rotary import Rotary
from qinfer.planning.hardware import Gpu
from qinfer.planning.paging import pages_for
from qinfer.worker.communicator import Communicator
from qinfer.worker.messages import Limits, Load
from qinfer.worker.model_runner import ModelRunner
from qinfer.worker.sampler import Sampler, sample
from qinfer.worker.scheduler import Scheduler, Sequence
from qkernels import PAGE_TOKENS, Backend, TorchBackend, load_backend

from .contenders import describe_machine, in_fresh_process
from .hollow import CONFIGS, load_hollow, plan_hollow
from .null_driver import use_null_driver
from .stand_in import CARDS

_HOST, _META = torch.device("cpu"), torch.device("meta")
_CONTEXT = 2048
# Sequences that decode beside the prompt, which makes attention launch all its kernels.
_BESIDE = 8
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True, slots=True)
class Row:
    work: str
    launches: int | None = None  # of Triton's kernels, and of PyTorch's operations that would run on the card
    milliseconds: float | None = None
    peer: str = ""
    peer_launches: int | None = None
    peer_milliseconds: float | None = None


class _Operations(TorchDispatchMode):
    """Counts PyTorch's operations, but not views and allocations, which launch nothing."""

    count: int = 0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        self.count += not (operation.is_view or "empty" in name or name in ("_unsafe_view", "lift_fresh"))
        return operation(*arguments, **options or {})


@dataclass(frozen=True, slots=True)
class _Meter:
    triton_launches: ctypes.c_long
    repeats: int

    def launches(self, work: Callable[[], object]) -> int:
        before = self.triton_launches.value
        operations = _Operations()  # type: ignore[no-untyped-call]
        with operations:
            work()
        return operations.count + self.triton_launches.value - before

    def milliseconds(self, work: Callable[[], object]) -> float:
        work()
        return statistics.median(_milliseconds(work) for _ in range(self.repeats))


def _milliseconds(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return (time.thread_time() - began) * 1e3


def hollow_runner(config: dict[str, Any], arch: int, quantization: str, backend: Backend) -> ModelRunner:
    """Build a ModelRunner with unread weights. The embedding is quantized, so its lookup is a launch, not CPU work."""
    card = Gpu(f"sm_{arch}", 80 << 30, divmod(arch, 10))
    budget = plan_hollow(config, (card,), quantization=quantization, quantize_head=True, max_model_len=_CONTEXT)
    placement = replace(budget.placement, rank_devices=(replace(budget.placement.rank_devices[0], device=_HOST),))
    [load] = Load.for_each(placement, budget.plans)
    caches = load.plan.empty_caches({None: 1}, _HOST)
    return ModelRunner(
        load, load_hollow(load.plan, backend, _HOST), caches, backend, Communicator(0, placement, HashStore(), backend)
    )


def _prompt_row(meter: _Meter, runner: ModelRunner, name: str, tokens: int) -> Row:
    pages: Any = {None: page_table([0] * pages_for(_CONTEXT))}

    def step_of(tokens: int) -> Callable[[], object]:
        chunks = [Chunk([0], 1000, pages, 0, 1)] * _BESIDE + [Chunk([0] * (tokens - _BESIDE), 0, pages, 0, 1)]
        return partial(runner.forward, *runner.pack(chunks))

    step_of(tokens)()
    # As in serving, a step seldom has the size of the one before it.
    times = [_milliseconds(step_of(tokens - 1 - turn)) for turn in range(meter.repeats)]
    return Row(
        f"{name}: a step of {tokens} tokens with a prompt", meter.launches(step_of(tokens)), statistics.median(times)
    )


def _step_rows(meter: _Meter, arch: int, backend: Backend, quick: bool) -> Iterator[Row]:
    cases = [
        ("Llama-3.1-8B", "nf4", (64, 512, 2048)),
        ("Llama-3.1-8B", "none", (512,)),
        ("Qwen3-30B-A3B", "nf4", (512,)),
    ]
    for model, quantization, sizes in [("Llama-3.1-8B", "nf4", (2048,))] if quick else cases:
        runner, name = hollow_runner(CONFIGS[model], arch, quantization, backend), f"{model}, --quant {quantization}"
        for tokens in sizes:
            yield _prompt_row(meter, runner, name, tokens)
    # Graph replay is stubbed out, so this counts what a decode step does outside its CUDA graph.
    with mock.patch.object(backend, "capture", return_value=lambda: None):
        step = partial(runner.forward, *runner.pack([Chunk([0], 1000, {None: page_table([0] * 63)}, 0, 1)]))
        yield Row("A decoding step, outside its graph", meter.launches(step), meter.milliseconds(step))


def _rows_through_triton(arch: int, quick: bool) -> list[Row]:
    """The same steps, with every launch made in Triton's public way."""
    with (
        mock.patch("qkernels.triton.launch.LAUNCHES_DIRECTLY", False),
        without_a_card(arch, quick) as (meter, backend),
    ):
        return list(_step_rows(meter, arch, backend, quick))


def _building_row(count: int, steps: int) -> Row:
    """Time scheduling and packing a step, averaged over whole KV pages, since filling a page is more work."""
    scheduler = Scheduler(Limits({None: count * pages_for(2 * _CONTEXT + steps)}, 1 << 30, count), [])
    sequences = [Sequence(index, [index] * (_CONTEXT + index)) for index in range(count)]

    def build() -> None:
        pack_batch([chunk for _, chunk in scheduler.next_step()], [None])

    for sequence in sequences:
        scheduler.add(sequence)
    times = []
    for _ in range(1 + steps):
        times.append(_milliseconds(build))
        for sequence in sequences:
            sequence.tokens.append(0)
    return Row(f"Building a step of {count} sequences", milliseconds=statistics.mean(times[1:]))


def _sampling_rows(meter: _Meter, backend: Backend) -> Iterator[Row]:
    for name, penalty in (("top-p", 1.0), ("top-p and a repetition penalty", 1.1)):
        params = SamplingParams(temperature=0.8, top_p=0.9, repetition_penalty=penalty)
        samplers = [Sampler(params, str(row), range(500)) for row in range(128)]
        own, theirs = (
            partial(sample, torch.empty(128, 128256, dtype=torch.bfloat16, device=device), samplers, each)
            for device, each in ((_HOST, backend), (_META, TorchBackend()))
        )
        # With a penalty, this processor would really copy the logits.
        milliseconds = meter.milliseconds(own) if penalty == 1 else None
        yield Row(
            f"Sampling 128 rows with {name}", meter.launches(own), milliseconds, "PyTorch", meter.launches(theirs)
        )


def _routing_row(meter: _Meter, backend: Backend) -> Row:
    width, experts, active = (
        CONFIGS["Qwen3-30B-A3B"][key] for key in ("hidden_size", "num_experts", "num_experts_per_tok")
    )

    def route(backend: Backend) -> None:
        x, router, results = (torch.empty(rows, width, dtype=torch.float16) for rows in (1, experts, active))
        scores = F.linear(x, router)
        backend.combine(results, scores, backend.route(scores, active), normalized=True)

    own, theirs = (meter.launches(partial(route, each)) for each in (backend, TorchBackend()))
    return Row("Routing for a layer: scores, choice and weighted sum", own, None, "PyTorch", theirs)


def _skip_arithmetic() -> None:
    """Stub out the arithmetic that a GPU would do. PyTorch's dispatch and the allocations remain."""
    real_mm, real_linear, real_factors, nothing = torch.mm, F.linear, Rotary.factors, torch.empty(0, 0)

    def mm(x: Tensor, weights: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None) -> Tensor:
        real_mm(nothing, nothing)
        return x.new_empty(x.shape[0], weights.shape[1], dtype=out_dtype) if out is None else out

    def linear(x: Tensor, weights: Tensor) -> Tensor:
        real_linear(nothing, nothing)
        return x.new_empty(x.shape[0], weights.shape[0])

    mock.patch.multiple(Tensor, is_cpu=False, is_cuda=True).start()
    mock.patch.object(Rotary, "factors", lambda self, at, lengths: real_factors(self, at[:1], lengths[:1])).start()
    mock.patch.object(torch, "mm", mm).start()
    mock.patch.object(F, "linear", linear).start()


@contextmanager
def without_a_card(arch: int, quick: bool) -> Iterator[tuple[_Meter, Backend]]:
    """Yield a meter and a Triton backend on the null driver. Patches Triton and matmuls for the whole process."""
    torch.set_num_threads(1)
    # Like PyTorch's allocator on a GPU, glibc then keeps freed memory and makes no system call.
    for setting in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        ctypes.CDLL(None).mallopt(*setting)
    with tempfile.TemporaryDirectory(prefix="qinfer-benchmark-") as folder, torch.inference_mode():
        meter = _Meter(ctypes.c_long.in_dll(use_null_driver(arch, Path(folder)), "launches"), 1 if quick else 29)
        _skip_arithmetic()
        yield meter, load_backend("triton")


def measure(arch: int, quick: bool) -> list[Row]:
    peers = [] if quick else in_fresh_process(_rows_through_triton, arch, quick)
    with without_a_card(arch, quick) as (meter, backend):
        rows = list(_step_rows(meter, arch, backend, quick))
        for place, peer in enumerate(peers[:-1]):
            rows[place] = replace(rows[place], peer="Triton's own launches", peer_milliseconds=peer.milliseconds)
        building = (_building_row(count, meter.repeats * PAGE_TOKENS) for count in (1, 128, 256))
        return [*rows, *building, *_sampling_rows(meter, backend), _routing_row(meter, backend)]


@click.command(help=__doc__)
@click.argument("archs", nargs=-1, type=click.Choice(list(CARDS)))
@click.option("--quick", is_flag=True, help="Few cases, timed once. The counts hold, but the times mean little.")
@click.option("--json", "as_json", is_flag=True, help="One object a line.")
def main(archs: tuple[int, ...], quick: bool, as_json: bool) -> None:
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise click.UsageError("Triton's interpreter launches nothing. Unset TRITON_INTERPRET.")
    if not as_json:
        print(
            f"{describe_machine()}\n\n| Card | Work | Launches | ms | Peer | Its launches | Its ms |\n"
            + "|---" * 7
            + "|"
        )
    for arch in archs or (86, 90):
        for row in measure(arch, quick) if len(archs) == 1 else in_fresh_process(measure, arch, quick):
            cells = (f"{each:.2f}" if isinstance(each, float) else str(each or "") for each in asdict(row).values())
            print(json.dumps({"arch": arch} | asdict(row)) if as_json else f"| sm_{arch} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
