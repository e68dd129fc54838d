"""The stored times of the links, and what the plan makes of them."""

import json
from dataclasses import replace

import pytest
import torch

from qinfer.commands.plan_view import show
from qinfer.config.options import parse_options
from qinfer.planning import link_cache, nccl
from qinfer.planning.cards import parse_gpus
from qinfer.planning.hardware import Machine
from qinfer.planning.link_cache import SumSpeed, write_links
from qinfer.planning.links import LinkCost, link_cost
from qinfer.planning.speed import decode_bound, prefill_estimate, step_sums
from qinfer.workflows import plan
from tests.qinfer.planning.budgets import budget_on
from tests.qinfer.planning.measured_links import CARDS, THROUGH_HOST, isolate, placed
from tests.ranks import ThreadCommunicator, logits_of

QUICK = SumSpeed(10e-6, 50e9)
MEASURED = {nccl.DEFAULT_WAY: THROUGH_HOST, "copy engine at the sender": QUICK}


@pytest.fixture(autouse=True)
def nothing_measured(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


def test_a_stored_way_is_announced_and_is_only_for_a_tensor_split_of_the_same_cards(caplog):
    path = write_links(CARDS, MEASURED)
    assert (placed().nccl_settings, link_cost(placed()).speed) == ({"NCCL_SHM_USE_CUDA_MEMCPY": "1"}, QUICK)
    placed().announce()
    assert all(words in caplog.text for words in ("NCCL_SHM_USE_CUDA_MEMCPY=1", str(path)))
    pipeline = placed(pipeline_parallel_size=2)
    assert (pipeline.nccl_settings, link_cost(pipeline).speed) == ({}, THROUGH_HOST)
    others = [Machine((CARDS[0], replace(CARDS[1], uuid="new"))), Machine(CARDS[:1]), Machine(CARDS, ranks=2)]
    assert [placed(machine).links for machine in others] == [None] * 3


@pytest.mark.parametrize("changed", ["_driver", "nccl_version"])
def test_new_software_needs_a_new_measurement(monkeypatch, changed):
    write_links(CARDS, MEASURED)
    monkeypatch.setattr(link_cache, changed, lambda: "9")
    assert placed().links is None


@pytest.mark.parametrize("place", ["environment", ".nccl.conf", "system.conf", "named.conf"])
def test_a_setting_of_the_users_is_never_overridden(monkeypatch, tmp_path, place):
    write_links(CARDS, MEASURED)
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    (tmp_path / ".nccl.conf").write_text("#NCCL_PROTO=LL\nNCCL_IB_DISABLE=1\n")
    assert placed().nccl_settings
    if place == "named.conf":
        monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / place))
    if place == "environment":
        monkeypatch.setenv("NCCL_SHM_USE_CUDA_MEMCPY", "0")
    (tmp_path / place).write_bytes(b"# caf\xe9\r\nNCCL_SHM_USE_CUDA_MEMCPY=0\r\n")
    assert (nccl.user_settings(), placed().nccl_settings) == ({"NCCL_SHM_USE_CUDA_MEMCPY": "0"}, {})


def test_a_damaged_file_counts_as_none():
    path = write_links(CARDS, MEASURED)
    stored, speed = json.loads(path.read_text()), {"small_seconds": 1e-6, "large_bytes_per_s": 1e12}
    ways = [[], {}, {"LD_PRELOAD=x": speed}, {"sockets": 3}, {"sockets": {}}]
    ways += [{"sockets": speed | {"large_bytes_per_s": bad}} for bad in (0, -1, "1", None, float("nan"), 10**400)]
    for text in ("", "[]", "null", "{}", *(json.dumps(stored | {"ways": each}) for each in ways)):
        path.write_text(text)
        assert placed().links is None, text


@pytest.mark.parametrize(
    ("cards", "source"),
    [
        *((cards, "host") for cards in ("2x3090", "2x5070 Ti", "2x1660", "L4,A10", "2x24GiB")),
        *((cards, "pcie") for cards in ("2xL4", "2xA6000", "2xRTX 5000 Ada", "2xA100-PCIE-40GB", "2xH100 NVL")),
        *((cards, "nvlink") for cards in ("2xA100-SXM4-80GB", "2xH100", "2xH200", "2xB200")),
    ],
)
def test_with_no_measurement_the_kind_of_card_decides(cards, source):
    assert link_cost(placed(Machine(parse_gpus(cards)))).source == source


