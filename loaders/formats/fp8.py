"""FP8: e4m3 weights, times a scale for the tensor, for each fused part, for each row or for each block.

A scale is a float, or one byte that holds a power of two. GPTQModel stores its reciprocal.

Scales for activations and for the cache are not used: activations stay in the compute type.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qkernels import WHOLE_ROW, Groups, QuantizedWeight, Weight, WeightLayout

from ..checkpoint import Checkpoint
from ..settings import Settings
from ..stored import FLOATS, MISMATCH, StoredTensor
from .format import Format, Module, StoredMatrix
from .gptqmodel import module_settings
from .targets import SKIPPED_KEYS, is_listed, read_patterns

# What transformers assumes if the settings have no "weight_block_size".
USUAL_BLOCK = (128, 128)
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_EXPONENTS = ("F8_E8M0", "U8")
_E4M3 = ("float8_e4m3fn", "float8_e4m3", "e4m3", "fp8")


@dataclass(frozen=True)
class Fp8Matrix(StoredMatrix):
    codes: StoredTensor
    scales: StoredTensor  # [runs of rows, groups]
    run_rows: int | None  # None if each fused part is a run
    divides: bool

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        codes = self.codes.read_rows(rows).view(torch.uint8).to(device)
        if (codes & 0x7F).max() == 0x7F:
            raise self.codes.error("holds NaN")
        runs = torch.arange(rows.start, rows.stop)
        if self.run_rows is None:
            runs = torch.bucketize(runs, torch.tensor(self.module.heights).cumsum(0), right=True)
        else:
            runs //= self.run_rows
        scales = self._read_scales(range(int(runs[0]), int(runs[-1]) + 1))[runs - runs[0]]
        return QuantizedWeight("fp8", self.layout.columns, self.layout.groups, codes, scales.to(device))

    def _read_scales(self, runs: range) -> Tensor:
        stored = self.scales.read_rows(runs)
        scales = (stored.view(torch.float8_e8m0fnu) if self.scales.type_name in _EXPONENTS else stored).float()
        scales = scales.reciprocal() if self.divides else scales
        if not scales.isfinite().all():
            raise self.scales.error("gives a scale of NaN or infinity")
        return scales


@dataclass(frozen=True)
class Fp8(Format):
    # Rows by columns. Edge blocks may be partial, so shapes do not tell a block's size.
    blocks: tuple[tuple[int, int], ...]
    # As in GPTQModel, where scales divide the codes, and blocks are always whole.
    divides: bool = False
    skipped: tuple[str, ...] = ()

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.one_of("scale_fmt", ("float", "ue8m0"), "float")
        settings.one_of("expert_dtype", ("fp8",), "fp8")
        for each in module_settings(settings):
            each.one_of("weight_scale_semantics", ("inverse",), "inverse")
            each.one_of("weight_scale_method", ("tensor", "row", "block"), "row")
            for key in ("format", "checkpoint_format", "fmt"):
                each.one_of(key, _E4M3, "e4m3")
        divides = "weight_scale_semantics" in settings or "weight_scale_method" in settings
        return cls(read_block(settings, "weight_block_size"), divides, read_patterns(settings, *SKIPPED_KEYS))

    @property
    def names(self) -> tuple[str, ...]:
        return ("fp8",)

    def usual_layout(self, module: Module, dtype: torch.dtype) -> tuple[WeightLayout, bool]:
        if is_listed(module.name, self.skipped):
            return super().usual_layout(module, dtype)
        return _layout(module, self.blocks[0][1] if self.blocks else module.columns), False

    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        codes = checkpoint.get(f"{module.name}.weight")
        if codes is None or not codes.type_name.startswith("F8"):
            return None
        codes.expect(["F8_E4M3"], (module.rows, module.columns))
        if smoothing := checkpoint.get(f"{module.name}.pre_quant_scale"):
            raise smoothing.error("scales the input, which qinfer does not implement", "Use a plain FP8 checkpoint.")
        names = [f"{module.name}.{suffix}" for suffix in _SCALE_NAMES]
        scales = checkpoint[next(filter(checkpoint.__contains__, names), f"{module.name}.weight_scale")]
        shape = (*scales.expect([*FLOATS, *_EXPONENTS]).shape, 1, 1)[: max(len(scales.shape), 2)]
        if len(shape) == 4 and shape[1::2] == (1, 1):  # ModelOpt keeps an axis for each side of a block
            shape = shape[::2]
        run_rows, width = self._block_of(shape, module, scales)
        # Despite its name, weight_scale_inv multiplies everywhere but in GPTQModel.
        divides = self.divides and scales.name.endswith("_inv")
        return Fp8Matrix(module, _layout(module, width), codes, scales.reshaped(*shape), run_rows, divides)

    def _block_of(self, shape: tuple[int, ...], module: Module, scales: StoredTensor) -> tuple[int | None, int]:
        """Return the height and width that share a scale. The height is None for a fused part."""

        def fits(height: int, width: int) -> bool:
            return shape == (math.ceil(module.rows / height), math.ceil(module.columns / width))

        if not self.divides:
            for block in (*self.blocks, (module.rows, module.columns), (1, module.columns)):
                if fits(*block):
                    return block
            if shape == (len(module.heights), 1):
                return None, module.columns
            if not self.blocks and fits(*USUAL_BLOCK):
                return USUAL_BLOCK
        if len(shape) == 2 and all(shape) and not (module.rows % shape[0] or module.columns % shape[1]):
            return module.rows // shape[0], module.columns // shape[1]
        matrix = f"a matrix of {module.rows} by {module.columns}"
        raise scales.error(f"has shape {list(scales.shape)}, which fits no rows, parts or blocks of {matrix}", MISMATCH)


def _layout(module: Module, block_width: int) -> WeightLayout:
    groups = Groups(block_width if block_width < module.columns else WHOLE_ROW)
    return WeightLayout("fp8", module.rows, module.columns, torch.float32, groups)


def read_block(settings: Settings, key: str) -> tuple[tuple[int, int], ...]:
    if not (sides := settings.integers(key)):
        return ()
    if len(sides) != 2 or min(sides) < 1:
        settings.refuse(key, "two positive numbers")
    return ((sides[0], sides[1]),)
