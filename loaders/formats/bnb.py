"""The formats of bitsandbytes.

NF4 and FP4: the matrix flattened, two codes to a byte, and a scale for each block of codes. With double quantization
the scales are themselves 8-bit codes. They are expanded to float32, which is exact.

LLM.int8: signed bytes, and each row's largest magnitude in `SCB`.
"""

import json
import math
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from qkernels import NF4_LEVELS, Groups, QuantizedWeight, Weight, WeightLayout, nf4_groups, pack_nibbles, unpack_nibbles
from qkernels.codecs.blocks import FP4_LEVELS

from ..checkpoint import Checkpoint
from ..settings import Settings
from ..stored import FLOATS, MISMATCH, StoredTensor
from .format import Format, Module, StoredMatrix
from .integers import midpoints
from .targets import is_listed, read_patterns

LEVELS = {"nf4": NF4_LEVELS, "fp4": FP4_LEVELS}
_BLOCK_SIZES = (64, 128, 256, 512, 1024, 2048, 4096, 32)
_NESTED_BLOCK = 256


@dataclass(frozen=True)
class BnbMatrix(StoredMatrix):
    kind: Literal["nf4", "fp4"]
    block: int
    codes: StoredTensor
    scales: StoredTensor
    levels: StoredTensor
    state: StoredTensor
    nested: tuple[StoredTensor, StoredTensor] | None  # the levels and the scales of the scales

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        columns, groups = self.layout.columns, nf4_groups(self.layout.columns, self.block)
        start, stop = rows.start * columns, rows.stop * columns
        codes = self.codes.read_rows(range(start // 2, math.ceil(stop / 2))).to(device)
        if columns % 2:
            codes = pack_nibbles(unpack_nibbles(codes)[start % 2 :][: stop - start].view(len(rows), columns))
        blocks = range(start // self.block, math.ceil(stop / self.block))
        scales = self._read_scales(blocks)[torch.arange(start, stop, groups.size) // self.block - blocks.start]
        codes, scales = codes.view(len(rows), -1), scales.view(len(rows), -1).to(device)
        return QuantizedWeight(self.kind, columns, groups, codes, scales)

    def _read_scales(self, blocks: range) -> Tensor:
        offset, scales = self._checked_offset(), self.scales.read_rows(blocks)
        if self.nested is None:
            return scales.float()
        levels, outer_scales = (tensor.read().float() for tensor in self.nested)
        return levels[scales.long()] * outer_scales[torch.arange(blocks.start, blocks.stop) // _NESTED_BLOCK] + offset

    def _checked_offset(self) -> float:
        """Check the quant state against the layout from the headers, and return the offset of nested scales."""
        if not torch.allclose(self.levels.read().float(), torch.tensor(LEVELS[self.kind]), rtol=0, atol=1e-6):
            raise self.levels.error(f"does not hold {self.kind.upper()}'s 16 values")
        try:
            state = json.loads(self.state.read().numpy().tobytes())
            recorded = (*state["shape"], state["blocksize"], state.get("nested_blocksize", _NESTED_BLOCK))
            offset = float(state["nested_offset"]) if self.nested else 0.0
        except (ValueError, TypeError, KeyError):
            raise self.state.error("is damaged") from None
        if recorded != (self.layout.rows, self.layout.columns, self.block, _NESTED_BLOCK):
            raise self.state.error(f"records shape {state['shape']} in blocks of {state['blocksize']}", MISMATCH)
        return offset


@dataclass(frozen=True)
class Int8Matrix(StoredMatrix):
    """Activations are not rounded, so their outliers need no path of their own."""

    codes: StoredTensor
    largest: StoredTensor
    order: StoredTensor | None

    @classmethod
    def open(cls, checkpoint: Checkpoint, module: Module) -> Self:
        codes = checkpoint[f"{module.name}.weight"].expect(["I8"], (module.rows, module.columns))
        largest = checkpoint[f"{module.name}.SCB"].expect(FLOATS, (module.rows,))
        order = checkpoint.get(f"{module.name}.weight_format")
        return cls(module, _int8_layout(module), codes, largest, order and order.expect(["U8"], (), (1,)))

    def read_rows(self, rows: range, device: torch.device) -> Weight:
        if self.order and self.order.read().any():
            raise self.order.error("says that the weights are in a GPU's own order", "Save the model again.")
        codes = self.codes.read_rows(rows).to(device).view(torch.uint8) + 128
        scales = self.largest.read_rows(rows).to(device, torch.float32)[:, None] / 127
        return QuantizedWeight("int8", self.layout.columns, Groups(), codes, scales, midpoints(scales, 8))


@dataclass(frozen=True)
class Bitsandbytes(Format):
    kind: Literal["nf4", "fp4", "llm-int8"]
    skipped: tuple[str, ...]

    @classmethod
    def read(cls, settings: Settings) -> Self:
        if "pack_dtype" in settings:
            settings.refuse("pack_dtype", "absent: qinfer does not read GPTQModel's own layout for bitsandbytes")
        skipped = read_patterns(settings, "llm_int8_skip_modules")
        if settings.flag("load_in_8bit"):
            return cls("llm-int8", skipped)
        return cls(settings.one_of("bnb_4bit_quant_type", LEVELS, "nf4"), skipped)

    @property
    def names(self) -> tuple[str, ...]:
        # `--quant bitsandbytes` is another name for nf4.
        return tuple(dict.fromkeys((self.kind, "nf4")))

    def usual_layout(self, module: Module, dtype: torch.dtype) -> tuple[WeightLayout, bool]:
        if is_listed(module.name, self.skipped):
            return super().usual_layout(module, dtype)
        return _int8_layout(module) if self.kind == "llm-int8" else _layout(module, self.kind, _BLOCK_SIZES[0]), False

    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        name, size = f"{module.name}.weight", module.rows * module.columns
        if f"{module.name}.SCB" in checkpoint:
            return Int8Matrix.open(checkpoint, module)
        if not (scales := checkpoint.get(f"{name}.absmax")):
            return None
        # Training with FSDP stores the same bytes under a wider type.
        codes = checkpoint[name].expect(["U8", "I8", *FLOATS]).as_bytes().expect(["U8"], (math.ceil(size / 2),))
        block = next((block for block in _BLOCK_SIZES if scales.shape == (math.ceil(size / block),)), _BLOCK_SIZES[0])
        blocks = math.ceil(size / block)
        nested = None
        if scales.expect(["U8", *FLOATS], (blocks,)).type_name == "U8":
            nested = (
                checkpoint[f"{name}.nested_quant_map"].expect(FLOATS, (256,)),
                checkpoint[f"{name}.nested_absmax"].expect(FLOATS, (math.ceil(blocks / _NESTED_BLOCK),)),
            )
        levels = checkpoint[f"{name}.quant_map"].expect(FLOATS, (16,))
        kind: Literal["nf4", "fp4"] = "fp4" if f"{name}.quant_state.bitsandbytes__fp4" in checkpoint else "nf4"
        state = checkpoint[f"{name}.quant_state.bitsandbytes__{kind}"].expect(["U8"])
        return BnbMatrix(module, _layout(module, kind, block), kind, block, codes, scales, levels, state, nested)


def _layout(module: Module, kind: Literal["nf4", "fp4"], block: int) -> WeightLayout:
    return WeightLayout(kind, module.rows, module.columns, torch.float32, nf4_groups(module.columns, block))


def _int8_layout(module: Module) -> WeightLayout:
    return WeightLayout("int8", module.rows, module.columns, torch.float32)
