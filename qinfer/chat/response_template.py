"""Reads an answer with the `response_template` of the checkpoint, for formats that `formats.py` does not have."""

import json
from collections.abc import Mapping
from typing import Any

from ..loaders import QinferError, first_line
from ..outputs import FinishReason
from ..text.tokenizer import REASONING_FIELDS
from .events import Reasoning, Text
from .parser import Expected, Parser


class ResponseTemplateParser(Parser):
    """transformers does the parsing. It gives a call only once that is whole."""

    def __init__(self, expected: Expected, template: Mapping[str, Any], prompt_tail: str) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        super().__init__(expected.has_one_call)
        tools = [{"name": tool.name, "parameters": tool.parameters} for tool in expected.tools.values()]
        try:
            self._inner: Any = ResponseParser(template, prompt_tail, tools=tools)
        except (ValueError, TypeError, KeyError) as error:
            raise QinferError(
                f"The model's response_template is not valid ({first_line(error)}). Correct its tokenizer_config.json."
            ) from None
        self._takes_calls, self._raw_call, self._is_at_start = bool(tools), "", True

    def _advance(self, text: str, finish_reason: FinishReason | None) -> None:
        # An error loses the events of all that was fed with it, so the result would depend on the size of the pieces.
        for character in text:
            if self._inner is None:
                self._say(Text, character)
            elif not self._try(lambda: self._inner.feed(character)):  # noqa: B023
                self._say(Text, self._raw_call)
        if finish_reason and self._inner is not None:
            self._is_cut_off = not self._try(lambda: self._inner.finalize()[1]) and bool(self._raw_call)

    def _try(self, step: Any) -> bool:
        try:
            for event in step():
                self._take(event)
        # It raises on a call that is broken or cut off.
        except (ValueError, TypeError, KeyError, SyntaxError, RecursionError):
            self._inner = None
        return self._inner is not None

    def _take(self, event: Mapping[str, Any]) -> None:
        field, text = event["field"], event.get("text", "")
        if event["type"] == "region_open":
            self._held, self._raw_call, self._is_at_start = "", "", True
        elif field != "tool_calls" or not self._takes_calls:
            text = text.lstrip("\n") if self._is_at_start else text
            self._is_at_start &= not text
            self._say(Reasoning if field in REASONING_FIELDS else Text, text, "\n")
        elif event["type"] == "region_chunk":
            self._raw_call += text
        else:
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                function = call["function"]
                self._begin_call(str(function["name"]))
                arguments = function.get("arguments") or {}
                self._add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
            self._raw_call = ""
