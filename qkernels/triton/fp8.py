"""FP8 conversions by integer arithmetic, since `tl.float8e4nv` does not compile below sm_89."""

import triton
import triton.language as tl

from .. import fp8

# e4m3 codes are decoded to value / 256; the factor goes into the float32 scale.
E4M3_FACTOR = tl.constexpr(fp8.E4M3_FACTOR)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """uint8 to float16 value / 256, subnormals included."""
    return ((codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True)


@triton.jit
def decode_e4m3_pairs(words: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """Decode bytes BYTE and BYTE + 2 of each int32 into the bits of two float16, value / 256 each."""
    in_high_bytes = words << (8 - 8 * BYTE)
    return (in_high_bytes & -0x7FFF8000) | ((in_high_bytes >> 1) & 0x3F803F80)


@triton.jit
def decode_e5m2(codes: tl.tensor) -> tl.tensor:
    """uint8 to float16, of which e5m2 is the high byte."""
    return (codes.to(tl.int16) << 8).to(tl.float16, bitcast=True)


@triton.jit
def encode_fp8(x: tl.tensor, MANTISSA_BITS: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    """float32 to uint8, rounding to nearest even and saturating at LARGEST. NaN becomes 0x7F, NaN in both types."""
    BIAS: tl.constexpr = (1 << (6 - MANTISSA_BITS)) - 1
    DROPPED_BITS: tl.constexpr = 23 - MANTISSA_BITS
    magnitude = tl.minimum(tl.abs(x), LARGEST)
    bits = magnitude.to(tl.int32, bitcast=True)

    rounding = (1 << (DROPPED_BITS - 1)) - 1 + ((bits >> DROPPED_BITS) & 1)
    normal = (bits - ((127 - BIAS) << 23) + rounding) >> DROPPED_BITS
    # The last place of this addend is the smallest subnormal, so the addition does the rounding.
    ADDEND: tl.constexpr = 1.0 * (1 << (24 - BIAS - MANTISSA_BITS))
    subnormal = (magnitude + ADDEND).to(tl.int32, bitcast=True) & 0xF

    code = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(x != x, 0x7F, code) | sign).to(tl.uint8)
