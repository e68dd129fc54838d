import pytest
import torch

from qkernels import PAGE_TOKENS, CacheLayout
from tests.ranks import DEVICE


def written(backend, kind, rows):
    """Return the codes and scales that the cache holds for these rows, each one head of one token."""
    cache = CacheLayout(kind, 1, rows.shape[1], rows.dtype).empty(len(rows) // PAGE_TOKENS + 1, DEVICE)
    new = rows[:, None].to(DEVICE)
    backend.write_cache(cache, new, new, torch.arange(len(rows), dtype=torch.int32, device=DEVICE))
    codes = cache.keys.flatten(0, 2)[: len(rows)].cpu()
    assert torch.equal(cache.values.flatten(0, 2)[: len(rows)].cpu(), codes)
    return codes, cache.key_scales.flatten()[: len(rows)].cpu() if kind == "fp8" else None


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=str)
def every_value(request):
    """Every 16-bit float but NaN, which covers every tie of both FP8 types, and its two neighbours in float32."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(request.param).float()
    values = values.where(~values.isnan(), 0).view(-1, 512)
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
