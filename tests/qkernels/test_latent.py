import pytest
import torch

from qkernels import NO_SLOT, CacheLayout, KVCache, LatentAttention, Norm, PagedBatch, Rotation, TorchBackend
from qkernels.samples import random_cache, scattered_batch
from tests.models import relative_error
from tests.qkernels.conftest import TOLERANCES
from tests.qkernels.test_attention import WITHOUT_CARDS, indices
from tests.ranks import DEVICE

# A head's plain features and its value's, and the latent's and the rotated key's.
SMALL, REAL = (24, 40, 64, 16), (128, 128, 512, 64)


def random_layer(heads, sizes, dtype, interleaved=True):
    plain_dim, value_dim, latent_dim, key_dim = sizes
    expansion = torch.randn(heads, plain_dim + value_dim, latent_dim, device=DEVICE) * latent_dim**-0.5
    norm = Norm(torch.rand(latent_dim, device=DEVICE) + 0.5, 0.1)
    return LatentAttention(expansion.to(dtype), plain_dim, norm, (plain_dim + key_dim) ** -0.5, interleaved)


def random_inputs(tokens, heads, sizes, dtype):
    """Return queries, compressed keys and values whose rows lie apart, and a rotation."""
    plain_dim, _, latent_dim, key_dim = sizes
    queries = torch.randn(tokens, heads, plain_dim + key_dim, device=DEVICE).to(dtype)
    compressed = torch.randn(tokens, 24 + latent_dim + key_dim, device=DEVICE).to(dtype)[:, 24:]
    angles = torch.randn(tokens, key_dim // 2, device=DEVICE)
    return queries, compressed, Rotation(angles.cos(), angles.sin())


def latent_cache(kind, sizes, dtype, pages):
    return random_cache(CacheLayout(kind, 1, sizes[3], dtype, value_dim=sizes[2]), pages, DEVICE)


def assert_like_the_reference(backend, kind, dtype, heads, sizes, lengths, counts, interleaved=True):
    torch.manual_seed(0)
    layer, batch = random_layer(heads, sizes, dtype, interleaved), scattered_batch(lengths, counts, DEVICE)
    queries, compressed, rotation = random_inputs(sum(counts), heads, sizes, dtype)
    cache = latent_cache(kind, sizes, dtype, len(batch.pages))
    copies = (each if each is None else each.clone() for each in (cache.key_scales, cache.value_scales))
    other = KVCache(kind, dtype, cache.keys.clone(), cache.values.clone(), *copies)
    result = backend.latent_attention(queries, compressed, layer, rotation, cache, batch)
    expected = TorchBackend().latent_attention(queries, compressed, layer, rotation, other, batch)
    assert result.dtype == dtype
    # A new latent may round to a neighbouring code.
    assert relative_error(result, expected) < max(2 * TOLERANCES[dtype], 0 if kind == "plain" else 4e-3)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_reference_is_attention_to_the_expanded_keys_and_values(interleaved):
    torch.manual_seed(0)
    layer = random_layer(3, SMALL, torch.float32, interleaved)
    queries, compressed, rotation = random_inputs(20, 3, SMALL, torch.float32)
    cache, batch = latent_cache("plain", SMALL, torch.float32, 2), scattered_batch([20], [20], DEVICE)
    result = TorchBackend().latent_attention(queries, compressed, layer, rotation, cache, batch)

    def turned(x):
        pairs = torch.complex(*((x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=2)))
        return torch.view_as_real(pairs * torch.complex(rotation.cos, rotation.sin)[:, None]).flatten(2)

    latents = torch.rms_norm(compressed[:, :64], [64], layer.norm.weight, 0.1)
    keys, values = torch.einsum("tl,hfl->thf", latents, layer.expansion).split([24, 40], dim=2)
    keys = torch.cat([keys, turned(compressed[:, None, 64:]).expand(-1, 3, -1)], dim=2)
    queries = torch.cat([queries[..., :24], turned(queries[..., 24:])], dim=2)
    scores = torch.einsum("thf,chf->htc", queries, keys) * layer.scale
    weights = (scores + torch.full((20, 20), -torch.inf, device=DEVICE).triu(1)).softmax(2)
    assert relative_error(result, torch.einsum("htc,chf->thf", weights, values)) < 1e-5


@pytest.mark.parametrize("kind", ["plain", "fp8", "fp8_e5m2", "int8,int6", "int6,int4"])
@pytest.mark.sweep(7, of="triton")
def test_every_kind_of_cache_is_written_and_read(backend, dtype, kind):
    assert_like_the_reference(backend, kind, dtype, 3, SMALL, [70, 1, 41, 7], [1, 1, 19, 7], interleaved=kind != "fp8")


@pytest.mark.parametrize(
    ("kind", "heads", "sizes", "lengths", "counts"),
    [
        ("plain", 20, REAL, [150, 20], [1, 3]),
        ("int8", 50, SMALL, [310], [1]),
        ("plain", 1, (7, 5, 24, 6), [60], [55]),
    ],
    ids=["real", "many heads", "odd"],
)
@pytest.mark.sweep(4, of="triton")
def test_heads_and_latents_may_have_any_size(six_threads, backend, kind, heads, sizes, lengths, counts):
    assert_like_the_reference(backend, kind, torch.float16, heads, sizes, lengths, counts)


@WITHOUT_CARDS
def test_padding_stores_nothing_and_attends_to_nothing(backend):
    if type(backend) is TorchBackend:
        pytest.skip("the reference is given no padding")
    cache, layer = latent_cache("fp8", SMALL, torch.float32, 1), random_layer(2, SMALL, torch.float32)
    queries, compressed, rotation = random_inputs(1, 2, SMALL, torch.float32)
    batch = PagedBatch(indices([NO_SLOT]), indices([0, 1]), indices([0]), indices([0]), indices([0]), 1, 1)
    before = [tensor.clone() for tensor in cache.tensors]
    assert not backend.latent_attention(queries, compressed, layer, rotation, cache, batch).any()
    assert all(map(torch.equal, before, cache.tensors))


@WITHOUT_CARDS
@pytest.mark.parametrize("kv_heads", [0, 1])
def test_a_rank_may_have_no_heads(backend, kv_heads):
    cache = CacheLayout("plain", kv_heads, 16, torch.float32, value_dim=64).empty(2, DEVICE)
    queries, compressed, rotation = random_inputs(4, 0, SMALL, torch.float32)
    layer, batch = random_layer(0, SMALL, torch.float32), scattered_batch([1, 3], [1, 3], DEVICE)
    assert backend.latent_attention(queries, compressed, layer, rotation, cache, batch).shape == (4, 0, 40)
