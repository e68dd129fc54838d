"""Queries, keys and values in other places of a projection than the usual ones."""

import pytest
import torch
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from qkernels import NO_SLOT, CacheLayout, HeadPlaces, Norm, Rotation, TorchBackend
from tests.models import relative_error
from tests.qkernels.conftest import TOLERANCES
from tests.qkernels.test_attention import WITHOUT_CARDS, coarse_normal, indices
from tests.ranks import DEVICE

# With how many heads the projection has. There are two KV heads.
PLACES = {
    "a gate after each query": (HeadPlaces(3, 2, 6, 8), 10),
    "gates after the values": (HeadPlaces(3, 1, 3, 5), 10),
    "normalized values": (HeadPlaces(3, 1, 3, 5, value_eps=0.3), 7),
    "values from the keys": (HeadPlaces(3, 1, 3, 3, value_eps=0.3), 5),
    "another layer's cache": (HeadPlaces(3, 1, None, None), 3),
}


def zeroed_cache(kind, kv_heads, head_dim, dtype):
    cache = CacheLayout(kind, kv_heads, head_dim, dtype).empty(2, DEVICE)
    for tensor in cache.tensors:
        tensor.zero_()
    return cache


@pytest.mark.parametrize(("places", "all_heads"), PLACES.values(), ids=PLACES)
@pytest.mark.sweep(4, of="triton")
def test_heads_are_taken_from_their_places(backend, dtype, places, all_heads):
    torch.manual_seed(0)
    qkv, angles, weights = torch.randn(3, all_heads, 80).to(dtype), torch.randn(3, 10), torch.randn(2, 80)
    scales, cache = torch.rand(3) + 1, zeroed_cache("plain", 2, 80, dtype)
    rotation = Rotation(*(each.to(DEVICE) for each in (angles.cos(), angles.sin(), scales)))
    norms = tuple(Norm(weight.to(DEVICE), 0.1) for weight in weights)
    result = backend.rotate_and_cache(qkv.to(DEVICE), norms, rotation, cache, indices([17, 3, 4]), places)

    def normalized_and_turned(heads, weight):
        heads = torch.rms_norm(heads.float(), [80], weight, 0.1)
        return apply_rotary_pos_emb(heads, heads, angles.cos().tile(2), angles.sin().tile(2))[0]

    queries = normalized_and_turned(qkv[:, [head * places.query_step for head in range(3)]], weights[0])
    assert result.dtype == dtype
    assert relative_error(result, queries * scales[:, None, None]) < TOLERANCES[dtype]
    if places.first_key is None:
        assert not any(tensor.any() for tensor in cache.tensors)
        return
    keys, values = (qkv[:, [first, first + 1]].float() for first in (places.first_key, places.first_value))
    values = torch.rms_norm(values, [80], None, places.value_eps) if places.value_eps else values
    for stored, expected in ((cache.keys, normalized_and_turned(keys, weights[1])), (cache.values, values)):
        assert relative_error(stored[[1, 0, 0], :, [1, 3, 4]], expected) < TOLERANCES[dtype]


@WITHOUT_CARDS
@pytest.mark.parametrize("kind", ["plain", "fp8", "fp8_e5m2", "int8,int4", "int6"])
@pytest.mark.sweep(3, of="triton")
def test_heads_of_512_without_rope_are_stored_with_the_references_bits(backend, kind):
    torch.manual_seed(0)
    qkv, zeros = coarse_normal(3, 5, 512).half().to(DEVICE), torch.zeros(3, 1, device=DEVICE)
    results = []
    for each in (backend, TorchBackend()):
        cache, rotation = zeroed_cache(kind, 1, 512, torch.float16), Rotation(zeros + 1, zeros, zeros[:, 0] + 2)
        queries = each.rotate_and_cache(qkv, None, rotation, cache, indices([17, 3, 4]), HeadPlaces(2, 2, 4, 4))
        results.append([queries, *cache.tensors])
    assert all(map(torch.equal, *results))


@WITHOUT_CARDS
def test_padding_is_not_stored(backend):
    if type(backend) is TorchBackend:
        pytest.skip("the reference is given no padding")
    cache, ones = zeroed_cache("fp8", 1, 32, torch.float32), torch.ones(1, 1, device=DEVICE)
    qkv, places = torch.ones(1, 3, 32, device=DEVICE), HeadPlaces(1, 2, 2, 2, 1e-6)
    backend.rotate_and_cache(qkv, None, Rotation(ones, ones), cache, indices([NO_SLOT]), places)
    assert not any(tensor.any() for tensor in cache.tensors)


@WITHOUT_CARDS
@pytest.mark.parametrize("places", [HeadPlaces(0, 2, 0, 0, 1e-6), HeadPlaces(0, 1, None, None)])
def test_a_rank_may_have_no_heads(backend, places):
    cache, ones = zeroed_cache("int8", 0, 32, torch.float32), torch.ones(2, 1, device=DEVICE)
    qkv = torch.empty(2, 0, 32, device=DEVICE)
    assert backend.rotate_and_cache(qkv, None, Rotation(ones, ones), cache, indices([0, 1]), places).shape == (2, 0, 32)
