"""NVFP4: 4-bit floats, with an e4m3 scale for every 16 columns and a float factor for the matrix.

ModelOpt:           level of weight        * weight_scale * weight_scale_2
compressed-tensors: level of weight_packed * weight_scale / weight_global_scale

Both tools store MXFP4 under the same names, with no factor.
"""

from dataclasses import dataclass

import torch

from qkernels import Groups, QuantizedWeight, Weight, WeightLayout

from ..checkpoint import Checkpoint
from ..stored import FLOATS, MISMATCH, StoredTensor
from .format import Module, StoredMatrix
from .mxfp4 import Mxfp4Matrix, read_codes

NVFP4_GROUP = 16
# Other tools multiply the input by these, or add these products to the result.
_NOT_IMPLEMENTED = ("pre_quant_scale", "svdquant_lora_a", "weight_zero_point")


@dataclass(frozen=True)
class Nvfp4Matrix(StoredMatrix):
    codes: StoredTensor
    subscales: StoredTensor
    factors: StoredTensor  # one, or one for each fused part
    divides: bool

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        subscales = self.subscales.read_rows(rows).view(torch.uint8)
        if (subscales & 0x7F == 0x7F).any():
            raise self.subscales.error("holds NaN")
        factors = self.factors.read().float().flatten()
        factors = factors.reciprocal() if self.divides else factors
        if not factors.isfinite().all():
            raise self.factors.error("gives a scale of infinity")
        heights = torch.tensor(self.module.heights if len(factors) > 1 else [self.module.rows])
        parts = torch.bucketize(torch.arange(rows.start, rows.stop), heights.cumsum(0), right=True)
        codes, extras = read_codes(self.codes, rows, device), {"subscales": subscales.to(device)}
        own = factors[parts, None].to(device)
        return QuantizedWeight("nvfp4", self.layout.columns, Groups(), codes, own, extras=extras)


def four_bit_floats(
    checkpoint: Checkpoint, module: Module, codes: StoredTensor, factor_suffix: str, divides: bool
) -> StoredMatrix:
    """Open a module as NVFP4 or as MXFP4, which the type of its scales tells apart."""
    for suffix in _NOT_IMPLEMENTED:
        if other := checkpoint.get(f"{module.name}.{suffix}"):
            raise other.error("changes the product in a way that qinfer does not implement", "Use plain NVFP4.")
    scales = checkpoint[f"{module.name}.weight_scale"]
    if scales.type_name != "F8_E4M3":
        return Mxfp4Matrix.of(module, codes, scales)
    if module.columns % NVFP4_GROUP:
        raise codes.error(f"is NVFP4, which cannot have {module.columns} columns", MISMATCH)
    codes.expect(["U8"], (module.rows, module.columns // 2))
    scales.expect(["F8_E4M3"], (module.rows, module.columns // NVFP4_GROUP))
    factors = checkpoint[f"{module.name}.{factor_suffix}"].expect(FLOATS, (), (1,), (len(module.heights),))
    return Nvfp4Matrix(module, nvfp4_layout(module), codes, scales, factors, divides)


def nvfp4_layout(module: Module) -> WeightLayout:
    return WeightLayout("nvfp4", module.rows, module.columns, torch.float32)
