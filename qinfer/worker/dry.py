"""DRY, "don't repeat yourself": a penalty on each token that would make a repeat of earlier tokens longer."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..sampling_params import SamplingParams
from .masks import upload
from .vocabulary import Pieces

# These two bound the work for each token, however long the sequence is.
MOST_GROWTH = 64  # the penalty stops growing when a repeat is this many tokens past the allowed length
MOST_PLACES = 256  # only the latest places at which the last `dry_allowed_length` tokens came are compared
# Far from a ban, which must stay the stronger.
_LOG_OF_LARGEST = math.log(1e30)


class Dry:
    """One sequence's repeats. `pieces` is needed only for breakers that are text."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], pieces: Pieces | None) -> None:
        self._params, self._pieces, self._allowed = params, pieces, params.dry_allowed_length
        self._breakers = [each.encode() for each in params.dry_sequence_breakers]
        self._breaker_ids = frozenset(params.dry_sequence_breaker_ids or ())
        self._longest_breaker = max(map(len, self._breakers), default=0)
        self._tokens = array("i")
        # By the hash of a run of the allowed length, the places of the tokens that have followed it.
        self._places: defaultdict[int, array[int]] = defaultdict(partial(array, "i"))
        self._unbroken, self._tail = 0, b""  # how many tokens have come since a breaker, and their last bytes
        for token in prompt[-params.dry_range :]:
            self._index(token)
        for token in prompt[-(self._allowed + MOST_GROWTH + self._longest_breaker) :]:
            self._look_for_breaker(token)

    def count(self, token: int) -> None:
        self._index(token)
        self._look_for_breaker(token)

    def next_penalties(self) -> dict[int, float]:
        """Return what to subtract from the logit of each token that would extend a repeat."""
        params, longest = self._params, min(self._unbroken, self._allowed + MOST_GROWTH, len(self._tokens))
        if longest < self._allowed or not (found := self._places.get(self._key())):
            return {}
        tokens, places = np.asarray(self._tokens), np.asarray(found[-MOST_PLACES:])
        first = max(len(tokens) - params.dry_range, 0) if params.dry_range else 0
        before = places[:, None] - np.arange(1, longest + 1)
        is_same = (before >= first) & (tokens[np.maximum(before, 0)] == tokens[::-1][:longest])
        lengths = np.logical_and.accumulate(is_same, axis=1).sum(axis=1)
        # In rising order, so that each token keeps its longest repeat.
        by_token = {
            token: length for length, token in sorted(zip(lengths.tolist(), tokens[places].tolist(), strict=True))
        }
        least, growth = math.log(params.dry_multiplier), math.log(params.dry_base)
        return {
            token: math.exp(min(least + growth * (length - self._allowed), _LOG_OF_LARGEST))
            for token, length in by_token.items()
            if length >= self._allowed and not self._breaks(b"", token)
        }

    def _key(self) -> int:
        return hash(self._tokens[-self._allowed :].tobytes())

    def _index(self, token: int) -> None:
        self._places[self._key()].append(len(self._tokens))
        self._tokens.append(token)

    def _look_for_breaker(self, token: int) -> None:
        self._unbroken = 0 if self._breaks(self._tail, token) else self._unbroken + 1
        if self._pieces:
            self._tail = (self._tail + self._pieces[token])[-self._longest_breaker :]

    def _breaks(self, tail: bytes, token: int) -> bool:
        """True if the token is a breaker, or if one ends within its text."""
        text = tail + self._pieces[token] if self._pieces else b""
        ends_here = (text.find(each, max(len(tail) - len(each) + 1, 0)) >= 0 for each in self._breakers)
        return token in self._breaker_ids or any(ends_here)


def subtract(logits: Tensor, penalties: Mapping[int, Mapping[int, float]]) -> None:
    """Subtract each row's penalties from the float32 logits, all in one go."""
    places = [row * logits.shape[1] + token for row, own in penalties.items() for token in own]
    amounts = [amount for own in penalties.values() for amount in own.values()]
    indices = upload(torch.tensor(places, device="cpu"), logits.device)
    logits.put_(indices, logits.take(indices) - upload(torch.from_numpy(np.array(amounts, np.float32)), logits.device))
