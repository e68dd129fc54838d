"""The interface for writing matrices in another tool's format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from qkernels import Groups, Weight, WeightLayout

from ..errors import QinferError
from ..formats import StoredMatrix
from ..model import StoredModel
from ..stored import StoredTensor
from ..tensor_file import Blanks

# A module's tensors in the files, by their suffixes.
Targets = Mapping[str, StoredTensor]
# Bands begin at multiples of this many rows, which is at whole words and whole NF4 blocks.
BAND_UNIT = 64


@dataclass(frozen=True, slots=True)
class Export:
    """A module to write: some rows of a matrix, or all of them."""

    name: str
    source: StoredMatrix
    rows: range

    @property
    def layout(self) -> WeightLayout:
        whole = self.source.layout
        return WeightLayout(whole.kind, len(self.rows), whole.columns, whole.dtype, whole.groups)

    @property
    def groups(self) -> Groups:
        assert isinstance(self.source.layout.groups, Groups)
        return self.source.layout.groups

    def read(self, band: range) -> Weight:
        rows = range(self.rows.start + band.start, self.rows.start + band.stop)
        return self.source.read_unsorted(rows, torch.device("cpu"))


class Encoding(ABC):
    """Writes all of a model's quantized modules in one format."""

    @abstractmethod
    def blanks(self, module: Export) -> Blanks:
        """Return the shapes and types of the module's tensors, by suffix."""

    @abstractmethod
    def write_band(self, module: Export, band: range, targets: Targets) -> None: ...

    @abstractmethod
    def finish(self, targets: Sequence[Targets], unquantized: Sequence[str]) -> dict[str, Any]:
        """Return the `quantization_config`, once every module is written."""


def shared_group_size(modules: Sequence[Export]) -> int | None:
    """Return the one group size for the config, or None for whole rows. A matrix no wider than it always fits."""
    size = min(module.groups.size for module in modules)
    for module in modules:
        if module.groups.size != size and module.layout.columns > size:
            cannot_export(f"its matrices have groups of different sizes ({module.name} has none of {size})")
    return None if Groups(size) == Groups() else size


def check_no_adapter_beside(model: StoredModel) -> None:
    if model.has_adapter_beside:
        raise QinferError(
            "The adapter cannot be merged into quantized matrices, and a converted folder cannot hold one. Convert the "
            "16-bit model with --lora, or convert this one without the adapter and run the result with --lora."
        )


def cannot_export(reason: str, way_out: str = "Use --format qinfer.") -> NoReturn:
    raise QinferError(f"--format hf cannot hold this model, since {reason}. {way_out}")
