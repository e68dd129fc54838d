"""Gemma 4's embeddings for each layer, and the block that lets them in."""

import torch
from torch import Tensor

from qkernels import Backend, Norm

from ..loaders import LayerInputSpec, ModelSpec
from .rank import Rank, StepContext
from .weights import WeightSource, required


def layer_inputs(spec: ModelSpec, projected: Tensor, looked_up: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    """Return [tokens, layers, width], from the projection of the usual embeddings and the rows of the second table."""
    width = spec.layer_input_width
    # The projection is to be divided by the root of the hidden size, which only the norm's epsilon would notice.
    norm = Norm(weight, spec.norm_eps * spec.hidden_size)
    mixed = backend.rms_norm(projected.view(-1, width), norm, torch.float32).view(looked_up.shape)
    return mixed.add_(looked_up, alpha=width**0.5).mul_(0.5**0.5).view(len(looked_up), -1, width)


class LayerInput:
    input_transform = None

    def __init__(self, spec: LayerInputSpec, weights: WeightSource, rank: Rank) -> None:
        self._gate, self._out = map(weights.linear, spec.linears)
        self._spec, self._rank = spec, rank

    def __call__(self, x: Tensor, step: StepContext) -> Tensor:
        dtype, own = self._rank.activation_dtype, required(step.layer_input)(self._spec.layer)
        both = torch.cat([self._gate(x.to(dtype)), own.to(dtype)], dim=1)
        return self._out(self._rank.backend.gate(both, self._spec.activation))
