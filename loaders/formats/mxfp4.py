"""MXFP4 as gpt-oss has it: 4-bit floats with a power of two for every 32 columns. Only the experts are quantized."""

from dataclasses import dataclass
from typing import Self

import torch

from qkernels import Groups, QuantizedWeight, Weight, WeightLayout

from ..checkpoint import Checkpoint
from ..settings import Settings
from ..stored import MISMATCH, StoredTensor
from .format import Format, Module, StoredMatrix

_GROUP = 32
_NAN_EXPONENT = 255


@dataclass(frozen=True)
class Mxfp4Matrix(StoredMatrix):
    codes: StoredTensor
    exponents: StoredTensor

    @classmethod
    def of(cls, module: Module, codes: StoredTensor, exponents: StoredTensor) -> Self:
        if module.columns % _GROUP:
            raise codes.error(f"is MXFP4, which cannot have {module.columns} columns", MISMATCH)
        codes.expect(("U8",), (module.rows, module.columns // 2))
        exponents.expect(("U8", "F8_E8M0"), (module.rows, module.columns // _GROUP))
        return cls(module, mxfp4_layout(module), codes, exponents)

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        codes, exponents = read_codes(self.codes, rows, device), self.exponents.read_rows(rows).view(torch.uint8)
        if (exponents == _NAN_EXPONENT).any():
            raise self.exponents.error("holds NaN")
        return QuantizedWeight("mxfp4", self.layout.columns, Groups(_GROUP), codes, exponents.to(device))


@dataclass(frozen=True)
class Mxfp4(Format):
    @classmethod
    def read(cls, settings: Settings) -> Self:
        return cls()

    @property
    def names(self) -> tuple[str, ...]:
        return "mxfp4", "gpt_oss_mxfp4"

    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        codes = checkpoint.get(f"{module.name}.weight_blocks")
        return Mxfp4Matrix.of(module, codes, checkpoint[f"{module.name}.weight_scales"]) if codes else None

    def usual_layout(self, module: Module, dtype: torch.dtype) -> tuple[WeightLayout, bool]:
        return (mxfp4_layout(module), False) if ".experts." in module.name else super().usual_layout(module, dtype)


def read_codes(codes: StoredTensor, rows: range, device: torch.device) -> torch.Tensor:
    """Read 4-bit floats. On disk, the even column is in the low half of a byte."""
    stored = codes.read_rows(rows).to(device)
    return stored << 4 | stored >> 4


def mxfp4_layout(module: Module) -> WeightLayout:
    return WeightLayout("mxfp4", module.rows, module.columns, torch.uint8, Groups(_GROUP))
