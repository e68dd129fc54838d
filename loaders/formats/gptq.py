"""GPTQ, as auto-gptq and GPTQModel write it.

qweight: [words for the columns, rows]   scales: [groups, rows]
qzeros:  [groups, words for the rows]    g_idx:  [columns], the group of each

Words are int32, unless GPTQModel's `pack_dtype` says otherwise.
"""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from qkernels import WeightLayout

from ..checkpoint import Checkpoint
from ..settings import Settings
from ..stored import StoredTensor
from .format import Format, Module, StoredMatrix
from .gptqmodel import module_settings
from .integers import (
    IntegerMatrix,
    find_group_index,
    integer_layout,
    midpoints,
    stored_packing,
    transposed_scales,
    usual_integer_layout,
)
from .targets import is_listed
from .words import WIDTHS, Packing

_log = logging.getLogger("qinfer")

# The version of the zero points, by the checkpoint's format. Version 1 stores each of them less 1.
_VERSIONS = {"gptq": 1, "gptq_v2": 2, "gptq_p": 2}
_WORDS = ("I32", "I16", "I8", "I64")
# Before 6.1, GPTQModel made version 1 at 3 bits by taking these off each three words. They are not all fields of 1.
_OLD_3_BIT_OFFSETS = (0x24924924, 0x92492492, 0x49249249)
_SAMPLED_ROWS = 1024
# In steps of the grid. Trained weights were seen to average within a quarter of one, at 8 bits too.
_NEAR = 0.35


def gptq_packing(bits: int, planar: bool, word_bits: int = 32) -> Packing:
    """Return GPTQ's packing. 5, 6 and 7 bits are always planar, and 3 bits only in the format gptq_p."""
    return Packing(bits, "planar" if bits in (5, 6, 7) or (planar and bits == 3) else "continuous", word_bits)


