"""Intel's auto-round. It has no tensors of its own: `packing_format` says whether they are GPTQ's or AWQ's."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from qkernels import WeightLayout

from ..checkpoint import Checkpoint
from ..settings import Settings
from .awq import Awq
from .format import Format, Module, StoredMatrix
from .gptq import Gptq
from .integers import usual_integer_layout
from .targets import is_listed
from .words import WIDTHS

# The version of GPTQ's zero points in each layout, or None for AWQ's. Early releases added a kernel's name.
_VERSIONS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2", "auto"), 1),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel", "auto_round:exllamav2", "auto_round:triton"), 2),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), None),
}
_ROTATIONS = ("rotation_config", "rotation_configs", "spinquant_config", "hadamard_config", "transform_config")
_UNQUANTIZED_BITS = (16, 32)


@dataclass(frozen=True)
class AutoRound(Format):
    packed_as: Gptq | Awq
    # The bits and the group size of the modules that differ from the rest, by pattern.
    exceptions: Mapping[str, tuple[int, int]] = field(hash=False)

    @classmethod
    def read(cls, settings: Settings) -> Self:
        for key in filter(settings.get, _ROTATIONS):
            settings.refuse(key, "absent: qinfer does not implement auto-round's rotated weights")
        version = _VERSIONS[settings.one_of(settings.first_of("packing_format", "backend"), _VERSIONS, "auto")]
        widths, extra = (4,) if version is None else WIDTHS, Settings(settings.path, settings.section("extra_config"))
        bits, size = _read_grid(settings, widths)
        exceptions = {
            _pattern(name): _read_grid(settings.overlaid(extra.section(name)), (*widths, *_UNQUANTIZED_BITS))
            for name in extra.values
        }
        if version is None:
            return cls(Awq(size), exceptions)
        sizes, symmetric = tuple({each: None for _, each in exceptions.values()}), settings.flag("sym", default=True)
        gptq = Gptq(
            bits, size, sizes, symmetric, False, version, planar=False, old_3_bit_offsets=False, always_continuous=True
        )
        return cls(gptq, exceptions)

    @property
    def names(self) -> tuple[str, ...]:
        return "auto-round", *self.packed_as.names

    def matrix(self, checkpoint: Checkpoint, module: Module) -> StoredMatrix | None:
        return self.packed_as.matrix(checkpoint, module)

    def usual_layout(self, module: Module, dtype: torch.dtype) -> tuple[WeightLayout, bool]:
        for pattern, (bits, size) in self.exceptions.items():
            if is_listed(module.name, [pattern]):
                if bits in _UNQUANTIZED_BITS:
                    return super().usual_layout(module, dtype)
                return usual_integer_layout(module, bits, size, torch.float16), False
        return self.packed_as.usual_layout(module, dtype)

    def lists_head(self, head: str) -> bool:
        return is_listed(head, self.exceptions)

    def corrected(self, samples: Iterable[StoredMatrix]) -> Self:
        return replace(self, packed_as=self.packed_as.corrected(samples))


def _read_grid(settings: Settings, widths: tuple[int, ...]) -> tuple[int, int]:
    """Return the bits and the group size."""
    bits = int(settings.one_of("bits", widths))
    if bits not in _UNQUANTIZED_BITS:
        settings.one_of("data_type", ("int", "int_sym", "int_asym", "rtn_int_sym", "opt_rtn_int_sym"), "int")
    return bits, settings.count("group_size", -1, least=-1)


def _pattern(name: str) -> str:
    return name if re.fullmatch(r"[\w.]+", name) else f"re:{name}"
