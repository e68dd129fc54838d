import itertools
from types import SimpleNamespace

import pytest
import torch

from qinfer.planning.hardware import Gpu
from qinfer.planning.placement import Placement, RankDevice
from qinfer.worker import threads


@pytest.fixture
def machine(monkeypatch):
    """machine(cores, *phases) returns the thread count after each phase: busy programs, seconds, and if we work."""

    def run(cores, *phases):
        state = SimpleNamespace(time_s=0.0, others_s=0.0, threads=cores)
        monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: state.time_s))
        monkeypatch.setattr(threads, "_usage", lambda: threads._Usage(state.time_s, state.others_s, cores))
        monkeypatch.setattr(threads.torch, "set_num_threads", lambda count: setattr(state, "threads", count))
        governor, counts = threads.ThreadGovernor(cores), []

        def elapse(seconds, programs, own):
            # A fair scheduler: each program that shares a core with a thread gets half of it.
            shared = min(max(programs + own - cores, 0), own)
            state.others_s += seconds * (min(programs, cores) - shared / 2)
            state.time_s += seconds

        for programs, seconds, works in phases:
            if not works:
                elapse(seconds, programs, 0)
            for _ in itertools.repeat(None, int(seconds * 10) if works else 1):
                with governor.working():
                    elapse(0.1, programs, state.threads)
            counts.append(state.threads)
        return counts

    return run


@pytest.mark.parametrize(
    ("cores", "programs", "expected"), [(2, 0, 2), (2, 1, 1), (2, 2, 1), (16, 1, 15), (16, 6, 10), (16, 16, 1)]
)
def test_threads_give_way_to_other_programs_and_come_back(machine, cores, programs, expected):
    phases = [(programs, 0.5, True), (programs, 3, True), (0, 1, True)]
    assert machine(cores, *phases) == [expected, expected, cores]


def test_a_server_that_takes_a_little_or_a_caller_that_works_between_calls_costs_no_thread(machine):
    assert machine(2, (0.3, 2, True), (2, 5, False)) == [2, 2]


@pytest.mark.parametrize(
    ("logical_cores", "ranks", "stages", "expected"),
    [(16, 1, 1, 8), (8, 1, 1, 7), (16, 2, 1, 4), (16, 2, 2, 8), (8, 4, 2, 2)],
)
def test_the_ranks_of_a_stage_divide_eight_cores_for_experts_in_ram(
    monkeypatch, logical_cores, ranks, stages, expected
):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(logical_cores)), raising=False)
    rank_device = RankDevice(0, torch.device("cuda", 0), Gpu("card", 1, (8, 6)), 8 // ranks)
    placement = Placement((rank_device,) * ranks, stages, "triton", torch.float16)
    assert [threads.expert_threads(placement, rank) for rank in range(ranks)] == [expected] * ranks