@dataclass(frozen=True)
class GptqMatrix(IntegerMatrix):
    qweight: StoredTensor
    scales: StoredTensor
    qzeros: StoredTensor | None
    version: int
    old_3_bit_offsets: bool

    def read_parts(self, rows: range, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        codes = self.packing.unpack(self.qweight.read_columns(rows).to(device).T)
        scales = self.scales.read_columns(rows).to(device).T
        zeros = self.read_zeros(rows).to(device) if self.qzeros else midpoints(scales, self.packing.bits)
        return codes, scales, zeros

    def read_zeros(self, rows: range) -> Tensor:
        assert self.qzeros is not None
        bits, (words, own) = self.packing.bits, self.packing.words_around(rows)
        packed, added = self.qzeros.read_columns(words), 0
        if self.version == 1 and not 8 % bits:
            # A zero point of 0 borrows from the next field, so add whole words of ones.
            packed += ((1 << self.packing.word_bits) - 1) // ((1 << bits) - 1)
        elif self.version == 1 and bits == 3 and self.old_3_bit_offsets:
            packed += torch.tensor(_OLD_3_BIT_OFFSETS)[torch.arange(len(words)) % 3].to(packed.dtype)
        elif self.version == 1:
            added = 1
        return (self.packing.unpack(packed)[:, own].T + added) & ((1 << bits) - 1)


@dataclass(frozen=True)
class Gptq(Format):
    bits: int
    group_size: int
    other_group_sizes: tuple[int, ...]  # of single modules
    symmetric: bool
    act_order: bool  # in any module. Sorting the columns of the others changes nothing.
    version: int
    planar: bool
    old_3_bit_offsets: bool
    always_continuous: bool  # as in auto-round, which packs 5, 6 and 7 bits like the other widths
    skipped: tuple[str, ...] = ()

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.one_of("is_marlin_format", (False,), False)
        settings.one_of("pack_dtype", ("int32", "int16", "int8", "int64"), "int32")
        labels = [settings.one_of(key, _VERSIONS) for key in ("checkpoint_format", "format") if key in settings]
        label, modules = next(iter(labels), "gptq"), module_settings(settings)
        bits, *_ = [each.one_of(each.first_of("bits", "w_bit", "wbits"), WIDTHS) for each in modules]
        size, *sizes = [each.count(each.first_of("group_size", "q_group_size"), -1, least=-1) for each in modules]
        release = re.search(r"gptqmodel:(\d{1,4})\.(\d{1,4})", str(settings.section("meta").get("quantizer")))
        return cls(
            bits=int(bits),
            group_size=size,
            other_group_sizes=tuple(dict.fromkeys(sizes)),
            symmetric=settings.flag("sym", default=not settings.flag("zero_point")),
            act_order=any(each.flag("desc_act") and not each.flag("static_groups") for each in modules),
            version=_VERSIONS[label],
            planar=label == "gptq_p",
            old_3_bit_offsets=release is not None and tuple(map(int, release.groups())) < (6, 1),
            always_continuous=settings.get("provider") == "auto-round" or "autoround_version" in settings,
            skipped=tuple(f"re:{rule[2:]}" for rule in settings.section("dynamic") if rule.startswith("-:")),
        )

    @property
    def names(self) -> tuple[str, ...]:
        return ("gptq",)

    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        if not (qweight := checkpoint.get(f"{module.name}.qweight")):
            return None
        # GPTQModel packs an embedding along its rows.
        if module.name.endswith("embed_tokens") and qweight.shape[1:] == (module.columns,) != (module.rows,):
            raise qweight.error(
                "is an embedding in GPTQModel's layout, which qinfer does not read", "Use one with a 16-bit embedding."
            )
        word_bits = 8 * qweight.expect(_WORDS).dtype.itemsize
        packings = [
            Packing(bits) if self.always_continuous else gptq_packing(bits, self.planar, word_bits)
            for bits in (self.bits, *WIDTHS)
        ]
        packing = stored_packing(qweight, 0, module.columns, packings)
        qweight.expect(_WORDS, (packing.words_for(module.columns), module.rows))
        scales, groups = transposed_scales(checkpoint, module)
        layout = integer_layout(module, packing.bits, scales, groups, [self.group_size, *self.other_group_sizes])

        qzeros = checkpoint.get(f"{module.name}.qzeros")
        shape = (groups, packing.words_for(module.rows))
        # auto-gptq drops the zero points of rows past a multiple of 32, and so all of a router's.
        if self.symmetric and (qzeros is None or (module.rows % 32 and qzeros.shape != shape)):
            qzeros = None
        else:
            qzeros = checkpoint[f"{module.name}.qzeros"].expect([qweight.type_name], shape)
        group_index = find_group_index(checkpoint, module, "g_idx")
        tensors = qweight, scales, qzeros
        return GptqMatrix(
            module, layout, packing, group_index, self.act_order, *tensors, self.version, self.old_3_bit_offsets
        )

    def usual_layout(self, module: Module, dtype: torch.dtype) -> tuple[WeightLayout, bool]:
        if is_listed(module.name, self.skipped):
            return super().usual_layout(module, dtype)
        return usual_integer_layout(module, self.bits, self.group_size, torch.float16), self.act_order

    def corrected(self, samples: Iterable[StoredMatrix]) -> Self:
        matrices = [each for each in samples if isinstance(each, GptqMatrix)]
        right = self
        if not self.act_order and any(m.group_index and (m.group_index.read().diff() < 0).any() for m in matrices):
            right = replace(right, act_order=True)
        if any(map(_needs_the_other_3_bit_offsets, matrices)):
            return replace(right, old_3_bit_offsets=not self.old_3_bit_offsets)
        # Read as the wrong version, every weight is off by one step.
        offsets = [offset for each in matrices if (offset := _mean_weight(each)) is not None]
        other, shift = (2, -1) if self.version == 1 else (1, 1)
        if sum(abs(offset - shift) < _NEAR for offset in offsets) > len(offsets) * 2 / 3:
            _log.warning(f"The checkpoint is labelled GPTQ v{self.version}, but its zero points are v{other}'s.")
            right = replace(right, version=other)
        if right.version == 1 and any(map(_has_lost_zero_points, matrices)):
            _log.warning(
                "Some of the checkpoint's zero points look destroyed, as auto-gptq does beside a zero point of 0. "
                "If the answers are poor, use a symmetric or a v2 checkpoint."
            )
        return right


def _needs_the_other_3_bit_offsets(matrix: GptqMatrix) -> bool:
    """True if the settings name the wrong writer. Read rightly, zero points lie nearer to the middle of the grid."""
    if matrix.qzeros is None or matrix.packing.bits != 3 or matrix.version != 1:
        return False
    own, other = (
        (each.read_zeros(range(min(matrix.layout.rows, _SAMPLED_ROWS))).float() - 3.5).abs().mean()
        for each in (matrix, replace(matrix, old_3_bit_offsets=not matrix.old_3_bit_offsets))
    )
    return bool(own > 1 and other < 0.75)


def _mean_weight(matrix: GptqMatrix) -> float | None:
    """Return the weights' offset in grid steps, or None if too few to tell. It is exact for a symmetric grid."""
    if matrix.qzeros is None:
        return None
    codes, _, zeros = matrix.read_parts(range(min(matrix.layout.rows, _SAMPLED_ROWS)), torch.device("cpu"))
    if zeros.min() == zeros.max():
        return (1 << (matrix.packing.bits - 1)) - int(zeros.min())
    rows = codes[:, : matrix.layout.columns].mean(dim=1, dtype=torch.float32) - zeros.mean(dim=1, dtype=torch.float32)
    # The median's standard error, from a spread that a few odd rows do not widen.
    error = 2 * (rows - rows.median()).abs().median() / len(rows) ** 0.5
    return float(rows.median()) if error < _NEAR / 2 else None


def _has_lost_zero_points(matrix: GptqMatrix) -> bool:
    """auto-gptq ORs in a 32-bit -1, which sets every later field of the word."""
    bits = matrix.packing.bits
    if matrix.qzeros is None or matrix.packing != Packing(bits) or (bits == 3 and matrix.old_3_bit_offsets):
        return False
    return bool((matrix.qzeros.read() >> (32 - 2 * bits) == -1).any())
