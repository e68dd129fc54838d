import time

import psutil
import pytest
import torch
from click.testing import CliRunner

from qinfer.commands import qinfer
from qinfer.doctor import examination, probes
from qinfer.executor.jobs import run_jobs
from qinfer.planning.hardware import Gpu, Machine
from qinfer.worker.messages import WorkerJob
from qkernels import TorchBackend
from qkernels.checks import Check, check_kernels
from tests.qinfer.planning.measured_links import THROUGH_HOST, isolate
from tests.ranks import DEVICE


def doctor(*flags):
    result = CliRunner().invoke(qinfer, ["doctor", *flags], standalone_mode=False, catch_exceptions=False)
    return result.return_value, result.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="the cards decide what it finds")
def test_with_no_gpu_it_checks_the_kernels_and_the_ranks(monkeypatch):
    monkeypatch.setattr(examination, "has_driver", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, output = doctor("--tune")
    assert status == 0, output
    for expected in (
        f"torch {torch.__version__.partition('+')[0]}",
        "GiB free",
        "passes 29 checks",
        "between 2 CPU ranks",
        "nothing to",
    ):
        assert expected in output


@pytest.mark.parametrize(
    ("works_with", "cure"),
    [
        ("NCCL_P2P_DISABLE", "Set NCCL_P2P_DISABLE=1:"),
        ("NCCL_SHM_DISABLE", "=1 NCCL_SHM_DISABLE=1:"),
        ("no graphs", "Use --enforce-eager: with that"),
        ("", "fewer cards"),
    ],
)
def test_it_names_what_cures_a_hanging_link_and_a_wrong_graph(monkeypatch, tmp_path, works_with, cure):
    isolate(monkeypatch, tmp_path)

    def run(works, placement, patience_s):
        work = works[0]
        if work.func is probes.probe_links:
            return [probes.Links(1e9, [1 - work.args[0].index])]
        if work.func is probes.probe_kernels:
            return [[Check("a replayed step", placement.rank_devices[0].device.index, 0.01, is_replayed=True)]]
        if works_with not in (*work.args[-1], "graphs" if placement.replays else "no graphs"):
            raise TimeoutError("no answer")
        return [THROUGH_HOST] * len(works)

    cards = [Gpu(name, 24 << 30, (8, 6), uuid=name) for name in ("first", "second")]
    monkeypatch.setattr(examination, "this_machine", lambda: Machine(tuple(cards)))
    monkeypatch.setattr(probes, "run", run)
    status, output = doctor()
    assert (status, output.count("FAULT")) == (1, 2)
    assert all(expected in output for expected in (cure, "--enforce-eager", "--pp is quicker", "access to GPU 0"))


def test_it_says_how_to_get_the_quick_kernels(monkeypatch):
    machine = Machine((), why_no_cpu_backend="they were not built. Install gcc")
    monkeypatch.setattr(examination, "this_machine", lambda: machine)
    monkeypatch.setattr(probes, "run", lambda works, *rest: [THROUGH_HOST] if works[1:] else [[Check("", 0, 1, False)]])
    [fault] = (each for each in examination.examine(tune=False) if each.is_fault and each.topic == "Kernels")
    assert (fault.text, fault.advice) == ("it gets the slower torch backend: they were not built", "Install gcc.")


def test_a_wrong_kernel_fails_its_own_check():
    class Wrong(TorchBackend):
        def attend(self, queries, cache, *rest):
            return super().attend(queries, cache, *rest) * (torch.nan if cache.kind == "fp8" else 1)

    failed = [check.name for check in check_kernels(Wrong(), DEVICE, torch.float16) if not check.passed]
    assert failed == ["attention, fp8 cache"]


def hang(on_progress):
    on_progress(0)
    time.sleep(600)


def test_a_worker_that_hangs_is_ended():
    before = psutil.Process().children()
    with pytest.raises(TimeoutError):
        run_jobs([WorkerJob(hang, 1)], print, "", patience_s=0.2)
    assert psutil.Process().children() == before
