"""NCCL between two worker processes: on two cards, or else on one that each rank takes for another machine's."""

import os
from functools import partial

import pytest
import torch

from qinfer.doctor.probes import probe_all_reduce
from qinfer.doctor.sums import examine_sums
from qinfer.executor.jobs import run_jobs
from qinfer.planning.hardware import Gpu, this_machine
from qinfer.planning.placement import Placement, RankDevice
from qinfer.worker.communicator import Communicator, file_store
from qinfer.worker.lifecycle import start_backend
from qinfer.worker.link_check import DEADLINE_S, check_links
from qinfer.worker.link_faults import LinkError
from qinfer.worker.messages import WorkerJob
from tests.qinfer.planning.measured_links import placed

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

WIDTHS = (5, 3)
# NCCL refuses two ranks with the same host and bus id. On two "hosts" they talk through sockets, on the loopback.
AS_TWO_MACHINES = {"NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}


def share_of(rank, columns=64):
    return torch.arange(3 * columns, dtype=torch.float16).view(3, columns) + rank


def settings_of(placement, rank):
    is_one_card = placement.rank_devices[0].device == placement.rank_devices[1].device
    return AS_TWO_MACHINES | {"NCCL_HOSTID": f"qinfer-test-{rank}"} if is_one_card else {}


def timed_sums(placement, rank, store, on_progress):
    return probe_all_reduce(placement, rank, store, settings_of(placement, rank), on_progress)


def checked_group(placement, rank, store, on_progress):
    os.environ.update(settings_of(placement, rank))
    on_progress(0)
    torch.cuda.set_device(placement.rank_devices[rank].device)
    backend = start_backend(placement.backend)
    on_progress(0)
    group, transfers = Communicator(rank, placement, file_store(store), backend), []

    def note(transfer):
        transfers.append(transfer)
        on_progress(0)

    check_links(group, rank, placement, note)
    return group, backend, transfers


def check_only(*arguments):
    return checked_group(*arguments)[2]


def sum_gather_and_replay(placement, rank, store, on_progress):
    group, backend, transfers = checked_group(placement, rank, store, on_progress)
    device = placement.rank_devices[rank].device
    joined = group.gather_logits(share_of(rank, WIDTHS[rank]).to(device), WIDTHS)
    results = {"transfers": transfers, "gather": None if joined is None else joined.tolist()}
    results["sum"] = group.all_reduce(share_of(rank).to(device)).tolist()

    share = share_of(rank).to(device)
    total = torch.empty_like(share)
    replay = backend.capture(lambda: total.copy_(group.all_reduce(share.clone())))
    results["is_graph"] = isinstance(getattr(replay, "__self__", None), torch.cuda.CUDAGraph)
    results["replays"] = []
    for _ in range(3):
        share += 1
        replay()
        results["replays"].append(total.tolist())
    return results


def on_two_ranks(work, stages, folder):
    cards = min(torch.cuda.device_count(), 2)
    # Only the ids matter. They differ, so that the ranks use NCCL even on one card.
    gpus = [Gpu("card", 0, (0, 0), uuid=str(rank)) for rank in range(2)]
    rank_devices = tuple(RankDevice(0, torch.device("cuda", rank % cards), gpus[rank], 1) for rank in range(2))
    placement = Placement(rank_devices, stages, "triton", torch.float16)
    assert placement.uses_nccl
    jobs = [WorkerJob(partial(work, placement, rank, folder / "store"), 1) for rank in range(2)]
    try:
        return run_jobs(jobs, lambda amount: None, "Close other programs.", DEADLINE_S)
    except LinkError as error:
        # Wrong values, a hang and an error after the first transfer are failures on one card too.
        if cards == 1 and "NCCL" in str(error) and str(error).startswith(("a sum of 16 KiB", "a send of 16 KiB")):
            pytest.skip(f"NCCL refuses two ranks on one card: {error}")
        raise


def test_sums_gathers_and_sums_in_a_cuda_graph_are_exact(tmp_path):
    first, second = on_two_ranks(sum_gather_and_replay, 1, tmp_path)
    total = share_of(0) + share_of(1)
    for results in (first, second):
        assert {"a sum of 16 KiB", "a sum of 8192 KiB", "a gather of 8192 KiB"} <= set(results["transfers"])
        assert results["sum"] == total.tolist()
        assert results["is_graph"]
        assert results["replays"] == [(total + 2 * step).tolist() for step in (1, 2, 3)]
    assert first["gather"] == torch.cat([share_of(rank, width) for rank, width in enumerate(WIDTHS)], 1).tolist()
    assert second["gather"] is None


def test_two_pipeline_stages_pass_the_start_up_check(tmp_path):
    sends = [f"a send of {size} KiB between stages" for size in (16, 512, 8192)]
    assert on_two_ranks(check_only, 2, tmp_path) == [sends, sends]


def test_the_doctors_probe_finds_the_sums_right_and_times_them(tmp_path):
    for speed in on_two_ranks(timed_sums, 1, tmp_path):
        assert min(speed.small_seconds, speed.large_bytes_per_s) > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_the_way_that_the_doctor_picks_starts_and_sums_exactly(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    machine = this_machine()
    findings = list(examine_sums(placed(machine), torch.cuda.can_device_access_peer(0, 1)))
    placement = placed(machine)
    assert placement.links, findings
    jobs = [WorkerJob(partial(sum_gather_and_replay, placement, rank, tmp_path / "store"), 1) for rank in range(2)]
    for results in run_jobs(jobs, lambda amount: None, "Close other programs.", DEADLINE_S):
        assert results["replays"][0] == (share_of(0) + share_of(1) + 2).tolist()
