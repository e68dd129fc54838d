"""Applies bit masks of allowed tokens to logits, without making the host wait for a GPU."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from .vocabulary import Mask

# Below a banned token's logit, so that a mask holds even if every token that it allows is banned, as the end is by
# `min_tokens`. An infinity would be taken for an overflow.
MASKED_LOGIT = -2e38
# On a GPU this many rows share their launches, and their copies are small beside the logits.
BAND_ROWS = 8


def apply_masks(logits: Tensor, masks: Mapping[int, Mask]) -> None:
    """Lower the float32 logits of the tokens that their row's mask leaves out. A NaN stays."""
    table, width = _ceilings(logits.device), logits.shape[1]
    bits = upload(torch.from_numpy(np.stack(list(masks.values()))), logits.device)
    if logits.is_cpu:
        for row, own in zip(masks, bits, strict=True):
            logits[row].clamp_(max=table.index_select(0, own.int()).flatten()[:width])
        return
    rows = upload(torch.tensor(list(masks), device="cpu"), logits.device)
    for band, own in zip(rows.split(BAND_ROWS), bits.split(BAND_ROWS), strict=True):
        logits[band] = logits[band].clamp_(max=table[own.int()].flatten(1)[:, :width])


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    # A large copy from memory that is not pinned would wait for the forward pass.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def rows_of(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """Return a copy of these rows. Indexing by a list would wait for the forward pass."""
    return tensor[upload(torch.tensor(rows, device="cpu"), tensor.device)]


@functools.cache
def _ceilings(device: torch.device) -> Tensor:
    """Return, for each value of a mask's byte, the highest logits that its eight tokens may keep."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(torch.from_numpy(np.where(bits, math.inf, MASKED_LOGIT).astype(np.float32)), device)
