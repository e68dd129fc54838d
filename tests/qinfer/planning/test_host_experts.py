"""Plans with experts in RAM, and the plans of the newer families on small cards."""

from functools import partial

import pytest

from qinfer import QinferError
from qinfer.config.options import GIB, parse_options
from qinfer.planning import host_experts, placement
from qinfer.planning.hardware import Machine
from qinfer.workflows.plan import forecast


@pytest.fixture
def plan(shared):
    return lambda name, *machine, **options: forecast(parse_options(shared / "configs" / name, **options), *machine)


@pytest.mark.parametrize(
    ("name", "cards"),
    [("qwen3.6-27b", "3090"), ("gemma-4-31b-it", "3090,3060"), ("gpt-oss-20b", "2xT4"), ("gpt-oss-120b", "4x3090")],
)
def test_todays_models_fit_small_cards_with_a_long_context(plan, name, cards):
    report = plan(name, cards, max_model_len=32768)
    assert (report.fits, report.context, report.alternative) == (True, 32768, None)
    assert (report.bits or 4.25) >= 4.25


def test_a_recurrent_state_is_counted_for_a_sequence_and_its_snapshots(plan):
    [rank] = plan("qwen3.6-27b", "3090", max_model_len=1024, quantization="int4").ranks
    # 48 layers have 48 matrices and 3 inputs of 10,240 channels. The other 16 have 4 KV heads of 256.
    assert rank.state_bytes == 48 * (48 * 128 * 128 + 3 * 10240) * 4
    assert rank.kv_bytes == 3 * rank.state_bytes + 1024 * 16 * 2 * 4 * 256 * 2


def test_latent_attention_caches_the_latent(plan):
    [rank] = plan("glm-4.7-flash", "3090", max_model_len=1024, quantization="int4").ranks
    assert rank.kv_bytes == 1024 * 47 * (512 + 64) * 2


def test_auto_leaves_as_many_experts_on_the_card_as_fit(plan):
    options = {"quantization": "int4", "max_model_len": 8192}
    report = plan("qwen3-30b-a3b", "3060", cpu_experts="auto", **options)
    layers = report.cpu_experts.layers
    assert report.fits
    assert f"--cpu-experts {layers}" in report.command
    assert not plan("qwen3-30b-a3b", "3060", cpu_experts=layers - 1, **options).fits
    # 128 experts have three matrices of 768 by 2048, in 4.25 bits. The rest is buffers.
    assert 0 < report.ranks[0].offloaded_bytes - layers * 128 * 3 * 768 * 2048 * 4.25 / 8 < 48 << 20
    assert plan("qwen3-30b-a3b", "2x3090", cpu_experts="auto", **options).cpu_experts is None


def test_the_estimate_follows_the_bandwidth_of_the_ram(plan):
    slow, quick = (
        plan("qwen3-30b-a3b", "3060", 32, speed, cpu_experts="all", quantization="int4") for speed in (20, 40)
    )
    read_bytes = 48 * 8 * 3 * 768 * 2048 * 4.25 / 8
    saved = 1 / slow.decode_tokens_per_s - 1 / quick.decode_tokens_per_s
    assert read_bytes / 40e9 < saved < 1.5 * read_bytes / 40e9


def test_experts_in_ram_are_advised_in_place_of_few_bits(plan):
    report = plan("qwen3-30b-a3b", "3060")
    assert report.bits < 3 < report.alternative.bits
    assert "--cpu-experts" in report.alternative.command
    assert report.alternative.decode_tokens_per_s >= 25


def test_what_would_swap_is_refused(plan):
    assert plan("gpt-oss-120b", "3090", 64).advice[0] == "--cpu-experts auto"
    fitting, short = (plan("gpt-oss-120b", "3090", ram, cpu_experts="auto") for ram in (64, 32))
    assert (fitting.fits, short.fits) == (True, False)
    assert 32 * GIB < fitting.cpu_experts.ram_bytes < 64 * GIB
    assert "host memory" in short.reason
    assert short.advice[0].endswith("GiB of free RAM")


@pytest.mark.parametrize(
    ("name", "cards", "options", "cause"),
    [
        ("llama-3.1-8b", "3060", {"cpu_experts": "all"}, "has no experts"),
        ("qwen3-30b-a3b", None, {"cpu_experts": 3, "device": "cpu", "backend": "cpu"}, "already runs on the CPU"),
        ("qwen3-30b-a3b", "3060", {"cpu_experts": "some"}, "auto, all or a whole number"),
    ],
)
def test_an_offload_that_cannot_work_is_refused_by_name(plan, name, cards, options, cause):
    with pytest.raises(QinferError, match=cause):
        plan(name, cards, **options)


def test_experts_that_the_c_kernels_cannot_read_are_refused_only_if_they_were_asked_for_and_must_move(
    plan, monkeypatch
):
    monkeypatch.setattr(host_experts, "has_kernel_for", lambda layout: False)
    in_four_bits = partial(plan, "gpt-oss-20b", max_model_len=1024)
    assert in_four_bits("3090", cpu_experts="auto").fits
    unasked = in_four_bits("3060")
    assert not unasked.fits
    assert "--cpu-experts" not in " ".join(unasked.advice)
    with pytest.raises(QinferError, match="the C kernels cannot read"):
        in_four_bits("3060", cpu_experts="auto")


def test_auto_says_why_it_can_move_nothing(plan, monkeypatch, caplog):
    placement.warn_once.cache_clear()
    monkeypatch.setattr("qinfer.workflows.plan.Machine", partial(Machine, why_no_cpu_backend="they are not built"))
    assert plan("gpt-oss-20b", "3090", cpu_experts="auto", max_model_len=1024).cpu_experts is None
    assert caplog.messages == ["--cpu-experts auto keeps no experts in RAM: they are not built."]
