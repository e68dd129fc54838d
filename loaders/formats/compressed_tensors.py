"""compressed-tensors, as llm-compressor writes it: floats of 8 and 4 bits, and integers of 2 to 8 bits.

fp8.py and nvfp4.py describe the floats. Integers have:
weight_packed: [rows, columns * bits / 32] int32, or weight: [rows, columns] int8    weight_scale: [rows, groups]
Codes and zero points are signed. Packed, they have half their range added, which makes them our unsigned ones.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qkernels import WeightLayout

from ..checkpoint import Checkpoint
from ..settings import Settings
from ..stored import FLOATS, StoredTensor
from .format import Format, Module, StoredMatrix
from .fp8 import Fp8, read_block
from .integers import (
    IntegerMatrix,
    find_group_index,
    integer_layout,
    midpoints,
    stored_packing,
    usual_integer_layout,
)
from .mxfp4 import mxfp4_layout
from .nvfp4 import four_bit_floats, nvfp4_layout
from .targets import is_listed, read_patterns
from .words import WIDTHS, Packing

_LAYOUTS = (
    *("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_FOUR_BIT_FLOATS = {16: "nvfp4", 32: "mxfp4"}  # by their group sizes


@dataclass(frozen=True)
class CompressedMatrix(IntegerMatrix):
    codes: StoredTensor
    scales: StoredTensor
    zero_points: StoredTensor | None

    def read_parts(self, rows: range, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        codes = self.codes.read_rows(rows).to(device)
        codes = self.packing.unpack(codes) if codes.dtype == torch.int32 else self._unsigned(codes)
        scales = self._for_rows(self.scales, rows).to(device)
        if self.zero_points is None:
            return codes, scales, midpoints(scales, self.packing.bits)
        if self.zero_points.type_name == "I8":
            return codes, scales, self._unsigned(self._for_rows(self.zero_points, rows).to(device))
        words, own = self.packing.words_around(rows)
        return codes, scales, self.packing.unpack(self.zero_points.read_rows(words).to(device).T)[:, own].T

    def _unsigned(self, signed: Tensor) -> Tensor:
        return signed.view(torch.uint8) + (1 << (self.packing.bits - 1))

    def _for_rows(self, tensor: StoredTensor, rows: range) -> Tensor:
        return tensor.read_rows(rows) if len(tensor.shape) == 2 else tensor.read().expand(len(rows), 1)


@dataclass(frozen=True)
class _Group:
    """One of `config_groups`: how the weights of some modules are quantized."""

    targets: tuple[str, ...]
    bits: int
    is_float: bool
    size: int  # of its groups of columns, or -1
    blocks: tuple[tuple[int, int], ...]  # of FP8
    act_order: bool
    symmetric: bool

    @classmethod
    def read(cls, group: Settings) -> Self:
        weights = Settings(group.path, group.section("weights"))
        is_float = weights.one_of("type", ("int", "float"), "int") == "float"
        bits = int(weights.one_of("num_bits", (4, 8) if is_float else WIDTHS, 8))
        weights.one_of("strategy", ("tensor", "channel", "group", *("block", "tensor_group") * is_float), "group")
        size, blocks = weights.count("group_size", -1, least=-1), read_block(weights, "block_structure")
        if is_float:
            weights.one_of("symmetric", (True,), True)
        if is_float and bits == 4:
            weights.one_of("group_size", _FOUR_BIT_FLOATS)
        act_order, symmetric = weights.get("actorder") in (True, "group", "dynamic"), weights.flag("symmetric", True)
        blocks = (*blocks, (1, size)) if size > 0 else blocks
        return cls(read_patterns(group, "targets"), bits, is_float, size, blocks, act_order, symmetric)

    @property
    def float_kind(self) -> str | None:
        return None if not self.is_float else _FOUR_BIT_FLOATS[self.size] if self.bits == 4 else "fp8"

    def usual_layout(self, module: Module, dtype: torch.dtype) -> tuple[WeightLayout, bool]:
        if self.float_kind == "fp8":
            return Fp8(self.blocks).usual_layout(module, dtype)
        if self.is_float:
            return (nvfp4_layout if self.float_kind == "nvfp4" else mxfp4_layout)(module), False
        return usual_integer_layout(module, self.bits, self.size, dtype), self.act_order


@dataclass(frozen=True)
class CompressedTensors(Format):
    """A model may mix schemes. A module's tensors show which of them it has."""

    groups: tuple[_Group, ...]
    presets: tuple[str, ...]
    skipped: tuple[str, ...]

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.one_of("format", _LAYOUTS, "dense")
        if settings.section("transform_config"):
            settings.refuse("transform_config", "empty: qinfer does not implement rotated weights")
        if settings.section("sparsity_config").get("format", "dense") != "dense":
            settings.refuse("sparsity_config", "dense: qinfer does not read sparse storage")
        # A group may also be a preset's name with a list of modules. Its tensors then determine the format.
        listed = settings.section("config_groups")
        groups = [Settings(settings.path, each) for each in listed.values() if isinstance(each, dict)]
        with_weights = (_Group.read(each) for each in groups if each.section("weights"))
        return cls(tuple(with_weights), tuple(listed), read_patterns(settings, "ignore"))

    @property
    def names(self) -> tuple[str, ...]:
        kinds = {each.float_kind for each in self.groups}
        has = (kind for kind in ("nvfp4", "mxfp4", "fp8") if kind in kinds or self._has_preset(kind))
        return *has, "compressed-tensors"

    def usual_layout(self, module: Module, dtype: torch.dtype) -> tuple[WeightLayout, bool]:
        if is_listed(module.name, self.skipped):
            return super().usual_layout(module, dtype)
        if not self.groups:
            kind = self.names[0]
            size = next((size for size, each in _FOUR_BIT_FLOATS.items() if each == kind), -1)
            preset = _Group((), 4 if size > 0 else 8, self._has_preset(kind), size, (), False, True)
            return preset.usual_layout(module, dtype)
        # A group that names the module wins over one for every linear module.
        named = (each for each in self.groups if is_listed(module.name, each.targets))
        general = (each for each in self.groups if "Linear" in each.targets or not each.targets)
        group = next(named, None) or next(general, None)
        return group.usual_layout(module, dtype) if group else super().usual_layout(module, dtype)

    def lists_head(self, head: str) -> bool:
        return any(is_listed(head, each.targets) for each in self.groups)

    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        codes = checkpoint.get(f"{module.name}.weight_packed")
        if codes and codes.type_name == "U8":
            return four_bit_floats(checkpoint, module, codes, "weight_global_scale", divides=True)
        integers = [each for each in self.groups if not each.is_float]
        widths, sizes = [each.bits for each in integers], [each.size for each in integers]
        if codes:
            # Older releases pad each word. A preset names no width, and has 4 or 8 bits.
            packings = [each for bits in (*widths, 4, 8) for each in (Packing(bits), Packing(bits, "padded"))]
            # 7 padded bits take as many words as 8 bits, so only the settings can tell them apart.
            if {7, 8}.issubset(widths) and codes.shape[1:] == (Packing(8).words_for(module.columns),):
                raise codes.error("may hold 7 or 8 bits", "Use a checkpoint that does not mix those two widths.")
            packing = stored_packing(codes, 1, module.columns, packings)
            codes.expect(["I32"], (module.rows, packing.words_for(module.columns)))
        elif (codes := checkpoint.get(f"{module.name}.weight")) and codes.type_name == "I8":
            packing = Packing(8)
            codes.expect(["I8"], (module.rows, module.columns))
        else:
            return Fp8(tuple(block for each in self.groups for block in each.blocks)).matrix(checkpoint, module)

        scales = checkpoint[f"{module.name}.weight_scale"]
        groups = scales.shape[1] if len(scales.shape) == 2 else 1
        scales.expect(FLOATS, (module.rows, groups), (1,), ())
        layout = integer_layout(module, packing.bits, scales, groups, sizes)
        zeros_name = f"{module.name}.weight_zero_point"
        symmetric = not integers or any(each.symmetric for each in integers)
        if zeros := checkpoint.get(zeros_name) if symmetric else checkpoint[zeros_name]:
            packed_shape = (packing.words_for(module.rows), groups)
            zeros.expect(["I32", "I8"], packed_shape if zeros.type_name == "I32" else scales.shape)
        group_index = find_group_index(checkpoint, module, "weight_g_idx")
        return CompressedMatrix(module, layout, packing, group_index, True, codes, scales, zeros)

    def _has_preset(self, kind: str) -> bool:
        return any(name.startswith(kind.upper()) for name in self.presets)
