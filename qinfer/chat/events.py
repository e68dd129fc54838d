"""What an answer is made of. A parser yields these as the text comes, and each API puts them in its own shape."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """The start of a tool call. Its `Arguments` follow at once, before any other event."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """A piece of the JSON text of a call's arguments."""

    index: int
    text: str


Event = Reasoning | Text | Call | Arguments


def message_of(events: Iterable[Event]) -> dict[str, Any]:
    """Join a whole answer's events into a message in OpenAI's shape, which can go back into the history."""
    reasoning, text, calls = [], [], list[tuple[Call, list[str]]]()
    for event in events:
        match event:
            case Reasoning():
                reasoning.append(event.text)
            case Text():
                text.append(event.text)
            case Call():
                calls.append((event, []))
            case Arguments():
                calls[event.index][1].append(event.text)
    message: dict[str, Any] = {"role": "assistant", "content": "".join(text) if text or not calls else None}
    if reasoning:
        message["reasoning_content"] = "".join(reasoning)
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": "".join(pieces)}}
            for call, pieces in calls
        ]
    return message
