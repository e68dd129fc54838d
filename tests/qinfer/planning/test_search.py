"""Plans for real models on real cards, from their configs alone."""

import pytest
import torch
import transformers

from qinfer.config.options import GIB
from qinfer.planning.advice import advise
from qinfer.planning.search import best_budget
from qinfer.planning.speed import decode_bound
from qinfer.planning.widths import estimated_kl
from tests.qinfer.planning.budgets import budget_on, sizer_of


@pytest.fixture
def configs(shared):
    return shared / "configs"


def weights_of(budget):
    return [plan.weight_bytes for plan in budget.plans]


def parameter_count(folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    return model.num_parameters()


@pytest.mark.parametrize(
    ("model", "cards", "settings"),
    [
        ("phi-3-medium-128k", "4xL4", {}),
        ("phi-3-medium-128k", "4xT4", {}),
        ("laser-dolphin-mixtral-2x7b-gptq", "3x3090", {"kv_cache_dtype": "fp8_e5m2", "max_model_len": 12000}),
        ("llama-3.1-70b", "6xA6000", {}),
        ("phi-3.5-mini", "2xT4", {"quantization": "nf4"}),
        ("gemma-2-9b", "A10G", {"quantization": "fp8", "max_model_len": 8192}),
    ],
)
def test_what_was_refused_elsewhere_fits(configs, model, cards, settings):
    budget = budget_on(cards, configs / model, **settings)
    assert budget.longest_context >= 8192
    for rank, rank_device in enumerate(budget.placement.rank_devices):
        assert budget.rank_bytes(rank, budget.context).total_bytes <= 0.9 * rank_device.gpu.total_bytes


def test_little_is_held_twice(configs):
    weights = weights_of(budget_on("6xA6000", configs / "llama-3.1-70b"))
    model_bytes = 2 * parameter_count(configs / "llama-3.1-70b")
    assert max(weights) <= 1.05 * model_bytes / 6
    assert model_bytes < sum(weights) < 1.03 * model_bytes
    assert max(weights_of(budget_on("2xT4", configs / "phi-3.5-mini", quantization="nf4"))) <= 1.11 * GIB


@pytest.mark.parametrize(("cards", "expected"), [("3090", ("none", None)), ("3060", ("int", 8.25))])
def test_auto_quantizes_no_more_than_it_must(configs, cards, expected):
    budget = budget_on(cards, configs / "qwen2.5-7b", quantization="auto", gpu_memory_utilization=0.95)
    assert (budget.fits, budget.options.quantization, budget.options.average_bits) == (True, *expected)


@pytest.mark.parametrize(
    ("model", "cards", "settings"),
    [
        ("llama-3.1-70b", "3x3090", {}),
        ("llama-3.1-70b", "2xT4", {}),
        ("llama-3.1-70b", "2x3090,3060", {"max_model_len": 16384}),
        ("llama-3.1-8b", "8GiB", {"head_bits": 8}),
        ("gemma-2-9b", "3060", {}),
        ("mixtral-8x7b", "3090,3060", {"pipeline_parallel_size": 2}),
    ],
)
def test_auto_fills_the_cards(configs, model, cards, settings):
    settings = {"max_model_len": 4096} | settings
    budget = budget_on(cards, configs / model, quantization="auto", **settings)
    for rank in range(len(budget.plans)):
        assert 0.96 < budget.rank_bytes(rank, budget.context).total_bytes / budget.allowed_bytes(rank) <= 1
    more = budget.options.average_bits + 0.1
    assert not budget_on(cards, configs / model, quantization="int", bits=more, **settings).fits


@pytest.mark.parametrize("model", ["llama-3.2-1b", "phi-3.5-mini", "mixtral-8x7b"])
def test_a_budget_of_bits_is_spent_and_each_step_up_is_estimated_to_help(configs, model):
    count, losses = parameter_count(configs / model), []
    for bits in (2.25, 3, 4.6, 6.1, 8.25):
        [plan] = budget_on("H100", configs / model, quantization="int", bits=bits).plans
        # Norms, routers and input factors are outside the budget.
        assert 8 * plan.weight_bytes / count == pytest.approx(bits, abs=0.02)
        losses.append(estimated_kl(plan.model, plan.types))
    assert losses == sorted(losses, reverse=True)


def test_small_matrices_that_matter_get_more_bits(configs):
    [plan] = budget_on("H100", configs / "llama-3.1-8b", quantization="int", bits=4.6).plans
    assert plan.types.kind_of(9, "value") > plan.types.kind_of(9, "query")
    assert plan.types.kind_of(31, "down") > plan.types.kind_of(9, "down")
    assert plan.types.head > plan.types.embedding


@pytest.mark.parametrize(("model", "cards"), [("phi-3-medium-128k", "4xT4"), ("phi-3-medium-128k", "3090,3060")])
def test_the_longest_context_is_the_longest_that_can_be_asked_for(configs, model, cards):
    longest = budget_on(cards, configs / model).longest_context
    assert [budget_on(cards, configs / model, max_model_len=n).fits for n in (longest, longest + 1)] == [True, False]


@pytest.mark.parametrize("stages", [1, 2])
def test_a_model_that_fits_only_the_sum_of_unequal_cards_is_shared_in_proportion(configs, stages):
    folder, settings = configs / "phi-3-medium-128k", {"pipeline_parallel_size": stages}
    assert not budget_on("3090,3060", folder, tensor_split="1,1", **settings).fits
    budget = budget_on("3090,3060", folder, **settings)
    large, small = weights_of(budget)
    assert budget.fits
    assert 1.9 < large / small < 2.4


def test_where_memory_is_no_limit_time_is_balanced(configs):
    fast, slow = weights_of(budget_on("3090,L4", configs / "llama-3.1-8b", quantization="fp8", max_model_len=2048))
    assert fast / slow == pytest.approx(936 / 300, rel=0.07)


@pytest.mark.parametrize(
    ("model", "cards", "settings", "expected"),
    [
        ("llama-3.1-70b", "3090", {"quantization": "nf4"}, ["--cpu-offload-gb 20", "one more RTX 3090 and --tp 2"]),
        ("llama-3.1-8b", "0.5GiB,3090", {}, ["only GPU 1 (set CUDA_VISIBLE_DEVICES) and --tp 1"]),
        ("llama-3.1-8b", "3060", {}, ["--quant int --bits 8.25"]),
        ("llama-3.1-8b", "3090", {"max_model_len": 65536}, ["--quant int", "--kv-cache fp8", "--max-model-len 3"]),
        (
            "llama-3.1-70b",
            "2x3090",
            {"quantization": "nf4", "max_model_len": 16384},
            ["--kv-cache fp8 --quantize-head"],
        ),
        ("llama-3.1-8b", "2x3060", {"tensor_parallel_size": 1}, ["--tp 2"]),
    ],
)
def test_advice_lists_changes_that_each_fit(configs, model, cards, settings, expected):
    budget, sizer = budget_on(cards, configs / model, **settings), sizer_of(configs / model)
    remedies = advise(sizer, budget)
    assert not budget.fits
    assert all(any(str(remedy).startswith(words) for remedy in remedies) for words in expected), list(
        map(str, remedies)
    )
    assert all(best_budget(sizer, remedy.options, remedy.machines).fits for remedy in remedies)


def test_the_advised_offload_is_the_least_and_the_link_then_bounds_the_speed(configs):
    less, enough = (
        budget_on("3090", configs / "llama-3.1-70b", quantization="nf4", cpu_offload_gb=n) for n in (19, 20)
    )
    assert (less.fits, enough.fits) == (False, True)
    assert decode_bound(enough, 0, None) == pytest.approx(31.5e9 / (18 * GIB), rel=0.03)


def test_the_speed_is_bounded_by_the_weights_that_a_token_reads(configs):
    # Mixtral's authors give 12.9 billion active parameters, the embedding's 0.13 among them.
    # It has 32 layers, so NVLink's 8 µs count 65 times.
    assert 1 / decode_bound(budget_on("2xH100", configs / "mixtral-8x7b"), 0, None) == pytest.approx(
        2 * 12.77e9 / (2 * 3350e9) + 65 * 8e-6, rel=0.01
    )
    in_stages = budget_on("2xH100", configs / "mixtral-8x7b", pipeline_parallel_size=2)
    assert decode_bound(in_stages, 0, None) == pytest.approx(3350e9 / (2 * 12.77e9), rel=0.01)
