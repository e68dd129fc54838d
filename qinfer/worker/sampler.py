"""From rows of logits to tokens, on the logits' device. Nothing here makes the host wait for a GPU, except `score`."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ..messages import Score
from ..planning.activations import SAMPLED_ROWS
from ..sampling_params import SamplingParams

# A GPU divides by way of the reciprocal, which must be finite.
_COLDEST = 1e-30


class Sampler:
    """It has its own random numbers, so a seeded answer does not depend on the batch, the device or the rank count."""

    def __init__(self, params: SamplingParams, seed: str, prompt: Sequence[int]) -> None:
        self.params = params
        self._random = random.Random(seed)
        self._prompt_tokens = frozenset(prompt if params.repetition_penalty != 1 else ())
        self._answer_counts: Counter[int] = Counter()
        self._bias: tuple[Tensor, Tensor] | None = None

    @property
    def takes_the_best(self) -> bool:
        """Of the logits as they are."""
        params = self.params
        penalizes = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        return not (params.temperature or params.logit_bias or penalizes)

    def draw(self) -> float:
        """In (0, 1], so that it never falls on a token of no weight."""
        return 1 - self._random.random()

    def count(self, token: int) -> None:
        self._answer_counts[token] += 1

    def penalize(self, logits: Tensor) -> None:
        """One float64 row, in place."""
        params = self.params
        if params.logit_bias:
            tokens, biases = zip(*params.logit_bias.items(), strict=True)
            self._bias = self._bias or (_beside(logits, tokens, torch.int64), _beside(logits, biases))
            logits.index_add_(0, *self._bias)
        if params.repetition_penalty != 1:
            seen = _beside(logits, list(self._prompt_tokens.union(self._answer_counts)), torch.int64)
            scores = logits[seen]
            scores = torch.where(scores > 0, scores / params.repetition_penalty, scores * params.repetition_penalty)
            logits[seen] = scores.nan_to_num()
        if self._answer_counts and (params.presence_penalty or params.frequency_penalty):
            answered, counts = _beside(logits, list(self._answer_counts.items()), torch.int64).T
            logits[answered] -= params.presence_penalty + params.frequency_penalty * counts.double()


def sample(logits: Tensor, samplers: Sequence[Sampler | None]) -> Tensor:
    """Return a token for each row. It means nothing if the row has no sampler, or is not finite."""
    if logits.is_cpu:
        # NumPy's argmax uses vectors, and PyTorch's does not.
        tokens = torch.tensor(
            [row.float().numpy().argmax() if each else 0 for row, each in zip(logits, samplers, strict=True)]
        )
    else:
        tokens = logits.argmax(dim=1)
    others = [(row, each) for row, each in enumerate(samplers) if each and not each.takes_the_best]
    # On a CPU there are no launches to save, and one row stays in the cache.
    band_rows = 1 if logits.is_cpu else SAMPLED_ROWS
    for start in range(0, len(others), band_rows):
        places, band = zip(*others[start : start + band_rows], strict=True)
        rows = _beside(logits, places, torch.int64)
        tokens[rows] = _draw(logits[rows], band)
    return tokens


def _draw(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    cumulative = weights_of(logits, samplers).cumsum_(1)
    # With no temperature the best tokens share all the weight, and the least draw takes the first of them.
    draws = _beside(logits, [[each.draw() if each.params.temperature else _COLDEST] for each in samplers])
    return torch.searchsorted(cumulative, cumulative[:, -1:] * draws).flatten()


def weights_of(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """Apply biases, penalties, temperature, top-k, top-p and min-p, in that order. A row's best token weighs 1."""
    logits, settings = logits.to(torch.float64, copy=True), [each.params for each in samplers]
    for row, sampler in zip(logits, samplers, strict=True):
        sampler.penalize(row)
    table = [
        [max(each.temperature, _COLDEST), each.top_p if each.top_p < 1 else math.inf, each.min_p] for each in settings
    ]
    temperatures, top_p, min_p = _beside(logits, table).split(1, dim=1)
    weights = logits.sub_(logits.amax(dim=1, keepdim=True)).div_(temperatures).exp_()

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
        # Sorting a whole vocabulary would take as long as a small model's step. Tokens this light cannot be needed.
        columns = (weights[0] >= (1 - top_p[0]) * totals[0] / weights.shape[1]).nonzero().flatten()
        descending, order = weights[:, columns].sort(descending=True, stable=True)
        order = columns[order]
    else:
        descending, order = weights.sort(descending=True, stable=True)
    is_kept = descending.cumsum(1) - descending < top_p * totals
    return torch.zeros_like(weights).scatter_(1, order, descending * is_kept)


def score(logits: Tensor, token: int, count: int) -> Score:
    """By the model's own distribution, before any sampling setting."""
    logprobs = logits.float().log_softmax(0)
    own, (values, tokens) = logprobs[token], logprobs.topk(min(count, len(logprobs)))
    top = list(zip(tokens.tolist(), values.tolist(), strict=True))
    return Score(token, float(own), int((logprobs > own).sum()) + 1, top)


def _beside(tensor: Tensor, values: Sequence[object], dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(tensor.device, non_blocking=True)