def test_the_cost_gives_back_the_published_times_and_scales_as_a_ring():
    cost = LinkCost("host", THROUGH_HOST)
    assert cost.sum_seconds(5120 * 2, 2) == pytest.approx(39e-6, rel=0.03)
    assert cost.sum_seconds(2048 * 5120 * 2, 2) == pytest.approx(10.9e-3, rel=0.03)
    assert cost.sum_seconds(1 << 30, 4) == pytest.approx(1.5 * cost.sum_seconds(1 << 30, 2), rel=1e-3)
    assert LinkCost("measured", cost.speed_over(4), 4).send_seconds(1 << 20) == pytest.approx(
        cost.send_seconds(1 << 20)
    )


@pytest.mark.parametrize(
    "name", ["llama", "mixtral", "qwen3_5_moe", "gemma4_moe", "gemma4_e2b", "gpt_oss", "deepseek_v3"]
)
def test_the_plan_counts_the_sums_that_the_model_makes(tiny, monkeypatch, name):
    made, all_reduce = {}, ThreadCommunicator.all_reduce

    def noted(self, partial):
        made.setdefault(self, []).append(partial.nbytes)
        return all_reduce(self, partial)

    monkeypatch.setattr(ThreadCommunicator, "all_reduce", noted)
    logits_of(tiny(name), [1], ranks=2, dtype=torch.float16)
    assert list(made.values()) == [step_sums(budget_on("2x3090", tiny(name), dtype="float16"), 0)] * 2


def test_the_speeds_agree_with_published_ones(shared):
    def budget(cards, model, **settings):
        return budget_on(cards, shared / "configs" / model, quantization="nf4", **settings)

    split = budget("2x3090", "llama-3.1-70b")
    reading = max(each.read_bytes for each in split.plans) / 936e9
    # Two sums of 16 KiB for each of 80 layers.
    assert 1 / decode_bound(split, 0, None) - reading == pytest.approx(160 * 43e-6, rel=0.05)
    # llama.cpp's prefill on these cards is 3,865 and 6,899 tokens/s.
    assert 3865 < prefill_estimate(budget("3090", "llama-3.1-8b"), 2048) < 6899


@pytest.mark.parametrize(
    ("cards", "stages", "for_prompts"),
    [("2x3090", 1, "--tp 1 --pp 2"), ("2x3090", 2, "--tp 1 --pp 2"), ("2xH100", 2, "--tp 2")],
)
def test_the_plan_names_the_quicker_split(shared, capsys, cards, stages, for_prompts):
    report = plan.forecast(parse_options(shared / "configs/llama-3.1-8b", pipeline_parallel_size=stages), cards)
    assert (report.quickest_for_decode, report.quickest_for_prompts) == ("--tp 2", for_prompts)
    assert (report.splits[0].pp, report.splits[0].decode_tokens_per_s) == (stages, report.decode_tokens_per_s)
    show(report)
    printed = " ".join(capsys.readouterr().out.split())
    assert all(words in printed for words in ("Links estimate for", "expect --tp 2 to be quicker", for_prompts))


def test_a_measurement_changes_the_verdict_for_this_machine_only(shared, monkeypatch, capsys):
    write_links(CARDS, MEASURED)
    monkeypatch.setattr(plan, "this_machine", lambda with_gpus: Machine(CARDS))
    options = parse_options(shared / "configs/llama-3.1-8b")
    ours, imagined = plan.forecast(options, None), plan.forecast(options, "2x3090")
    assert (ours.links, ours.quickest_for_prompts) == (plan.LinkReport("measured", 10e-6, 50e9), "--tp 2")
    assert (imagined.links.source, imagined.decode_tokens_per_s < ours.decode_tokens_per_s) == ("host", True)
    show(ours)
    assert "as `qinfer doctor` measured" in capsys.readouterr().out


def test_a_split_that_does_not_fit_is_never_advised(shared):
    report = plan.forecast(parse_options(shared / "configs/llama-3.1-70b", max_model_len=4096), "2x3090")
    own, pipeline = report.splits
    assert (pipeline.fits, pipeline.prefill_tokens_per_s > own.prefill_tokens_per_s) == (False, True)
    assert report.quickest_for_prompts == "--tp 2"


@pytest.mark.parametrize(("cards", "ranks"), [("3090", 1), ("3090", 2), ("2x24GiB", 2), ("8x3090", 8)])
def test_there_is_no_verdict_without_a_choice_or_a_bandwidth(tiny, cards, ranks):
    report = plan.forecast(parse_options(tiny("llama"), tensor_parallel_size=ranks), cards)
    assert (report.fits, report.splits, report.quickest_for_decode) == (True, [], None)
