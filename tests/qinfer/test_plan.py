import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qinfer.loaders import read_spec
from qinfer.plan import shard_model, split
from tests.ranks import plans_of


@given(size=st.integers(0, 2000), ranks=st.integers(1, 12), turn=st.integers(0, 80), unit=st.sampled_from([1, 8, 64]))
def test_a_split_covers_everything_once_in_near_equal_whole_units(size, ranks, turn, unit):
    parts = split(size, ranks, turn, unit)
    assert [index for part in parts for index in part] == list(range(size))
    assert all(part.start % unit == 0 for part in parts if part)
    assert max(map(len, parts)) - min(map(len, parts)) < 2 * unit


@given(kv_heads=st.integers(1, 10), group_size=st.integers(1, 8), ranks=st.integers(1, 12))
def test_a_rank_holds_just_the_kv_heads_that_it_uses_and_an_even_share(tiny, kv_heads, group_size, ranks):
    heads = {"query_heads": kv_heads * group_size, "kv_heads": kv_heads}
    spec = read_spec(tiny("llama"))
    spec = dataclasses.replace(spec, layers=spec.layers[:1] * ranks, **heads)
    for shard in shard_model(spec, ranks, 64):
        assert sum(len(layer.query_heads) for layer in shard.layers) == spec.query_heads
        for layer in shard.layers:
            assert set(layer.kv_heads) == {head // group_size for head in layer.query_heads}


@pytest.mark.parametrize("quantization", [None, "fp8", "nf4"])
@pytest.mark.parametrize("name", ["llama", "phi3", "real"])
def test_two_ranks_hold_little_more_than_half_each(tiny, request, name, quantization):
    folder = request.getfixturevalue("real_model") if name == "real" else tiny(name)

    def most_bytes(ranks):
        plans = plans_of(folder, torch.half, quantization=quantization, tensor_parallel_size=ranks)[1]
        return max(plan.weight_bytes for plan in plans)

    assert most_bytes(2) < 0.56 * most_bytes(1)
