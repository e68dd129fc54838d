"""What only the Triton kernels of the newer blocks can get wrong: narrow operands, narrow offsets, and their splits."""

from dataclasses import replace

import pytest
import torch

from qkernels import DeltaShape, FusedWeight, RecurrentState, TorchBackend, WeightSegment
from qkernels.block_checks import BLOCK_CASES
from qkernels.block_samples import delta_step
from qkernels.samples import packed, random_weight, usual_layout
from tests.models import relative_error
from tests.qkernels.test_attention import indices
from tests.qkernels.test_router import assert_routes_lead_to
from tests.ranks import DEVICE

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)

ONE_HEAD = DeltaShape(key_heads=1, group_size=1, key_dim=32, value_dim=32, taps=4)


def assert_like_the_reference(backend, projected, rates, rule, state, batch, tolerance=2e-3):
    expected_state = RecurrentState(*(tensor.clone() for tensor in state.tensors))
    expected = TorchBackend().delta_rule(projected, rates, rule, expected_state, batch)
    assert relative_error(backend.delta_rule(projected, rates, rule, state, batch), expected) < tolerance
    assert relative_error(state.matrices, expected_state.matrices) < tolerance
    assert torch.equal(state.recent_inputs, expected_state.recent_inputs)


@pytest.mark.parametrize("size", [1e-3, 6e4])
def test_values_and_states_may_be_tiny_or_past_float16(backend, size):
    torch.manual_seed(0)
    projected, rates, rule, state, batch = delta_step(ONE_HEAD, [1, 70], torch.float16, DEVICE)
    rule.convolution[64:] *= size
    state.matrices.mul_(size)
    assert_like_the_reference(backend, projected, rates, rule, state, batch, 4e-3)


def test_a_repeated_token_at_full_strength_is_solved_stably(backend):
    """All keys are equal, so the powers of a chunk's triangle grow to 3e8 although its inverse is small."""
    torch.manual_seed(0)
    projected, rates, *rest = delta_step(ONE_HEAD, [70], torch.float16, DEVICE)
    projected[:, :64], rates[:, 0] = projected[0, :64].clone(), 9
    assert_like_the_reference(backend, projected, rates, *rest, 4e-3)


def test_of_two_tokens_with_one_target_the_later_is_saved(backend):
    torch.manual_seed(0)
    *operands, batch = delta_step(ONE_HEAD, [4], torch.float16, DEVICE)
    assert_like_the_reference(backend, *operands, replace(batch, targets=indices([0, 0, 0, -1])))


def test_states_beyond_two_billion_elements_are_addressed(backend):
    torch.manual_seed(0)
    projected, rates, rule, near, batch = delta_step(ONE_HEAD, [1, 20], torch.float16, DEVICE)
    # On a CPU, the slots that are never touched take no memory.
    far = ONE_HEAD.empty((first := 2**31 // 32**2) + 2, DEVICE)
    far.matrices[first:], far.recent_inputs[first:] = near.tensors
    moved = replace(batch, sources=batch.sources + first, targets=batch.targets + first * (batch.targets >= 0).int())
    result = backend.delta_rule(projected, rates, rule, far, moved)
    assert torch.equal(result, backend.delta_rule(projected, rates, rule, near, batch))
    assert torch.equal(far.matrices[first:], near.matrices)


def test_a_prompt_is_routed_alike_although_most_scores_are_minus_infinity(backend):
    torch.manual_seed(0)
    scores = torch.randint(3, (40, 48)).float().masked_fill(torch.rand(40, 48) < 0.9, -torch.inf)
    expected = [sorted(range(48), key=lambda expert: -row[expert])[:6] for row in scores.tolist()]
    assert_routes_lead_to(backend.route(scores.to(DEVICE), 6), expected)


@pytest.mark.parametrize("kind", ["dense", "int4", "grid4"])
def test_a_wide_result_of_experts_may_pass_float16(backend, kind):
    torch.manual_seed(0)
    layout = usual_layout(kind, 48, 256, torch.float16)
    weights, x = [random_weight(layout, DEVICE) for _ in range(3)], 50_000 * torch.randn(5, 256, device=DEVICE).sign()
    routes = TorchBackend().route(torch.randn(5, 3, device=DEVICE), 2)
    experts = backend.join_experts(
        [FusedWeight((WeightSegment(packed(backend, layout, each), None, (0, 0)),)) for each in weights]
    )
    chosen = torch.stack([each.decode() for each in weights])[routes.chosen]
    expected = torch.einsum("tarc,tc->tar", chosen, x.half().float()).flatten(0, 1)
    assert expected.abs().max() > 65504
    assert relative_error(experts.multiply(x.half(), routes, wide=True), expected) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCK_CASES)
def test_the_doctors_cases_agree_with_the_reference(backend, name):
    results = []
    for each in (backend, TorchBackend()):
        torch.manual_seed(0)
        results.append(BLOCK_CASES[name](each, DEVICE, torch.float16))
    assert max(relative_error(own.float(), right.float()) for own, right in zip(*results, strict=True)) < 5e-3
