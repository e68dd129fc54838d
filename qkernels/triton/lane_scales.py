"""How the scales of codes in lanes are held, loaded and applied. A weight is its code's value * step + offset.

A step is the product of up to three factors:

packed: one for every 16 or 32 columns. Those of a row's 128 columns fill one or two *words* of 32 bits
group:  one for each group, of any size, held as [groups, rows]
row:    NVFP4's factor and a grid's unit, which multiply the finished sums

Offsets and zero points are held as the scales are.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl

from ..codecs.blocks import BlockCodec, Mxfp4Codec, NestedCodec, Nvfp4Codec
from ..codecs.fp8 import E4M3_FACTOR
from ..codecs.grid import GRID_GROUP, GridCodec
from ..groups import Groups
from ..weights import COLUMN_TILE, WeightLayout
from .grid_planes import E4M3_GAIN, LANES, PLANES, decode_by_ptx, decode_code_registers, decode_codes

PackedType = Literal["e4m3", "e8m0", "float16", "int8", "uint4"]
_PACKED_BITS: dict[PackedType, int] = {"e4m3": 8, "e8m0": 8, "float16": 16, "int8": 8, "uint4": 4}
_STEP, _TILE = tl.constexpr(PLANES.value * LANES.value), tl.constexpr(COLUMN_TILE)
# The places in the kernels' `weight`, after the codes. Zero points take that of the offsets.
SCALES, OFFSETS, COLUMN_GROUPS, PACKED_SCALES, PACKED_OFFSETS = map(tl.constexpr, range(1, 6))
_FMA, _BFLOAT16_FMA = tl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;"), tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")
_MUL = tl.constexpr("mul.f16x2 $0, $1, $2;")
# Before sm_90, bfloat16 has no plain multiplication. Adding -0 changes nothing.
_BFLOAT16_MUL = tl.constexpr("{ .reg .b32 a; mov.b32 a, 0x80008000; fma.rn.bf16x2 $0, $1, $2, a; }")


@dataclass(frozen=True, slots=True)
class Scaling:
    """How a kernel finds the steps and offsets of one layout. It is a compile-time constant."""

    packed: PackedType | None
    packed_columns: int
    words: int
    scales: Literal["group", "row"] | None  # what the tensor at SCALES has a factor for
    group: int | None  # column c is in group (c + offset) // group; if None, the table says
    shared: int  # every aligned run of this many columns is in one group
    run: int  # every aligned run of this many columns has one step
    unit: float
    has_offsets: bool
    has_zeros: bool
    has_exponents: bool  # a scale is a byte, as in MXFP4
    # Whether a value times its step keeps its precision in float16, as any whole multiple of a float16 does.
    fits_float16: bool
    # Offload packs tensors with no gaps, and so aligns each only as far as its size allows.
    words_are_aligned: bool
    groups_are_aligned: bool

    @property
    def fetched_words(self) -> int:
        """The words for a row's 128 columns that Triton keeps in shared memory."""
        for_groups = _STEP.value // self.shared + 1 if self.scales == "group" and self.run >= LANES.value else 0
        return (self.words + for_groups) * (1 + (self.has_offsets or self.has_zeros))


def scaling_of(layout: WeightLayout) -> Scaling:
    codec, groups, step = layout.codec, layout.groups, _STEP.value
    group, offset = (groups.size, groups.offset) if isinstance(groups, Groups) else (None, 0)
    packed: PackedType | None = None
    scales: Literal["group", "row"] | None = "group"
    columns, shared, unit = step, math.gcd(group or 1, offset, step), 1.0
    if isinstance(codec, GridCodec):
        packed, columns, scales, unit = "e4m3", GRID_GROUP, None, codec.unit * E4M3_FACTOR
    elif isinstance(codec, Nvfp4Codec):
        packed, columns, scales, unit = "e4m3", codec.subgroup, "row", E4M3_FACTOR
    elif isinstance(codec, NestedCodec):
        packed, columns = "uint4" if codec.subscale_bits == 4 else "int8", codec.subgroup
    elif isinstance(codec, BlockCodec) and groups == Groups(32) and layout.dtype == codec.scale_dtype:
        packed, columns, scales = "e8m0" if isinstance(codec, Mxfp4Codec) else "float16", 32, None
    if (packed == "e4m3" and groups != codec.usual_groups) or (packed and shared < columns):
        raise ValueError(f"The kernels for this kind cannot read these groups: {layout}")
    words = _PACKED_BITS[packed] * step // columns // 32 if packed else 0
    return Scaling(
        *(packed, columns, words, scales, group, shared, min(columns, shared), unit),
        has_offsets="offsets" in codec.tensors,
        has_zeros=layout.has_zeros,
        has_exponents=isinstance(codec, Mxfp4Codec),
        fits_float16=packed == "e4m3" or layout.dtype == torch.float16,
        words_are_aligned=layout.rows * layout.columns * words % step == 0,
        groups_are_aligned=scales == "group" and layout.rows % 4 == 0,
    )


