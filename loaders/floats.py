"""Reads a model's parameters as float32, for the passes that measure it before it is quantized."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .blocks import Part
from .formats import StoredMatrix
from .model import StoredModel

_CPU = torch.device("cpu")


def embed(model: StoredModel, token_ids: Tensor) -> Tensor:
    """Return the first layer's input for a flat list of tokens."""
    embedded, spec = look_up(model.embedding, token_ids), model.spec
    if spec.family.norms_embedding:
        embedded = F.rms_norm(embedded, (spec.hidden_size,), eps=spec.norm_eps)
    return embedded.mul_(spec.embedding_scale)


def look_up(table: StoredMatrix, token_ids: Tensor) -> Tensor:
    """Return these rows, reading only the bands of the table that hold some."""
    rows = torch.empty(len(token_ids), table.layout.columns, dtype=torch.float32, device=_CPU)
    for band in table.bands(range(table.layout.rows)):
        if (inside := (token_ids >= band.start) & (token_ids < band.stop)).any():
            rows[inside] = table.read_unsorted(band, _CPU).slice_rows(token_ids[inside] - band.start).decode()
    return rows


def read_norm(model: StoredModel, layer: int | None, name: str, device: torch.device = _CPU) -> Tensor | None:
    """Return a norm's weights, or None if the layer has no such norm. With no layer, it is the final norm."""
    if layer is None:
        stored = [model.final_norm()]
    else:
        stored = [model.norm(layer, norm) for norm in model.spec.layers[layer].norms if norm == name]
    return stored[0].read().to(device, torch.float32) + model.spec.family.offset_of(name) if stored else None


def read_vector(model: StoredModel, layer: int, name: str, device: torch.device = _CPU) -> Tensor | None:
    """Return a vector, or None if the layer has no such one."""
    stored = [model.vector(layer, vector) for vector in model.spec.layers[layer].vectors if vector.name == name]
    return stored[0].read().to(device, torch.float32) if stored else None


def read_bias(model: StoredModel, layer: int, parts: Sequence[Part], expert: int | None) -> Tensor | None:
    if not model.spec.biased_parts.issuperset(parts):
        return None
    stored = [model.part(layer, part, expert) for part in parts]
    return torch.cat([model.bias(each.module).read_rows(each.module_rows) for each in stored]).float()


def read_bands(matrix: StoredMatrix, rows: range, device: torch.device = _CPU) -> Iterator[Tensor]:
    return (matrix.read_unsorted(band, device).decode() for band in matrix.bands(rows))
