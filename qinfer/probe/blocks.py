"""What the probe and GPTQ's calibration both need to run one whole layer's blocks outside a worker."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from qkernels import Norm, TorchBackend

from ..loaders import (
    STATE,
    LayerSpec,
    LinearSpec,
    MoeSpec,
    Pool,
    StoredModel,
    embed,
    look_up,
    read_bands,
    read_norm,
    read_vector,
)
from ..model.batch import Batch, Chunk, pack_batch, page_table
from ..model.experts import Experts
from ..model.layer_input import layer_inputs
from ..model.rank import StepContext
from ..planning.paging import pages_for
from ..planning.ranks import Cache


class FloatWeights:
    """The float32 parameters of one layer, or of one of its experts. A subclass adds the linear layers."""

    def __init__(self, model: StoredModel, layer: int, expert: int | None, device: torch.device) -> None:
        self._model, self._layer, self._expert, self._device = model, layer, expert, device
        self.norm_eps = model.spec.norm_eps

    def experts(self, spec: MoeSpec) -> Experts:
        def refuse(*arguments: object) -> NoReturn:
            raise NotImplementedError("experts run one at a time here, since all of them would not fit in float32")

        return refuse

    def matrix(self, spec: LinearSpec) -> Tensor:
        parts = (self._model.part(self._layer, part, self._expert) for part in spec.part_names)
        return torch.cat([band for each in parts for band in read_bands(each.matrix, each.rows, self._device)])

    def norm(self, name: str, eps: float | None = None) -> Norm | None:
        weight = read_norm(self._model, self._layer, name, self._device)
        return None if weight is None else Norm(weight, eps or self.norm_eps)

    def vector(self, name: str) -> Tensor | None:
        return read_vector(self._model, self._layer, name, self._device)


def cache_for(layer: LayerSpec, sequences: int, length: int, device: torch.device) -> Cache:
    # Whole sequences start from no state and leave none.
    pages = 1 if layer.mixer.pool == STATE else sequences * pages_for(length)
    return layer.mixer.cache_layout(layer.whole, "plain", torch.float32).empty(pages, device)


def step_for(layer: LayerSpec, sequences: int, length: int, device: torch.device) -> StepContext:
    """Return the context of a step that holds this many whole sequences of one length."""
    pages, pool = pages_for(length), layer.mixer.pool
    window = None if pool == STATE else pool
    pools: tuple[Pool, ...] = (window, STATE)
    tables = (page_table(range(at * pages, (at + 1) * pages)) for at in range(sequences))
    header, body = pack_batch([Chunk([0] * length, 0, {window: each}, length, 0) for each in tables], pools)
    return StepContext(Batch.unpack(header, body.to(device), pools))


def layer_inputs_of(model: StoredModel, token_ids: Tensor) -> Callable[[slice, int], Tensor] | None:
    """Return a function that gives a layer's own embeddings of some of these tokens, if the model has any."""
    if not (model.layer_table and model.layer_projection):
        return None
    distinct, places = token_ids.unique(return_inverse=True)
    embedded, weight = embed(model, distinct), model.layer_input_norm().read().float()
    bands = read_bands(model.layer_projection, range(model.layer_projection.layout.rows))
    projected = torch.cat([embedded @ band.T for band in bands], dim=1)
    inputs = layer_inputs(model.spec, projected, look_up(model.layer_table, distinct), weight, TorchBackend())
    return lambda tokens, layer: inputs[places[tokens], layer]
