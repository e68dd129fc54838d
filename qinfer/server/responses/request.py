"""Turns a request to the Responses API into the inner one."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from ...chat.request import ChatRequest
from ..errors import ApiError
from ..replies import Json
from ..transcript import LEFT_OUT, Transcript
from .protocol import CallItem, MediaPart, MessageItem, Part, ReasoningItem, ResponsesBody, ResultItem
from .tools import INPUT, flat_name


def chat_request(body: ResponsesBody, functions: list[Json]) -> ChatRequest:
    transcript = Transcript("input")
    transcript.add_text("system", body.instructions or "")
    for item in body.input:
        match item:
            case MessageItem():
                if medium := next((part for part in item.content if isinstance(part, MediaPart)), None):
                    raise transcript.refusal_of(medium.type)
                transcript.add_text("system" if item.role == "developer" else item.role, _text_of(item.content))
            case ReasoningItem():
                transcript.add_reasoning(_text_of(item.content or item.summary))
            case CallItem():
                given = {INPUT: item.input} if item.type == "custom_tool_call" else item.arguments
                arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
                transcript.add_call(item.call_id, flat_name(item.namespace, item.name), arguments)
            case ResultItem():
                transcript.add_result(item.call_id, _text_of(item.output))
    choice, allowed = _tool_choice(body.tool_choice)
    return ChatRequest(
        messages=transcript.messages(),
        tools=functions,
        tool_choice=choice,
        allowed_tools=allowed,
        # Naming a function asks for one call of it.
        parallel_tool_calls=body.parallel_tool_calls and not (allowed and "name" in body.tool_choice),
        thinking=body.reasoning.enabled,
        reasoning_effort=body.reasoning.effort,
    )


def _text_of(parts: Iterable[Part]) -> str:
    return "\n".join(LEFT_OUT if isinstance(part, MediaPart) else part.text for part in parts)


def _tool_choice(given: Any) -> tuple[Literal["auto", "none", "required"], list[str] | None]:
    match given:
        case "auto" | "none" | "required":
            return given, None
        case {"type": "function" | "custom", "name": str(name)}:
            return "required", [flat_name(str(given.get("namespace") or ""), name)]
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return mode, [name for tool in tools for name in _tool_choice(tool)[1] or ()]
    raise ApiError(
        400,
        'tool_choice must be "auto", "none", "required", {"type": "function", "name": ...}, or '
        '{"type": "allowed_tools", "mode": ..., "tools": [...]}.',
        "tool_choice",
    )
