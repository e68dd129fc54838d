"""A request on rank 0: it takes the tokens that were sampled for it, and makes the results for the caller."""

import torch
from torch import Tensor

from qkernels import NOT_FINITE

from ..outputs import FinishReason
from .messages import DeadEnd, Logits, Overflow, Request, Result, Sampling, Score, Token
from .sampler import Sampler, score
from .scheduler import Sequence


class Job:
    """Its methods take the whole step's `logits`, since slicing takes microseconds and few requests need it."""

    def __init__(self, request: Request) -> None:
        self.prompt_length, self.sampling = len(request.prompt), (sampling := request.sampling)
        wants_all_logits = sampling is None or sampling.params.prompt_logprobs is not None
        self.sequence = Sequence(request.id, list(request.prompt), wants_all_logits)
        self.sampler = Sampler(sampling.params, sampling.seed, request.prompt) if sampling else None
        self.has_ended = self.has_overflowed = False
        self._prompt_scores: list[Score] = []  # until they go with the first token

    @property
    def is_at_end(self) -> bool:
        """True if the step that runs gives the logits of its next token."""
        return self.sequence.reported == len(self.sequence.tokens)

    @property
    def room(self) -> int:
        """How many more tokens it may get."""
        return self.sampling.max_length - len(self.sequence.tokens) if self.sampling else 0

    def take_prompt_rows(self, logits: Tensor, rows: slice, sampled: list[int]) -> Result | None:
        """Return the result of a chunk of the prompt."""
        sequence, sampling = self.sequence, self.sampling
        self.has_overflowed |= NOT_FINITE in sampled
        if sampling is None:
            self.has_ended = self.is_at_end
            # A copy, since the next step may overwrite them.
            return Logits(logits[rows].to("cpu", torch.float32, copy=True).numpy())
        if self.has_overflowed:
            return self.take_token(logits, rows.start, NOT_FINITE)
        following = sequence.tokens[sequence.reported - len(sampled) + 1 : sequence.reported + 1]
        for row, token in enumerate(following, rows.start):
            self._prompt_scores.append(score(logits[row], token, sampling.params.prompt_logprobs or 0))
        return self.take_token(logits, rows.stop - 1, sampled[-1]) if self.is_at_end else None

    def take_token(self, logits: Tensor, row: int, sampled: int) -> Result:
        assert self.sampler
        assert self.sampling
        if sampled == NOT_FINITE:
            self.has_ended = self.has_overflowed = True
            return Overflow()
        if self.sampler.dead_end:
            self.has_ended = True
            return DeadEnd(self.sampler.dead_end)
        return self._token(self.sampling, self.sampler, logits, row, sampled)

    def _token(self, sampling: Sampling, sampler: Sampler, logits: Tensor, row: int, sampled: int) -> Token:
        tokens, token, own_score = self.sequence.tokens, None, None
        if len(tokens) < sampling.max_length:
            tokens.append(token := sampled)
            sampler.count(token)
            if sampling.params.logprobs is not None:
                own_score = score(logits[row], token, sampling.params.logprobs)
        reason: FinishReason | None = None
        if token in sampling.end_tokens or len(tokens) == sampling.max_length:
            reason, self.has_ended = "stop" if token in sampling.end_tokens else "length", True
        prompt_scores, self._prompt_scores = self._prompt_scores, []
        return Token(token, reason, own_score, prompt_scores, self.sequence.reused or 0)
