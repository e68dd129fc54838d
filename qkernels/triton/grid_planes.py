"""How the kernels hold and decode codes of 2 to 8 bits, which take their own bits at every width.

A row is cut into steps of 128 columns, and a step into 8 *planes* of 16 columns. Column j of every plane is in *lane*
j. A lane's 8 codes are packed as by `pack_bits`, and so fill as many bytes as a code has bits. The same byte of all the
lanes is stored together. A register then holds that byte of four lanes, and one shift or mask serves four weights.

If 64 columns are left over at the end of a row, they are a step with only 8 lanes.
"""

import functools
import struct
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ..codecs.blocks import E2M1_LEVELS, BlockCodec, Mxfp4Codec
from ..codecs.codec import Codec
from ..codecs.grid import GridCodec
from .launch import Target
from .planes import level_bytes

PLANES, LANES = tl.constexpr(8), tl.constexpr(16)
_EACH_BYTE = 0x01010101
# An e4m3 in a bfloat16's fields reads as this much less than in a float16's. A grid's codes make up for it, at no cost.
E4M3_GAIN = tl.constexpr(2.0**112)


@dataclass(frozen=True, slots=True)
class LaneCoding:
    """How a kernel turns one kind's codes into their *values*. It is a compile-time constant."""

    bits: int
    zero: float  # a value is its code less this
    # Or a value is a level: one of the 16 signed bytes in these two int64, times `level_unit`.
    levels: tuple[int, ...] | None
    level_unit: float
    # For each plane: from the bytes that its codes begin and end in, $2 and $3, to two pairs of values times the gain.
    float16_ptx: tuple[str, ...] | None
    bfloat16_ptx: tuple[str, ...] | None
    float16_gain: float
    bfloat16_gain: float


@functools.cache
def lane_coding(codec: Codec, target: Target) -> LaneCoding:
    """Codes with an offset or a zero point are centred, so that rounding a scale to 16 bits does the least harm."""
    levels = codec.levels if isinstance(codec, BlockCodec) else None
    zero = codec.zero if isinstance(codec, GridCodec) else 0 if levels else 2 ** (codec.bits - 1)
    float16_gain, bfloat16_gain = 1.0, E4M3_GAIN.value if isinstance(codec, GridCodec) else 1.0
    if levels == E2M1_LEVELS and target.arch:
        # These gains cost no instruction. MXFP4's scales need all of bfloat16's range, so they cannot make up for one.
        float16_gain, bfloat16_gain = 2.0**-14, 1.0 if isinstance(codec, Mxfp4Codec) else 2.0**-126

    def lines(plane: int, dtype: torch.dtype, gain: float) -> list[str]:
        if levels == E2M1_LEVELS:
            return _e2m1(plane, dtype, gain)
        return _looked_up(levels, plane, dtype) if levels else _integers(codec.bits, zero, plane, dtype, gain)

    def ptx(dtype: torch.dtype, gain: float) -> tuple[str, ...] | None:
        planes = ("; ".join(lines(plane, dtype, gain)) for plane in range(PLANES.value))
        # A result may share its register with an operand, so none is written before all are read.
        texts = (f"{{ .reg .b32 a, b, c, d, e, f; {each}; mov.b32 $0, e; mov.b32 $1, f; }}" for each in planes)
        return tuple(texts) if target.arch else None

    unit = 0.5 if levels == E2M1_LEVELS else 1.0
    table = struct.unpack("<2q", struct.pack("16b", *(int(each / unit) for each in levels))) if levels else None
    texts = ptx(torch.float16, float16_gain), ptx(torch.bfloat16, bfloat16_gain)
    return LaneCoding(codec.bits, zero, table, unit, *texts, float16_gain, bfloat16_gain)


@triton.jit
def decode_codes(codes: tl.tuple, PLANE: tl.constexpr, CODING: tl.constexpr) -> tl.tensor:
    """Return a plane's values in float32. `codes` has a uint8 tensor for each byte of the lanes."""
    if CODING.float16_ptx is not None:
        values = decode_by_ptx(codes, PLANE, CODING, False).to(tl.float32) * (1 / CODING.float16_gain)
    else:
        first, last = _bytes_of(codes, PLANE)
        both = first.to(tl.int32) << 8 | last.to(tl.int32)
        own = (both >> (-(PLANE + 1) * CODING.bits & 7)) & ((1 << CODING.bits) - 1)
        if CODING.levels is None:
            values = own.to(tl.float32) - CODING.zero
        else:
            eight = tl.where(own < 8, tl.full((), CODING.levels[0], tl.int64), tl.full((), CODING.levels[1], tl.int64))
            values = (eight >> (own % 8 * 8)).to(tl.int8).to(tl.float32) * CODING.level_unit
    return values


@triton.jit
def decode_code_registers(codes: tl.tuple, PLANE: tl.constexpr, CODING: tl.constexpr) -> tl.tuple:
    """As `decode_by_ptx`, from int32 that hold four lanes each to two int32 that hold their float16 values."""
    first, last = _bytes_of(codes, PLANE)
    return tl.inline_asm_elementwise(
        CODING.float16_ptx[PLANE], "=r,=r,r,r", [first, last], dtype=(tl.int32, tl.int32), is_pure=True, pack=1
    )


