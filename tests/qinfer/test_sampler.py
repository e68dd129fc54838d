from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from qinfer import SamplingParams
from qinfer.worker.sampler import Sampler


@given(
    seed=st.integers(0, 1000),
    temperature=st.floats(0.1, 3),
    top_k=st.integers(1, 60),
    top_p=st.floats(0.05, 1),
    min_p=st.sampled_from([0.0, 0.1]),
    repetition_penalty=st.floats(0.5, 2),
)
def test_probabilities_are_those_of_transformers(seed, **params):
    logits = torch.randn(50, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 2
    sampler = Sampler(SamplingParams(**params), "seed", prompt=[1, 2, 2])
    seen = [1, 2, 2, sampler.sample(logits)]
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
    torch.testing.assert_close(sampler.probabilities(logits), expected)


def test_draws_follow_the_probabilities():
    sampler = Sampler(SamplingParams(top_k=3), "seed", prompt=[0])
    counts = Counter(sampler.sample(torch.tensor([0.01, 0.5, 0.2, 0.01, 0.3]).log()) for _ in range(4000))
    assert {token: count / 4000 for token, count in counts.items()} == pytest.approx({1: 0.5, 2: 0.2, 4: 0.3}, abs=0.03)


def test_presence_and_frequency_penalties_count_the_answer_alone():
    sampler = Sampler(SamplingParams(temperature=0, presence_penalty=1, frequency_penalty=0.5), "seed", prompt=[0])
    assert [sampler.sample(torch.tensor([3.0, 1.2, 0.0])) for _ in range(4)] == [0, 0, 1, 0]


@pytest.mark.parametrize("params", [{"temperature": 1e-320}, {"top_p": 1e-320}, {"repetition_penalty": 1e-320}])
def test_extreme_settings_pick_the_best_token(params):
    assert Sampler(SamplingParams(**params), "seed", prompt=[1]).sample(torch.tensor([1.0, 3.0, 2.0])) == 1