@triton.jit
def word_places(weight: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """Return rows % 4, by a load that reads nothing.

    Triton decodes a dot's operand in registers only if all that it depends on is loaded or constant.
    """
    return tl.load(weight[0].to(tl.pointer_type(tl.int32)) + rows, rows < 0, other=rows % 4)


@triton.jit
def load_scales(
    weight: tl.tuple,
    size: tl.tuple,
    rows: tl.tensor,
    column: tl.tensor,
    SCALING: tl.constexpr,
    COLUMNS: tl.constexpr,
    places: tl.tensor = None,
) -> tl.tuple:
    """Load all that scales COLUMNS columns from this one, as it is stored.

    Given `word_places`, the loads are such that Triton can fetch them ahead, and the results are columns.
    """
    scales = _load(weight[PACKED_SCALES], weight[SCALES], weight, size, rows, column, SCALING, COLUMNS, places)
    offsets = scales
    if SCALING.has_offsets or SCALING.has_zeros:
        offsets = _load(weight[PACKED_OFFSETS], weight[OFFSETS], weight, size, rows, column, SCALING, COLUMNS, places)
    return scales, offsets


@triton.jit
def steps_of(loaded: tl.tuple, AT: tl.constexpr, SCALING: tl.constexpr) -> tl.tensor:
    """Return the float32 steps, without the rows' factors, for column AT of those that were loaded."""
    return _product(loaded[0], AT, SCALING)


@triton.jit
def row_factors(weight: tl.tuple, rows: tl.tensor, SCALING: tl.constexpr) -> tl.tensor:
    factors = tl.full(rows.shape, SCALING.unit, tl.float32)
    if SCALING.scales == "row":
        factors *= tl.load(weight[SCALES] + rows)
    return factors


@triton.jit
def exact_weights(
    codes: tl.tuple, loaded: tl.tuple, steps: tl.tensor, PLANE: tl.constexpr, AT: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Return a plane's weights in float32, rounded as the codec rounds them."""
    CODING: tl.constexpr = FORMAT.coding
    SCALING: tl.constexpr = FORMAT.scaling
    values = decode_codes(codes, PLANE, CODING)
    if SCALING.has_zeros:
        weights = (values + _shifts(loaded, AT, FORMAT)) * steps
    elif SCALING.has_offsets:
        weights = (values + CODING.zero) * steps + _product(loaded[1], AT, SCALING)
    else:
        weights = values * steps
    return weights


@triton.jit
def scaled_weights(
    codes: tl.tuple, loaded: tl.tuple, PLANE: tl.constexpr, AT: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Return a plane's weights without the rows' factors. In 16 bits, that takes one multiply-add for two."""
    CODING: tl.constexpr = FORMAT.coding
    SCALING: tl.constexpr = FORMAT.scaling
    AS_BFLOAT16: tl.constexpr = tl.constexpr(tl.bfloat16 == DTYPE)
    GAIN: tl.constexpr = CODING.bfloat16_gain if AS_BFLOAT16 else CODING.float16_gain
    steps = steps_of(loaded, AT, SCALING)
    if CODING.float16_ptx is None or tl.float32 == DTYPE or SCALING.run < LANES:
        weights = exact_weights(codes, loaded, steps, PLANE, AT, FORMAT).to(DTYPE)
    else:
        if GAIN == E4M3_GAIN:
            factors = _e4m3_bits(loaded[0][0], AT // SCALING.run, True)
        else:
            factors = (steps * (1 / GAIN) if GAIN != 1 else steps).to(DTYPE)
        values = decode_by_ptx(codes, PLANE, CODING, AS_BFLOAT16)
        HAS_CENTRES: tl.constexpr = SCALING.has_offsets or SCALING.has_zeros
        weights = tl.inline_asm_elementwise(
            (_BFLOAT16_FMA if AS_BFLOAT16 else _FMA) if HAS_CENTRES else (_BFLOAT16_MUL if AS_BFLOAT16 else _MUL),
            "=r,r,r,r" if HAS_CENTRES else "=r,r,r",
            [values, factors, _centres(loaded, steps, AT, FORMAT).to(DTYPE)] if HAS_CENTRES else [values, factors],
            dtype=tl.bfloat16 if AS_BFLOAT16 else tl.float16,
            is_pure=True,
            pack=2,
        )
    return weights


@triton.jit
def unscaled_weights(
    codes: tl.tuple, loaded: tl.tuple, PLANE: tl.constexpr, AT: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Return a plane's weights over their steps, times the gain. They are exact in float16, and have no offsets."""
    CODING: tl.constexpr = FORMAT.coding
    if CODING.float16_ptx is None:
        values = decode_codes(codes, PLANE, CODING).to(tl.float16)
    else:
        values = decode_by_ptx(codes, PLANE, CODING, False)
    if FORMAT.scaling.has_zeros:
        values += _shifts(loaded, AT, FORMAT).to(tl.float16)
    return values


@triton.jit
def weight_registers(
    codes: tl.tuple,
    loaded: tl.tuple,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    AT: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """For one thread, and COUNT planes: `unscaled_weights` if the sums are scaled, or else `scaled_weights`."""
    CODING: tl.constexpr = FORMAT.coding
    SCALING: tl.constexpr = FORMAT.scaling
    words = []
    for plane in tl.static_range(FIRST, FIRST + COUNT):
        words += decode_code_registers(codes, plane, CODING)
    if FORMAT.scales_sums:
        if SCALING.has_zeros:
            shifts = _twice(_shifts(loaded, AT, FORMAT))
            words = [_on_pairs("add.f16x2 $0, $1, $2;", "=r,r,r", (each, shifts)) for each in words]
    elif SCALING.has_offsets or SCALING.has_zeros:
        steps = steps_of(loaded, AT, SCALING)
        pairs = _twice(steps), _twice(_centres(loaded, steps, AT, FORMAT))
        words = [_on_pairs(_FMA, "=r,r,r,r", (each, pairs[0], pairs[1])) for each in words]
    else:
        factors = _twice(steps_of(loaded, AT, SCALING) * (1 / CODING.float16_gain))
        words = [_on_pairs(_MUL, "=r,r,r", (each, factors)) for each in words]
    return words


@triton.jit
def _twice(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def _on_pairs(TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def _shifts(loaded: tl.tuple, AT: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Return what makes a value its code less the group's zero point."""
    return FORMAT.coding.zero - loaded[1][AT // FORMAT.scaling.shared].to(tl.float32)


@triton.jit
def _centres(loaded: tl.tuple, steps: tl.tensor, AT: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Return the weights whose value is zero."""
    SCALING: tl.constexpr = FORMAT.scaling
    if SCALING.has_zeros:
        centres = _shifts(loaded, AT, FORMAT) * steps
    else:
        centres = FORMAT.coding.zero * steps + _product(loaded[1], AT, SCALING)
    return centres


@triton.jit
def _product(stored: tl.tuple, AT: tl.constexpr, SCALING: tl.constexpr) -> tl.tensor:
    """Return the packed factor times the group's, which is exact in float32."""
    if SCALING.scales == "group":
        own = stored[SCALING.words + AT // SCALING.shared]
        product = _power_of_two(own.to(tl.int32)) if SCALING.has_exponents else own.to(tl.float32)
        if SCALING.packed is not None:
            product *= _unpacked(stored, AT // SCALING.packed_columns, SCALING)
    else:
        product = _unpacked(stored, AT // SCALING.packed_columns, SCALING)
    return product


@triton.jit
def _unpacked(words: tl.tuple, INDEX: tl.constexpr, SCALING: tl.constexpr) -> tl.tensor:
    """Return a packed factor in float32. An e4m3 is divided by 256."""
    if SCALING.packed == "e4m3":
        factors = _e4m3_bits(words[INDEX // 4], INDEX % 4, False).to(tl.float16, bitcast=True)
    elif SCALING.packed == "e8m0":
        factors = _power_of_two((words[0] >> (8 * INDEX)) & 0xFF)
    elif SCALING.packed == "float16":
        factors = (words[INDEX // 2] >> (INDEX % 2 * 16)).to(tl.int16).to(tl.float16, bitcast=True)
    elif SCALING.packed == "int8":
        factors = (words[INDEX // 4] >> (INDEX % 4 * 8)).to(tl.int8)
    else:
        factors = (words[0] >> (4 * (INDEX ^ 1))) & 0xF
    return factors.to(tl.float32)


@triton.jit
def _power_of_two(exponents: tl.tensor) -> tl.tensor:
    """The byte is a float32's exponent, except that the least scale is subnormal."""
    return tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def _e4m3_bits(word: tl.tensor, INDEX: tl.constexpr, AS_BFLOAT16: tl.constexpr) -> tl.tensor:
    """Move an e4m3's fields to those of a 16-bit float. The bytes in the two halves of a word share the work."""
    SHIFT: tl.constexpr = 4 if AS_BFLOAT16 else 1
    high_bytes = word << (8 - INDEX % 2 * 8)
    both = (high_bytes & -0x7FFF8000) | ((high_bytes >> SHIFT) & (0x7F007F00 >> SHIFT))
    return (both >> (INDEX // 2 * 16)).to(tl.int16)


@triton.jit
def _load(
    packed_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    weight: tl.tuple,
    size: tl.tuple,
    rows: tl.tensor,
    column: tl.tensor,
    SCALING: tl.constexpr,
    COLUMNS: tl.constexpr,
    places: tl.tensor,
) -> tl.tuple:
    """Return the words, and then a factor for each run of columns that lies in one group."""
    WORDS: tl.constexpr = SCALING.words
    SHARED: tl.constexpr = SCALING.shared
    loaded = []
    for word in tl.static_range(WORDS):
        # Half a step has one word, or half of one.
        loaded += [_load_word(packed_ptr, size, rows, column, word if COLUMNS == _STEP else 0, SCALING, COLUMNS)]
    if SCALING.scales == "group":
        for first in tl.static_range(0, COLUMNS, SHARED):
            if SCALING.group is None:
                groups = tl.load(weight[COLUMN_GROUPS] + column + first)
            else:
                groups = (column + first + size[2]) // SCALING.group
            loaded += [_load_rows(groups_ptr + groups * size[0], rows, places, SCALING)]
    return loaded if places is None else [each[:, None] for each in loaded]


@triton.jit
def _load_word(
    ptr: tl.tensor,
    size: tl.tuple,
    rows: tl.tensor,
    column: tl.tensor,
    WORD: tl.constexpr,
    SCALING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`ptr` is to int16."""
    ptr += (column // _TILE * SCALING.words + 2 * WORD) * size[0]
    if SCALING.words * COLUMNS < _STEP:
        words = tl.load(ptr + rows).to(tl.int32)
    elif SCALING.words_are_aligned:
        words = tl.load(ptr.to(tl.pointer_type(tl.int32)) + rows)
    else:
        first, second = tl.load(ptr + 2 * rows), tl.load(ptr + 2 * rows + 1)
        words = (first.to(tl.int32) & 0xFFFF) | (second.to(tl.int32) << 16)
    return words


@triton.jit
def _load_rows(ptr: tl.tensor, rows: tl.tensor, places: tl.tensor, SCALING: tl.constexpr) -> tl.tensor:
    """Triton fetches ahead only what gives each thread four bytes or more, so a row may bring its neighbours'."""
    TYPE: tl.constexpr = ptr.dtype.element_ty
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    if places is not None and SCALING.groups_are_aligned and BITS < 32:
        words = tl.load(ptr.to(tl.pointer_type(tl.int32)) + rows // (32 // BITS))
        own = (words >> (places * BITS & 31)).to(tl.int16 if BITS == 16 else tl.int8).to(TYPE, bitcast=True)
    else:
        own = tl.load(ptr + rows)
    return own
