"""What a chat template can show. Each fact is found when it is first needed, by rendering a small chat."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from ..loaders import QinferError
from ..text.tokenizer import Message, Tokenizer
from .formats import format_of

_QUESTION = {"role": "user", "content": "Hi"}
_BARE_TOOL = {"type": "function", "function": {"name": "probe_tool"}}
TOOL_DEFAULTS: dict[str, Any] = {"description": "", "parameters": {"type": "object", "properties": {}}}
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
        chat = [_QUESTION, {"role": "assistant", "content": "Hi"}, {"role": "system", "content": "probe_rule"}]
        return "probe_rule" in self._render([*chat, _QUESTION])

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
