"""The body of a request to Anthropic's API."""

# ruff: noqa: RUF012  # pydantic copies a default

from typing import Annotated, Any, Literal

from pydantic import Field

from ..aliases import renamed
from ..chat_protocol import MOST_MESSAGES, MOST_TOOLS, Effort, ToolName
from ..protocol import Lenient, Sampled, Stops, Strict, or_text


class TextBlock(Lenient):
    type: Literal["text"]
    text: str


class MediaBlock(Lenient):
    """Only a document of plain text reaches the model."""

    type: Literal["image", "document"]
    source: dict[str, Any] = {}
    title: str = ""
    context: str = ""


class ThinkingBlock(Lenient):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Lenient):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class ToolReferenceBlock(Lenient):
    type: Literal["tool_reference"]
    tool_name: str


def _text_block(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


ResultBlock = Annotated[TextBlock | MediaBlock | ToolReferenceBlock, Field(discriminator="type")]
_ResultBlocks = Annotated[list[ResultBlock], Field(fail_fast=True)]


class ToolResultBlock(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_ResultBlocks, or_text(_ResultBlocks, _text_block)] = []
    is_error: bool = False


class AnthropicTool(Lenient):
    """One with a `type` of its own is run or defined by Anthropic, and is not offered to the model."""

    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = False


class ChangedTool(Lenient):
    name: str = ""
    definition: AnthropicTool | None = None


class ToolChangeBlock(Lenient):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


ContentBlock = Annotated[
    TextBlock | MediaBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock,
    Field(discriminator="type"),
]
_Blocks = Annotated[list[ContentBlock], Field(fail_fast=True)]
_TextBlocks = Annotated[list[TextBlock], Field(fail_fast=True)]


class OutputConfig(Strict):
    effort: Effort | None = None
    format: dict[str, Any] | None = None


class AnthropicMessage(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, or_text(_Blocks, _text_block)]
    output_config: OutputConfig = OutputConfig()


class Thinking(Lenient):
    """`budget_tokens` is a target that no open model can be given, so only `max_tokens` limits the reasoning."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesBody(Sampled):
    messages: Annotated[list[AnthropicMessage], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
    system: Annotated[_TextBlocks, or_text(_TextBlocks, _text_block)] = []
    tools: Annotated[list[AnthropicTool], Field(max_length=MOST_TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = None
    stop_sequences: Stops = []
    stream: bool = False
    context_management: Any = Field(None, description="Accepted, but the history is never edited.")

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        # Claude Code asks for several of Claude's models, whichever one it was told to use.
        if isinstance(model := given.get("model"), str) and model.startswith("claude-"):
            del given["model"]
        return renamed(super().respelled(given), {"stop": "stop_sequences"})

    def sampling(self, default_max_tokens: int | None) -> dict[str, Any]:
        return super().sampling(default_max_tokens) | {"stop": list(filter(None, self.stop_sequences))}
