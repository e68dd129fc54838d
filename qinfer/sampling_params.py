"""The sampling settings of one request."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .config.structured_outputs import StructuredOutputsParams, as_structured_outputs
from .config.validation import number, refuse, whole_number
from .config.vllm_flags import LACKING_IN_SAMPLING, without_idle

# Each banned string or breaker takes a worker time and memory.
_MOST_BANNED_STRINGS, _MOST_BREAKERS, _LONGEST_STRING = 2048, 256, 128
_LONGEST_ALLOWED_REPEAT = 256


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. The names and defaults are vLLM's, or Aphrodite's where vLLM has none.

    A temperature of 0 is greedy, a `top_k` of 0 or -1 is no limit, and `max_tokens=None` fills the context.
    """

    n: int = 1
    best_of: int | None = None
    temperature: float = 1.0
    temperature_last: bool = False
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    nsigma: float = 0.0
    xtc_threshold: float = 0.1
    xtc_probability: float = 0.0
    repetition_penalty: float = 1.0
    repetition_penalty_range: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    dry_sequence_breaker_ids: Sequence[int] | None = None
    dry_range: int = 0
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    banned_strings: Sequence[str] | None = None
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
        self.typical_p = number("typical_p", self.typical_p, 0, 1, above_low=True)
        self.nsigma = number("nsigma", self.nsigma, 0)
        self.xtc_threshold = number("xtc_threshold", self.xtc_threshold, 0, 1)
        self.xtc_probability = number("xtc_probability", self.xtc_probability, 0, 1)
        self._check_dry()
        self.repetition_penalty = number("repetition_penalty", self.repetition_penalty, 0, above_low=True)
        self.repetition_penalty_range = whole_number("repetition_penalty_range", self.repetition_penalty_range, 0)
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
        self.banned_strings = _short_strings("banned_strings", self.banned_strings, _MOST_BANNED_STRINGS)
        if self.structured_outputs is not None:
            self.structured_outputs = as_structured_outputs(self.structured_outputs)
            if self.allowed_token_ids:
                refuse("allowed_token_ids", self.allowed_token_ids, "left out with structured_outputs")

    def _check_dry(self) -> None:
        self.dry_multiplier = number("dry_multiplier", self.dry_multiplier, 0)
        # While DRY is off, front ends send zeros for its other settings.
        least = 1 if self.dry_multiplier else 0
        self.dry_base = number("dry_base", self.dry_base, least)
        self.dry_allowed_length = whole_number("dry_allowed_length", self.dry_allowed_length, least)
        if self.dry_allowed_length > _LONGEST_ALLOWED_REPEAT:
            refuse("dry_allowed_length", self.dry_allowed_length, f"at most {_LONGEST_ALLOWED_REPEAT}")
        self.dry_range = whole_number("dry_range", self.dry_range, 0)
        self.dry_sequence_breakers = _short_strings("dry_sequence_breakers", self.dry_sequence_breakers, _MOST_BREAKERS)
        ids = _as_list(self.dry_sequence_breaker_ids)
        self.dry_sequence_breaker_ids = [whole_number("dry_sequence_breaker_ids's token id", each, 0) for each in ids]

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


def _short_strings(name: str, given: object, most: int) -> list[str]:
    listed = _strings(name, given)
    if len(listed) > most or any(len(each) > _LONGEST_STRING for each in listed):
        refuse(name, given, f"at most {most} strings, each of at most {_LONGEST_STRING} characters")
    if any("\ud800" <= character <= "\udfff" for each in listed for character in each):
        refuse(name, given, "valid text")
    return listed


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
