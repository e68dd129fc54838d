"""Turns a request to Anthropic's API into the inner one."""

import json
import re
from collections.abc import Iterator
from typing import Literal

from ...chat.request import ChatRequest
from ..errors import ApiError
from ..replies import Json
from ..transcript import LEFT_OUT, Transcript, function_tool
from .protocol import (
    AnthropicMessage,
    MediaBlock,
    MessagesBody,
    ResultBlock,
    TextBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)

# Claude Code's first system block differs from request to request, and would defeat the prefix cache.
# A proxy may have joined it to the others, so only its line is dropped.
_BILLING = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_CHOICES: dict[str, Literal["auto", "none", "required"]] = {"any": "required", "tool": "required", "none": "none"}


def chat_request(body: MessagesBody) -> ChatRequest:
    transcript, choice = Transcript("messages"), body.tool_choice
    for block in body.system:
        transcript.add_text("system", _BILLING.sub("", block.text))
    for message in body.messages:
        _add_message(transcript, message)
    messages = transcript.messages()
    is_prefilled = (
        messages[-1]["role"] == "assistant" and bool(messages[-1]["content"]) and "tool_calls" not in messages[-1]
    )
    configs = (*(message.output_config for message in reversed(body.messages)), body.output_config)
    effort = next((config.effort for config in configs if config.effort), None)
    # Clients that have not asked for thinking expect the first block to be the text.
    thinks = body.thinking.type != "disabled" if body.thinking else effort not in (None, "none")
    return ChatRequest(
        messages=messages,
        tools=list(_tools(body)),
        tool_choice=_CHOICES.get(choice.type, "auto"),
        allowed_tools=[choice.name] if choice.type == "tool" else None,
        parallel_tool_calls=not (choice.disable_parallel_tool_use or choice.type == "tool"),
        thinking=thinks,
        reasoning_effort=effort,
        add_generation_prompt=not is_prefilled,
        continue_final_message=is_prefilled,
    )


def _add_message(transcript: Transcript, message: AnthropicMessage) -> None:
    # Templates want the results right after their calls.
    for block in sorted(message.content, key=lambda block: not isinstance(block, ToolResultBlock)):
        if isinstance(block, ThinkingBlock | ToolUseBlock) and message.role != "assistant":
            raise ApiError(400, f"A {message.role} message has {block.type}. Only an assistant's may.", "messages")
        match block:
            case TextBlock():
                transcript.add_text(message.role, block.text)
            case MediaBlock():
                if (text := _document_text(block)) is None:
                    raise transcript.refusal_of(block.type)
                transcript.add_text(message.role, text)
            case ThinkingBlock():
                transcript.add_reasoning(block.thinking)
            case ToolUseBlock():
                transcript.add_call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            case ToolResultBlock():
                text = "\n".join(map(_result_text, block.content))
                transcript.add_result(block.tool_use_id, f"Error: {text}" if block.is_error else text)


def _document_text(block: MediaBlock) -> str | None:
    match block.source:
        case {"type": "text", "data": str(text)}:
            return "\n".join(filter(None, (block.title, block.context, text)))
    return None


def _result_text(block: ResultBlock) -> str:
    if isinstance(block, ToolReferenceBlock):
        return f"The tool {block.tool_name} is now available."
    return block.text if isinstance(block, TextBlock) else _document_text(block) or LEFT_OUT


def _tools(body: MessagesBody) -> Iterator[Json]:
    """Yield the tools that the model may call by the end of the history. A deferred one must have been looked up."""
    tools = {tool.name: tool for tool in body.tools}
    # The model could never find deferred tools with Anthropic's own search.
    shows_all = any(tool.type.startswith("tool_search") for tool in body.tools)
    is_offered = {name: shows_all or not tool.defer_loading for name, tool in tools.items()}
    for block in (block for message in body.messages for block in message.content):
        if isinstance(block, ToolResultBlock):
            is_offered |= {each.tool_name: True for each in block.content if isinstance(each, ToolReferenceBlock)}
        elif isinstance(block, ToolChangeBlock):
            if added := block.tool.definition:
                tools[added.name] = added
            is_offered[added.name if added else block.tool.name] = block.type == "tool_addition"
    for name, tool in tools.items():
        if tool.type == "function" or (tool.type == "custom" and not name):
            raise ApiError(400, 'A tool must be in the form {"name": ..., "input_schema": {...}}.', "tools")
        if name and tool.type == "custom" and is_offered[name]:
            yield function_tool(name, tool.description, tool.input_schema, tool.strict)
