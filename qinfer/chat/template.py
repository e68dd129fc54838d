"""What a chat template can show. Each fact is found when it is first needed, by rendering a small chat."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from ..loaders import QinferError
from ..text.tokenizer import Message, Tokenizer
from .formats import format_of

_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": "Hi"}
_RULE = {"role": "system", "content": "probe_rule"}
_BARE_TOOL = {"type": "function", "function": {"name": "probe_tool"}}
TOOL_DEFAULTS: dict[str, Any] = {"description": "", "parameters": {"type": "object", "properties": {}}}
_STRING = {"type": "string", "description": "probe_schema"}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool"} | TOOL_DEFAULTS}]


class Template:
    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        self._tokenizer, self.text, self.format = tokenizer, text, format_of(text)
        self.mentions_reasoning = bool(self.format.channels) or self.format.reasoning.opening.strip() in text

    @cached_property
    def place_of_tools(self) -> Literal["tools", "xml_tools", "message"] | None:
        """The variable in which it takes tools. Phi-4-mini takes them in the system message."""
        if "probe_tool" in self._render([_QUESTION], tools=_TOOLS):
            return "tools"
        if "probe_tool" in self._render([_QUESTION], xml_tools=_TOOLS):
            return "xml_tools"
        system = {"role": "system", "content": "", "tools": "probe_tool"}
        return "message" if "probe_tool" in self._render([system, _QUESTION]) else None

    @cached_property
    def needs_whole_tools(self) -> bool:
        """True if it fails on a tool that has no description or no parameters."""
        return self.place_of_tools == "tools" and not self._render([_QUESTION], tools=[_BARE_TOOL])

    @cached_property
    def needs_plain_schemas(self) -> bool:
        """True if it writes schemas in a notation of its own, which has no references or unions."""
        schema = {"properties": {"a": {"$ref": "#/$defs/b"}, "c": {"type": ["string", "null"]}}}
        return self._shows_schema({}, "probe_tool") and not self._shows_schema(schema | {"$defs": {"b": _STRING}})

    @cached_property
    def shows_any_name_of_parameter(self) -> bool:
        return self._shows_schema({"properties": {"description": _STRING}})

    @cached_property
    def type_of_arguments(self) -> type | None:
        """How it takes the arguments of earlier calls: as a dict or a str. None if it leaves the calls out."""
        return next((kind for kind in (dict, str) if "probe_value0" in self._render(_turn(1, kind))), None)

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        kind = self.type_of_arguments
        return bool(kind) and self._render(_turn(1, str)) == self._render(_turn(1, kind))

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return not self.type_of_arguments or "probe_value1" in self._render(_turn(2, self.type_of_arguments))

    @cached_property
    def shows_results(self) -> bool:
        return "probe_result" in self._render(_turn(1, self.type_of_arguments))

    @cached_property
    def shows_results_without_calls(self) -> bool:
        return "probe_result" in self._render([_QUESTION, _ANSWER, {"role": "tool", "content": "probe_result"}])

    @cached_property
    def shows_system_message_before_results(self) -> bool:
        """Mistral's older templates put it in the last message, and only if that is the user's."""
        chats = ([_QUESTION], _turn(1, self.type_of_arguments))
        at_first, later = ("probe_rule" in self._render([_RULE, *chat]) for chat in chats)
        return later or not at_first

    @cached_property
    def place_of_text_beside_calls(self) -> Literal["content", "reasoning", "message"]:
        """Where it shows an answer's text ahead of that answer's calls. If it has no such place, the text is lost."""
        kind = self.type_of_arguments
        question, *rest = _turn(1, kind)
        chats: dict[Literal["content", "reasoning", "message"], list[Message]] = {
            "content": _turn(1, kind, "probe_text"),
            "reasoning": _turn(1, kind, reasoning_content="probe_text"),
            "message": [question, _ANSWER | {"content": "probe_text"}, *rest, _ANSWER, _QUESTION],
        }
        places = (place for place, chat in chats.items() if self._shows(chat, "probe_text", "probe_value0"))
        return next(places, "content")

    @cached_property
    def needs_alternating_roles(self) -> bool:
        return bool(self._render([_QUESTION, _ANSWER, _QUESTION])) and not self._render([_QUESTION, _QUESTION])

    @cached_property
    def takes_empty_answers(self) -> bool:
        return bool(self._render([_QUESTION, _ANSWER | {"content": ""}, _QUESTION]))

    @cached_property
    def takes_text_with_reasoned_calls(self) -> bool:
        kind = self.type_of_arguments
        return not kind or bool(self._render(_turn(1, kind, "Hi", reasoning_content="Hm")))

    @cached_property
    def needs_reasoning_in_content(self) -> bool:
        """True if its model reasons, and it neither shows earlier reasoning nor writes an empty one instead."""
        answer = {"role": "assistant", "content": "Hi", "reasoning_content": "probe_thought"}
        chats = ([_QUESTION, answer], _turn(1, self.type_of_arguments, reasoning_content="probe_thought"))
        if not self.mentions_reasoning or any("probe_thought" in self._render(chat) for chat in chats):
            return False
        closing = self.format.reasoning.closing.strip()
        return self._render([_QUESTION, answer, _QUESTION]).count(closing) == self._render([_QUESTION]).count(closing)

    @cached_property
    def shows_later_system_messages(self) -> bool:
        """True if they stay in place. DeepSeek's templates move them to the top, and some keep only the last."""
        chat = [_QUESTION, _ANSWER | {"content": "probe_text"}, _RULE, _QUESTION]
        return self._shows(chat, "probe_text", "probe_rule")

    @cached_property
    def thinking_switch(self) -> str | None:
        def has_effect(name: str) -> bool:
            return self._render([_QUESTION], **{name: True}) != self._render([_QUESTION], **{name: False})

        return next(filter(has_effect, ("enable_thinking", "thinking")), None)

    @cached_property
    def always_thinks(self) -> bool:
        """True if it has no switch, and yet asks for reasoning or opens it."""
        asks = self.format.channels or self.format.reasoning.opening.strip() in self._render([_QUESTION])
        return bool(asks) and not self.thinking_switch

    def _shows(self, messages: Sequence[Message], first: str, second: str) -> bool:
        return second in self._render(messages).partition(first)[2]

    def _shows_schema(self, schema: dict[str, Any], sign: str = "probe_schema") -> bool:
        function = {"name": "probe_tool", "description": "", "parameters": TOOL_DEFAULTS["parameters"] | schema}
        return sign in self._render([_QUESTION], tools=[{"type": "function", "function": function}])

    def _render(self, messages: Sequence[Message], **options: Any) -> str:
        options |= {"chat_template": self.text, "add_generation_prompt": True}
        # A template that is only for tools may fail without any.
        for attempt in (options, {"tools": _TOOLS} | options):
            with suppress(QinferError):
                return self._tokenizer.render_chat(messages, **attempt)
        return ""


def _turn(count: int, kind: type | None, content: str = "", **fields: str) -> list[Message]:
    """Return a question, some calls and their results."""
    calls, results = [], []
    for index in range(count):
        arguments = f'{{"a": "probe_value{index}"}}' if kind is str else {"a": f"probe_value{index}"}
        function = {"name": "probe_tool", "arguments": arguments}
        calls.append({"id": f"{index:09}", "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": f"{index:09}", "content": "probe_result"})
    return [_QUESTION, {"role": "assistant", "content": content, "tool_calls": calls, **fields}, *results]
