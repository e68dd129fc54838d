import math

import pytest
import torch
import transformers

from qinfer import SamplingParams
from qinfer.worker import truncation
from qinfer.worker.masks import MASKED_LOGIT
from qinfer.worker.sampler import Sampler, sample
from qinfer.worker.truncation import Truncation, truncate
from qkernels import NOT_FINITE, SamplingSettings, load_backend

CASES = [
    (SamplingSettings(1.0), Truncation(typical_p=0.5)),
    (SamplingSettings(0.7, top_k=40, top_p=0.9), Truncation(typical_p=0.95)),
    (SamplingSettings(2.0), Truncation(nsigma=1.0)),
    (SamplingSettings(1.0, min_p=0.02), Truncation(xtc_threshold=0.05)),
    (SamplingSettings(1.0), Truncation(xtc_threshold=0.6)),
    (SamplingSettings(1.0, top_k=5), Truncation(xtc_threshold=0.0)),
    (SamplingSettings(1.5, 100, 0.95, 0.01), Truncation(2.0, 0.8, 0.05)),
]
ALL = {"nsigma": 1.5, "typical_p": 0.9, "xtc_probability": 1}


def kept_by_definition(logits, settings, own):
    scores = logits.double()[None] / settings.temperature
    live = scores[scores > -1e30]
    scores[scores < live.max() - own.nsigma * live.std(correction=0)] = -math.inf
    scores[scores < -1e30] = -math.inf
    warpers = [
        transformers.TopKLogitsWarper(settings.top_k or len(logits)),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
        *([transformers.TypicalLogitsWarper(own.typical_p)] if own.typical_p < 1 else []),
    ]
    for warper in warpers:
        scores = warper(None, scores)
    ranked = sorted(((chance, token) for token, chance in enumerate(scores[0].softmax(0).tolist()) if chance))
    top = [token for chance, token in ranked if chance >= own.xtc_threshold]
    return {token for _, token in ranked} - set(top[1:])


@pytest.mark.parametrize("seed", range(4))
def test_the_tokens_kept_are_those_of_transformers_and_the_definitions(seed):
    logits = 3 * torch.randn(len(CASES), 500, generator=torch.Generator().manual_seed(seed))
    logits[:, :50] = MASKED_LOGIT
    expected = [kept_by_definition(row, *case) for row, case in zip(logits, CASES, strict=True)]
    settings, truncations = map(list, zip(*CASES, strict=True))
    together = truncation._weights(logits.clone(), settings, truncations)  # as a GPU does it
    truncate(logits, settings, dict(enumerate(truncations)))
    for is_kept in (together > 0, logits > MASKED_LOGIT):
        assert [set(row.nonzero().flatten().tolist()) for row in is_kept] == expected
    assert settings == [SamplingSettings(each.temperature) for each, _ in CASES]


def test_xtc_applies_with_its_probability():
    sampler = Sampler(SamplingParams(xtc_probability=0.5, xtc_threshold=0.15), "seed", [0])
    logits = torch.tensor([0.8, 0.2]).log().repeat(600, 1)
    assert sample(logits, [sampler] * 600, load_backend("torch")).float().mean() == pytest.approx(0.6, abs=0.06)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_an_overflow_still_shows(value):
    samplers = [Sampler(SamplingParams(top_p=0.5, **ALL), "seed", [0])]
    assert sample(torch.tensor([[1, value, 2]]), samplers, load_backend("torch")).tolist() == [NOT_FINITE]


def test_no_value_is_read_from_the_device():
    sampler = Sampler(SamplingParams(dry_multiplier=1, dry_sequence_breakers=[], **ALL), "seed", [1] * 9)
    assert sample(torch.empty(20, 9, device="meta"), [sampler, None] * 10, load_backend("torch")).shape == (20,)


def test_a_temperature_that_comes_last_does_not_change_which_tokens_are_kept():
    logits = torch.tensor([0.6, 0.3, 0.06, 0.04]).log().repeat(400, 1)
    for is_last, kept in ((True, {0, 1}), (False, {0, 1, 2, 3})):
        sampler = Sampler(SamplingParams(temperature=50, top_p=0.85, temperature_last=is_last), "seed", [0])
        tokens = sample(logits, [sampler] * 400, load_backend("torch"))
        assert set(tokens.tolist()) == kept
        assert (tokens == 0).float().mean() == pytest.approx(1 / len(kept), abs=0.07)
