"""The two 8-bit float types, held as uint8 so that no card needs FP8 hardware."""

import torch
from torch import Tensor

E4M3_MAX = 448.0
E5M2_MAX = 57344.0
E4M3_FACTOR = 256.0
# Keeps the scale of an all-zero row a normal number, so that dividing by it gives zeros.
SMALLEST_SCALE = 2.0**-126


def encode_e4m3(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return uint8 codes, and a float32 scale for each run of the last axis."""
    values = values.float()
    largest = values.abs().amax(dim=-1)
    # CUDA divides by a Python number through its reciprocal; a tensor gives the same bits on every device.
    scales = (largest / torch.full_like(largest, E4M3_MAX)).clamp_(min=SMALLEST_SCALE)
    scaled = (values / scales[..., None]).clamp_(-E4M3_MAX, E4M3_MAX)
    return scaled.to(torch.float8_e4m3fn).view(torch.uint8), scales


def e4m3_fractions(codes: Tensor) -> Tensor:
    """Return float32 value / E4M3_FACTOR. The NaN codes, which no loaded weight has, read as +-480."""
    # Moved into a float16's fields, a code reads as this. On a CPU that is much faster than PyTorch's cast.
    return codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16).float()


def decode_e4m3(codes: Tensor, scales: Tensor) -> Tensor:
    return e4m3_fractions(codes).mul_(scales[..., None] * E4M3_FACTOR)


def encode_e5m2(values: Tensor) -> Tensor:
    return values.float().clamp(-E5M2_MAX, E5M2_MAX).to(torch.float8_e5m2).view(torch.uint8)


def decode_e5m2(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e5m2).float()
