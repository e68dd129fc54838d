"""Top-n-sigma, typical sampling and XTC, in plain PyTorch on only the rows that ask for them.

The order is Aphrodite's: temperature, top-n-sigma, top-k, top-p, min-p, typical sampling, XTC.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qkernels import SamplingSettings
from qkernels.sampling import LEAST_WEIGHT, weights_of

from ..planning.activations import TRUNCATED_ROWS
from .masks import MASKED_LOGIT, upload

# Only a banned or masked token is this far below the best.
_BANNED_GAP = -1e37


class Truncation(NamedTuple):
    nsigma: float = math.inf
    typical_p: float = math.inf
    xtc_threshold: float = math.inf
    ignores_temperature: bool = False  # it then applies last, to the tokens that are left


def truncate(logits: Tensor, settings: list[SamplingSettings], truncations: Mapping[int, Truncation]) -> None:
    """Mask the tokens that each row's truncation and settings leave out, and take what was used out of `settings`."""
    rows, band_rows = list(truncations), 1 if logits.is_cpu else TRUNCATED_ROWS
    for band in (rows[start : start + band_rows] for start in range(0, len(rows), band_rows)):
        places = upload(torch.tensor(band, device="cpu"), logits.device)
        own = logits[places]
        weights = _weights(own, [settings[row] for row in band], [truncations[row] for row in band])
        # Zero times an infinity is NaN, so an overflow still shows.
        logits[places] = own.where(weights > 0, 0 * own + MASKED_LOGIT)
        for row in band:
            settings[row] = settings[row]._replace(top_k=0, top_p=1.0, min_p=0.0)


def _weights(logits: Tensor, settings: Sequence[SamplingSettings], truncations: Sequence[Truncation]) -> Tensor:
    table = upload(torch.tensor(truncations, dtype=torch.float64, device="cpu"), logits.device)
    nsigma, typical_p, xtc_threshold, _ = table.split(1, dim=1)
    pairs = zip(settings, truncations, strict=True)
    settings = [each._replace(temperature=1.0) if own.ignores_temperature else each for each, own in pairs]
    if any(each.nsigma < math.inf for each in truncations):
        logits = _within_sigmas(logits.double(), nsigma)
    weights = weights_of(logits, settings)
    if any(each.typical_p < math.inf for each in truncations):
        weights = _typical(weights, typical_p)
    if any(each.xtc_threshold < math.inf for each in truncations):
        weights = _without_top_choices(weights, xtc_threshold)
    return weights


def _within_sigmas(logits: Tensor, nsigma: Tensor) -> Tensor:
    """Keep the tokens within so many standard deviations of the best. The temperature makes no difference."""
    gaps = logits.sub_(logits.amax(dim=1, keepdim=True))
    count, live = (gaps > _BANNED_GAP).sum(dim=1, keepdim=True), torch.threshold(gaps, _BANNED_GAP, 0)
    mean = live.sum(dim=1, keepdim=True) / count
    sigma = (live.square_().sum(dim=1, keepdim=True) / count - mean.square()).sqrt_()
    return gaps.masked_fill_(gaps < -nsigma * sigma, -math.inf)


def _typical(weights: Tensor, mass: Tensor) -> Tensor:
    """Keep the tokens whose surprise is nearest to the entropy, until they have this mass, and any that tie."""
    chances = weights / weights.sum(dim=1, keepdim=True)
    logs = chances.clamp(min=LEAST_WEIGHT).log_()  # the logarithm of 0 is slow on a CPU
    distances = logs.sub_((chances * logs).sum(dim=1, keepdim=True)).abs_()
    near, near_chances = distances, chances
    if weights.is_cpu and len(weights) == 1:
        # Sorting a whole vocabulary is slow. The likelier tokens have the mass alone, so none further off is kept.
        bound = distances.where(chances >= (1 - mass) / weights.shape[1], 0).amax()
        columns = (~(distances[0] > bound)).nonzero().flatten()
        near, near_chances = distances[:, columns], chances[:, columns]
    rising, order = near.sort()
    count = (near_chances.gather(1, order).cumsum_(1) < mass).sum(dim=1, keepdim=True)
    return weights.masked_fill_(distances > rising.gather(1, count.clamp_(max=rising.shape[1] - 1)), 0)


def _without_top_choices(weights: Tensor, threshold: Tensor) -> Tensor:
    """Of the tokens whose probability reaches the threshold, keep only the least likely."""
    is_top = (weights >= threshold * weights.sum(dim=1, keepdim=True)) & (weights > 0)
    return weights.masked_fill_(weights > weights.where(is_top, math.inf).amin(dim=1, keepdim=True), 0)
