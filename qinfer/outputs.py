"""What `LLM.generate` returns, in the shape that vLLM gives it."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprob:
    """A token's log-probability at one position, and its rank there, from 1."""

    logprob: float
    rank: int
    decoded_token: str | None


@dataclass(kw_only=True)
class CompletionOutput:
    """One answer. `token_ids` includes the token that ended it; `text` leaves that token and any stop string out.

    `stop_reason` is the stop string, or the token of `stop_token_ids`, that ended it. For a chat, `message` is the
    answer taken apart, in OpenAI's shape: `content`, and any `reasoning_content` and `tool_calls`.
    """

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    stop_reason: int | str | None = None
    message: dict[str, Any] | None = field(default=None, compare=False)  # its calls have random ids

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(kw_only=True)
class RequestOutput:
    """A prompt and its answers. `prompt` is None if it was given as token ids."""

    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    finished: bool = True
    # Two calls that give the same answers have equal outputs.
    request_id: str = field(default="", compare=False)
    num_cached_tokens: int = field(default=0, compare=False)
