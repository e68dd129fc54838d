"""The RMS norm."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm over the last axis. `weight` is float32."""

    weight: Tensor
    eps: float

    def apply(self, x: Tensor) -> Tensor:
        """Return the float32 result, in plain PyTorch."""
        return F.rms_norm(x.float(), self.weight.shape, self.weight, self.eps)
