"""The body of a request to the Responses API."""

# ruff: noqa: RUF012  # pydantic copies a default

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..aliases import renamed
from ..chat_protocol import MOST_MESSAGES, MOST_TOOLS, Effort, ToolName
from ..errors import ApiError
from ..protocol import Lenient, Sampled, Strict, or_text

_NOT_STORED = "qinfer stores no responses. Send the whole history in input, with store set to false."


class TextPart(Lenient):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Lenient):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class MediaPart(Lenient):
    """These never reach the model."""

    type: Literal["input_image", "input_file", "input_audio", "input_video"]


Part = Annotated[TextPart | RefusalPart | MediaPart, Field(discriminator="type")]
_Parts = Annotated[list[Part], Field(fail_fast=True)]
Parts = Annotated[_Parts, or_text(_Parts, lambda text: {"type": "text", "text": text})]


class SingleTool(Lenient):
    """A `function`, or a `custom` tool, which takes one text. Any other is OpenAI's own, and is left out."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: dict[str, Any] | None = None


class ResponsesTool(SingleTool):
    """A single tool, or a `namespace` of them."""

    tools: Annotated[list[SingleTool], Field(max_length=MOST_TOOLS, fail_fast=True)] = []


Tools = Annotated[list[ResponsesTool], Field(max_length=MOST_TOOLS, fail_fast=True)]


class MessageItem(Lenient):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningItem(Lenient):
    type: Literal["reasoning"]
    content: Parts = []
    summary: Parts = []


class CallItem(Lenient):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: Any = None
    input: str = ""


class ResultItem(Lenient):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Parts = []


class ToolsItem(Lenient):
    type: Literal["additional_tools"]
    tools: Tools


def _with_its_type(item: object) -> object:
    if not isinstance(item, dict):
        return item
    if item.get("type") == "item_reference":
        raise ApiError(400, f"input refers to an item, but {_NOT_STORED}", "input", "unsupported_parameter")
    return item | {"type": item.get("type") or "message"}


_Item = Annotated[MessageItem | ReasoningItem | CallItem | ResultItem | ToolsItem, Field(discriminator="type")]
_Items = Annotated[
    list[Annotated[_Item, BeforeValidator(_with_its_type)]], Field(max_length=MOST_MESSAGES, fail_fast=True)
]


class ReasoningConfig(Lenient):
    """The reasoning itself is returned, so no summary of it is made."""

    effort: Effort | None = None
    enabled: bool | None = None  # OpenRouter's


class TextConfig(Strict):
    format: dict[str, Any] | None = None
    verbosity: Any = Field(default=None, description="Accepted, but no open model has this setting.")


class ResponsesBody(Sampled):
    input: Annotated[_Items, or_text(_Items, lambda text: {"role": "user", "content": text})]
    instructions: str | None = None
    tools: Tools = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    include: Annotated[list[str], Field(fail_fast=True)] = []
    stream: bool = False

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name in ("previous_response_id", "conversation"):
            if given.get(name):
                raise ApiError(400, f"{name} is not supported: {_NOT_STORED}", name, "unsupported_parameter")
        return renamed(super().respelled(given), {"max_tokens": "max_output_tokens"})

    def sampling(self, default_max_tokens: int | None) -> dict[str, Any]:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "include cannot have logprobs. Ask /v1/chat/completions for them.", "include")
        return super().sampling(self.max_output_tokens or default_max_tokens)
