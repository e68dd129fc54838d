import pytest
import torch

from qkernels import Fp8Weight, Nf4Weight, WeightLayout
from qkernels.weights import NF4_LEVELS
from tests.models import ROUND_TRIPS, relative_error
from tests.qkernels.conftest import DEVICE, TOLERANCES


def packed(backend, weight):
    kind = "fp8" if isinstance(weight, Fp8Weight) else "nf4"
    layout = WeightLayout(kind, *weight.shape, weight.scales.dtype, getattr(weight, "group_size", 64))
    matrix = backend.allocate(layout, DEVICE)
    for first_row in range(0, layout.rows, 50):
        matrix.write_rows(first_row, weight.cut_rows(slice(first_row, first_row + 50)))
    assert matrix.nbytes == layout.nbytes
    return matrix


@pytest.mark.parametrize("tokens", [1, 3, 67])
@pytest.mark.parametrize(("kind", "rows", "columns"), [("fp8", 35, 576), ("nf4", 131, 128), ("nf4", 19, 81)])
def test_matmul_is_that_of_the_decoded_weight(backend, dtype, kind, rows, columns, tokens):
    torch.manual_seed(0)
    values = (torch.randn(rows, columns) * torch.rand(rows, 1)).to(dtype)
    width = columns + -columns % 64
    weight = (Fp8Weight if kind == "fp8" else Nf4Weight).quantize(values).cut_columns(range(width))
    x = torch.randn(tokens, width).to(dtype)
    result = packed(backend, weight).multiply(x.to(DEVICE))
    assert result.dtype == dtype
    assert relative_error(result, x[:, :columns].float() @ ROUND_TRIPS[kind](values).T) < TOLERANCES[dtype]


def test_nf4_matvec_covers_more_tiles_than_it_reads_at_once(backend):
    torch.manual_seed(0)
    values, x = torch.randn(17, 64 * 11), torch.randn(1, 64 * 11)
    result = packed(backend, Nf4Weight.quantize(values)).multiply(x.to(DEVICE))
    assert relative_error(result, x @ ROUND_TRIPS["nf4"](values).T) < 1e-5


def test_every_fp8_code_decodes_exactly_in_every_place(backend, dtype):
    codes = ((torch.arange(256)[:, None] + torch.arange(64)) % 256).to(torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    matrix = packed(backend, Fp8Weight(codes, torch.ones(256)))
    decoded = matrix.multiply(torch.eye(64, dtype=dtype, device=DEVICE)).T.cpu()
    assert torch.equal(decoded, codes.view(torch.float8_e4m3fn).to(dtype))


def test_every_nf4_byte_decodes_exactly_in_every_place(backend, dtype):
    codes = ((torch.arange(256)[:, None] + 37 * torch.arange(32)) % 256).to(torch.uint8)
    matrix = packed(backend, Nf4Weight(codes, torch.ones(256, 1), 64))
    decoded = matrix.multiply(torch.eye(64, dtype=dtype, device=DEVICE)).T.cpu()
    indices = torch.stack([codes >> 4, codes & 15], dim=2).flatten(1).long()
    assert torch.equal(decoded, torch.tensor(NF4_LEVELS, dtype=dtype)[indices])


@pytest.mark.parametrize("kind", [Fp8Weight, Nf4Weight])
def test_rows_are_read_back_from_the_packed_matrix(backend, kind):
    weight = kind.quantize(torch.randn(70, 192))
    rows = torch.tensor([69, 0, 7, 7], dtype=torch.int32)
    assert torch.equal(packed(backend, weight).read_rows(rows.to(DEVICE)).cpu(), weight.decode()[rows])


@pytest.mark.parametrize("kind", ["dense", "fp8", "nf4"])
@pytest.mark.parametrize(("rows", "columns"), [(0, 64), (5, 0)])
def test_an_empty_shard_gives_zeros(backend, kind, rows, columns):
    matrix = backend.allocate(WeightLayout(kind, rows, columns, torch.float32), DEVICE)
    assert torch.equal(matrix.multiply(torch.ones(2, columns, device=DEVICE)).cpu(), torch.zeros(2, rows))
