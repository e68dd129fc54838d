"""The families from Qwen3.5 on, against transformers."""

import pytest

from tests.models import oracle, oracle_logits, prompt_ids, relative_error
from tests.newer_models import NEWER_MODELS
from tests.ranks import logits_of

TOLERANCE = 1e-4


@pytest.mark.parametrize("name", NEWER_MODELS)
def test_prefill_and_cached_decoding_match_transformers_at_any_rank_count(tiny, name):
    prompt = prompt_ids(tiny(name), 90)
    expected = oracle_logits(oracle(tiny(name)), prompt)
    for ranks, backend in [(1, "cpu"), (3, "torch"), (5, "cpu")]:
        assert relative_error(logits_of(tiny(name), prompt, ranks, backend, decoded=3), expected) < TOLERANCE
