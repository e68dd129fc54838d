"""The plan against a model of PyTorch's CUDA allocator. tests/qinfer/test_card_memory.py asks a real card."""

import pytest
import torch

from benchmarks.caching_allocator import MIB, AllocationTrace, Event, needed_bytes
from benchmarks.hollow import CONFIGS, load_hollow, plan_hollow
from qinfer.planning.cards import parse_gpus
from qkernels import TorchBackend
from tests.qkernels.test_compile import run_compiling

META = torch.device("meta")


@pytest.mark.parametrize(
    ("sizes", "needed"),
    [([0.75] * 4, 4), ([6] * 4, 40), ([11, 11], 24), ([100, -1, 2, 100], 200), ([100, -1, 2, -3, 100], 100)],
)
def test_the_model_of_the_allocator_rounds_and_splits_as_pytorch_does(sizes, needed):
    """Sizes are in MiB. A negative one frees the tensor in that place, counted from 1."""
    events = [Event(at, int(size * MIB)) if size > 0 else Event(-size, 0) for at, size in enumerate(sizes, 1)]
    assert needed_bytes(events) / MIB == pytest.approx(needed, abs=2)


@pytest.mark.parametrize("quantization", ["none", "fp8"])
def test_many_experts_and_small_caches_lose_next_to_nothing_to_rounding(quantization):
    config = CONFIGS["Qwen3-30B-A3B"] | {"num_hidden_layers": 2}
    budget = plan_hollow(config, parse_gpus("2x3090"), tensor_parallel_size=2, quantization=quantization)
    plan, pages = budget.plans[0], {None: 700}
    with AllocationTrace() as trace:
        held = load_hollow(plan, TorchBackend(), META), plan.empty_caches(pages, META)
    assert held[0].device_bytes == plan.weight_bytes
    assert 0 <= needed_bytes(trace.events) - plan.weight_bytes - plan.cache_bytes(pages) < 10 * MIB


@pytest.mark.parametrize(
    "case", [0, 6, *(pytest.param(case, marks=pytest.mark.slow) for case in (1, 2, 3, 4, 5, 7, 8))]
)
@pytest.mark.sweep(9)
def test_a_planned_model_survives_its_steps_and_the_warm_up_has_reached_their_peak(case):
    pytest.importorskip("triton")
    [report] = run_compiling("benchmarks.memory", "--case", case, "--layers", 2, "--steps", 12, "--json")
    assert report["survives"]
    # The plan also keeps up to 64 MiB for samplers such as XTC, which these steps do not use.
    assert report["needed"] <= report["planned"] <= 3 * report["needed"] + 64 * MIB
    assert report["serving_peak"] <= report["warm_up_peak"] + MIB
