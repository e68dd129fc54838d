"""The one inner request of every chat API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..loaders import QinferError
from ..text.tokenizer import Message

Schema = Mapping[str, Any]
ToolChoice = Literal["auto", "none", "required"]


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
        name, parameters = function.get("name", ""), function.get("parameters") or {}
        if not (isinstance(name, str) and isinstance(parameters, Mapping)):
            raise ChatError("A tool's name must be a string, and its parameters a JSON schema in a dict.", "tools")
        return cls(name, parameters, bool(function.get("strict")))


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRequest:
    """Messages and tools are in the shape of OpenAI's chat API, which is the one that chat templates read.

    A call's `arguments` may be JSON text or an object. An answer's reasoning goes in `reasoning_content`.
    """

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: ToolChoice = "auto"
    allowed_tools: Sequence[str] | None = None  # the names of those that may be called, if not all
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    reasoning_effort: str | None = None  # "none" switches thinking off, and any other switches it on
    leaves_reasoning_in_text: bool = False  # with its markers
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template; they win over all of the above


def read_tool_choice(given: object) -> tuple[ToolChoice, list[str] | None]:
    """Return a request's `tool_choice` and `allowed_tools`, from OpenAI's spelling of them."""
    match given:
        case "auto" | "none" | "required":
            return given, None
        case {"function": {"name": str(name)}}:
            return "required", [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            if all(isinstance(tool, Mapping) for tool in tools):
                return mode, [name for tool in tools for name in read_tool_choice(tool)[1] or ()]
    raise ChatError(
        'tool_choice must be "auto", "none", "required", {"type": "function", "function": {"name": ...}}, or '
        '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}.',
        "tool_choice",
    )
