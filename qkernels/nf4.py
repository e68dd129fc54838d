"""4-bit NormalFloat, as bitsandbytes defines it."""

import torch
from torch import Tensor

from .packing import pack_nibbles

NF4_BLOCK = 64
# The 16 values of 4-bit NormalFloat (Dettmers et al., QLoRA, appendix E).
NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


def encode_nf4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """From [blocks, NF4_BLOCK] values, return packed indices into NF4_LEVELS, and a float32 scale for each block."""
    blocks, levels = blocks.float(), torch.tensor(NF4_LEVELS, device=blocks.device)
    largest = blocks.abs().amax(dim=1)
    # A true division rounds differently, and would change a few codes.
    scaled = blocks * largest.clamp(min=1e-38).reciprocal()[:, None]
    return pack_nibbles(torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True).byte()), largest
