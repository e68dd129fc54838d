"""What gpt-oss and Gemma 4 ask of attention: sinks, and heads of 512."""

import pytest
import torch

from qkernels import NO_SLOT, AttentionShape, CacheLayout, PagedBatch, TorchBackend
from qkernels.samples import random_cache, scattered_batch
from tests.models import relative_error
from tests.qkernels.conftest import TOLERANCES
from tests.qkernels.test_attention import WITHOUT_CARDS, attention_error, indices
from tests.ranks import DEVICE


def test_the_reference_gives_a_sink_a_share_of_the_softmax_and_no_value():
    torch.manual_seed(0)
    cache, queries = random_cache(CacheLayout("plain", 2, 8, torch.float32), 1, DEVICE), torch.randn(5, 3, 8)
    batch, sinks = scattered_batch([5], [5], DEVICE), torch.tensor([-1.0, 0.5, 3])
    result = TorchBackend().attend(queries.to(DEVICE), cache, batch, AttentionShape(2, 1, 0.3, None), sinks.to(DEVICE))
    keys, values = (each[0, [0, 1, 1], :5].cpu() for each in (cache.keys, cache.values))
    scores = torch.einsum("thf,hcf->htc", queries, keys) * 0.3 + torch.full((5, 5), -torch.inf).triu(1)
    weights = torch.cat([scores, sinks[:, None, None].expand(3, 5, 1)], dim=2).softmax(2)[..., :-1]
    assert relative_error(result, torch.einsum("htc,hcf->thf", weights, values)) < 1e-5


@pytest.mark.parametrize(("kind", "window"), [("plain", None), ("fp8", 20), ("int8,int6", 290)])
@pytest.mark.sweep(4, of="triton")
def test_a_sink_counts_once_however_a_sequence_is_split(six_threads, backend, dtype, kind, window):
    torch.manual_seed(0)
    cache = random_cache(CacheLayout(kind, 2, 64, dtype), 24, DEVICE)
    batch, shape = scattered_batch([310, 1, 41], [1, 1, 19], DEVICE), AttentionShape(3, 1, 0.02, window)
    # They are negligible, like a few tokens, like hundreds, and overwhelming.
    queries, sinks = torch.randn(21, 4, 64, device=DEVICE).to(dtype), torch.tensor([-200.0, 1, 6, 200], device=DEVICE)
    result, expected = (each.attend(queries, cache, batch, shape, sinks) for each in (backend, TorchBackend()))
    for own, right in zip(result, expected, strict=True):
        assert relative_error(own, right) < 2 * TOLERANCES[dtype]


@WITHOUT_CARDS
def test_padding_attends_to_nothing_but_its_sink(six_threads, backend):
    if type(backend) is TorchBackend:
        pytest.skip("the reference is given no padding")
    cache = random_cache(CacheLayout("plain", 1, 16, torch.float32), 1, DEVICE)
    batch = PagedBatch(indices([NO_SLOT]), indices([0, 1]), indices([0]), indices([0]), indices([0]), 1, 1)
    queries, sinks = torch.ones(1, 2, 16, device=DEVICE), torch.tensor([-3.0, 3], device=DEVICE)
    assert not backend.attend(queries, cache, batch, AttentionShape(2, 0, 1.0, None), sinks).any()


@pytest.mark.parametrize("kind", ["plain", "fp8", "fp8_e5m2", "int8,int4", "int6"])
@pytest.mark.sweep(7, of="triton")
def test_heads_of_512_read_every_kind_of_cache(backend, kind):
    shape = AttentionShape(group_size=4, head_offset=1, scale=512**-0.5, window=None)
    assert attention_error(backend, kind, torch.float16, 3, 512, shape, longest=20) < 2e-3
