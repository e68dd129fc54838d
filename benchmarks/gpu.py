"""How close does qinfer come to this card's bandwidth, and to PyTorch's 16-bit path?

It checks the kernels' results first, needs no download, and saves each row as it is made. The whole model is
Llama-3.1-8B's shape with as many layers as the card and the temporary folder hold, and at most 16. With several
cards, it also times the sums between them.
"""

import importlib.util
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import click
import torch

from qinfer import QinferError
from qinfer.config.options import parse_options
from qinfer.doctor.sums import describe_speed, time_way
from qinfer.planning.hardware import this_machine
from qinfer.planning.nccl import DEFAULT_WAY, rival_ways, user_settings
from qinfer.planning.placement import place

from .contenders import describe_machine
from .gpu_bench import Bench, tidy_card
from .gpu_cases import REAL, TOY, Case, kernel_cases, model_cases, whole_model
from .gpu_kernels import read_bandwidth, run_checks
from .gpu_model import write_model
from .gpu_report import TABLE_HEAD, Report, Row
from .gpu_worker import JobError, Worker, run_side_by_side

T = TypeVar("T")

# Work that takes longer is taken to hang.
_LIMIT_S = 180
# The GPU memory, and the host memory, to allow for each compiling process.
_COMPILER_BYTES = 4 << 30
_MOST_COMPILERS = 16
_SUMS = "sums between cards"


@click.command(help=__doc__)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="qinfer-gpu.json", show_default=True)
@click.option("--match", default="", help='Only the rows with this text in their name, such as "int4 matmul, Llama".')
@click.option("--toy", is_flag=True, help="Tiny sizes, in the interpreter if there is no GPU. The times mean nothing.")
def main(out: Path, match: str, toy: bool) -> None:
    on_gpu, sizes = torch.cuda.is_available(), TOY if toy else REAL
    if not (on_gpu or toy):
        raise click.ClickException("PyTorch sees no GPU. `qinfer doctor` says why; --toy runs without one.")
    if not os.access(out.absolute().parent, os.W_OK):
        raise click.ClickException(f"Cannot write to {out.absolute().parent}. Give another --out.")
    os.environ["TRITON_INTERPRET"] = str(int(not on_gpu))
    major, minor = torch.cuda.get_device_capability() if on_gpu else (0, 0)
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    bench = Bench(device, torch.bfloat16 if major >= 8 else torch.float16, sizes.cold_bytes, sizes.repeats)
    free_bytes = torch.cuda.mem_get_info()[0] if on_gpu else 0

    with tempfile.TemporaryDirectory(prefix="qinfer-benchmark-") as folder:
        model = whole_model(sizes, Path(folder), None if toy else free_bytes)
        kernels = [case for case in kernel_cases(sizes, 10 * major + minor) if match in case.name]
        steps = [case for case in model_cases(sizes, model) if match in case.name]
        with_sums = torch.cuda.device_count() > 1 and match in _SUMS and not toy
        if not (kernels or steps or with_sums):
            raise click.ClickException(f'No row has "{match}" in its name. Leave --match out to see them all.')
        report = Report(describe_machine(), bench.dtype_name, toy)
        report.save(out)
        # The interpreter compiles nothing, so one case is enough to try this path.
        compiling = [run_checks, *(case.measure for case in kernels)] if on_gpu else [c.measure for c in kernels[:1]]
        _prepare([partial(write_model, model)] * bool(steps) + compiling, bench, free_bytes)
        _measure([*kernels, *steps], bench, report, out)
    if with_sums:
        _measure_sums(report, out)
    _conclude(report, out)


def _prepare(works: Sequence[Callable[[Bench], object]], bench: Bench, free_bytes: int) -> None:
    """Fill Triton's cache on disk, with all the cores. One process would spend most of the run on compiling."""
    machine, began = this_machine(with_gpus=False), time.monotonic()
    room = min(free_bytes, machine.free_host_bytes or free_bytes) // _COMPILER_BYTES
    count = max(min(machine.cores, room, _MOST_COMPILERS, len(works)), 1)
    print(f"Compiling in {count} process(es).", file=sys.stderr)
    untimed = replace(bench, cold_bytes=1, repeats=1, has_peers=False)
    workers = [Worker(tidy_card, _LIMIT_S) for _ in range(count)]
    run_side_by_side([partial(_run, work, untimed) for work in works], workers)
    print(f"That took {time.monotonic() - began:.0f} s.", file=sys.stderr)


def _measure(cases: Sequence[Case], bench: Bench, report: Report, out: Path) -> None:
    def attempt(name: str, work: Callable[[Bench], T]) -> T | None:
        report.save(out)
        try:
            return worker.run(partial(_run, work, bench))
        except JobError as error:
            report.failures[name] = str(error)
            print(f"Failed: {name}", file=sys.stderr)
            return None

    with closing(Worker(tidy_card, _LIMIT_S)) as worker:
        report.checks = attempt("the checks", run_checks) or []
        report.bytes_per_s = bandwidth = attempt("the bandwidth", read_bandwidth)
        if bandwidth:
            print(f"{report.machine}: {bandwidth / 1e9:.0f} GB/s\n\n{TABLE_HEAD}", flush=True)
            for case in cases:
                if timing := attempt(case.name, case.measure):
                    report.rows.append(row := Row.of(case, timing, bandwidth))
                    report.skipped |= timing.skipped
                    report.save(out)
                    print(row.line, flush=True)
            report.is_complete = True
    report.save(out)


def _measure_sums(report: Report, out: Path) -> None:
    """Time each of NCCL's ways as the doctor does, but store nothing that would change a later start."""
    machine = this_machine()
    if len(cards := range(len(machine.gpus))) < 2:
        return  # this PyTorch has no kernels for the second
    placement = place(parse_options("", tensor_parallel_size=len(cards)), [machine], torch.bfloat16)
    has_peers = any(torch.cuda.can_device_access_peer(*pair) for pair in itertools.permutations(cards, 2))
    print(f"\n| {_SUMS.capitalize()} | Speed |\n|---|---|", flush=True)
    for way in [DEFAULT_WAY] + ([] if user_settings() else rival_ways(has_peers)):
        try:
            report.sums[way] = time_way(placement, way)
            print(f"| {way} | {describe_speed(report.sums[way])} |", flush=True)
        except (QinferError, OSError) as error:
            # Only the default has to work.
            (report.failures if way == DEFAULT_WAY else report.skipped)[f"{_SUMS}, {way}"] = str(error)
        report.save(out)


@torch.inference_mode()
def _run(work: Callable[[Bench], T], bench: Bench) -> T:
    torch.manual_seed(0)
    return work(bench)


def _conclude(report: Report, out: Path) -> None:
    for peer, reason in report.skipped.items():
        print(f"{peer} did not run: {reason}", file=sys.stderr)
    if importlib.util.find_spec("matplotlib"):
        report.plot(out.with_suffix(".png"))
        print(f"Wrote {out} and {out.with_suffix('.png')}", file=sys.stderr)
    else:
        print(f"Wrote {out}. A plot needs matplotlib.", file=sys.stderr)
    faults = [f"{len(report.failures)} measurement(s) failed."] if report.failures else []
    if wrong := [check.name for check in report.checks if not check.passed]:
        faults.append(f"Wrong results, which make the times doubtful: {'; '.join(wrong)}.")
    if faults:
        raise click.ClickException(f"{' '.join(faults)} Please send {out}, which has the details.")


if __name__ == "__main__":
    main()
