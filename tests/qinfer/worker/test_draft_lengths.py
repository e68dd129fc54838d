"""Lookup's guesses, and how long a step's drafts get."""

import math
from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

from qinfer.planning.drafts import StepCost
from qinfer.planning.hardware import Gpu
from qinfer.planning.placement import Placement, RankDevice
from qinfer.planning.ranks import Offload
from qinfer.worker.draft_lengths import DraftLengths
from qinfer.worker.lookup import Lookup
from tests.ranks import plans_of

SURE, DOUBTFUL = [0.97**place for place in range(1, 16)], [0.1**place for place in range(1, 16)]


def lengths_of(row=0.04, expert_share=0.0):
    return DraftLengths(StepCost(row, 0.1, expert_share, 1 / 16, {}, 0, math.inf), lambda rows: rows, 0)


@given(st.lists(st.sampled_from([0, 1, 0xD800, 250_000]), min_size=1, max_size=30))
def test_lookup_goes_on_from_the_latest_of_the_longest_copies(tokens):
    lookup = Lookup()
    for length in range(1, len(tokens) + 1):
        text = tokens[:length]
        copies = [
            (size, end) for end in range(length) for size in range(2, end + 1) if text[end - size : end] == text[-size:]
        ]
        assert bool(lookup.guess(text, 1)) == bool(copies)
        if copies:
            assert lookup.draft(text, 1) == [text[max(copies)[1]]]


def test_lookup_loses_faith_in_a_text_whose_copies_mislead():
    lookup, tokens = Lookup(), [1, 2, 3, 1, 2]
    [first] = lookup.guess(tokens, 1)
    for new in range(10, 40):
        [last] = lookup.guess(tokens := [*tokens, new, 1, 2], 1)
    assert last < first / 4


def test_the_rows_go_to_the_likeliest_tokens_and_experts_make_them_dear():
    assert lengths_of().choose([DOUBTFUL, SURE], 12, 100, True) == [0, 12]
    assert lengths_of().choose([DOUBTFUL], 15, 100, True) == [0]
    fair = [0.7**place for place in range(1, 16)]
    assert [lengths_of(expert_share=share).choose([fair], 15, 100, True) for share in (0, 0.9)] == [[6], [0]]


def test_offloaded_layers_make_rows_cheap_even_with_experts(tiny):
    card = RankDevice(0, torch.device("cuda"), Gpu("card", 1, (8, 6)), 1)
    placement, (_, [plan]) = Placement((card,), 1, "triton", torch.float16), plans_of(tiny("deepseek_v3"))
    offloaded = replace(plan, offload=Offload(0, {0: plan.read_bytes // 2, 1: plan.read_bytes // 2}))
    on_card, streamed = (StepCost.of(each, placement) for each in (plan, offloaded))
    extra = [cost.total(8, cost.per_row(100)) - cost.total(1, cost.per_row(100)) for cost in (on_card, streamed)]
    assert 0 < extra[1] < extra[0] / 5


def test_slow_steps_end_the_drafts_for_a_while_unless_they_must_be_repeatable():
    lengths = lengths_of(row=0.2)
    lengths.measure([0], 100, 1.0)
    for _ in range(5):
        lengths.measure([15], 100, 25.0)
    assert [lengths.choose([SURE], 15, 100, is_repeatable)[0] > 0 for is_repeatable in (False, True)] == [False, True]
    for _ in range(300):
        lengths.measure([0], 100, 1.0)
    assert lengths.choose([SURE], 15, 100, False) > [0]
