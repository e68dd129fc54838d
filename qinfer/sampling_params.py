"""The sampling settings of one request."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .config.structured_outputs import StructuredOutputsParams, as_structured_outputs
from .config.validation import number, refuse, whole_number
from .config.vllm_flags import LACKING_IN_SAMPLING, without_idle


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. The names and defaults are vLLM's.

    A temperature of 0 is greedy, a `top_k` of 0 or -1 is no limit, and `max_tokens=None` fills the context.
    """

    n: int = 1
    best_of: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    allowed_token_ids: Sequence[int] | None = None
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self.n = whole_number("n", self.n, 1)
        if self.best_of is not None:
            self.best_of = whole_number("best_of", self.best_of, 1 if self.best_of == 1 else self.n)
        self.temperature = number("temperature", self.temperature, 0)
        self.top_p = number("top_p", self.top_p, 0, 1, above_low=True)
        self.top_k = whole_number("top_k", self.top_k, -1)
        self.min_p = number("min_p", self.min_p, 0, 1)
        self.repetition_penalty = number("repetition_penalty", self.repetition_penalty, 0, above_low=True)
        self.presence_penalty = number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = number("frequency_penalty", self.frequency_penalty, -2, 2)
        if self.seed is not None:
            self.seed = None if self.seed == -1 else whole_number("seed", self.seed)
        if self.max_tokens is not None:
            self.max_tokens = whole_number("max_tokens", self.max_tokens, 1)
        self.min_tokens = whole_number("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            refuse("min_tokens", self.min_tokens, f"at most max_tokens, which is {self.max_tokens}")
        if self.logprobs is not None:
            self.logprobs = whole_number("logprobs", self.logprobs, 0)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = whole_number("prompt_logprobs", self.prompt_logprobs, 0)
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        self.stop_token_ids = [whole_number("A stop token", token, 0) for token in _as_list(self.stop_token_ids)]
        if self.allowed_token_ids is not None:
            allowed = _as_list(self.allowed_token_ids)
            if not allowed:
                refuse("allowed_token_ids", allowed, "None or a list of at least one token id")
            self.allowed_token_ids = [whole_number("allowed_token_ids's token id", token, 0) for token in allowed]
        self.stop, self.bad_words = _strings("stop", self.stop), _strings("bad_words", self.bad_words)
        if self.structured_outputs is not None:
            self.structured_outputs = as_structured_outputs(self.structured_outputs)
            if self.allowed_token_ids:
                refuse("allowed_token_ids", self.allowed_token_ids, "left out with structured_outputs")

    @property
    def candidates(self) -> int:
        """How many answers are generated, of which `n` are returned."""
        return max(self.n, self.best_of or 1)


def own_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return vLLM's keywords for `SamplingParams` without those that do nothing, and under today's names."""
    own = without_idle(keywords, LACKING_IN_SAMPLING)
    if (guided := own.pop("guided_decoding", None)) is not None:
        if own.get("structured_outputs") is not None:
            refuse("guided_decoding", guided, "left out with structured_outputs, which is its newer name")
        own["structured_outputs"] = guided
    return own


def _taking_vllms_other_keywords(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def lenient(self: SamplingParams, **keywords: Any) -> None:
        initialize(self, **own_keywords(keywords))

    return lenient


SamplingParams.__init__ = _taking_vllms_other_keywords(SamplingParams.__init__)  # type: ignore[method-assign]


def _strings(name: str, given: object) -> list[str]:
    listed = _as_list(given)
    if not all(isinstance(each, str) and each for each in listed):
        refuse(name, given, "a string or a list of strings, none of them empty")
    return list(map(str, listed))


def _biases(given: object) -> dict[int, float]:
    """Check `logit_bias`. Its token ids may be strings, as they are in JSON."""
    if not isinstance(given, Mapping):
        refuse("logit_bias", given, "a map from token ids to numbers")
    tokens = (int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in given)
    return {
        whole_number("logit_bias's token id", token, 0): number("logit_bias", bias, -100, 100)
        for token, bias in zip(tokens, given.values(), strict=True)
    }


def _as_list(value: object) -> list[object]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
