"""Links that hang or deliver wrong values are found before any weight is loaded."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from qinfer import LLM, QinferError
from qinfer.planning.link_cache import MeasuredLinks
from qinfer.planning.nccl import user_settings
from qinfer.worker import link_check
from qinfer.worker.link_faults import LinkError, final_error, may_retry_without_p2p
from tests.processes import workers_of
from tests.qinfer.executor.test_torchrun import error_lines, on_two_machines
from tests.qinfer.planning.measured_links import COPY_ENGINE, isolate
from tests.qinfer.worker.broken_links import break_links
from tests.ranks import Meeting, ThreadCommunicator, logits_of, placement_on

ON_THE_CPU = {"device": "cpu", "backend": "torch", "dtype": "float32"}


@pytest.mark.parametrize(
    ("fault", "split", "cause"),
    [
        ("hang", "tensor_parallel_size", "a sum of 16 KiB did not finish in 2 s"),
        ("wrong sum", "tensor_parallel_size", "a sum of 8192 KiB gave wrong values on 1 of 2 ranks"),
        pytest.param("wrong send", "pipeline_parallel_size", "between stages gave wrong", marks=pytest.mark.slow),
    ],
)
@pytest.mark.sweep(9)
def test_a_broken_link_is_retried_without_peer_to_peer(tiny, tmp_path, monkeypatch, caplog, fault, split, cause):
    expected = logits_of(tiny("phi3"), [1, 2, 3])
    loads = break_links(monkeypatch, tmp_path, fault)
    caplog.clear()
    with LLM(tiny("phi3"), **ON_THE_CPU, **{split: 2}) as llm:
        assert len(workers_of()) == 2
        torch.testing.assert_close(llm.logits([1, 2, 3]), expected, atol=1e-3, rtol=1e-3)
    [notice] = caplog.messages
    assert re.search(f"{cause}.*without peer-to-peer.*NCCL_P2P_DISABLE=1", notice)
    assert loads.read_text().split() == ["NCCL_P2P_DISABLE=1"] * 2
    assert workers_of() == []


@pytest.mark.parametrize(
    ("fault", "in_force"), [("none", "NCCL_SHM_USE_CUDA_MEMCPY=1"), ("wrong sum", "NCCL_P2P_DISABLE=1")]
)
@pytest.mark.sweep(2)
def test_the_workers_take_the_measured_way_and_leave_it_if_it_fails(tiny, tmp_path, monkeypatch, fault, in_force):
    isolate(monkeypatch, tmp_path)
    model, loads = tiny("phi3"), break_links(monkeypatch, tmp_path, fault)
    links = MeasuredLinks(tmp_path / "links.json", "copy engine at the sender", COPY_ENGINE, None)
    monkeypatch.setattr("qinfer.planning.placement.read_links", lambda gpus: links)
    LLM(model, **ON_THE_CPU, tensor_parallel_size=2).close()
    assert (loads.read_text().splitlines(), user_settings()) == ([in_force] * 2, {})


@pytest.mark.parametrize("is_set", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_link_that_fails_without_peer_to_peer_too_is_one_error(tiny, tmp_path, monkeypatch, caplog, is_set):
    model, loads = tiny("phi3"), break_links(monkeypatch, tmp_path, "error")
    caplog.clear()
    if is_set:
        monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    with pytest.raises(QinferError, match=r"with NCCL_P2P_DISABLE=1: a send .*No room in /dev/shm.*qinfer doctor"):
        LLM(model, **ON_THE_CPU, pipeline_parallel_size=2)
    assert len(caplog.messages) == (not is_set)
    assert (loads.read_text(), workers_of()) == ("", [])


@pytest.mark.slow
def test_under_torchrun_every_machine_ends_and_names_the_setting(tiny, tmp_path, monkeypatch):
    loads = break_links(monkeypatch, tmp_path, "hang")
    arguments = (1, tiny("llama"), "-p", "Hi", "--device", "cpu", "--backend", "torch")
    for done in on_two_machines(arguments, arguments):
        [line] = error_lines(done)
        assert done.returncode == 1
        assert re.search("did not finish.*Set NCCL_P2P_DISABLE=1 on every machine", line)
    assert loads.read_text() == ""


@pytest.mark.parametrize(
    ("uses_nccl", "setting", "way_out"),
    [(True, "1", "NCCL_SHM_DISABLE=1"), (True, "0", "Set NCCL_P2P_DISABLE=1"), (False, "", "or use 1 rank")],
)
def test_there_is_no_retry_against_the_users_setting_or_without_nccl(monkeypatch, uses_nccl, setting, way_out):
    placement = placement_on(torch.device("cpu"), 2, "torch", torch.float32)
    monkeypatch.setattr(type(placement), "uses_nccl", uses_nccl)
    monkeypatch.setenv("NCCL_P2P_DISABLE", setting)
    assert not may_retry_without_p2p(placement)
    assert way_out in str(final_error(LinkError("a sum hung"), placement, under_torchrun=False, retried=False))


class VotingCommunicator(ThreadCommunicator):
    def wait_for_all(self, number=0):
        return sum(self._exchange(number))


class SwappingCommunicator(VotingCommunicator):
    def gather_logits(self, own, widths):
        return torch.cat(self._exchange(own)[::-1], dim=1)


def verdicts_of(group_class, delays_s):
    """Run the check with threads as ranks. Return what each of them reports."""
    meeting = Meeting(len(delays_s))
    placement = placement_on(torch.device("cpu"), meeting.ranks, "torch", torch.float32)

    def run(rank):
        reports = []
        time.sleep(delays_s[rank])
        with meeting.turn, closing(link_check.Watchdog(reports.append)) as watchdog:
            try:
                link_check.check_links(group_class(meeting, rank), rank, placement, watchdog.watch)
            except LinkError as error:
                reports.append(str(error))
        return reports

    with ThreadPoolExecutor(meeting.ranks) as threads:
        return list(threads.map(run, range(meeting.ranks)))


def test_a_rank_that_starts_late_does_not_count_against_the_deadline(monkeypatch):
    monkeypatch.setattr(link_check, "DEADLINE_S", 1)
    assert verdicts_of(VotingCommunicator, [0, 1.3]) == [[], []]


def test_every_rank_learns_of_a_wrong_gather_that_only_the_first_can_see():
    assert (
        verdicts_of(SwappingCommunicator, [0, 0, 0]) == [["a gather of 16 KiB gave wrong values on 1 of 3 ranks"]] * 3
    )
