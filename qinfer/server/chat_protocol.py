"""The bodies that hold a chat in OpenAI's shape, and how they become the inner request."""

# ruff: noqa: RUF012  # pydantic copies a default

import inspect
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..chat.request import ChatError, ChatRequest, ToolChoice, read_tool_choice
from .errors import ApiError
from .protocol import MOST_LISTED, MOST_LOGPROBS, Body, Generating, Lenient, Strict
from .unsupported import is_idle_in_message

MOST_MESSAGES, MOST_TOOLS = 10_000, 1024

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=256)]
# Clients also keep data of their own under these names.
_Thought = Annotated[str | None, BeforeValidator(lambda given: given if isinstance(given, str) else None)]


class Function(Lenient):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Lenient):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Lenient):
    name: str = ""
    arguments: Any = None


class ToolCall(Lenient):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=MOST_TOOLS, fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: _Thought = None
    thinking: _Thought = None
    refusal: str | None = None

    @staticmethod
    def _is_idle(name: str, value: object) -> bool:
        return is_idle_in_message(name, value)

    def for_template(self) -> dict[str, Any]:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ApiError(400, f"A {self.role} message has no content.", "messages")
        if self.tool_calls and self.role != "assistant":
            raise ApiError(400, f"A {self.role} message has tool_calls. Only an assistant's may.", "messages")
        role = "system" if self.role == "developer" else self.role
        given = {name: value for name, value in self if value is not None}
        given["tool_calls"] = [call.model_dump(exclude_none=True) for call in self.tool_calls]
        return given | {"role": role, "content": (self.refusal or "") if self.content in (None, "") else self.content}


class ThinkingSwitch(Strict):
    """DeepSeek's and GLM's APIs have this."""

    type: Literal["enabled", "disabled", "adaptive"]


class ReasoningOptions(Strict):
    """OpenRouter's API has this."""

    effort: Effort | None = None
    enabled: bool | None = None
    exclude: bool = False


class Templated(Body):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
    tools: Annotated[list[ChatTool], Field(max_length=MOST_TOOLS, fail_fast=True)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: Annotated[dict[str, Any], Field(max_length=MOST_LISTED)] = {}
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: ThinkingSwitch | None = None
    enable_thinking: bool | None = None  # Qwen's own API has it at the top level
    think: bool | None = None  # Ollama's

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        if isinstance(thinks := given.get("thinking"), bool):
            given["thinking"] = {"type": "enabled" if thinks else "disabled"}
        elif thinks == {}:
            del given["thinking"]
        if isinstance(thinks := given.get("reasoning"), bool):
            given["reasoning"] = {"enabled": thinks}
        return super().respelled(given)

    def chat_request(self) -> ChatRequest:
        for name, value in self.chat_template_kwargs.items():
            if not is_template_variable(name, value):
                raise ApiError(400, f"chat_template_kwargs.{name:.80} is not supported.", "chat_template_kwargs")
        switches = (self.enable_thinking, self.think, self.reasoning.enabled)
        thinks = next((each for each in switches if each is not None), None)
        if thinks is None and self.thinking:
            thinks = self.thinking.type != "disabled"
        choice, allowed = _tool_choice(self.tool_choice)
        continues = self.continue_final_message
        return ChatRequest(
            messages=[message.for_template() for message in self.messages],
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            tool_choice=choice,
            allowed_tools=allowed,
            # Naming a function asks for one call of it.
            parallel_tool_calls=self.parallel_tool_calls and not (allowed and "function" in self.tool_choice),
            thinking=thinks,
            reasoning_effort=self.reasoning_effort or self.reasoning.effort,
            add_generation_prompt=not continues if self.add_generation_prompt is None else self.add_generation_prompt,
            continue_final_message=continues,
            variables=self.chat_template_kwargs,
        )


class ChatBody(Generating, Templated):
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] = 0
    include_reasoning: bool = True


class TokenizeBody(Templated):
    messages: Annotated[list[ChatMessage], Field(max_length=MOST_MESSAGES, fail_fast=True)] = []
    prompt: str | None = None
    return_token_strs: bool = False


def is_template_variable(name: str, value: object) -> bool:
    """False for the names that transformers would take as its own arguments, and for values that are not plain."""
    from transformers import PreTrainedTokenizerBase

    own = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return name not in ("messages", "conversations", *own) and not isinstance(value, dict | list)


def _tool_choice(given: Any) -> tuple[ToolChoice, list[str] | None]:
    try:
        return read_tool_choice(given)
    except ChatError as error:
        raise ApiError(400, str(error), error.field) from None
