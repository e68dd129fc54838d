"""From a row of logits to a token."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ..messages import Score
from ..sampling_params import SamplingParams

# A GPU divides by way of the reciprocal, which must be finite.
_COLDEST = 1e-30


class Sampler:
    """It has its own random numbers, so a seeded answer does not depend on the batch, the device or the rank count."""

    def __init__(self, params: SamplingParams, seed: str, prompt: Sequence[int]) -> None:
        self._params = params
        self._random = random.Random(seed)
        self._prompt_tokens = frozenset(prompt if params.repetition_penalty != 1 else ())
        self._answer_counts: Counter[int] = Counter()

    def sample(self, logits: Tensor) -> int:
        if self._params.temperature == 0:
            token = int(self._penalized(logits).argmax())
        else:
            cumulative = self.probabilities(logits).cumsum(0)
            # In (0, 1], so that the draw never falls on a token of no weight.
            token = int(torch.searchsorted(cumulative, cumulative[-1] * (1 - self._random.random())))
        self._answer_counts[token] += 1
        return token

    def probabilities(self, logits: Tensor) -> Tensor:
        """Apply biases, penalties, temperature, top-k, top-p and min-p, in that order."""
        params = self._params
        logits = self._penalized(logits)
        logits = (logits - logits.max()) / max(params.temperature, _COLDEST)
        if 0 < params.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(params.top_k).values[-1], -math.inf)
        weights = logits.softmax(0)
        if params.top_p < 1:
            descending, order = weights.sort(descending=True, stable=True)
            weights[order] = descending * (descending.cumsum(0) - descending < params.top_p)
        if params.min_p:
            weights *= weights >= params.min_p * weights.max()
        return weights / weights.sum()

    def _penalized(self, logits: Tensor) -> Tensor:
        params = self._params
        logits = logits.to(torch.float64, copy=True)
        if params.logit_bias:
            logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
        if params.repetition_penalty != 1:
            seen = torch.tensor(list(self._prompt_tokens.union(self._answer_counts)), device=logits.device)
            scores = logits[seen]
            scores = torch.where(scores > 0, scores / params.repetition_penalty, scores * params.repetition_penalty)
            logits[seen] = scores.nan_to_num()
        if self._answer_counts and (params.presence_penalty or params.frequency_penalty):
            tokens, counts = torch.tensor(list(self._answer_counts.items()), device=logits.device).T
            logits[tokens] -= params.presence_penalty + params.frequency_penalty * counts.double()
        return logits


def score(logits: Tensor, token: int, count: int) -> Score:
    """By the model's own distribution, before any sampling setting."""
    logprobs = logits.float().log_softmax(0)
    own, (values, tokens) = logprobs[token], logprobs.topk(min(count, len(logprobs)))
    top = list(zip(tokens.tolist(), values.tolist(), strict=True))
    return Score(token, float(own), int((logprobs > own).sum()) + 1, top)
