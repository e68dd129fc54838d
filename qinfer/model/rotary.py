"""RoPE's cosines and sines for one step."""

import torch
from torch import Tensor

from qkernels import Rotation

from ..loaders import Rope


class Rotary:
    def __init__(self, rope: Rope, device: torch.device) -> None:
        self._rope = rope
        self._frequencies = torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
        self._long_frequencies = torch.tensor(
            rope.long_frequencies or rope.frequencies, dtype=torch.float32, device=device
        )
        # Scaling the base by s ** (n / (n - 1)) leaves the first frequency as it is, and divides the last by s.
        self._growth_exponents = torch.linspace(0, -1, len(rope.frequencies), dtype=torch.float32, device=device)

    def factors(self, positions: Tensor, lengths: Tensor) -> Rotation:
        """Return the cosines and sines. `lengths` has the sequence length that picks each token's frequencies."""
        rope, frequencies = self._rope, self._frequencies
        if rope.long_after is not None:
            excess = (lengths[:, None] - rope.long_after).clamp(min=0).float()
            if rope.growth is None:
                frequencies = torch.where(excess > 0, self._long_frequencies, frequencies)
            else:
                frequencies = frequencies * (1 + rope.growth * excess / rope.long_after) ** self._growth_exponents
        angles = positions[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        if rope.amplitude != 1:
            cos, sin = cos * rope.amplitude, sin * rope.amplitude
        if rope.query_scaling is None:
            return Rotation(cos, sin)
        beta, period = rope.query_scaling
        return Rotation(cos, sin, (positions // period).float().log1p_().mul_(beta).add_(1))
