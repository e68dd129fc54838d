"""FP8: e4m3 weights, times a scale for the tensor, for each fused part, for each row or for each block.

Scales for activations and for the cache are not used: activations stay in the compute type.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from qkernels import WHOLE_ROW, Groups, QuantizedWeight, Weight, WeightLayout

from ..checkpoint import Checkpoint
from ..settings import Settings
from ..stored import FLOATS, MISMATCH, StoredTensor
from .format import Format, Module, StoredMatrix


@dataclass(frozen=True)
class Fp8Matrix(StoredMatrix):
    codes: StoredTensor
    scales: StoredTensor  # [runs of rows, groups]
    run_rows: int | None  # None if each fused part is a run

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        codes = self.codes.read_rows(rows).view(torch.uint8).to(device)
        if (codes & 0x7F).max() == 0x7F:
            raise self.codes.error("holds NaN")
        runs = torch.arange(rows.start, rows.stop)
        if self.run_rows is None:
            runs = torch.bucketize(runs, torch.tensor(self.module.heights).cumsum(0), right=True)
        else:
            runs //= self.run_rows
        scales = self.scales.read_rows(range(int(runs[0]), int(runs[-1]) + 1))[runs - runs[0]]
        return QuantizedWeight("fp8", self.layout.columns, self.layout.groups, codes, scales.to(device, torch.float32))


@dataclass(frozen=True)
class Fp8(Format):
    # Rows by columns. Edge blocks may be partial, so shapes do not tell a block's size.
    blocks: tuple[tuple[int, int], ...]

    @classmethod
    def read(cls, settings: Settings) -> Self:
        return cls(read_block(settings, "weight_block_size"))

    @property
    def names(self) -> tuple[str, ...]:
        return ("fp8",)

    def usual_layout(self, module: Module, dtype: torch.dtype) -> tuple[WeightLayout, bool]:
        return _layout(module, self.blocks[0][1] if self.blocks else module.columns), False

    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        codes = checkpoint.get(f"{module.name}.weight")
        if codes is None or not codes.type_name.startswith("F8"):
            return None
        codes.expect(["F8_E4M3"], (module.rows, module.columns))
        # Despite its name, weight_scale_inv is multiplied too.
        scales = checkpoint.get(f"{module.name}.weight_scale_inv") or checkpoint[f"{module.name}.weight_scale"]
        shape = (*scales.expect(FLOATS).shape, 1, 1)[: max(len(scales.shape), 2)]
        run_rows, width = _block_of(shape, module, self.blocks, scales)
        return Fp8Matrix(module, _layout(module, width), codes, scales.reshaped(*shape), run_rows)


def _layout(module: Module, block_width: int) -> WeightLayout:
    groups = Groups(block_width if block_width < module.columns else WHOLE_ROW)
    return WeightLayout("fp8", module.rows, module.columns, torch.float32, groups)


def read_block(settings: Settings, key: str) -> tuple[tuple[int, int], ...]:
    if not (sides := settings.integers(key)):
        return ()
    if len(sides) != 2 or min(sides) < 1:
        settings.refuse(key, "two positive numbers")
    return ((sides[0], sides[1]),)


def _block_of(
    shape: tuple[int, ...], module: Module, blocks: Sequence[tuple[int, int]], scales: StoredTensor
) -> tuple[int | None, int]:
    for height, width in (*blocks, (module.rows, module.columns), (1, module.columns)):
        if shape == (math.ceil(module.rows / height), math.ceil(module.columns / width)):
            return height, width
    if shape == (len(module.heights), 1):
        return None, module.columns
    matrix = f"a matrix of {module.rows} by {module.columns}"
    raise scales.error(f"has shape {list(scales.shape)}, which fits no rows, parts or blocks of {matrix}", MISMATCH)
