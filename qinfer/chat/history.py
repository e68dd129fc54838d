"""Puts a chat's messages in the form that its template can show, so that nothing in them is lost or refused."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..loaders import QinferError
from ..text.tokenizer import REASONING_FIELDS, Message, check_messages, text_of
from .formats import HERMES, CallFormat
from .template import Template

Json = dict[str, Any]

# What is said in a turn that a template needs and the chat lacks.
_NOTHING = "..."

# This goes before a template that leaves out earlier reasoning or calls, and writes them into the content. It has to
# be done in Jinja, because a marker that comes from a message is encoded as letters.
_PROLOGUE = """\
{%- set rewritten = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set thought = THINK ~ message.inline_reasoning ~ THOUGHT if message.inline_reasoning else '' %}
    {%- set calls = message.inline_calls | default([]) | map('join', MIDDLE) | join(BETWEEN) %}
    {%- set calls = OPENING ~ calls ~ CLOSING if calls else '' %}
    {%- set text = message.content or '' %}
    {%- set content = thought ~ text ~ (PADDING if calls and text else '') ~ calls %}
    {%- set rewritten.messages = rewritten.messages + [dict(message, content=content) if content else message] %}
{%- endfor %}
{%- set messages = rewritten.messages %}{{- '' }}"""


def adapt_history(messages: Sequence[Message], template: Template) -> list[Json]:
    check_messages(messages)
    adapted = [{**message, "content": text_of(message.get("content")) or ""} for message in messages]
    if any(message["role"] == "system" for message in adapted[1:]) and not template.shows_later_system_messages:
        adapted = _with_one_system_message(adapted)
    if any(message.get("tool_calls") or message["role"] == "tool" for message in adapted):
        adapted = [each for turn in _turns(adapted) for each in _adapt_calls(turn[0], turn[1:], template)]
        if not template.shows_results:
            adapted = _as_user_text(adapted, "tool", start=0)
    if (alternating := _alternating(adapted)) != adapted:
        adapted = alternating if template.needs_alternating_roles else adapted
    if (adapted[0]["role"], adapted[-1]["role"]) == ("system", "tool"):
        adapted = adapted if template.shows_system_message_before_results else _system_in_last_question(adapted)
    for message in adapted:
        if not message.get("tool_calls"):  # templates test for the key
            message.pop("tool_calls", None)
        if (reasoning := _reasoning_of(message)) and template.needs_reasoning_in_content:
            message["inline_reasoning"] = reasoning
        elif _is_answer(message) and not message["content"] and not template.takes_empty_answers:
            message["content"] = _NOTHING
    return adapted


def prologue_for(messages: Sequence[Message], template: Template) -> str:
    """Return the Jinja that has to go before the template for these adapted messages, if any."""
    if not any("inline_reasoning" in message or "inline_calls" in message for message in messages):
        return ""
    reasoning, calls = template.format.reasoning, _inline_format(template)
    markers = {"THINK": reasoning.opening, "THOUGHT": reasoning.closing.replace("\n\n", "\n")}
    markers |= {"PADDING": calls.padding, "OPENING": calls.opening + calls.before_name, "MIDDLE": calls.after_name}
    markers["BETWEEN"] = calls.after_arguments + (calls.between or "") + calls.before_name
    markers["CLOSING"] = calls.after_arguments + calls.closing
    return re.sub("|".join(markers), lambda found: json.dumps(markers[found[0]]), _PROLOGUE)


def _turns(messages: list[Json]) -> Iterator[list[Json]]:
    """Yield each message with the tool results that follow it."""
    starts = [at for at, message in enumerate(messages) if message["role"] != "tool" or not at]
    return (messages[start:stop] for start, stop in itertools.pairwise([*starts, len(messages)]))


def _adapt_calls(message: Json, results: list[Json], template: Template) -> list[Json]:
    if not (given := message.get("tool_calls")):
        # A client that drops the oldest messages may leave a result without its call.
        turn = [message, *results]
        has_results = turn[-1]["role"] == "tool"
        return _as_user_text(turn, "tool", 0) if has_results and not template.shows_results_without_calls else turn
    if not (isinstance(given, Sequence) and all(map(_is_call, given))):
        raise QinferError('tool_calls must be a list such as [{"function": {"name": "f", "arguments": "{}"}}].')
    calls = [_adapt_call(call, template) for call in given]
    # Few templates show ids, so only the order tells the model which result is whose.
    places = {str(call["id"]): place for place, call in enumerate(calls) if call.get("id")}
    results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
    if template.format.calls and template.format.calls.has_short_ids:
        for holder, key in (*((call, "id") for call in calls), *((result, "tool_call_id") for result in results)):
            holder[key] = _short_id(str(holder.get(key)))

    message |= {"tool_calls": calls}
    if not template.type_of_arguments:
        key = _inline_format(template).arguments_key
        message["inline_calls"] = [_inline_pieces(call["function"], key) for call in calls]
    *before, message = _with_text_in_place(message, template)
    if len(calls) == 1 or template.shows_parallel_calls:
        return [*before, message, *results]
    singles = [message | {"tool_calls": calls[:1]}]
    singles += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return before + [each for pair in itertools.zip_longest(singles, results) for each in pair if each]


def _is_call(call: object) -> bool:
    return isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping)


def _with_text_in_place(message: Json, template: Template) -> list[Json]:
    """Move the text of a message with calls to where the template shows it."""
    if not (text := message["content"]):
        return [message]
    place, reasoning = template.place_of_text_beside_calls, _reasoning_of(message)
    if place == "message":
        return [{"role": "assistant", "content": text}, message | {"content": ""}]
    if place == "reasoning" or (reasoning and not template.takes_text_with_reasoned_calls):
        thought = f"{reasoning}\n\n{text}" if reasoning else text
        return [message | dict.fromkeys(REASONING_FIELDS, thought) | {"content": ""}]
    return [message]


def _adapt_call(call: Mapping[str, Any], template: Template) -> Json:
    function = call.get("function", call)
    given = function.get("arguments")
    written: object = (arguments := as_object(given))
    if arguments and isinstance(given, str) and template.takes_arguments_as_text:
        written = given  # the cache has it with the model's own spacing
    elif template.type_of_arguments is str:
        written = json.dumps(arguments, ensure_ascii=False)
    return {"type": "function", **call, "function": {**function, "arguments": written}}


def as_object(arguments: object) -> Mapping[str, Any]:
    """A call that was broken or cut off is shown with no arguments. A refusal would end the chat for good."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments, str):
            arguments = json.loads(arguments, strict=False)
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()  # it may have half of a surrogate pair
        if isinstance(arguments, Mapping):
            return arguments
    return {}


