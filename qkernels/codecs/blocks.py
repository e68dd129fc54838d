"""Weights in small blocks, with no zero points: the kinds that GGUF files and the 4-bit float formats become.

A weight is (the level of its code) * step + offset. In a plain kind, the step and the offset are its group's scale and
offset. A *nested* kind divides each group into subgroups, whose small subscales and suboffsets multiply those.
"""

import torch
from torch import Tensor

from ..groups import ColumnGroups, Groups
from ..packing import look_up_nibbles, unpack_bits
from .codec import Codec, Tensors
from .fp8 import E4M3_FACTOR, e4m3_fractions
from .tensor_specs import PackedBits, PerGroup, PerSubgroup, TensorSpec

# The 4-bit float of the OCP microscaling formats: a sign, two bits of exponent and one of mantissa.
E2M1_LEVELS = tuple(sign * level for sign in (1, -1) for level in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
# The 4-bit float of bitsandbytes, in the order of its codes.
FP4_LEVELS = tuple(sign * level / 12 for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3))
# Integers that lie closer together near zero, as weights do.
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockCodec(Codec):
    """A code stands for its entry in `levels`, or without them for itself less `zero`."""

    scale_dtype: torch.dtype | None = torch.float16
    usual_groups = Groups(32)
    # The columns that share a subscale, in a nested kind.
    subgroup: int | None = None

    def __init__(self, bits: int, levels: tuple[float, ...] | None = None, has_offsets: bool = False) -> None:
        self.bits, self.levels, self.has_offsets = bits, levels, has_offsets
        self.zero = 0 if levels or has_offsets else 2 ** (bits - 1)
        self.largest_value = max(map(abs, levels)) if levels else 2.0 ** (bits - 1)
        self.tensors: dict[str, TensorSpec] = {"codes": PackedBits(bits), "scales": PerGroup()}
        if has_offsets:
            self.tensors["offsets"] = PerGroup()

    def decode(self, tensors: Tensors, columns: ColumnGroups) -> Tensor:
        codes = tensors["codes"]
        values = look_up_nibbles(codes, self.levels) if self.levels else unpack_bits(codes, self.bits).float()
        runs = ColumnGroups(columns.columns, Groups(self.subgroup)) if self.subgroup else columns
        values, steps, *offsets = runs.align(values, *self.steps_and_offsets(tensors, columns))
        values = (values.sub_(self.zero) if self.zero else values).mul_(steps)
        return values.add_(offsets[0]) if offsets else values

    def steps_and_offsets(self, tensors: Tensors, columns: ColumnGroups) -> list[Tensor]:
        """Return the float32 step of each subgroup, or of each group if there are none, and likewise any offsets."""
        return [tensors[name].float() for name in ("scales", "offsets") if name in tensors]

    def randomize(self, tensors: Tensors, magnitude: float) -> None:
        tensors["codes"].random_(256)
        scales = tensors["scales"].uniform_(1, 2).mul_(magnitude / self.largest_value)
        if self.has_offsets:
            tensors["offsets"].uniform_(-2, -1).mul_(magnitude)
        else:
            scales.mul_(torch.empty_like(scales).random_(2).mul_(2).sub_(1))


class NestedCodec(BlockCodec):
    """Subscales are integers of `subscale_bits`, signed unless there are offsets. So are the suboffsets.

    Those of 4 bits are packed like codes, and wider ones take an int8. A group is a whole number of subgroups.
    """

    usual_groups = Groups(256)
    subgroup: int

    def __init__(
        self,
        bits: int,
        subgroup: int,
        subscale_bits: int,
        levels: tuple[float, ...] | None = None,
        has_offsets: bool = False,
    ) -> None:
        super().__init__(bits, levels, has_offsets)
        self.subgroup, self.subscale_bits = subgroup, subscale_bits
        spec = PerSubgroup(subgroup, torch.uint8, 4) if subscale_bits == 4 else PerSubgroup(subgroup, torch.int8)
        self.tensors |= dict.fromkeys(("subscales", "suboffsets")[: 1 + has_offsets], spec)

    def steps_and_offsets(self, tensors: Tensors, columns: ColumnGroups) -> list[Tensor]:
        groups, count = columns.groups, Groups(self.subgroup).count(columns.columns)
        assert isinstance(groups, Groups)
        assert groups.size % self.subgroup == groups.offset % self.subgroup == 0
        subgroups = ColumnGroups(count, Groups(groups.size // self.subgroup, groups.offset // self.subgroup))
        return [
            torch.mul(*subgroups.align(self.subscales(tensors[f"sub{name}"]), each)).reshape(len(each), count)
            for name, each in zip(("scales", "offsets"), super().steps_and_offsets(tensors, columns), strict=False)
        ]

    def subscales(self, stored: Tensor) -> Tensor:
        """Return subscales or suboffsets as float32."""
        return unpack_bits(stored, 4 if self.subscale_bits == 4 else 8).float()

    def randomize(self, tensors: Tensors, magnitude: float) -> None:
        limit = 2 ** (self.subscale_bits - (not self.has_offsets))
        super().randomize(tensors, magnitude / limit)
        for name in ("subscales", "suboffsets")[: 1 + self.has_offsets]:
            tensors[name].random_(0 if self.has_offsets else -limit, 256 if self.subscale_bits == 4 else limit)


class Mxfp4Codec(BlockCodec):
    """E2M1 levels. A scale is a byte, and stands for 2 ** (byte - 127). No loaded weight has 255, which is NaN."""

    scale_dtype = torch.uint8

    def __init__(self) -> None:
        super().__init__(4, E2M1_LEVELS)
        self.tensors["scales"] = PerGroup(torch.uint8)

    def steps_and_offsets(self, tensors: Tensors, columns: ColumnGroups) -> list[Tensor]:
        # The byte is a float32's exponent, except that the least scale is subnormal.
        return [(tensors["scales"].int() << 23).clamp_(min=1 << 22).view(torch.float32)]

    def randomize(self, tensors: Tensors, magnitude: float) -> None:
        tensors["codes"].random_(256)
        scales = torch.empty_like(tensors["scales"], dtype=torch.float32).uniform_(1, 4)
        tensors["scales"].copy_(scales.mul_(magnitude / self.largest_value).view(torch.int32) >> 23)


class Nvfp4Codec(NestedCodec):
    """E2M1 levels, with an e4m3 subscale for every 16. A row is one group, so each part or expert keeps its factor."""

    scale_dtype = torch.float32
    usual_groups = Groups()

    def __init__(self) -> None:
        super().__init__(4, 16, 8, E2M1_LEVELS)
        self.tensors["subscales"] = PerSubgroup(16, torch.uint8)

    def subscales(self, stored: Tensor) -> Tensor:
        return e4m3_fractions(stored).mul_(E4M3_FACTOR)

    def randomize(self, tensors: Tensors, magnitude: float) -> None:
        BlockCodec.randomize(self, tensors, magnitude / E4M3_FACTOR)
        tensors["subscales"].random_(0x60, 0x7F)  # from 32 to 448


class Fp4Codec(BlockCodec):
    """NF4's scheme with other levels. Its groups are those of `nf4_groups`, and its scales of any float type."""

    scale_dtype = None
    usual_groups = Groups(64)

    def __init__(self) -> None:
        super().__init__(4, FP4_LEVELS)
