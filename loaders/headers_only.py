"""Opens a model for planning without its weights: from the safetensors headers, or else from the config alone."""

import logging
from dataclasses import dataclass
from typing import NoReturn

import torch

from qkernels import Groups, WeightKind, WeightLayout

from .checkpoint import Checkpoint
from .converted import read_manifest
from .errors import QinferError
from .files import NoWeightsError
from .formats import Module, StoredMatrix
from .formats.plain import quantized_layout
from .hub import ModelSource
from .model import StoredModel
from .spec import ModelSpec
from .stored import StoredTensor

_log = logging.getLogger("qinfer")


def open_headers_only(source: ModelSource, spec: ModelSpec) -> StoredModel:
    """Open a model that has the right sizes but cannot be loaded. No values are read, so the config is trusted."""
    model = _open_base(source, spec)
    return source.adapter.applied_to(model) if source.adapter else model


def _open_base(source: ModelSource, spec: ModelSpec) -> StoredModel:
    try:
        return StoredModel.open(spec, source.folder, source.read_headers())
    except QinferError as error:
        if spec.gguf or read_manifest(source.folder):
            raise
        if not isinstance(error, NoWeightsError):
            _log.warning(f"{error} The plan goes by the config alone.")
    return _ConfiguredModel(spec, Checkpoint(source.folder, {}), None, reads_values=False)


@dataclass(frozen=True)
class _AssumedMatrix(StoredMatrix):
    act_order: bool = False

    @property
    def is_reordered(self) -> bool:
        return self.act_order and self.layout.groups != Groups()

    def quantized(self, kind: WeightKind, groups: Groups) -> StoredMatrix:
        if self.layout.kind != "dense":
            return self
        return _AssumedMatrix(self.module, quantized_layout(self.layout, kind, groups))

    def read_rows(self, rows: range, device: torch.device) -> NoReturn:
        raise QinferError(f"{self.module.name} was planned from the config alone, so it cannot be read.")


class _ConfiguredModel(StoredModel):
    """A model known only from its config. Assumes that quantization skips the routers and unlisted tables."""

    def _holds(self, module: str) -> bool:
        return not (self.spec.tied_head and module == self.spec.family.head)

    def _vector(self, name: str, *shape: int) -> StoredTensor:
        return StoredTensor(name, self.folder, "BF16", shape, 0)

    def _open(self, module: Module) -> StoredMatrix:
        family = self.spec.family
        is_in_a_layer = module.name.startswith(family.layer.partition("{")[0])
        is_layer_matrix, stored_as = is_in_a_layer and not module.name.endswith(family.routers), self.spec.format
        if stored_as and (is_layer_matrix or (module.name == family.head and stored_as.lists_head(family.head))):
            return _AssumedMatrix(module, *stored_as.usual_layout(module, self.dtype))
        return _AssumedMatrix(module, WeightLayout("dense", module.rows, module.columns, self.dtype))
