import pytest
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from qkernels import Norm
from tests.models import relative_error
from tests.qkernels.conftest import TOLERANCES
from tests.ranks import DEVICE


@pytest.mark.parametrize(("tokens", "width"), [(1, 576), (5, 7)])
def test_the_norm_first_adds_the_update_to_the_stream(backend, dtype, tokens, width):
    torch.manual_seed(0)
    # The squares of these are far beyond float16.
    hidden, update, weight = (
        torch.randn(tokens, width) * 1e5,
        (torch.randn(tokens, width) * 1e4).to(dtype),
        torch.randn(width),
    )
    stream = hidden.to(DEVICE, copy=True)
    result = backend.rms_norm(stream, Norm(weight.to(DEVICE), 1e9), dtype, update.to(DEVICE))
    assert torch.equal(stream.cpu(), hidden + update)
    assert result.dtype == dtype
    assert relative_error(result, F.rms_norm(hidden + update, [width], weight, 1e9)) < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("activation", "name"), [("silu", "silu"), ("gelu", "gelu"), ("gelu_tanh", "gelu_pytorch_tanh")]
)
def test_the_gate_is_that_of_transformers(backend, dtype, activation, name):
    torch.manual_seed(0)
    gate, up = (torch.randn(3, 1030) * torch.tensor([[0.1], [3], [150]])).to(dtype), torch.randn(3, 1030).to(dtype)
    result = backend.gate(torch.cat([gate, up], dim=1).to(DEVICE), activation)
    for row, expected in zip(result, ACT2FN[name](gate.float()) * up, strict=True):
        assert relative_error(row, expected) < TOLERANCES[dtype]
