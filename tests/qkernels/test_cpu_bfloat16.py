"""The C matmul of bfloat16 weights, which divides the tokens into passes."""

import pytest
import torch

from qkernels import CpuBackend, DenseWeight, WeightLayout
from qkernels.samples import packed
from tests.models import relative_error


@pytest.mark.parametrize(("rows", "columns"), [(16, 8), (43, 200), (120, 576)])
def test_any_number_of_tokens_is_multiplied_exactly(library, rows, columns):
    torch.manual_seed(0)
    values = torch.randn(rows, columns).bfloat16()
    matrix = packed(CpuBackend(library), WeightLayout("dense", rows, columns, values.dtype), DenseWeight(values))
    for tokens in (*range(1, 9), 13, 64, 65):
        x = torch.randn(tokens, columns).to(torch.bfloat16 if tokens % 2 else torch.float32)
        assert relative_error(matrix.multiply(x, wide=True), x.float() @ values.float().T) < 1e-5
