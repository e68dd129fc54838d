import pytest
import torch

from tests.models import relative_error
from tests.qkernels.conftest import EMULATED, NATIVE, TOLERANCES
from tests.ranks import DEVICE

pytestmark = pytest.mark.parametrize(
    "backend", ["torch", "triton", "triton-as-sm86", *NATIVE, *EMULATED], indirect=True
)


def assert_routes_lead_to(routes, expected):
    assert routes.chosen.tolist() == expected
    by_choice = [expert for row in expected for expert in row]
    for expert, count in enumerate(routes.counts.tolist()):
        assert routes.choices[:count, expert].tolist() == [at for at, each in enumerate(by_choice) if each == expert]


@pytest.mark.parametrize(("tokens", "experts", "active"), [(1, 8, 2), (131, 5, 3), (3, 1, 1), (70, 40, 8)])
def test_tokens_go_to_their_best_experts_and_a_tie_to_the_first(backend, dtype, tokens, experts, active):
    torch.manual_seed(0)
    scores = torch.randint(-4, 4, (tokens, experts)).to(dtype)
    expected = [sorted(range(experts), key=lambda expert: -row[expert])[:active] for row in scores.tolist()]
    assert_routes_lead_to(backend.route(scores.to(DEVICE), active), expected)


def test_scores_that_overflowed_still_give_each_token_its_number_of_experts(backend):
    scores = torch.tensor([[torch.nan] * 5, [-torch.inf] * 5, [0, 1, torch.nan, 3, 2]], device=DEVICE)
    assert_routes_lead_to(backend.route(scores, 2), [[0, 1], [0, 1], [2, 3]])


@pytest.mark.parametrize("normalized", [False, True])
def test_results_are_weighted_by_the_softmax_of_the_scores(backend, dtype, normalized):
    torch.manual_seed(0)
    scores, results = (torch.randperm(18).view(3, 6) / 4 + 30).to(dtype), torch.randn(9, 1100).to(dtype)
    weights = scores.double().softmax(1).topk(3).values
    weights = weights / weights.sum(1, keepdim=True) if normalized else weights
    scores = scores.to(DEVICE)
    total = backend.combine(results.to(DEVICE), scores, backend.route(scores, 3), normalized)
    assert total.dtype == dtype
    assert (
        relative_error(total, torch.einsum("ta,taw->tw", weights, results.double().view(3, 3, -1))) < TOLERANCES[dtype]
    )
