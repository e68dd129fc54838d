"""Samples tokens from logits, on the logits' device. Only `score` makes the host wait for a GPU."""

import functools
import operator
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from qkernels import GREEDY, Backend, SamplingSettings

from ..loaders import QinferError
from ..sampling_params import SamplingParams
from .grammar import Constraint
from .masks import apply_masks
from .messages import Score
from .penalties import Penalties, RuledParams, penalize
from .vocabulary import Mask, Vocabulary

# Beyond this, a banned token's logit would be divided down to an ordinary one.
_HOTTEST = 1e30
_NO_TOKEN = "No token can continue the answer within structured_outputs, stop_token_ids and banned_strings. Relax one."


class Sampler:
    """One sequence's sampling state. With its own generator, a seed's draws do not depend on batch, device or ranks.

    For each position of the answer, call `sample` once, check `dead_end`, and then `count` the token.
    """

    def __init__(self, params: SamplingParams, seed: str, prompt: Sequence[int]) -> None:
        self._params, self._prompt = params, prompt
        self._random = random.Random(seed)
        self._constraints: list[Constraint] = []
        self.dead_end: str | None = None  # why no token was allowed, if so

    def prepare(self, vocabulary: Vocabulary) -> None:
        """Set up what is about text. This comes first if the settings need the vocabulary, and may take a second."""
        params = self._params
        assert isinstance(params, RuledParams)
        try:
            if params.grammar:
                self._constraints.append(Constraint(params.grammar, vocabulary, params.end_tokens))
        except ValueError as error:
            self.dead_end = f"llguidance cannot read the model's tokenizer ({error}). Name another with --tokenizer."

    @functools.cached_property
    def penalties(self) -> Penalties | None:
        """Made on first use, so that a sequence that only waits takes no memory for them."""
        return Penalties.of(self._params, self._prompt)

    def next_settings(self) -> SamplingSettings:
        """Return the settings for the next token. Unless it is greedy, this draws one random number."""
        params = self._params
        if not params.temperature:
            return GREEDY
        temperature = min(params.temperature, _HOTTEST)
        return SamplingSettings(temperature, params.top_k, params.top_p, params.min_p, 1 - self._random.random())

    def next_mask(self) -> Mask | None:
        """Return the tokens that may come next, or None if all may."""
        if not self._constraints:
            return None
        try:
            mask = functools.reduce(operator.and_, (each.allowed() for each in self._constraints))
        except QinferError as error:
            self.dead_end = str(error)
            return None
        if not mask.any():
            self.dead_end = _NO_TOKEN
        return mask

    def count(self, token: int) -> None:
        if self.penalties:
            self.penalties.count(token)
        for constraint in self._constraints:
            constraint.count(token)


def sample(logits: Tensor, samplers: Sequence[Sampler | None], backend: Backend) -> Tensor:
    """Return a token for each row, or NOT_FINITE. A row with no sampler gets its argmax.

    A GPU is still computing `logits` while the host makes the masks here.
    """
    penalties = {row: each.penalties for row, each in enumerate(samplers) if each and each.penalties}
    settings = [each.next_settings() if each else GREEDY for each in samplers]
    masks = {row: mask for row, each in enumerate(samplers) if each and (mask := each.next_mask()) is not None}
    changed = penalize(logits, penalties)
    if masks:
        changed = logits.to(torch.float32, copy=True) if changed is logits else changed
        apply_masks(changed, masks)
    return backend.sample(changed, settings)


def score(logits: Tensor, token: int, count: int) -> Score:
    """Return the logprobs of `token` and of the top `count` tokens, before any sampling setting is applied."""
    logprobs = logits.log_softmax(0, dtype=torch.float32)
    own, (values, tokens) = logprobs[token], logprobs.topk(min(count, len(logprobs)))
    top = zip(tokens.tolist(), values.tolist(), strict=True)
    return Score.of(token, float(own), int((logprobs > own).sum()) + 1, top)
