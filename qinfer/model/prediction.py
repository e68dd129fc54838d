"""The input of a prediction head, which is one more decoder layer that guesses the token after the next."""

import torch
from torch import Tensor

from .rank import Rank
from .weights import PackedLinear, PackedWeights, required


class PredictionInput:
    """Joins a position's final state with the embedding of the token that follows it. Every rank has all of it."""

    def __init__(self, weights: PackedWeights, dtype: torch.dtype, rank: Rank) -> None:
        self._norms = [required(weights.norm(name)) for name in ("embedding_norm", "state_norm")]
        self._projection, self._rank = PackedLinear(weights.table("projection")[0], None, dtype), rank

    def __call__(self, embedded: Tensor, states: Tensor) -> Tensor:
        backend, dtype = self._rank.backend, self._rank.activation_dtype
        halves = [backend.rms_norm(x, norm, dtype) for x, norm in zip((embedded, states), self._norms, strict=True)]
        return self._projection(torch.cat(halves, dim=1)).float()
