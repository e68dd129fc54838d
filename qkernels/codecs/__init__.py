"""The kinds of weight, one file for each family. To add one, write its `Codec` and list it here."""

from typing import Literal, get_args

from .blocks import NONLINEAR_LEVELS, BlockCodec, Fp4Codec, Mxfp4Codec, NestedCodec, Nvfp4Codec
from .codec import Codec
from .dense import DenseCodec
from .fp8 import Fp8Codec
from .grid import GRID_WIDTHS, GridCodec
from .integers import IntegerCodec
from .nf4 import Nf4Codec

GridKind = Literal["grid2", "grid3", "grid4", "grid5", "grid6", "grid7", "grid8"]
BlockKind = Literal[
    "sym4",
    "sym5",
    "sym8",
    "affine4",
    "affine5",
    "nonlinear4",
    "sym3_nested",
    "sym6_nested",
    "affine2_nested",
    "affine4_nested",
    "affine5_nested",
    "nonlinear4_nested",
    "mxfp4",
    "nvfp4",
    "fp4",
]
QuantizedKind = Literal["fp8", "nf4", "int2", "int3", "int4", "int5", "int6", "int7", "int8", GridKind, BlockKind]
WeightKind = Literal["dense"] | QuantizedKind

GRID_KINDS: dict[int, GridKind] = dict(zip(GRID_WIDTHS, get_args(GridKind), strict=True))
CODECS: dict[WeightKind, Codec] = {
    "dense": DenseCodec(),
    "fp8": Fp8Codec(),
    "nf4": Nf4Codec(),
    "int2": IntegerCodec(2),
    "int3": IntegerCodec(3),
    "int4": IntegerCodec(4),
    "int5": IntegerCodec(5),
    "int6": IntegerCodec(6),
    "int7": IntegerCodec(7),
    "int8": IntegerCodec(8),
    **{kind: GridCodec(bits) for bits, kind in GRID_KINDS.items()},
    "sym4": BlockCodec(4),
    "sym5": BlockCodec(5),
    "sym8": BlockCodec(8),
    "affine4": BlockCodec(4, has_offsets=True),
    "affine5": BlockCodec(5, has_offsets=True),
    "nonlinear4": BlockCodec(4, NONLINEAR_LEVELS),
    "sym3_nested": NestedCodec(3, subgroup=16, subscale_bits=6),
    "sym6_nested": NestedCodec(6, subgroup=16, subscale_bits=8),
    "affine2_nested": NestedCodec(2, subgroup=16, subscale_bits=4, has_offsets=True),
    "affine4_nested": NestedCodec(4, subgroup=32, subscale_bits=6, has_offsets=True),
    "affine5_nested": NestedCodec(5, subgroup=32, subscale_bits=6, has_offsets=True),
    "nonlinear4_nested": NestedCodec(4, subgroup=32, subscale_bits=6, levels=NONLINEAR_LEVELS),
    "mxfp4": Mxfp4Codec(),
    "nvfp4": Nvfp4Codec(),
    "fp4": Fp4Codec(),
}
CODE_BITS: dict[WeightKind, int] = {kind: codec.bits for kind, codec in CODECS.items() if codec.is_quantized}
