"""How a token is drawn from a row of logits, and the reference that does it in float64."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Returned instead of a token for a row of logits that holds a NaN or an infinity.
NOT_FINITE = -1
# On a GPU, the reference sorts this many rows at once.
SORTED_ROWS = 8
# A GPU divides by way of the reciprocal, which must be finite.
COLDEST = 1e-30
# A token that weighs less than this, beside the best, is never drawn.
LEAST_WEIGHT = 1e-300


class SamplingSettings(NamedTuple):
    """Temperature, top-k, top-p and min-p apply in that order, as in transformers.

    Top-k keeps all that tie with the k-th token. Of tokens that tie at the edge of top-p, the first ones are kept.
    """

    temperature: float = 0.0  # 0 takes the first of the best tokens
    top_k: int = 0  # no limit if it is 0 or less
    top_p: float = 1.0
    min_p: float = 0.0
    # In (0, 1]. The token is the first at which the probabilities, in the order of their ids, add up to this.
    draw: float = 1.0


GREEDY = SamplingSettings()


def sample(logits: Tensor, settings: Sequence[SamplingSettings]) -> Tensor:
    # NumPy's argmax uses vectors, and PyTorch's does not.
    tokens = torch.tensor([row.float().numpy().argmax() for row in logits]) if logits.is_cpu else logits.argmax(dim=1)
    drawn = [(row, each) for row, each in enumerate(settings) if each.temperature]
    # On a CPU there are no launches to save, and one row stays in the cache.
    band_rows = 1 if logits.is_cpu else SORTED_ROWS
    for start in range(0, len(drawn), band_rows):
        places, band = zip(*drawn[start : start + band_rows], strict=True)
        rows, draws = _beside(logits, places, torch.int64), _beside(logits, [[each.draw] for each in band])
        cumulative = weights_of(logits[rows], band).cumsum_(1)
        tokens[rows] = torch.searchsorted(cumulative, cumulative[:, -1:] * draws).flatten()
    # A NaN or an infinity shows in the extremes, which are quicker to find.
    return tokens.where(logits.amax(dim=1).isfinite() & logits.amin(dim=1).isfinite(), NOT_FINITE)


def weights_of(logits: Tensor, settings: Sequence[SamplingSettings]) -> Tensor:
    """Return float64 weights in proportion to the probabilities. A row's best token weighs 1."""
    logits = logits.to(torch.float64, copy=True)
    table = [
        [max(each.temperature, COLDEST), each.top_p if each.top_p < 1 else math.inf, each.min_p] for each in settings
    ]
    temperatures, top_p, min_p = _beside(logits, table).split(1, dim=1)
    exponents = logits.sub_(logits.amax(dim=1, keepdim=True)).div_(temperatures)
    # On a CPU, `exp` is ten times as slow where it underflows, as it does for nearly all of a masked row.
    weights = torch.threshold_(exponents.clamp_(min=math.log(LEAST_WEIGHT) - 1).exp_(), LEAST_WEIGHT, 0)

    top_k = [each.top_k if 0 < each.top_k < weights.shape[1] else 0 for each in settings]
    if any(top_k):
        counts = _beside(weights, top_k, torch.int64)[:, None]
        least = weights.topk(max(top_k)).values.gather(1, (counts - 1).clamp(min=0)) * (counts > 0)
        weights.masked_fill_(weights < least, 0)
    if any(each.top_p < 1 for each in settings):
        weights = _nucleus(weights, top_p)
    return weights.masked_fill_(weights < min_p, 0) if any(each.min_p for each in settings) else weights


def _nucleus(weights: Tensor, top_p: Tensor) -> Tensor:
    totals = weights.sum(dim=1, keepdim=True)
    if weights.is_cpu and len(weights) == 1:
        # Sorting a whole vocabulary would take as long as a small model's step. Tokens this unlikely are never kept.
        columns = (weights[0] >= (1 - top_p[0]) * totals[0] / weights.shape[1]).nonzero().flatten()
        descending, order = weights[:, columns].sort(descending=True, stable=True)
        order = columns[order]
    else:
        descending, order = weights.sort(descending=True, stable=True)
    is_kept = descending.cumsum(1) - descending < top_p * totals
    return torch.zeros_like(weights).scatter_(1, order, descending * is_kept)


def _beside(tensor: Tensor, values: Sequence[object], dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(tensor.device, non_blocking=True)
