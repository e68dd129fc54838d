"""The one decoder of packed codes. They are read as int16, and a *plane* is the same field of each.

On NVIDIA's cards a few instructions of PTX decode a whole register, two int16 at once. Each half of the result depends
only on the same half of the operands, so it does not matter which two the compiler pairs.
"""

import functools
from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl

from ..codecs import CODE_BITS, QuantizedKind, fp8
from ..codecs.blocks import FP4_LEVELS
from ..codecs.nf4 import NF4_LEVELS
from .launch import Target

# The quantized kinds that this file decodes.
OWN_KINDS: tuple[QuantizedKind, ...] = ("fp8", "nf4", "fp4", "int4", "int8")
# The kinds that have kernels.
PLANE_KINDS = tuple(CODE_BITS)
# The kinds whose codes pick one of 16 levels.
LEVELS: dict[str, tuple[float, ...]] = {"nf4": NF4_LEVELS, "fp4": FP4_LEVELS}
CodeKind = QuantizedKind | Literal["fp8_e5m2"]
# e4m3 codes are decoded to value / 256; the factor goes into the float32 scale.
E4M3_FACTOR = tl.constexpr(fp8.E4M3_FACTOR)
_BOTH = 0x10001


@dataclass(frozen=True, slots=True)
class Coding:
    """How a kernel decodes one kind of codes. It is a compile-time constant."""

    kind: CodeKind
    has_zeros: bool
    as_bfloat16: bool  # whether the PTX gives bfloat16 rather than float16
    ptx: tuple[str, ...] | None  # for each plane. $1 is the codes and $2 the zero points


@functools.cache
def coding_for(kind: CodeKind, dtype: torch.dtype, target: Target) -> Coding:
    has_zeros = kind in ("int4", "int8")
    if not target.arch or (kind in LEVELS and dtype == torch.float32):
        return Coding(kind, has_zeros, False, None)
    # Except for levels, every code's value is exact in float16, and can be converted afterwards.
    as_bfloat16 = dtype == torch.bfloat16 and kind not in ("int8", "fp8_e5m2")
    writers = {"fp8": _e4m3, "fp8_e5m2": _e5m2, "int4": _int4, "int8": _int8}
    write = writers.get(kind) or functools.partial(_looked_up, LEVELS[kind])
    # What the planes have in common, ptxas computes only once.
    planes = ("; ".join(write(plane, as_bfloat16)) for plane in range(4 if kind in (*LEVELS, "int4") else 2))
    return Coding(kind, has_zeros, as_bfloat16, tuple(f"{{ .reg .b32 a, b, c, d, e, f; {each}; }}" for each in planes))


@triton.jit
def decode_plane(
    codes: tl.tensor,
    zeros: tl.tensor,
    levels_ptr: tl.tensor,
    PLANE: tl.constexpr,
    CODING: tl.constexpr,
    DTYPE: tl.constexpr,
    ONCE: tl.constexpr = False,
) -> tl.tensor:
    """Return the unscaled values. Only integers need `zeros`, and only NF4 and FP4 their float32 levels.

    Triton moves pure PTX into the layout of a dot's operand, where each warp that needs a value decodes it again.
    ONCE forbids that, so that the warps share the decoded values instead.
    """
    if CODING.ptx is not None:
        values = tl.inline_asm_elementwise(
            CODING.ptx[PLANE],
            "=r,r,r" if CODING.has_zeros else "=r,r",
            [codes, zeros.to(tl.int16)] if CODING.has_zeros else [codes],
            dtype=tl.bfloat16 if CODING.as_bfloat16 else tl.float16,
            is_pure=not ONCE,
            pack=2,
        )
    elif CODING.kind == "fp8":
        values = ((codes << (8 - 8 * PLANE) >> 1) & -0x4080).to(tl.float16, bitcast=True)
    elif CODING.kind == "fp8_e5m2":
        values = ((codes << (8 - 8 * PLANE)) & -0x100).to(tl.float16, bitcast=True)
    elif CODING.kind == "nf4" or CODING.kind == "fp4":
        values = tl.load(levels_ptr + ((codes >> (4 * PLANE)) & 0xF))
    elif CODING.kind == "int4":
        values = (((codes >> (4 * PLANE)) & 0xF) - zeros.to(tl.int16)).to(tl.float32)
    else:
        values = (((codes >> (8 * PLANE)) & 0xFF) - zeros.to(tl.int16)).to(tl.float32)
    return values.to(DTYPE)


