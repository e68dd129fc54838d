"""The host function that a card's driver calls. tests/qinfer/model/test_host_expert_streams.py has its stream."""

import gc
import time

import psutil
import pytest
import torch

from qkernels import Handover, TorchBackend
from qkernels.cpu.op_watcher import ReplayError
from tests.models import relative_error

CPU = torch.device("cpu")


def test_more_threads_than_cores_miss_no_work_whether_they_spin_or_sleep_and_end_with_the_handover(libraries):
    torch.manual_seed(0)
    gc.collect()
    before = {thread.id for thread in psutil.Process().threads()}
    handover = Handover(4 << 20, 6, CPU)
    helpers = {thread.id for thread in psutil.Process().threads()} - before
    assert len(helpers) == 5

    def work(x, backend=handover.backend):
        return backend.gate(backend.gate(x, "silu").add_(backend.gate(x, "gelu")), "silu")

    for turn in range(60):
        x = torch.randn(100 + turn % 2, 2048)
        assert relative_error(handover.run(work, x), work(x, TorchBackend())) < 1e-5
        time.sleep(0.01 * (turn % 10 == 0))
    assert len(handover.jobs) == 2
    del handover
    # A thread that has been joined may be listed for a moment more.
    deadline = time.monotonic() + 10
    while helpers & {thread.id for thread in psutil.Process().threads()}:
        assert time.monotonic() < deadline


@pytest.mark.parametrize("work", [torch.Tensor.abs_, torch.Tensor.half, lambda x: x.T.contiguous(), torch.Tensor.sum])
@torch.inference_mode()
def test_work_that_is_no_kernel_is_refused(libraries, work):
    with pytest.raises(ReplayError, match="nothing but the C kernels"):
        Handover(1024, 1, CPU).run(work, torch.ones(2, 4))


def test_progress_grows_only_when_a_job_ends(libraries):
    handover = Handover(4096, 1, CPU)
    seen = [handover.progress()]
    handover.run(lambda x: handover.backend.gate(x, "silu"), torch.ones(1, 32))
    seen += [handover.progress(), handover.progress()]
    # As a graph's replay does, with no Python around it.
    handover.compute(*handover.jobs.values())
    assert [*seen, handover.progress()] == [0, 1, 1, 2]
