import pytest
import torch
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from qkernels import PAGE_TOKENS, CacheLayout, Norm, Rotation
from tests.models import relative_error
from tests.qkernels.conftest import TOLERANCES
from tests.qkernels.test_attention import indices, write_cache
from tests.ranks import DEVICE


def written(backend, kind, rows):
    """Return the codes and scales that the cache holds for these rows, each one head of one token."""
    # The first two features are turned, which would spoil an infinity or a negative zero.
    padded = torch.nn.functional.pad(rows, (2, 0))
    cache = CacheLayout(kind, 1, padded.shape[1], rows.dtype).empty(len(rows) // PAGE_TOKENS + 1, DEVICE)
    write_cache(backend, cache, padded[:, None].expand(-1, 2, -1), range(len(rows)))
    codes = cache.keys.flatten(0, 2)[: len(rows), 2:].cpu()
    assert torch.equal(cache.values.flatten(0, 2)[: len(rows), 2:].cpu(), codes)
    return codes, cache.key_scales.flatten()[: len(rows)].cpu() if kind == "fp8" else None


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=str)
def every_value(request):
    """Every 16-bit float but NaN, which covers every tie of both FP8 types, and its two neighbours in float32."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(request.param).float()
    values = values.where(~values.isnan(), 0).view(-1, 4096)
    return torch.cat([values, values.nextafter(values * 2), values.nextafter(values * 0).nan_to_num()])


def test_e5m2_codes_are_pytorchs_saturated(backend, every_value):
    codes, _ = written(backend, "fp8_e5m2", every_value)
    assert torch.equal(codes, every_value.clamp(-57344, 57344).to(torch.float8_e5m2).view(torch.uint8))


def test_e4m3_codes_are_pytorchs(backend, every_value):
    rows = torch.nn.functional.pad(every_value.clamp(-448, 448), (0, 1), value=448)
    codes, scales = written(backend, "fp8", rows)
    assert torch.equal(scales, torch.ones(len(rows)))
    assert torch.equal(codes, rows.to(torch.float8_e4m3fn).view(torch.uint8))


def test_e4m3_scales_follow_each_token_from_zero_to_outliers(backend):
    rows = torch.randn(4, 96, generator=torch.Generator().manual_seed(0)) * torch.tensor([[0], [1e-6], [1], [1e6]])
    codes, scales = written(backend, "fp8", rows)
    errors = (codes.view(torch.float8_e4m3fn).float() * scales[:, None] - rows).abs()
    assert (errors.amax(1) <= rows.abs().amax(1) / 16).all()


@pytest.mark.parametrize(("normalized", "turned"), [(False, 40), (True, 12)])
def test_heads_are_normalized_and_turned_as_in_transformers(backend, dtype, normalized, turned):
    torch.manual_seed(0)
    qkv, angles, weights = torch.randn(3, 3 + 2 * 2, 80).to(dtype), torch.randn(3, turned), torch.randn(2, 80)
    queries, keys, values = qkv.float().split([3, 2, 2], dim=1)
    if normalized:
        queries, keys = (torch.rms_norm(x, [80], w, 0.1) for x, w in zip((queries, keys), weights, strict=True))
    queries, keys = apply_rotary_pos_emb(queries, keys, angles.cos().tile(2), angles.sin().tile(2))

    cache, rotation = (
        CacheLayout("plain", 2, 80, dtype).empty(2, DEVICE),
        Rotation(angles.cos().to(DEVICE), angles.sin().to(DEVICE)),
    )
    norms = tuple(Norm(weight.to(DEVICE), 0.1) for weight in weights) if normalized else None
    result = backend.rotate_and_cache(qkv.to(DEVICE), norms, rotation, cache, indices([17, 3, 4]))
    stored = (each[[1, 0, 0], :, [1, 3, 4]] for each in (cache.keys, cache.values))
    for own, expected in zip((result, *stored), (queries, keys, values), strict=True):
        assert relative_error(own, expected) < TOLERANCES[dtype]


def test_heads_that_outgrow_float16_saturate(backend):
    cache, zeros = CacheLayout("plain", 1, 4, torch.float16).empty(1, DEVICE), torch.zeros(1, 2, device=DEVICE)
    qkv = torch.tensor([1e6, -1e6, 1, 0], device=DEVICE).tile(1, 3, 1)
    queries = backend.rotate_and_cache(qkv, None, Rotation(zeros + 1, zeros), cache, indices([0]))
    assert queries[0, 0].tolist() == cache.values[0, 0, 0].tolist() == [60000, -60000, 1, 0]
