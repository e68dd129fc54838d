"""The kinds of codecs/blocks.py in the C kernels. tests/loaders/test_gguf_blocks.py checks their codecs."""

from typing import get_args

import pytest
import torch

from qkernels import Groups, WeightLayout
from qkernels.codecs import BlockKind
from qkernels.cpu.panel_matrix import PanelMatrix
from qkernels.samples import packed, random_weight, usual_layout
from tests.models import relative_error
from tests.qkernels.test_cpu_grid import in_panels

CPU = torch.device("cpu")
KINDS = get_args(BlockKind)


def weight_of(kind, rows, columns):
    torch.manual_seed(0)
    return random_weight(usual_layout(kind, rows, columns, torch.float16), CPU)


def check_products(matrix, values, token_counts):
    for tokens in token_counts:
        # Each run of 16 reaches 127, and each of 32 has one scale, so rounding to 8 bits loses nothing.
        x = torch.randint(-127, 128, (tokens, values.shape[1] // 32, 32)).index_fill(2, torch.tensor([7, 20]), -127)
        x = (x * 2.0 ** torch.randint(-3, 3, (*x.shape[:2], 1))).flatten(1)
        for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 2e-4)):
            assert relative_error(matrix.multiply(x.to(dtype), wide=True), x @ values.T) < tolerance


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "columns"), [(16, range(64)), (27, range(192, 1280)), (120, range(64, 416))], ids=str)
def test_a_cut_is_multiplied_and_read_back(library, kind, rows, columns):
    whole = weight_of(kind, rows, 1280)
    matrix, values = in_panels(library, whole.slice_columns(columns)), whole.decode()[:, columns]
    wanted = torch.randperm(rows)
    assert torch.equal(matrix.read_rows(wanted), values[wanted])
    check_products(matrix, values, (1, 2, 5, 9, 23))


@pytest.mark.parametrize("run", [32, 128])
def test_reordered_runs_keep_their_kernel(library, run):
    weight = weight_of("affine4_nested", 32, 512).reorder_runs(torch.randperm(512 // run), run)
    check_products(in_panels(library, weight), weight.decode(), (1, 9))


@pytest.mark.parametrize("kind", KINDS)
def test_the_largest_products_do_not_overflow_and_a_nan_is_not_lost(library, kind):
    weight = weight_of(kind, 16, 64)
    # Every 4-bit level fills a row, and the last has the largest code of any width.
    weight.codes[:] = 17 * torch.arange(16)[:, None]
    matrix, values = in_panels(library, weight), weight.decode()
    for copies in (1, 3):
        x = torch.tensor([[3e30], [-1], [0]]).tile(copies, 64).bfloat16()
        result = matrix.multiply(x, wide=True) / x[:, :1].abs().clamp(min=1)
        torch.testing.assert_close(result, x.float().sign() @ values.T, atol=1e-4, rtol=1e-4)
        x[:, 5], x[0, 5] = torch.nan, torch.inf
        assert not matrix.multiply(x).isfinite().any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_has_the_same_bits_alone_and_in_a_batch(library, kind):
    weight, x = weight_of(kind, 48, 768), torch.randn(14, 768).half()
    matrix = in_panels(library, weight)
    result = matrix.multiply(x, wide=True)
    assert torch.equal(torch.cat([matrix.multiply(each, wide=True) for each in x.split([1, 2, 3, 8])]), result)
    assert relative_error(result, x.float() @ weight.decode().T) < 1e-2


def test_every_scale_of_the_4_bit_floats_is_read_exactly(library):
    powers, e4m3 = weight_of("mxfp4", 253, 32), weight_of("nvfp4", 127, 32)
    powers.scales[:, 0] = torch.arange(253)
    e4m3.extras["subscales"][:] = torch.arange(127)[:, None] + torch.tensor([0, 128])
    for weight in (powers, e4m3):
        assert torch.equal(in_panels(library, weight).read_rows(torch.arange(weight.shape[0])), weight.decode())


@pytest.mark.parametrize(("kind", "size"), [("sym4", 16), ("sym6_nested", 16), ("affine4_nested", 96)])
def test_groups_that_have_no_kernel_are_multiplied_too(cpu_backend, kind, size):
    layout, x = WeightLayout(kind, 16, 192, torch.float16, Groups(size)), torch.randn(2, 192)
    weight = random_weight(layout, CPU)
    matrix = packed(cpu_backend, layout, weight)
    assert not isinstance(matrix, PanelMatrix)
    assert relative_error(matrix.multiply(x), x @ weight.decode().T) < 1e-5
