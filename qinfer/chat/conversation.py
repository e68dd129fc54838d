"""One chat request on its way through a model: its prompt, the format that its answers must keep, and their parsers."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ..config.structured_outputs import StructuredOutputsParams
from ..engine.detokenizer import Completion
from ..engine.engine import Engine
from ..engine.grammars import schema_text
from ..loaders import QinferError
from ..sampling_params import SamplingParams
from ..text.tokenizer import Tokenizer
from ..worker.messages import Token
from .call_grammar import CallGrammar, strict_refusal
from .events import message_of
from .formats import Channels, markers_in
from .parser import Expected, FormatParser, Parser, Start
from .prompt import Prompt
from .request import ChatError, ChatRequest, Tool
from .response_template import ResponseTemplateParser
from .template import Template

# No template opens an answer with more tokens than this.
_TAIL_TOKENS = 64
# llguidance's errors name and quote lines of a grammar, which the user of a tool has never seen.
_PLACE_IN_GRAMMAR = re.compile(r"^(at )?\d+\(\d+\): | \d+ \| .*")


class Chats:
    """Starts conversations with one model, and remembers what was found out about its templates."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._templates = functools.lru_cache(8)(lambda text: Template(engine.tokenizer, text))

    def start(self, request: ChatRequest, chat_template: str | None = None) -> "Conversation":
        text, tools = "", None if request.tool_choice == "none" else list(request.tools) or None
        with suppress(ValueError):  # rendering says that there is no template
            text = self._engine.tokenizer.inner.get_chat_template(chat_template, tools)
        return Conversation(self._engine, self._templates(text), request)


class Conversation:
    def __init__(self, engine: Engine, template: Template, request: ChatRequest) -> None:
        self._engine, self._tokenizer, self._template, self._request = engine, engine.tokenizer, template, request
        self._format = template.format
        own = getattr(self._tokenizer.inner, "response_template", None)
        self._response_template = None if self._format.calls else own
        self._tools = _callable_tools(request)
        self.prompt = Prompt(self._tokenizer, template, request)
        self._tail, self._expected = "", Expected(self._format, "either", {})

    def check_tools(self) -> None:
        """Refuse tools if the model's calls could not be told from its text."""
        if self._tools and not (self._format.calls or self._response_template):
            raise ChatError(
                "This model's chat template has no format of tool calls that qinfer knows. "
                "Leave out tools, or use another model or --chat-template.",
                "tools",
            )

    def prepare(self, prompt: Sequence[int], params: SamplingParams) -> list[Completion]:
        """Return the completions to generate. Their text is for `parser`, and keeps the markers that it needs."""
        completions = self.prepare_plain(prompt, params)
        return completions if self._marking is self._tokenizer else list(map(self._keeping_markers, completions))

    def prepare_plain(self, prompt: Sequence[int], params: SamplingParams) -> list[Completion]:
        """Return completions whose text is as any other's. They are for `message_of`."""
        self._engine.check_prompt(prompt)
        self._tail = self._tokenizer.decode(prompt[-_TAIL_TOKENS:], skip_special_tokens=False)
        asked, tools = params.structured_outputs, list(self._tools.values())
        assert asked is None or isinstance(asked, StructuredOutputsParams)
        needs_grammar = self._request.tool_choice == "required" or any(tool.is_strict or asked for tool in tools)
        is_constrained = bool(asked or needs_grammar)
        start, has_one_call = self._start(is_constrained), not self._request.parallel_tool_calls
        self._expected = Expected(self._format, start, self._tools, has_one_call, is_constrained, bool(asked))
        if self._response_template:
            self.parser()  # a bad one is refused now
        if needs_grammar:
            return self._prepare_for_calls(prompt, params, asked)
        if asked and start != "text":
            channels = self._format.channels
            asked = _in_text_channel(asked, channels) if channels else self._after_reasoning(asked)
            params = dataclasses.replace(params, structured_outputs=asked)
        return self._engine.prepare(prompt, params)

    def parser(self) -> Parser:
        """Return a new parser, for one of the answers that were prepared."""
        if self._response_template:
            return ResponseTemplateParser(self._expected, self._response_template, self._tail)
        if self._request.leaves_reasoning_in_text and not self._format.channels:
            return FormatParser(dataclasses.replace(self._expected, start="text", has_format=False))
        return FormatParser(self._expected)

    def message_of(self, completion: Completion) -> dict[str, Any]:
        """Take apart an answer of `prepare_plain`, as far as it has come."""
        output, marked = completion.output, completion
        if self._marking is not self._tokenizer and completion.params.detokenize:
            marked = self._keeping_markers(completion)
            for count, token in enumerate(output.token_ids, 1):
                if not marked.output.finished():
                    marked.add(Token(token, output.finish_reason if count == len(output.token_ids) else None))
        return message_of(self.parser().feed(marked.output.text, output.finish_reason or "length"))

    @functools.cached_property
    def _marking(self) -> Tokenizer:
        """The tokenizer that does not skip those of the format's markers that are special tokens."""
        if self._response_template:
            return self._tokenizer.keeping(json.dumps(self._response_template, ensure_ascii=False).replace("\\", ""))
        calls = self._format.calls if self._tools else None
        return self._tokenizer.keeping(markers_in((self._format.reasoning, self._format.channels, calls)))

    def _keeping_markers(self, plain: Completion) -> Completion:
        return Completion(plain.output.index, plain.prompt, plain.params, self._marking, plain.max_length)

    def _start(self, is_constrained: bool) -> Start:
        opening, closing = self._format.reasoning.opening.strip(), self._format.reasoning.closing.strip()
        if self._request.continue_final_message and (begun := self.prompt.final_text):
            return "reasoning" if begun.rfind(opening) > begun.rfind(closing) else "text"
        if self._format.channels:
            return "either"
        if self._tail.rstrip().endswith(opening):
            return "reasoning"
        may_reason = self._template.mentions_reasoning and not self._tail.rstrip().endswith(closing)
        return "text" if is_constrained and not may_reason else "either"

    def _after_reasoning(self, asked: StructuredOutputsParams) -> StructuredOutputsParams:
        reasoning, start = self._format.reasoning, self._expected.start
        if start == "text" or self._format.channels:  # a grammar of calls has the channels in it
            return asked
        return asked._after_reasoning(
            reasoning.closing.strip(), reasoning.opening.rstrip() if start == "either" else ""
        )

    def _prepare_for_calls(
        self, prompt: Sequence[int], params: SamplingParams, asked: StructuredOutputsParams | None
    ) -> list[Completion]:
        must_call, tools = self._request.tool_choice == "required", list(self._tools.values())
        if not self._format.calls:
            raise ChatError(
                "qinfer cannot enforce this model's format of tool calls. "
                'Use the tool_choice "auto", with no strict tools and no response format.',
                "tool_choice" if must_call else "tools",
            )
        grammar = CallGrammar(
            format=self._format,
            added_tokens=self._tokenizer.added_tokens,
            must_call=must_call,
            has_one_call=self._expected.has_one_call,
            text_schema=_schema_of(asked) if asked and not must_call else None,
        )

        def prepare(text: str) -> list[Completion]:
            outputs = self._after_reasoning(StructuredOutputsParams(grammar=text))
            return self._engine.prepare(prompt, dataclasses.replace(params, structured_outputs=outputs))

        if must_call and not all(tool.is_strict for tool in tools):
            with suppress(QinferError):  # only a strict tool is ever refused for its schema
                return prepare(grammar.text(tools, guides_all=True))
        text = grammar.text(tools, guides_all=False)
        try:
            return prepare(text)
        except QinferError:
            _blame_a_tool(dataclasses.replace(grammar, text_schema=None), tools, prepare)
            raise


