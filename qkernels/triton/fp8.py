"""FP8 encoding by integer arithmetic, since `tl.float8e4nv` does not compile below sm_89."""

import triton
import triton.language as tl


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
