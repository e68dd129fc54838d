"""AWQ, in AutoAWQ's GEMM layout. Its activation scaling is already folded into the tensors around.

qweight: [columns, rows / 8] int32   qzeros: [groups, rows / 8] int32   scales: [groups, rows]
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qkernels import WeightLayout

from ..checkpoint import Checkpoint
from ..settings import Settings
from ..stored import StoredTensor
from .format import Format, Module, StoredMatrix
from .gptqmodel import module_settings
from .integers import IntegerMatrix, integer_layout, transposed_scales, usual_integer_layout
from .targets import SKIPPED_KEYS, is_listed, read_patterns
from .words import Packing

_PACKING = Packing(4)


@dataclass(frozen=True)
class AwqMatrix(IntegerMatrix):
    qweight: StoredTensor
    scales: StoredTensor
    qzeros: StoredTensor

    def read_parts(self, rows: range, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        words, own = self.packing.words_around(rows)

        def unpacked(tensor: StoredTensor) -> Tensor:
            fields = self.packing.unpack(tensor.read_columns(words).to(device))
            # A word holds its even rows first, and then its odd ones.
            return fields.view(len(fields), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)[own]

        return unpacked(self.qweight), self.scales.read_columns(rows).to(device).T, unpacked(self.qzeros)


@dataclass(frozen=True)
class Awq(Format):
    group_size: int
    skipped: tuple[str, ...] = ()

    @classmethod
    def read(cls, settings: Settings) -> Self:
        for each in module_settings(settings):
            # AutoAWQ's quant_config.json has other names for two of the keys.
            each.one_of(each.first_of("bits", "w_bit"), (4,), 4)
            each.one_of("pack_dtype", ("int32",), "int32")
            for key in ("version", "format", "checkpoint_format"):
                each.one_of(key, ("gemm", "GEMM"), "gemm")
        if settings.get("backend") == "llm-awq":
            settings.refuse("backend", "any but llm-awq, whose layout qinfer does not read")
        size = settings.count(settings.first_of("group_size", "q_group_size"), 128, least=-1)
        return cls(size, read_patterns(settings, *SKIPPED_KEYS))

    @property
    def names(self) -> tuple[str, ...]:
        return ("awq",)

    def usual_layout(self, module: Module, dtype: torch.dtype) -> tuple[WeightLayout, bool]:
        if is_listed(module.name, self.skipped):
            return super().usual_layout(module, dtype)
        return usual_integer_layout(module, 4, self.group_size, torch.float16), False

    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        if not (qweight := checkpoint.get(f"{module.name}.qweight")):
            return None
        words = _PACKING.words_for(module.rows)
        qweight.expect(["I32"], (module.columns, words))
        scales, groups = transposed_scales(checkpoint, module)
        qzeros = checkpoint[f"{module.name}.qzeros"].expect(["I32"], (groups, words))
        layout = integer_layout(module, 4, scales, groups, [self.group_size])
        return AwqMatrix(module, layout, _PACKING, None, False, qweight, scales, qzeros)
