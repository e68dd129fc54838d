"""What DeepSeek-V3, Gemma 4 and gpt-oss ask of a mixture of experts: sigmoids, groups, scales, biases and a clamp."""

import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from qkernels import ClampedSwiglu, ExpertBias, InputTransform, SigmoidRouter
from tests.models import relative_error
from tests.qkernels.conftest import TOLERANCES
from tests.qkernels.test_attention import WITHOUT_CARDS, indices
from tests.ranks import DEVICE


@pytest.mark.parametrize(
    ("experts", "groups", "kept_groups", "normalized"), [(30, 5, 2, True), (256, 8, 4, False), (6, 1, 1, True)]
)
@pytest.mark.sweep(2, of="triton")
@torch.no_grad()
def test_experts_are_chosen_and_weighted_as_in_transformers(backend, experts, groups, kept_groups, normalized):
    torch.manual_seed(0)
    sizes = {"n_routed_experts": experts, "n_group": groups, "topk_group": kept_groups, "num_experts_per_tok": 4}
    oracle = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=8, norm_topk_prob=normalized, **sizes))
    oracle.weight.normal_(std=0.5)
    bias = oracle.e_score_correction_bias.normal_(mean=-0.5, std=0.3)
    scores, weights, chosen = oracle(torch.randn(19, 8))

    scores, router = scores.to(DEVICE), SigmoidRouter(bias.to(DEVICE), groups, kept_groups)
    routes = backend.route(backend.preferences(scores, router), 4)
    # Each expert answers with a one at its own place, so the sum holds every expert's weight.
    results = torch.eye(experts, device=DEVICE)[routes.chosen.flatten()]
    scales = torch.full((experts,), oracle.routed_scaling_factor, device=DEVICE)
    total = backend.combine(results, scores, routes, normalized, sigmoid=True, scales=scales)
    assert relative_error(total, torch.zeros(19, experts).scatter_(1, chosen, weights)) < 1e-5


@WITHOUT_CARDS
def test_of_equal_groups_the_first_is_kept_and_sigmoids_of_zero_weigh_nothing(backend):
    scores, router = torch.full((1, 6), -200.0, device=DEVICE), SigmoidRouter(torch.ones(6, device=DEVICE), 3, 2)
    preferences = backend.preferences(scores, router)
    assert preferences.tolist() == [[1, 1, 1, 1, -torch.inf, -torch.inf]]
    total = backend.combine(torch.ones(2, 8, device=DEVICE), scores, backend.route(preferences, 2), True, sigmoid=True)
    assert total.abs().max() < 1e-10


@pytest.mark.sweep(3, of="triton")
def test_each_expert_has_its_own_scale_and_bias(backend, dtype):
    torch.manual_seed(0)
    scores, results = torch.randn(3, 6), torch.randn(6, 1100).to(dtype)
    scales, bias = torch.rand(6) + 0.5, torch.randn(6, 1100)
    best, chosen = scores.topk(2)
    expected = torch.einsum("ta,taw->tw", best.softmax(1) * scales[chosen], results.view(3, 2, -1) + bias[chosen])
    scores, results, scales, bias = (each.to(DEVICE) for each in (scores, results, scales, bias))
    total = backend.combine(results, scores, backend.route(scores, 2), True, scales=scales, bias=bias)
    assert total.dtype == dtype
    assert relative_error(total, expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.sweep(5, of="triton")
def test_the_clamped_gate_follows_the_bias_of_each_rows_expert(backend, dtype, is_rotated):
    torch.manual_seed(0)
    gate_up, biases, experts = (5 * torch.randn(3, 2060)).to(dtype), torch.randn(4, 2060), [3, 0, 3]
    gate, up = (gate_up + biases[experts]).chunk(2, dim=1)
    expected = ((up.clamp(-7, 7) + 1) * gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7))).to(DEVICE)
    then = InputTransform(torch.rand(4, 1088, device=DEVICE) + 0.5, 8, indices(experts)) if is_rotated else None
    bias = ExpertBias(biases.to(DEVICE), indices(experts))
    result = backend.gate(gate_up.to(DEVICE), ClampedSwiglu(1.702, 7.0), then, bias)
    assert result.dtype == dtype
    assert relative_error(result, then.apply(expected) if then else expected) < TOLERANCES[dtype]


@WITHOUT_CARDS
def test_a_rank_may_have_no_columns_of_the_experts(backend):
    bias = ExpertBias(torch.empty(4, 0, device=DEVICE), indices([3, 0]))
    assert backend.gate(torch.empty(2, 0, device=DEVICE), ClampedSwiglu(1.702, 7.0), None, bias).shape == (2, 0)
