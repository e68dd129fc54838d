"""Samples tokens from logits, on the logits' device. Only `score` makes the host wait for a GPU."""

import functools
import math
import operator
import random
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from qkernels import GREEDY, Backend, SamplingSettings

from ..loaders import QinferError
from ..planning.drafts import LONGEST_DRAFT
from ..sampling_params import SamplingParams
from .banned_strings import BannedStrings
from .dry import Dry, subtract
from .grammar import Constraint
from .masks import apply_masks
from .messages import Score
from .penalties import Penalties, RuledParams, penalize
from .truncation import Truncation, truncate
from .vocabulary import Mask, Pieces, Vocabulary

# Beyond this, a banned token's logit would be divided down to an ordinary one.
_HOTTEST = 1e30
_NO_TOKEN = "No token can continue the answer within structured_outputs, stop_token_ids and banned_strings. Relax one."


class Sampler:
    """One sequence's sampling state. With its own generator, a seed's draws do not depend on batch, device or ranks.

    For each position of the answer, call `sample` once, check `dead_end`, and then `count` the token. If it
    `looks_ahead`, several positions may be sampled at once, and `take_back` undoes those that are not counted.
    """

    def __init__(self, params: SamplingParams, seed: str, prompt: Sequence[int]) -> None:
        self._params, self._prompt = params, prompt
        self._random = random.Random(seed)
        self._last_draws: deque[float] = deque(maxlen=LONGEST_DRAFT)
        self._taken_back: list[float] = []
        self._constraints: list[Constraint | BannedStrings] = []
        self._pieces: Pieces | None = None
        cuts = params.nsigma or params.typical_p < 1 or params.xtc_probability
        self._heats_last = params.temperature_last and params.temperature != 1
        self._truncates = bool(
            params.temperature and (cuts or (self._heats_last and (params.top_p < 1 or params.min_p)))
        )
        self.is_plain = not (self._truncates or params.dry_multiplier)  # then it has no masks, DRY or truncation
        self.dead_end: str | None = None  # why no token was allowed, if so

    def prepare(self, vocabulary: Vocabulary) -> None:
        """Set up what is about text. This comes first if the settings need the vocabulary, and may take a second."""
        params, self.is_plain = self._params, False
        assert isinstance(params, RuledParams)
        try:
            if params.grammar:
                self._constraints.append(Constraint(params.grammar, vocabulary, params.end_tokens))
            if params.banned_strings:
                ends = frozenset() if params.include_stop_str_in_output else params.end_tokens
                strings = tuple(params.banned_strings)
                self._constraints.append(BannedStrings(strings, vocabulary, params.skip_special_tokens, ends))
            if params.dry_multiplier and params.dry_sequence_breakers:
                self._pieces = vocabulary.pieces
        except ValueError as error:
            self.dead_end = f"llguidance cannot read the model's tokenizer ({error}). Name another with --tokenizer."

    @functools.cached_property
    def penalties(self) -> Penalties | None:
        """Made on first use, so that a sequence that only waits takes no memory for them."""
        return Penalties.of(self._params, self._prompt)

    @functools.cached_property
    def _dry(self) -> Dry | None:
        return Dry(self._params, self._prompt, self._pieces) if self._params.dry_multiplier else None

    @property
    def looks_ahead(self) -> bool:
        """True if no token changes how the next ones are sampled."""
        return self.is_plain and not self.penalties

    def take_back(self, positions: int) -> None:
        """Give the random numbers of the last positions to the next ones."""
        if self._params.temperature:
            self._taken_back += [self._last_draws.pop() for _ in range(positions)]

    def next_settings(self) -> SamplingSettings:
        """Return the settings for the next token. Unless it is greedy, this draws one random number."""
        params = self._params
        if not params.temperature:
            return GREEDY
        temperature = min(params.temperature, _HOTTEST)
        self._last_draws.append(draw := self._taken_back.pop() if self._taken_back else 1 - self._random.random())
        return SamplingSettings(temperature, params.top_k, params.top_p, params.min_p, draw)

    def next_truncation(self) -> Truncation | None:
        """Return the truncation for the next token, if there is one. With XTC, this draws one random number."""
        params = self._params
        if not self._truncates:
            return None
        excludes = params.xtc_probability and self._random.random() < params.xtc_probability
        truncation = Truncation(
            params.nsigma or math.inf,
            params.typical_p if params.typical_p < 1 else math.inf,
            params.xtc_threshold if excludes else math.inf,
            self._heats_last,
        )
        return None if truncation == Truncation() else truncation

    def next_repeats(self) -> dict[int, float]:
        """Return DRY's penalties for the next token."""
        return self._dry.next_penalties() if self._dry else {}

    def next_mask(self) -> Mask | None:
        """Return the tokens that may come next, or None if all may."""
        if not self._constraints:
            return None
        try:
            mask: Mask = functools.reduce(operator.and_, (each.allowed() for each in self._constraints))
        except QinferError as error:
            self.dead_end = str(error)
            return None
        if not mask.any():
            self.dead_end = _NO_TOKEN
        return mask

    def count(self, token: int) -> None:
        if self.penalties:
            self.penalties.count(token)
        if self._dry:
            self._dry.count(token)
        for constraint in self._constraints:
            constraint.count(token)


def sample(logits: Tensor, samplers: Sequence[Sampler | None], backend: Backend) -> Tensor:
    """Return a token for each row, or NOT_FINITE. A row with no sampler gets its argmax."""
    penalties = {row: each.penalties for row, each in enumerate(samplers) if each and each.penalties}
    settings = [each.next_settings() if each else GREEDY for each in samplers]
    others = [(row, each) for row, each in enumerate(samplers) if each and not each.is_plain]
    # The host makes these while a GPU is still computing `logits`.
    masks = {row: mask for row, each in others if (mask := each.next_mask()) is not None}
    repeats = {row: amounts for row, each in others if (amounts := each.next_repeats())}
    truncations = {row: truncation for row, each in others if (truncation := each.next_truncation())}

    changed = penalize(logits, penalties)
    if changed is logits and (masks or repeats or truncations):
        changed = logits.to(torch.float32, copy=True)
    if repeats:
        subtract(changed, repeats)
    if masks:
        apply_masks(changed, masks)
    if truncations:
        truncate(changed, settings, truncations)
    return backend.sample(changed, settings)


def score(logits: Tensor, token: int, count: int) -> Score:
    """Return the logprobs of `token` and of the top `count` tokens, before any sampling setting is applied."""
    logprobs = logits.log_softmax(0, dtype=torch.float32)
    own, (values, tokens) = logprobs[token], logprobs.topk(min(count, len(logprobs)))
    top = zip(tokens.tolist(), values.tolist(), strict=True)
    return Score.of(token, float(own), int((logprobs > own).sum()) + 1, top)
