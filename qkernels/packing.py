"""Row-major codes: two 4-bit codes to a byte, the first in the high nibble."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pack_nibbles(codes: Tensor) -> Tensor:
    codes = column_window(codes, 0, codes.shape[1] + codes.shape[1] % 2)
    return (codes[:, 0::2] << 4) | codes[:, 1::2]


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed >> 4, packed & 0xF], dim=-1).flatten(-2)


def column_window(matrix: Tensor, start: int, width: int) -> Tensor:
    """Return `width` columns from `start`, with zeros past the edge."""
    inside = matrix[:, start : start + width]
    return inside if inside.shape[1] == width else F.pad(inside, (0, width - inside.shape[1]))
