"""The bodies of requests: which parameters there are, and their types. `SamplingParams` checks the ranges."""

import sys
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..sampling_params import SamplingParams
from .answer_format import asked_format
from .errors import ApiError
from .json_text import read_object
from .unsupported import is_idle

MOST_N, MOST_PROMPTS, MOST_LOGPROBS, MOST_LISTED = 128, 1024, 20, 1024
MOST_STOPS, LONGEST_STOP = 64, 1024
MOST_BAD_WORDS, LONGEST_BAD_WORD = 256, 64
MOST_ALLOWED = 1 << 18

TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]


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


class Body(Strict):
    model: str | None = None

    @classmethod
    def parse(cls, content: bytes | bytearray) -> Self:
        try:
            return cls.model_validate(read_object(content))
        except ValidationError as error:
            problem = error.errors()[0]
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in problem["loc"])[1:]
        if problem["type"] == "extra_forbidden":
            raise ApiError(400, f"{place} is not supported. Leave it out.", place, "unsupported_parameter")
        raise ApiError(400, f"{place or 'The body'} is not valid: {problem['msg']}.", place or None)


class StreamOptions(Strict):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generating(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    request_id: Any = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] = 0
    truncation_side: Literal["left", "right"] = "left"
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None

    n: Annotated[int, Field(ge=1, le=MOST_N)] = 1
    best_of: Annotated[int, Field(le=MOST_N)] | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=MOST_LISTED)] | None = None
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=LONGEST_STOP)]], Field(max_length=MOST_STOPS)] = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=MOST_LISTED)] = []
    allowed_token_ids: Annotated[TokenIds, Field(max_length=MOST_ALLOWED)] = []
    bad_words: Annotated[
        list[Annotated[str, Field(max_length=LONGEST_BAD_WORD)]], Field(max_length=MOST_BAD_WORDS)
    ] = []
    ignore_eos: bool = False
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

    @model_validator(mode="before")
    @classmethod
    def _with_a_list_of_stops(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given | {"stop": [given["stop"]]} if isinstance(given.get("stop"), str) else given

    @property
    def format_field(self) -> str:
        """The name under which the request asks for its answer's format."""
        return asked[0] if (asked := asked_format(vars(self))) else "structured_outputs"

    def sampling(self, default_max_tokens: int | None) -> dict[str, Any]:
        """Return the arguments of SamplingParams that the request sets."""
        if self.stream and (self.best_of or 1) > self.n:
            raise ApiError(400, "best_of cannot be streamed, since the best is known only at the end.", "best_of")
        given = {name: getattr(self, name) for name in self.model_fields_set & SAMPLING_FIELDS}
        if given.get("top_p") == 0:  # OpenAI allows it, and keeps the likeliest token
            given["top_p"] = sys.float_info.min
        given["structured_outputs"] = asked[1] if (asked := asked_format(vars(self))) else None
        limits = (self.max_completion_tokens, self.max_tokens)
        max_tokens = next((limit for limit in limits if limit is not None), default_max_tokens)
        given |= {"stop": list(filter(None, self.stop)), "bad_words": list(filter(None, self.bad_words))}
        return given | {"allowed_token_ids": self.allowed_token_ids or None, "max_tokens": max_tokens}


SAMPLING_FIELDS = frozenset(Generating.model_fields.keys() & SamplingParams.__dataclass_fields__.keys())


class CompletionBody(Generating):
    prompt: Any
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None = None
    add_special_tokens: bool = True

    @model_validator(mode="before")
    @classmethod
    def _without_a_chats_switch(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given | {"logprobs": None} if given.get("logprobs") is False else given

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
