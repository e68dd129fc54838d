from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from qinfer import SamplingParams
from qinfer.worker.penalties import penalize
from qinfer.worker.sampler import Sampler, sample
from qkernels import NOT_FINITE, TorchBackend
from qkernels.sampling import weights_of


def next_token(sampler, logits):
    [token] = sample(logits[None], [sampler], TorchBackend()).tolist()
    sampler.count(token)
    return token


@given(
    seed=st.integers(0, 1000),
    temperature=st.floats(0.1, 3),
    top_k=st.integers(1, 60),
    top_p=st.floats(0.05, 1),
    min_p=st.sampled_from([0.0, 0.1]),
    repetition_penalty=st.floats(0.5, 2),
)
def test_probabilities_are_those_of_transformers(seed, **params):
    logits = torch.randn(50, generator=torch.Generator().manual_seed(seed)) * 2
    sampler = Sampler(SamplingParams(**params), "seed", prompt=[1, 2, 2])
    seen = [1, 2, 2, next_token(sampler, logits)]
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(params["repetition_penalty"]),
            transformers.TemperatureLogitsWarper(params["temperature"]),
            transformers.TopKLogitsWarper(params["top_k"]),
            transformers.TopPLogitsWarper(params["top_p"]),
            transformers.MinPLogitsWarper(params["min_p"]),
        ]
    )
    expected = processors(torch.tensor([seen]), logits[None].clone())[0].softmax(0)
    other = Sampler(SamplingParams(logit_bias={3: 1.5}), "seed", prompt=[0])
    rows = penalize(logits.tile(3, 1), {0: other.penalties} | ({2: sampler.penalties} if sampler.penalties else {}))
    settings = [each.next_settings() for each in (other, other, sampler)]
    # A GPU takes several rows at once.
    [alone], [biased, untouched, beside] = weights_of(rows[2:], settings[2:]), weights_of(rows, settings)
    for weights, probabilities in (
        (alone, expected),
        (beside, expected),
        (untouched, logits.softmax(0)),
        (biased, (logits + 1.5 * (torch.arange(50) == 3)).softmax(0)),
    ):
        torch.testing.assert_close((weights / weights.sum()).float(), probabilities)


def test_sampling_never_waits_for_the_device():
    """A meta tensor has no values to read."""
    settings = {"top_k": 3, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 2, "logit_bias": {1: 2.0}}
    settings |= {"allowed_token_ids": [1, 2]}
    sampler = Sampler(SamplingParams(presence_penalty=1, **settings), "seed", prompt=[0])
    sampler.count(2)
    assert sample(torch.empty(20, 9, device="meta"), [sampler, None] * 10, TorchBackend()).shape == (20,)


def test_draws_follow_the_probabilities():
    sampler = Sampler(SamplingParams(top_k=3), "seed", prompt=[0])
    counts = Counter(next_token(sampler, torch.tensor([0.01, 0.5, 0.2, 0.01, 0.3]).log()) for _ in range(4000))
    assert {token: count / 4000 for token, count in counts.items()} == pytest.approx({1: 0.5, 2: 0.2, 4: 0.3}, abs=0.03)


def test_presence_and_frequency_penalties_count_the_answer_alone():
    sampler = Sampler(SamplingParams(temperature=0, presence_penalty=1, frequency_penalty=0.5), "seed", prompt=[0])
    assert [next_token(sampler, torch.tensor([3.0, 1.2, 0.0])) for _ in range(4)] == [0, 0, 1, 0]


@pytest.mark.parametrize("params", [{"temperature": 1e-320}, {"top_p": 1e-320}, {"repetition_penalty": 1e-320}])
def test_extreme_settings_pick_the_best_token(params):
    assert next_token(Sampler(SamplingParams(**params), "seed", prompt=[1]), torch.tensor([1.0, 3.0, 2.0])) == 1


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_penalty_does_not_hide_an_overflow(value):
    sampler = Sampler(SamplingParams(repetition_penalty=2), "seed", prompt=[1])
    assert next_token(sampler, torch.tensor([1.0, value, 2.0])) == NOT_FINITE


@pytest.mark.parametrize("reach", [1, 3, 8])
def test_a_repetition_penalty_reaches_only_as_far_as_its_range(reach):
    tokens = torch.randint(6, (30,), generator=torch.Generator().manual_seed(reach)).tolist()
    logits = torch.randn(1, 6, generator=torch.Generator().manual_seed(0))
    sampler = Sampler(SamplingParams(repetition_penalty=2, repetition_penalty_range=reach), "seed", tokens[:5])
    for stop in range(5, len(tokens)):
        expected = transformers.RepetitionPenaltyLogitsProcessor(2.0)(torch.tensor([tokens[:stop][-reach:]]), logits)
        assert torch.equal(penalize(logits, {0: sampler.penalties}), expected)
        sampler.count(tokens[stop])
