"""Multiplies float32 activations, which may be too large for float16, by matrices that compute in float16."""

from collections.abc import Callable

import torch
from torch import Tensor

from qkernels import FLOAT16_LIMIT


def multiply_in(
    dtype: torch.dtype, multiply: Callable[[Tensor, bool], Tensor], x: Tensor, wide: bool = False
) -> Tensor:
    """Return `multiply(x, wide)`, with x as `dtype`. If x is wider, so is the result.

    The result may have several consecutive rows for each row of x.
    """
    if x.dtype == dtype:
        return multiply(x, wide)
    if not x.numel():  # an empty shard has no largest value
        return multiply(x.to(dtype), True)
    scales = (x.abs().amax(dim=1, keepdim=True) / FLOAT16_LIMIT).clamp(min=1)
    result = multiply((x / scales).to(dtype), True)
    result.view(len(x), result.numel() // len(x)).mul_(scales)
    return result
