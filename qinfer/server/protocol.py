"""The bodies of requests: which parameters there are, and their types. `SamplingParams` checks the ranges."""

# pydantic copies a default

import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ..sampling_params import SamplingParams
from .aliases import renamed, with_own_sampler_names
from .answer_format import asked_format
from .errors import ApiError
from .json_text import read_object
from .unsupported import is_idle, without_what_is_off

MOST_N, MOST_PROMPTS, MOST_LOGPROBS, MOST_LISTED = 128, 1024, 20, 1024
MOST_STOPS, LONGEST_STOP = 64, 1024
MOST_BAD_WORDS, LONGEST_BAD_WORD = 256, 64
MOST_ALLOWED = 1 << 18

TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]


def or_text(listed: Any, wrap: Callable[[str], object]) -> BeforeValidator:
    """Let a field that is a list be one text instead. A union would make its errors hard to read."""
    return BeforeValidator(lambda given: [wrap(given)] if isinstance(given, str) else given, str | listed)


_Stops = Annotated[list[Annotated[str, Field(max_length=LONGEST_STOP)]], Field(max_length=MOST_STOPS)]
Stops = Annotated[_Stops, or_text(_Stops, str)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_parameters(cls, given: Any) -> Any:
        """Drop parameters that are null, or unsupported but switched off. Many clients send all that they know."""
        if not isinstance(given, dict):
            return given
        fields = cls.model_fields
        kept = {k: v for k, v in given.items() if v is not None and (k in fields or not cls._is_idle(k, v))}
        # One is enough to refuse the request, and pydantic would describe each of a great many.
        for name in [name for name in kept if name not in fields][1:]:
            del kept[name]
        # JSON does not tell 4.0 from 4.
        return {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in kept.items()}

    @staticmethod
    def _is_idle(name: str, value: object) -> bool:
        return is_idle(name, value)


class Lenient(Strict):
    """Clients put data of their own in these, such as hints for caching."""

    model_config = ConfigDict(extra="ignore")


class Body(Strict):
    model: str | None = None

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Return the body with each parameter under the name of its field."""
        return given

    @classmethod
    def parse(cls, content: bytes | bytearray) -> Self:
        try:
            return cls.model_validate(cls.respelled(read_object(content)))
        except ValidationError as error:
            problem = error.errors()[0]
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in problem["loc"])[1:]
        if problem["type"] == "extra_forbidden":
            raise ApiError(400, f"{place} is not supported. Leave it out.", place, "unsupported_parameter")
        raise ApiError(400, f"{place or 'The body'} is not valid: {problem['msg']}.", place or None)


class StreamOptions(Lenient):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Sampled(Body):
    """The settings that every API takes."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    temperature_last: bool = False
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    nsigma: float | None = None
    xtc_threshold: float | None = None
    xtc_probability: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_range: int | None = None
    dry_sequence_breakers: Strings | None = None
    repetition_penalty: float | None = None
    repetition_penalty_range: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=MOST_LISTED)] | None = None
    seed: int | None = None
    stop: Stops = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=MOST_LISTED)] = []
    allowed_token_ids: Annotated[TokenIds, Field(max_length=MOST_ALLOWED)] = []
    bad_words: Annotated[
        list[Annotated[str, Field(max_length=LONGEST_BAD_WORD)]], Field(max_length=MOST_BAD_WORDS)
    ] = []
    banned_strings: Strings = []
    ignore_eos: bool = False
    ban_eos_token: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    guided_whitespace_pattern: Any = None
    json_schema: Any = None
    grammar: Any = None

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        return with_own_sampler_names(without_what_is_off(super().respelled(given)))

    @property
    def format_field(self) -> str:
        """The name under which the request asks for its answer's format."""
        return asked[0] if (asked := asked_format(vars(self))) else "structured_outputs"

    def sampling(self, default_max_tokens: int | None) -> dict[str, Any]:
        """Return the arguments of SamplingParams that the request sets, and `ban_eos_token`."""
        given = {name: getattr(self, name) for name in self.model_fields_set & SAMPLING_FIELDS}
        if given.get("top_p") == 0:  # OpenAI allows it, and keeps the likeliest token
            given["top_p"] = sys.float_info.min
        for name in given.keys() & {"stop", "bad_words", "banned_strings", "dry_sequence_breakers"}:
            given[name] = list(filter(None, given[name]))
        return given | {
            "structured_outputs": asked[1] if (asked := asked_format(vars(self))) else None,
            "allowed_token_ids": self.allowed_token_ids or None,
            "max_tokens": default_max_tokens if self.max_tokens is None else self.max_tokens,
            "ban_eos_token": self.ban_eos_token,
        }


class Generating(Sampled):
    """What OpenAI's chats and completions share."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    request_id: Any = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] = 0
    truncation_side: Literal["left", "right"] = "left"
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_N)] = 1
    best_of: Annotated[int, Field(le=MOST_N)] | None = None

    def sampling(self, default_max_tokens: int | None) -> dict[str, Any]:
        if self.stream and (self.best_of or 1) > self.n:
            raise ApiError(400, "best_of cannot be streamed, since the best is known only at the end.", "best_of")
        given = super().sampling(default_max_tokens)
        return given | {"max_tokens": self.max_completion_tokens} if self.max_completion_tokens else given


SAMPLING_FIELDS = frozenset(Generating.model_fields.keys() & SamplingParams.__dataclass_fields__.keys())


class CompletionBody(Generating):
    prompt: Any
    suffix: str = ""
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None = None
    add_special_tokens: bool = True

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("logprobs") is False:  # as in a chat
            del given["logprobs"]
        return renamed(super().respelled(given), {"add_bos_token": "add_special_tokens", "n_probs": "logprobs"})

    def prompts(self) -> list[str | list[int]]:
        listed = self.prompt if isinstance(self.prompt, list) and not _are_ids(self.prompt) else [self.prompt]
        if len(listed) > MOST_PROMPTS:
            raise ApiError(400, f"There are {len(listed)} prompts. Send at most {MOST_PROMPTS} at a time.", "prompt")
        if not all(isinstance(each, str) or _are_ids(each) for each in listed):
            raise ApiError(400, "prompt must be text, a list of token ids, or a list of either.", "prompt")
        return listed


class DetokenizeBody(Body):
    tokens: Annotated[list[int], Field(fail_fast=True)]


def _are_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)