def _in_text_channel(asked: StructuredOutputsParams, channels: Channels) -> StructuredOutputsParams:
    """Left to itself, the model may answer under another header, such as gpt-oss's for JSON or for a preamble."""
    return asked._after_reasoning(channels.ends[0], channels.reasoning.opening, channels.start, channels.text_header)


def _blame_a_tool(grammar: CallGrammar, tools: Sequence[Tool], prepare: Callable[[str], object]) -> None:
    """Raise an error that names the strict tool whose schema is at fault, if there is one. It is found by halving."""

    def fault(some: Sequence[Tool]) -> str:
        try:
            prepare(grammar.text(some, guides_all=False))
        except QinferError as error:
            return str(error) if str(error).startswith("structured_outputs") else ""
        return ""

    suspects = [tool for tool in tools if tool.is_strict]
    while len(suspects) > 1:
        half = len(suspects) // 2
        suspects = suspects[:half] if fault(suspects[:half]) else suspects[half:]
    if suspects and (cause := fault(suspects)):
        cause = cause.removeprefix("structured_outputs cannot be used: ").rpartition(". ")[0]
        raise strict_refusal(suspects[0], _PLACE_IN_GRAMMAR.sub("", cause))


def _callable_tools(request: ChatRequest) -> dict[str, Tool]:
    tools = {tool.name: tool for tool in map(Tool.of, request.tools)}
    if request.allowed_tools is not None:
        if unknown := [name for name in request.allowed_tools if name not in tools]:
            raise ChatError(f"tool_choice names {unknown[0]:.80}, which is not in tools. Add it there.", "tool_choice")
        tools = {name: tools[name] for name in request.allowed_tools}
    if request.tool_choice == "required" and not tools:
        raise ChatError("tool_choice asks for a call, but there are no tools. Add some.", "tool_choice")
    return {} if request.tool_choice == "none" else tools


def _schema_of(asked: StructuredOutputsParams) -> str:
    if asked.json is None and not asked.json_object:
        raise ChatError("Beside tools, the answer's format must be a JSON schema or object. Leave one out.", "tools")
    return schema_text(asked)