def _short_id(given: str) -> str:
    is_short = len(given) == 9 and given.isascii() and given.isalnum()
    return given if is_short else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _inline_format(template: Template) -> CallFormat:
    calls = template.format.calls
    return calls if calls and calls.opening and not calls.arguments else HERMES


def _inline_pieces(function: Json, arguments_key: str) -> list[str]:
    name, arguments = function.get("name", ""), function["arguments"]
    if arguments_key:
        return [json.dumps({"name": name, arguments_key: arguments}, ensure_ascii=False)]
    return [name, json.dumps(arguments, ensure_ascii=False)]


def _reasoning_of(message: Message) -> str | None:
    return next(filter(None, map(message.get, REASONING_FIELDS)), None)


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    """Join the first system messages. Later ones stay in place, since moving them would change the cached prefix."""
    first = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    joined = [first[0] | {"content": _joined(first)}] if first else []
    return _as_user_text([*joined, *messages[len(first) :]], "system", start=1)


def _as_user_text(messages: list[Json], role: str, start: int) -> list[Json]:
    """Give the user the messages of a role. They join the user's own, as some templates need the roles to alternate."""
    result = messages[:start]
    for is_users, group in itertools.groupby(messages[start:], lambda message: message["role"] in (role, "user")):
        run = list(group)
        if is_users and any(message["role"] == role for message in run):
            before = [result.pop()] if result and result[-1]["role"] == "user" else []
            run = [{"role": "user", "content": _joined(before + run)}]
        result += run
    return result


def _alternating(messages: list[Json]) -> list[Json]:
    """Make the user and the assistant take turns. Calls and their results are a part of the assistant's turn."""
    result: list[Json] = []
    is_asked = False
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role in ("user", "assistant"):
            # An agent's user may speak again right after a result, and a role-play opens with the assistant.
            if is_asked == (role == "user"):
                result.append({"role": "assistant" if is_asked else "user", "content": _NOTHING})
            if len(run) > 1:
                calls = [call for message in run for call in message.get("tool_calls") or ()]
                run = [run[-1] | {"content": _joined([each for each in run if each["content"]]), "tool_calls": calls}]
            is_asked = not (_is_answer(run[0]) or "inline_calls" in run[0])
        result += run
    return result


def _is_answer(message: Json) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")


def _system_in_last_question(messages: list[Json]) -> list[Json]:
    if not (last := max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)):
        return messages
    question = messages[last] | {"content": _joined([messages[0], messages[last]])}
    return [*messages[1:last], question, *messages[last + 1 :]]


def _joined(messages: list[Json]) -> str:
    return "\n\n".join(message["content"] for message in messages)
