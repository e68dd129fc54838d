"""NF4 look-up without memory traffic: the 16 levels sit in registers, and `prmt` picks bytes from them."""

import functools

import torch
import triton
import triton.language as tl

from ..nf4 import NF4_LEVELS


@functools.cache
def level_words(dtype: torch.dtype) -> tuple[int, ...]:
    """The levels in a 16-bit type, as four int32 of their low bytes and then four of their high bytes."""
    level_bytes = torch.tensor(NF4_LEVELS, dtype=dtype).view(torch.uint8).view(16, 2)
    return tuple(level_bytes.T.flatten().view(torch.int32).tolist())


@triton.jit
def decode_nf4_pairs(words: tl.tensor, BYTE: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """Decode byte BYTE of each int32 into the bits of two 16-bit levels, the high nibble's in the low half.

    Two neighbouring bytes share all but the last instruction, and the compiler computes that part once.
    """
    codes = words >> (16 * (BYTE // 2))
    # A selector's fourth bit means something else to `prmt`, so it chooses between table halves in a second step.
    place = codes & 0x7777
    half = ((codes >> 1) & 0x4444) | 0x3210
    low = _pick_bytes(_pick_bytes(LEVELS[0], LEVELS[1], place), _pick_bytes(LEVELS[2], LEVELS[3], place), half)
    high = _pick_bytes(_pick_bytes(LEVELS[4], LEVELS[5], place), _pick_bytes(LEVELS[6], LEVELS[7], place), half)
    return _pick_bytes(low, high, 0x6273 if BYTE % 2 else 0x4051)


@triton.jit
def _pick_bytes(first: tl.tensor, second: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i of the result is one of the eight bytes of (first, second), chosen by nibble i of `selector`."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, selector], dtype=tl.int32, is_pure=True, pack=1
    )
