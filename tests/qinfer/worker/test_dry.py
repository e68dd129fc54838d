import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qinfer import QinferError, SamplingParams
from qinfer.worker.dry import Dry
from qinfer.worker.sampler import Sampler, sample
from qinfer.worker.vocabulary import Pieces
from qkernels import load_backend

TEXTS = [b"a", b"b", b"c", b".\n", b"x", b"y", b"id"]
BREAKERS = ["\n", "xy"]


def by_definition(tokens, params):
    """A repeat lies within the range, and after the last breaker. A breaker itself may be repeated."""
    unbroken = 0
    for end in range(1, len(tokens) + 1):
        text = b"".join(TEXTS[token] for token in tokens[:end])
        unbroken = 0 if text.endswith((b"\n", b"xy", b"id")) else unbroken + 1
    tokens, penalties = tokens[-params.dry_range :], {}
    for place, token in enumerate(tokens):
        for length in range(params.dry_allowed_length, min(place, unbroken) + 1):
            if tokens[place - length : place] == tokens[-length:] and token not in (3, 6):
                penalty = params.dry_multiplier * params.dry_base ** (length - params.dry_allowed_length)
                penalties[token] = max(penalties.get(token, 0), penalty)
    return penalties


@given(
    tokens=st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, 3, 4, 5, 6]), min_size=1, max_size=20),
    allowed=st.integers(1, 3),
    span=st.sampled_from([0, 2, 7, 30]),
)
def test_penalties_are_those_of_the_definition(tokens, allowed, span):
    breakers = {"dry_sequence_breakers": BREAKERS, "dry_sequence_breaker_ids": [6]}
    params = SamplingParams(dry_multiplier=0.8, dry_allowed_length=allowed, dry_range=span, **breakers)
    dry, so_far = Dry(params, tokens, Pieces(TEXTS)), list(tokens)
    for token in [*tokens, *tokens[::2]]:
        assert dry.next_penalties() == pytest.approx(by_definition(so_far, params))
        dry.count(token)
        so_far.append(token)


def test_dry_breaks_a_loop_once_it_outweighs_the_models_wish():
    sampler, tokens = Sampler(SamplingParams(temperature=0, dry_multiplier=1, dry_base=2), "seed", [0]), []
    for _ in range(6):
        tokens += sample(torch.tensor([[5.0, 0.0]]), [sampler], load_backend("torch")).tolist()
        sampler.count(tokens[-1])
    assert tokens == [0, 0, 0, 0, 0, 1]  # after penalties of 0, 0, 1, 2, 4 and 8


def test_a_long_loop_has_a_finite_penalty():
    dry = Dry(SamplingParams(dry_multiplier=1e300, dry_base=1e300), [0] * 5000, None)
    assert dry.next_penalties() == pytest.approx({0: 1e30})


@pytest.mark.parametrize(
    "fields",
    [
        {"dry_base": 0.5},
        {"dry_allowed_length": 0},
        {"dry_range": -1},
        {"dry_sequence_breakers": ["\ud800"]},
        {"banned_strings": ["a" * 129]},
        {"banned_strings": [""]},
        {"typical_p": 0},
        {"xtc_probability": 2},
    ],
)
def test_a_bad_setting_is_refused_by_name(fields):
    with pytest.raises(QinferError, match=next(iter(fields))):
        SamplingParams(dry_multiplier=1, **fields)
