"""Ways around the slow dense matmuls that PyTorch has on a CPU, with which a batch would gain little."""

import functools
import platform

import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_FEW_TOKENS = range(2, 33)
# oneDNN takes a millisecond to prepare for each new shape.
_FEWEST_WEIGHTS = 1 << 16
# From this many on, widening the weights costs less than it saves.
_WIDENED_TOKENS = 4


def is_quick_as_it_is(x: Tensor) -> bool:
    """Without instructions for a 16-bit type, PyTorch takes a dot product for each token on its own."""
    if not x.is_cpu:
        return True
    if x.dtype == torch.float32:
        return len(x) not in _FEW_TOKENS
    return len(x) < _WIDENED_TOKENS or _has_instructions_for(x.dtype)


def float_linear(x: Tensor, weights: Tensor) -> Tensor:
    """Return x @ weights.T in float32. A library repacks its second operand, so for few tokens that had better be x."""
    if not (x.is_cpu and len(x) in _FEW_TOKENS and weights.numel() >= _FEWEST_WEIGHTS):
        return F.linear(x, weights)
    if _HAS_ONEDNN and platform.machine() == "x86_64":
        product: Tensor = torch.ops.mkldnn._linear_pointwise(weights.contiguous(), x.contiguous(), None, "none", [], "")
        return product.T
    return F.linear(weights, x).T


@functools.cache
def _has_instructions_for(dtype: torch.dtype) -> bool:
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return _HAS_ONEDNN and bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())
