"""NVIDIA ModelOpt: FP8, NVFP4 and MXFP4, alone or mixed. fp8.py and nvfp4.py describe the tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch

from qkernels import WeightLayout

from ..checkpoint import Checkpoint, usual_name
from ..settings import Settings
from .format import Format, Module, StoredMatrix
from .fp8 import USUAL_BLOCK, Fp8
from .mxfp4 import mxfp4_layout
from .nvfp4 import NVFP4_GROUP, four_bit_floats, nvfp4_layout
from .targets import is_listed, read_patterns

# The blocks of each algorithm of 8 bits. The settings do not record them.
_BLOCKS: dict[str, tuple[tuple[int, int], ...]] = {
    "FP8": (),
    "FP8_PER_CHANNEL_PER_TOKEN": (),
    "FP8_PB_WO": (USUAL_BLOCK,),
    "FP8_PB_REAL": (USUAL_BLOCK,),
    "FP8_BLOCK_SCALES": (USUAL_BLOCK,),
    "MXFP8": ((1, 32),),
}
# Those of one kind differ only in how they would round activations.
_FOUR_BITS = dict.fromkeys(("NVFP4", "W4A16_NVFP4"), "nvfp4") | dict.fromkeys(
    ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), "mxfp4"
)
_EVERY_MODULE = ""


@dataclass(frozen=True)
class Modelopt(Format):
    fp8: Fp8
    algorithms: Mapping[str, str] = field(hash=False)  # by module
    skipped: tuple[str, ...]

    @classmethod
    def read(cls, settings: Settings) -> Self:
        # hf_quant_config.json has the settings in a section, and config.json usually has not.
        settings = settings.with_defaults(settings.section("quantization"))
        layers, modules = Settings(settings.path, settings.section("quantized_layers")), {_EVERY_MODULE: settings}
        if str(settings.get("quant_algo")).upper() == "MIXED_PRECISION":
            modules = {usual_name(name): Settings(settings.path, layers.section(name)) for name in layers.values}
        # There is no algorithm if only the KV cache was calibrated.
        algorithms = {name: _algorithm(each) for name, each in modules.items() if "quant_algo" in each}
        blocks = dict.fromkeys(block for each in algorithms.values() for block in _BLOCKS.get(each, ()))
        return cls(Fp8(tuple(blocks)), algorithms, read_patterns(settings, "ignore", "exclude_modules"))

    @property
    def names(self) -> tuple[str, ...]:
        # `--quant modelopt` is another name for fp8.
        return *sorted({_FOUR_BITS[each] for each in self.algorithms.values() if each in _FOUR_BITS}), "fp8"

    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        codes = checkpoint.get(f"{module.name}.weight")
        if codes and codes.type_name == "U8":
            return four_bit_floats(checkpoint, module, codes, "weight_scale_2", divides=False)
        return self.fp8.matrix(checkpoint, module)

    def usual_layout(self, module: Module, dtype: torch.dtype) -> tuple[WeightLayout, bool]:
        # All of a layer's experts may be listed as one module.
        names = (module.name, "".join(module.name.partition(".experts")[:2]), _EVERY_MODULE)
        algorithm = next(filter(None, map(self.algorithms.get, names)), None)
        if algorithm is None or is_listed(module.name, self.skipped):
            return super().usual_layout(module, dtype)
        if algorithm in _FOUR_BITS:
            return (nvfp4_layout if _FOUR_BITS[algorithm] == "nvfp4" else mxfp4_layout)(module), False
        return Fp8(_BLOCKS[algorithm]).usual_layout(module, dtype)

    def lists_head(self, head: str) -> bool:
        return head in self.algorithms


def _algorithm(settings: Settings) -> str:
    named = settings.overlaid({"quant_algo": settings.text("quant_algo").upper()})
    algorithm: str = named.one_of("quant_algo", [*_BLOCKS, *_FOUR_BITS])
    if _FOUR_BITS.get(algorithm) == "nvfp4":
        settings.one_of("group_size", (NVFP4_GROUP,), NVFP4_GROUP)
    return algorithm
