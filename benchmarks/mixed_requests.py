"""Requests of every API and kind for the endurance benchmark, and what their answers say, whole or streamed."""

import json
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

Json = dict[str, Any]
Job = tuple[str, Json]
# Which answer it belongs to, whether it is of its text or of a call, and the piece itself.
Piece = tuple[int, str, Any]

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
KOBOLD, KOBOLD_STREAM = "/api/v1/generate", "/api/extra/generate/stream"
# With this template and a grammar, any model calls tools in Hermes's format.
TEMPLATE = (
    "{% for tool in tools or [] %}Tool: {{ tool.function.name }}. {% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
    '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>'
    "{% endfor %} {% endfor %}assistant:"
)
_WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "café", "日本", "42"]
_CHOICES = _WORDS[:4]
_SCHEMA = {
    "type": "object",
    "properties": {"word": {"enum": _CHOICES}},
    "required": ["word"],
    "additionalProperties": False,
}
_SAMPLERS: list[Json] = [
    {},
    {},
    {"stop": ["e "]},
    {"top_p": 0.8, "frequency_penalty": 1},
    {"dry_multiplier": 0.8, "xtc_probability": 0.5, "banned_strings": ["the"]},
    {"typical": 0.9, "top_n_sigma": 2, "rep_pen": 1.2, "rep_pen_range": 8},
    {"guided_choice": _CHOICES},
]
_HI = [{"role": "user", "content": "Hi"}]
BAD: list[tuple[str, Json | str]] = [
    (COMPLETIONS, "{"),
    (MESSAGES, "[" * 5000),
    (COMPLETIONS, {"prompt": [10**9]}),
    (COMPLETIONS, {"prompt": [1] * 1000}),
    (COMPLETIONS, {"prompt": "Hi", "n": 10**6}),
    (CHAT, {"messages": _HI, "guided_json": {"type": "array", "uniqueItems": True}}),
    (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}),
    (RESPONSES, {"input": "Hi " * 1000}),
    (MESSAGES, {"messages": _HI, "tool_choice": {"type": "any"}}),
    (KOBOLD, {"prompt": "Hi", "temperature": -1}),
]


def good_job(seed: int) -> Job:
    generator, path = random.Random(seed), (CHAT, COMPLETIONS, RESPONSES, MESSAGES, KOBOLD)[seed % 5]
    # One of three openings, so that prefixes are shared.
    opening = random.Random(seed % 3).choices(_WORDS, k=generator.choice([0, 10]))
    text = " ".join(opening + generator.choices(_WORDS, k=1 + seed % 7))
    body: Json = {"max_tokens": generator.randint(1, 20), "seed": seed, "temperature": generator.choice([0, 1])}
    if path in (CHAT, RESPONSES, MESSAGES) and generator.random() < 0.4:
        return path, body | {"max_tokens": 40} | _with_a_call(path, text)
    body |= generator.choice([*_SAMPLERS, {"n": 2}] if path in (CHAT, COMPLETIONS) else _SAMPLERS)
    if path in (CHAT, MESSAGES):
        return path, body | {"messages": [{"role": "user", "content": text}]}
    more = generator.choice([{}, {"echo": True, "logprobs": 2}]) if path == COMPLETIONS else {}
    return path, body | more | {"input" if path == RESPONSES else "prompt": text}


def _with_a_call(path: str, text: str) -> Json:
    """Return a chat that has a call and its result, and requires another."""
    question, tool, arguments = {"role": "user", "content": text}, {"name": "pick", "strict": True}, {"word": "fox"}
    call = {"name": "pick", "arguments": json.dumps(arguments)}
    turns: list[Json]
    if path == MESSAGES:
        turns = [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "pick", "input": arguments}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Again."}]},
        ]
        choice = {"type": "tool", "name": "pick"}
        return {"messages": [question, *turns], "tools": [tool | {"input_schema": _SCHEMA}], "tool_choice": choice}
    function, once = tool | {"parameters": _SCHEMA}, {"tool_choice": "required", "parallel_tool_calls": False}
    if path == RESPONSES:
        turns = [
            {"type": "function_call", "call_id": "1", **call},
            {"type": "function_call_output", "call_id": "1", "output": "Again."},
        ]
        return {"input": [question, *turns], "tools": [{"type": "function", **function}], **once}
    turns = [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "Again."},
    ]
    return {"messages": [question, *turns], "tools": [{"type": "function", "function": function}], **once}


def as_stream(path: str, body: Json) -> Job:
    return (KOBOLD_STREAM, body) if path == KOBOLD else (path, body | {"stream": True})


def said_in(replies: Iterable[Json]) -> dict[tuple[int, str], object]:
    """Join a whole response, or the events of a stream, into each answer's text, call and ending."""
    found = defaultdict[tuple[int, str], str](str)
    for index, kind, piece in (piece for reply in replies for piece in _pieces_of(reply) if piece[2]):
        found[index, kind] += piece
    said: dict[tuple[int, str], object] = {key: text for key, text in found.items() if key[1] != "arguments"}
    for index in (index for index, kind in found if kind == "call"):
        said[index, "arguments"] = {}  # which is what Anthropic's API has for a call that is cut off
        with suppress(ValueError):
            said[index, "arguments"] = json.loads(found.get((index, "arguments"), ""))
    return said


def is_valid(job: Job, said: dict[tuple[int, str], object]) -> bool:
    """True if the answer has ended, and has kept to any format that it had the tokens for."""
    (_, body), ending = job, said.get((0, "ending"))
    if ending in ("length", "incomplete", "max_tokens"):
        return True
    if "tools" in body:
        return said.get((0, "call")) == "pick" and said[0, "arguments"] in [{"word": each} for each in _CHOICES]
    return bool(ending) and ("guided_choice" not in body or "echo" in body or said.get((0, "text")) in _CHOICES)


def _pieces_of(reply: Json) -> Iterator[Piece]:
    match reply:
        case {"choices": choices}:
            for choice in choices:
                index, message = choice["index"], choice.get("delta") or choice.get("message") or {}
                yield index, "text", choice.get("text") or message.get("content")
                for call in message.get("tool_calls", ()):
                    yield index, "call", call["function"].get("name")
                    yield index, "arguments", call["function"]["arguments"]
                yield index, "ending", choice["finish_reason"]
        case {"results": [{"text": text, "finish_reason": ending}]} | {"token": text, "finish_reason": ending}:
            yield from ((0, "text", text), (0, "ending", ending))
        case {"output": parts, "status": ending} | {"content": parts, "stop_reason": ending}:
            yield from (piece for part in parts for piece in _pieces_of(part))
            yield 0, "ending", ending
        case {"type": "function_call", "name": name, "arguments": arguments}:
            yield from ((0, "call", name), (0, "arguments", arguments))
        case {"type": "tool_use", "name": name, "input": arguments}:
            yield from ((0, "call", name), (0, "arguments", json.dumps(arguments)))
        case {"type": "response.output_item.added", "item": {"name": name}} | {"content_block": {"name": name}}:
            yield 0, "call", name
        case {"type": "response.function_call_arguments.delta", "delta": text} | {"delta": {"partial_json": text}}:
            yield 0, "arguments", text
        case {"type": "message", "content": [{"text": text}]} | {"type": "text", "text": text}:
            yield 0, "text", text
        case {"type": "response.output_text.delta", "delta": text} | {"delta": {"text": text}}:
            yield 0, "text", text
        case {"response": {"status": "completed" | "incomplete" as ending}} | {"delta": {"stop_reason": ending}}:
            yield 0, "ending", ending