@triton.jit
def decode_by_ptx(codes: tl.tuple, PLANE: tl.constexpr, CODING: tl.constexpr, AS_BFLOAT16: tl.constexpr) -> tl.tensor:
    """Return values times the gain. Each depends only on its own bytes, whichever four share a register."""
    first, last = _bytes_of(codes, PLANE)
    return tl.inline_asm_elementwise(
        CODING.bfloat16_ptx[PLANE] if AS_BFLOAT16 else CODING.float16_ptx[PLANE],
        "=r,=r,r,r",
        [first, last],
        dtype=tl.bfloat16 if AS_BFLOAT16 else tl.float16,
        is_pure=True,
        pack=4,
    )


@triton.jit
def _bytes_of(codes: tl.tuple, PLANE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the bytes in which a plane's codes begin and end. They may be the same."""
    return codes[PLANE * len(codes) // 8], codes[((PLANE + 1) * len(codes) - 1) // 8]


def _integers(bits: int, zero: float, plane: int, dtype: torch.dtype, gain: float) -> list[str]:
    """Put each code in the low byte of a float whose last bit counts in ones, and take away the rest of that float."""
    name, fraction_bits = ("f16x2", 10) if dtype == torch.float16 else ("bf16x2", 7)
    base = 2.0**fraction_bits
    lowest = -(plane + 1) * bits % 8
    # A code may stay where it is, if the float has the bits for it. A zero point of 1.5 needs one bit below the code.
    place = lowest if lowest + bits <= min(fraction_bits, 8) else 0
    place = max(place, int(zero % 1 > 0))
    moved = f"shr.u32 a, $3, {lowest - place}" if lowest >= place else f"shl.b32 a, $3, {place - lowest}"
    in_last = min(bits, 8 - lowest)
    mask = ((1 << in_last) - 1 << place) * _EACH_BYTE
    if in_last == bits:
        lines = [moved, f"and.b32 a, a, {mask}"]
    else:
        rest = ((1 << bits) - (1 << in_last) << place) * _EACH_BYTE
        lines = [f"shl.b32 b, $2, {in_last + place}", f"and.b32 b, b, {rest}", moved, f"lop3.b32 a, a, {mask}, b, 0xEA"]

    def multiply_add(result: str, factor: float, addend: float) -> list[str]:
        constants = [f"mov.b32 c, {_pair_of(factor * gain, dtype)}", f"mov.b32 d, {_pair_of(addend * gain, dtype)}"]
        return [*constants, f"fma.rn.{name} {result}, b, c, d"]

    for result, selector in (("e", 0x5150), ("f", 0x5352)):
        lines.append(f"prmt.b32 b, a, {_pair_of(base, dtype)}, {selector}")
        lines += multiply_add(result, 0.5**place, -base * 0.5**place - zero)
        if bits > fraction_bits:
            # The top bit lands in the exponent, where it makes the float twice the code. The right value is the lesser.
            lines += [*multiply_add("b", 0.5, -zero), f"min.{name} {result}, {result}, b"]
    return lines


def _e2m1(plane: int, dtype: torch.dtype, gain: float) -> list[str]:
    """Move each code's fields to those of a 16-bit float, which then reads as the level times its least normal."""
    shift, lines = 5 if dtype == torch.float16 else 2, [f"shl.b32 a, $3, {plane % 2 * 4}"]
    # These selectors extend a byte's sign, which is that of the code in its high nibble.
    for result, selector in (("e", 0x9180), ("f", 0xB3A2)):
        lines += [f"prmt.b32 b, a, 0, {selector}", f"shl.b32 b, b, {shift}"]
        lines.append(f"and.b32 {result}, b, {(0x8000 | 0x70 << shift) * 0x10001}")
        if (factor := gain / torch.finfo(dtype).tiny) != 1:
            lines += [f"mov.b32 c, {_pair_of(factor, dtype)}", f"mov.b32 d, {_pair_of(-0.0, dtype)}"]
            lines.append(f"fma.rn.{'f16x2' if dtype == torch.float16 else 'bf16x2'} {result}, {result}, c, d")
    return lines


def _looked_up(levels: tuple[float, ...], plane: int, dtype: torch.dtype) -> list[str]:
    """As NF4 in planes.py. A look-up serves two lanes of two planes, and ptxas computes it only once."""
    lines = ["and.b32 b, $3, 0x77777777", "shr.u32 a, $3, 1", "lop3.b32 a, a, 0x44444444, 0x32103210, 0xEA"]
    for result in "ef":
        lines += ["shr.u32 a, a, 16", "shr.u32 b, b, 16"] * (result == "f")
        for own, words in zip((result, "c"), level_bytes(levels, dtype), strict=True):
            lines += [f"prmt.b32 c, {words[0]}, {words[1]}, b", f"prmt.b32 d, {words[2]}, {words[3]}, b"]
            lines.append(f"prmt.b32 {own}, c, d, a")
        lines.append(f"prmt.b32 {result}, {result}, c, {0x6240 if plane % 2 else 0x7351}")
    return lines


def _pair_of(value: float, dtype: torch.dtype) -> int:
    """Return the register that holds this value twice."""
    pair = torch.tensor([value, value], dtype=dtype, device="cpu")
    assert pair.tolist() == [value, value], f"{value} is not exact in {dtype}"
    return int(pair.view(torch.uint32))
