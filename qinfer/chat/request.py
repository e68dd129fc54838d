"""The one inner request of every chat API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..loaders import QinferError
from ..text.tokenizer import Message

Schema = Mapping[str, Any]


class ChatError(QinferError):
    """A refusal that names the field of the request that caused it."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Schema
    is_strict: bool

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Tool":
        function = given.get("function", given)
        return cls(function.get("name", ""), function.get("parameters") or {}, bool(function.get("strict")))


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRequest:
    """Messages and tools are in the shape of OpenAI's chat API, which is the one that chat templates read.

    A call's `arguments` may be JSON text or an object. An answer's reasoning goes in `reasoning_content`.
    """

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # the names of those that may be called, if not all
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    reasoning_effort: str | None = None  # "none" switches thinking off, and any other switches it on
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template; they win over all of the above
