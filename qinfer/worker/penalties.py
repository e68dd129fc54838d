"""Logit biases, bans and penalties. They change few tokens of a row, so those of all rows are applied together."""

import math
from array import array
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..sampling_params import SamplingParams
from .grammar import Grammar
from .masks import upload

# The difference of two logits within this limit is still finite in float32.
_LARGEST_LOGIT = 1e38
_BIAS, _REPETITION, _SUBTRACTED, _FIELDS = range(4)


@dataclass(frozen=True, slots=True)
class TokenRules:
    """Biases and bans that depend on the tokens so far. A bias of -inf is a ban."""

    # By the tokens that must come just before, in the prompt or the answer. The biases under () always apply.
    biases: Mapping[tuple[int, ...], Mapping[int, float]] = field(default_factory=dict)
    banned_first: frozenset[int] = frozenset()  # as the first token of the answer
    ends: frozenset[int] = frozenset()  # banned until the answer has `min_tokens`, and the sequence `min_length`
    min_length: int = 0


@dataclass(kw_only=True)
class RuledParams(SamplingParams):
    """A request's settings, with the token ids that follow from them, the tokenizer and the model's own settings."""

    rules: TokenRules = field(default_factory=TokenRules)
    end_tokens: frozenset[int] = frozenset()
    grammar: Grammar | None = None

    @property
    def needs_vocabulary(self) -> bool:
        return bool(self.grammar or self.banned_strings or (self.dry_multiplier and self.dry_sequence_breakers))


class Penalties:
    """One sequence's logit biases, bans and penalties.

    Each affected token has three values: a bias, a repetition penalty, and an amount subtracted after those two.
    """

    def __init__(self, params: SamplingParams, rules: TokenRules, prompt: Sequence[int]) -> None:
        self._params, self._rules = params, rules
        self._places: dict[int, int] = {}  # of each token's first value
        self._answered: set[int] = set()
        self.tokens, self.values = array("q"), array("d")
        self.allowed = np.asarray(params.allowed_token_ids) if params.allowed_token_ids else None
        for token, bias in (*(params.logit_bias or {}).items(), *rules.biases.get((), {}).items()):
            self.values[self._place(token) + _BIAS] += bias
        penalized = prompt[-params.repetition_penalty_range :] if params.repetition_penalty != 1 else ()
        for token in set(penalized):
            self.values[self._place(token) + _REPETITION] = params.repetition_penalty
        self._in_range = deque(penalized if params.repetition_penalty_range else ())
        self._counts_in_range = Counter(self._in_range)

        self._lengths = {len(before) for before in rules.biases if before}
        self._recent = deque(prompt, maxlen=max(self._lengths, default=0))
        self._tokens_owed = max(params.min_tokens, rules.min_length - len(prompt))
        self._usual_biases: dict[int, float] = {}  # by place, of the tokens that the rules change for the next step
        self._apply_rules(rules.banned_first)

    @classmethod
    def of(cls, params: SamplingParams, prompt: Sequence[int]) -> Self | None:
        """Return a sequence's penalties, or None if its settings never change a logit."""
        rules = params.rules if isinstance(params, RuledParams) else TokenRules()
        penalizes = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        bans = params.min_tokens or params.allowed_token_ids or rules.banned_first or rules.min_length
        return cls(params, rules, prompt) if penalizes or bans or params.logit_bias or rules.biases else None

    def count(self, token: int) -> None:
        """Count a generated token toward the penalties and the rules."""
        params, place = self._params, self._place(token)
        self.values[place + _REPETITION] = params.repetition_penalty
        if params.repetition_penalty_range:
            self._move_range(token)
        self.values[place + _SUBTRACTED] += params.frequency_penalty
        if token not in self._answered:
            self._answered.add(token)
            self.values[place + _SUBTRACTED] += params.presence_penalty
        self._tokens_owed -= 1
        if self._lengths or self._usual_biases:
            self._recent.append(token)
            self._apply_rules(frozenset())

    def _move_range(self, token: int) -> None:
        self._in_range.append(token)
        self._counts_in_range[token] += 1
        if len(self._in_range) > self._params.repetition_penalty_range:
            self._counts_in_range[oldest := self._in_range.popleft()] -= 1
            if not self._counts_in_range[oldest]:
                self.values[self._place(oldest) + _REPETITION] = 1

    def _apply_rules(self, banned: frozenset[int]) -> None:
        """Undo the last step's changes of the biases, and make those for the next step."""
        for place, bias in self._usual_biases.items():
            self.values[place] = bias
        self._usual_biases.clear()
        recent = tuple(self._recent)
        changes = [self._rules.biases.get(recent[-length:], {}) for length in self._lengths if length <= len(recent)]
        changes.append(dict.fromkeys(banned | self._rules.ends if self._tokens_owed > 0 else banned, -math.inf))
        for change in changes:
            for token, bias in change.items():
                place = self._place(token) + _BIAS
                self._usual_biases.setdefault(place, self.values[place])
                self.values[place] += bias

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.values)
            self.tokens.append(token)
            self.values.extend((0, 1, 0))
        return self._places[token]


def penalize(logits: Tensor, penalties: Mapping[int, Penalties]) -> Tensor:
    """Return the logits with each row's penalties applied: a float32 copy, unless there is nothing to change."""
    counts = [len(each.tokens) for each in penalties.values()]
    allowed = {row: each.allowed for row, each in penalties.items() if each.allowed is not None}
    if not (any(counts) or allowed):
        return logits
    places = np.concatenate([each.tokens for each in penalties.values()])
    places += np.repeat(np.array(list(penalties)) * logits.shape[1], counts)
    values = np.concatenate([each.values for each in penalties.values()]).reshape(-1, _FIELDS)
    indices, table = (upload(torch.from_numpy(each), logits.device) for each in (places, values))
    biases, repetition, subtracted = table.unbind(1)

    penalized = logits.to(torch.float32, copy=True)
    old = penalized.take(indices)
    new = old + biases
    new = torch.where(new > 0, new / repetition, new * repetition) - subtracted
    new.clamp_(-_LARGEST_LOGIT, _LARGEST_LOGIT)
    # Zero times an infinity is NaN, so the limit above does not hide a logit that the model itself overflowed.
    penalized.put_(indices, (new + 0 * old).float())
    for row, tokens in allowed.items():
        columns = upload(torch.from_numpy(tokens), logits.device)
        kept = penalized[row].take(columns)
        penalized[row].mul_(0).sub_(_LARGEST_LOGIT).put_(columns, kept)
    return penalized
