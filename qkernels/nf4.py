"""4-bit NormalFloat, as bitsandbytes defines it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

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
    """From [blocks, NF4_BLOCK] values, return flat uint8 indices into NF4_LEVELS, and a float32 scale a block."""
    blocks = blocks.float()
    largest = blocks.abs().amax(dim=1)
    # A true division rounds differently, and would change a few codes.
    scaled = blocks * largest.clamp(min=1e-38).reciprocal()[:, None]
    return _nearest_level(scaled.view(-1)), largest


def _nearest_level(scaled: Tensor) -> Tensor:
    """Count the midpoints between levels that lie below each value of [-1, 1].

    `torch.bucketize` does this too, but its branches make it several times slower on a CPU. Here the range is divided
    into cells too narrow to hold two midpoints, so that a value needs one comparison.
    """

    def cell_of(values: Tensor) -> Tensor:
        return values.mul(16).add_(16).int().clamp_(0, 32)

    levels = torch.tensor(NF4_LEVELS, device=scaled.device)
    midpoints = (levels[:-1] + levels[1:]) / 2
    in_earlier_cells = (cell_of(midpoints) < torch.arange(33, device=scaled.device)[:, None]).sum(dim=1)
    next_midpoint = F.pad(midpoints, (0, 1), value=math.inf)[in_earlier_cells]
    cells = cell_of(scaled)
    passes_next = scaled > next_midpoint.index_select(0, cells)
    return in_earlier_cells.to(torch.uint8).index_select(0, cells).add_(passes_next.view(torch.uint8))
