"""The doctor times NCCL's ways, and start-up takes the best of those that worked."""

import os
from types import SimpleNamespace

import pytest
import torch

from qinfer import QinferError
from qinfer.doctor import probes
from qinfer.doctor.sums import examine_sums, time_way
from qinfer.planning import nccl
from qinfer.planning.link_cache import SumSpeed
from qinfer.planning.placement import Placement, RankDevice
from qkernels import TorchBackend
from tests.pretend_gpu import pretend_gpu
from tests.qinfer.planning.measured_links import COPY_ENGINE, THROUGH_HOST, isolate, placed
from tests.qinfer.worker.broken_links import break_links
from tests.ranks import placement_on

SENDER, BOTH_ENDS = "NCCL_SHM_USE_CUDA_MEMCPY=1", "NCCL_SHM_USE_CUDA_MEMCPY=1 NCCL_SHM_MEMCPY_MODE=3"
QUICK = SumSpeed(20e-6, 20e9)


@pytest.fixture(autouse=True)
def nothing_measured(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


def examined(monkeypatch, speeds, has_peers=False):
    """Settings that `speeds` lacks hang. Return the findings, and the settings that were tried."""
    tried = []

    def run(works, placement, patience_s):
        assert not works[0].args[0].nccl_settings, "an earlier result must not colour a new one"
        tried.append(settings := nccl.spelled_settings(works[0].args[-1]))
        if settings not in speeds:
            raise TimeoutError("no answer in 60 s")
        return [speeds[settings], SumSpeed(1e-9, 1e15)]

    monkeypatch.setattr(probes, "run", run)
    return list(examine_sums(placed(), has_peers)), tried


@pytest.mark.parametrize(
    ("speeds", "has_peers", "chosen", "advice"),
    [
        # The published pair: 2048 tokens gain 7.5 ms for each block, but the 256 of the answer lose 10.8.
        ({"": THROUGH_HOST, SENDER: COPY_ENGINE}, False, "", f"For long prompts, set {SENDER}: their sums are 6.6"),
        ({"": THROUGH_HOST, BOTH_ENDS: SumSpeed(60e-6, 20e9)}, False, BOTH_ENDS, "For long answers, delete that file"),
        ({"": THROUGH_HOST, SENDER: SumSpeed(37e-6, 2e9)}, False, "", ""),
        ({"": THROUGH_HOST, "NCCL_P2P_LEVEL=SYS": QUICK}, True, "NCCL_P2P_LEVEL=SYS", ""),
        ({"": THROUGH_HOST, "NCCL_P2P_LEVEL=SYS": QUICK}, False, "", ""),
    ],
)
def test_start_up_takes_a_way_that_worked_and_clearly_won(monkeypatch, speeds, has_peers, chosen, advice):
    assert placed().nccl_settings == {}
    findings, _ = examined(monkeypatch, speeds, has_peers)
    assert findings[0].text == "39 µs for one token and 1.9 GB/s for a prompt, between 2 GPUs"
    assert any("does not work here: no answer" in each.text for each in findings)
    assert not any(each.is_fault for each in findings)
    assert nccl.spelled_settings(placed().nccl_settings) == chosen
    assert all(words in findings[-1].text for words in (chosen or "NCCL's default", str(placed().links.path)))
    assert findings[-1].advice.startswith(advice) if advice else not findings[-1].advice


def test_copy_engines_are_not_tried_once_nccl_has_dropped_them(monkeypatch):
    monkeypatch.setattr(nccl, "nccl_version", lambda: (2, 30, 7))
    assert examined(monkeypatch, {"": THROUGH_HOST})[1] == [""]


def test_the_users_settings_are_timed_and_have_no_rival(monkeypatch):
    monkeypatch.setenv("NCCL_PROTO", "Simple")
    findings, tried = examined(monkeypatch, {"": THROUGH_HOST, SENDER: QUICK}, has_peers=True)
    assert (tried, placed().links.speed, placed().nccl_settings) == ([""], THROUGH_HOST, {})
    assert "with your NCCL_PROTO=Simple" in findings[0].text


def test_a_cure_replaces_the_last_result_and_a_failure_removes_it(monkeypatch):
    examined(monkeypatch, {"": THROUGH_HOST, SENDER: QUICK})
    findings, _ = examined(monkeypatch, {"NCCL_P2P_DISABLE=1": THROUGH_HOST})
    assert (findings[0].is_fault, placed().nccl_settings) == (True, {"NCCL_P2P_DISABLE": "1"})
    examined(monkeypatch, {})
    assert placed().links is None


def test_a_cache_that_cannot_be_written_is_a_note(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    finding = examined(monkeypatch, {"": THROUGH_HOST})[0][-1]
    assert ("cannot be kept" in finding.text, "XDG_CACHE_HOME" in finding.advice, finding.is_fault) == (
        True,
        True,
        False,
    )


def test_a_way_is_in_force_in_its_own_workers_only(monkeypatch, tmp_path):
    break_links(monkeypatch, tmp_path, "wrong sum")
    placement = placement_on(torch.device("cpu"), 2, "torch", torch.float32)
    speed = time_way(placement, "no peer-to-peer")
    assert min(speed.small_seconds, speed.large_bytes_per_s) > 0
    assert "NCCL_P2P_DISABLE" not in os.environ


@pytest.mark.slow
def test_a_way_with_wrong_sums_gets_no_time(monkeypatch, tmp_path):
    break_links(monkeypatch, tmp_path, "wrong sum")
    placement = placement_on(torch.device("cpu"), 2, "torch", torch.float32)
    with pytest.raises(QinferError, match="wrong values"):
        time_way(placement, "copy engine at the sender")


def sums_on(device, all_reduce, backend):
    """The first of two ranks. The other's share is twice its own."""
    placement = Placement((RankDevice(0, device, None, 1),) * 2, 1, "torch", torch.float16)
    return probes._Sums(SimpleNamespace(all_reduce=all_reduce, is_capturable=True), 0, placement, backend)


def test_the_probe_keeps_its_tensors_on_the_card_and_times_single_sums(monkeypatch):
    sent = []

    def all_reduce(partial):
        sent.append((partial.device.type, partial.nbytes))
        return partial.mul_(3)

    monkeypatch.setattr(probes, "least_seconds", lambda step, device: (sent.clear(), step(), 2.0 * len(sent))[-1])
    with pretend_gpu() as card:
        sums = sums_on(card, all_reduce, TorchBackend())
        sums.check_replayed(2)
        sums.check_beside_the_host(2)
        assert sums.seconds(8192, 5, is_replayed=True) == 2.0
    assert set(sent) == {("cuda", 8192)}


def test_a_graph_that_gives_the_recorded_sum_again_is_caught():
    def capture(step):
        step()
        return lambda: None

    sums = sums_on(torch.device("cpu"), lambda partial: partial * 3, SimpleNamespace(capture=capture))
    with pytest.raises(QinferError, match="sums are wrong"):
        sums.check_replayed(1)