@triton.jit
def decode_register(codes: tl.tensor, zeros: tl.tensor, PLANE: tl.constexpr, CODING: tl.constexpr) -> tl.tensor:
    """As `decode_plane`, from an int32 that holds two int16 of one row to an int32 that holds their values."""
    return tl.inline_asm_elementwise(
        CODING.ptx[PLANE],
        "=r,r,r" if CODING.has_zeros else "=r,r",
        [codes, zeros.to(tl.int32) * 0x10001] if CODING.has_zeros else [codes],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


def _masked(source: str, mask: int, added: str | int, result: str = "a") -> str:
    """(source & mask) | added, in each half."""
    return f"lop3.b32 {result}, {source}, {mask * _BOTH}, {added * _BOTH if isinstance(added, int) else added}, 0xEA"


def _e4m3(plane: int, as_bfloat16: bool) -> list[str]:
    signs = [f"shl.b32 a, $1, {8 - 8 * plane}", f"and.b32 b, a, {0x8000 * _BOTH}"]
    if not as_bfloat16:
        return [*signs, "shr.u32 a, a, 1", _masked("a", 0x3F80, "b", "$0")]
    # In a bfloat16's fields a code reads as value / 2^120.
    scaling = [f"mov.b32 b, {(127 + 112 << 7) * _BOTH}", f"mov.b32 c, {0x8000 * _BOTH}", "fma.rn.bf16x2 $0, a, b, c"]
    return [*signs, "shr.u32 a, a, 4", _masked("a", 0x07F0, "b"), *scaling]


def _e5m2(plane: int, as_bfloat16: bool) -> list[str]:
    """An e5m2 code is the high byte of a float16."""
    return [f"prmt.b32 $0, $1, 0, {0x3414 if plane else 0x2404}"]


def _integers(shift: int, mask: int, base: int, as_bfloat16: bool) -> list[str]:
    """`base` is a float whose field `mask` counts in ones. Set into it, both a code and a zero point are exact."""
    less = [f"mov.b32 c, {0x3F80 * _BOTH}", "fma.rn.bf16x2 $0, a, c, b"] if as_bfloat16 else ["add.f16x2 $0, a, b"]
    negative_zero_point = f"mad.lo.u32 b, $2, {mask & -mask}, {(base | 0x8000) * _BOTH}"
    return [f"shr.u32 a, $1, {shift}", _masked("a", mask, base), negative_zero_point, *less]


def _int4(plane: int, as_bfloat16: bool) -> list[str]:
    if as_bfloat16:
        return _integers(4 * plane, 0x0F, 0x4300, as_bfloat16)  # 128
    mask, base = (0xF0, 0x5400) if plane % 2 else (0x0F, 0x6400)  # 64 and 1024, which saves every other shift
    return _integers(8 * (plane // 2), mask, base, as_bfloat16)


def _int8(plane: int, as_bfloat16: bool) -> list[str]:
    assert not as_bfloat16, "bfloat16 cannot hold every 8-bit code exactly"
    return _integers(8 * plane, 0xFF, 0x6400, as_bfloat16)


def level_bytes(levels: tuple[float, ...], dtype: torch.dtype) -> list[list[int]]:
    """Return four registers with the low bytes of 16 levels, and four with their high bytes."""
    values = torch.tensor(levels, dtype=dtype, device="cpu")
    return values.view(torch.uint8).view(16, 2).T.contiguous().view(torch.uint32).tolist()


def _looked_up(levels: tuple[float, ...], plane: int, as_bfloat16: bool) -> list[str]:
    """The levels' bytes sit in registers. `prmt` picks four of eight at once, by the low nibbles of its selector."""
    tables = level_bytes(levels, torch.bfloat16 if as_bfloat16 else torch.float16)
    # A selector's fourth bit means something else, so it chooses between the table's halves in a second step.
    lines = [f"prmt.b32 a, $1, 0, {0x31 if plane // 2 else 0x20}", "and.b32 b, a, 0x7777", "shr.u32 a, a, 1"]
    lines.append("lop3.b32 a, a, 0x4444, 0x3210, 0xEA")
    for result, words in zip("ef", tables, strict=True):
        lines += [f"prmt.b32 c, {words[0]}, {words[1]}, b", f"prmt.b32 d, {words[2]}, {words[3]}, b"]
        lines.append(f"prmt.b32 {result}, c, d, a")
    return [*lines, f"prmt.b32 $0, e, f, {0x7351 if plane % 2 else 0x6240}"]
