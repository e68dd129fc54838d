"""The grammar of an answer that must call a tool, or whose calls must follow their schemas."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..engine.grammars import quoted
from ..loaders import first_line
from .argument_grammar import ArgumentGrammar
from .formats import CallFormat, Channels, Format
from .lark import Lark
from .request import ChatError, Tool


@dataclass(frozen=True, slots=True, kw_only=True)
class CallGrammar:
    format: Format
    added_tokens: Mapping[str, int]
    must_call: bool
    has_one_call: bool
    text_schema: str | None = None  # what an answer with no call must follow

    def text(self, tools: Sequence[Tool], guides_all: bool) -> str:
        """Return the grammar. Tools that are not strict take any arguments, unless `guides_all` is set."""
        lark, calls, channels = Lark(self.added_tokens), self.format.calls, self.format.channels
        assert calls
        options = {tool.name: _call(lark, calls, tool, guides_all) for tool in tools}
        if channels:
            return lark.text(self._messages(lark, channels, options))
        call = lark.rule(" | ".join(options.values()))
        more = "" if self.has_one_call or calls.between is None else f"({lark.literal(calls.between)} {call})*"
        rest, opening = lark.rule(f"{call} {more} {lark.literal(calls.closing)} GAP?"), lark.literal(calls.opening)
        series = f"({opening})? {rest}" if calls.may_be_bare else f"{opening} {rest}"
        padded = f"{quoted(calls.padding)}? {series}" if calls.padding else series
        if self.must_call:
            return lark.text(padded)
        if self.text_schema is not None:
            return lark.text(f"{padded} | %json {self.text_schema}")
        if calls.may_be_bare:
            return lark.text(f"{series} | /\\s*[^\\s{{](?s:.*)/")
        opener = calls.opening.split()[0]
        return lark.text(f"{lark.text_without(opener)} | {lark.text_then(calls.opening)} {rest}")

    def _messages(self, lark: Lark, channels: Channels, options: Mapping[str, str]) -> str:
        calls, reasoning = channels.calls, channels.reasoning
        before_name, _, after_name = map(lark.literal, channels.call_header.partition("{name}"))
        message = lark.rule(
            " | ".join(
                f"{quoted(name)} {after_name} {lark.literal(calls.opening)} {call} {lark.literal(calls.closing)}"
                for name, call in options.items()
            )
        )
        answer = f"{before_name} {message}"
        if not (self.has_one_call or calls.between is None):
            answer += f" ({lark.literal(reasoning.closing)} {answer})*"
        if not self.must_call:
            text = lark.text_without(channels.ends[0]) if self.text_schema is None else f"%json {self.text_schema}"
            answer += f" | {lark.literal(channels.text_header)} {text}"
        return f"({lark.literal(reasoning.opening)} {lark.text_then(reasoning.closing)})? ({answer})"


def _call(lark: Lark, calls: CallFormat, tool: Tool, guides_all: bool) -> str:
    arguments = _arguments(lark, calls, tool, guides_all)
    if calls.arguments_key:
        name, key = quoted(quoted(tool.name)), quoted(quoted(calls.arguments_key))
        return f'"{{\\"name\\"" /: ?/ {name} /, ?/ {key} /: ?/ {arguments} "}}"'
    if not calls.opening:  # the name is in the message's header
        return arguments
    head = f"{lark.literal(calls.before_name)} {quoted(tool.name)} {lark.literal(calls.after_name)}"
    return f"{head} {arguments} {lark.literal(calls.after_arguments)}"


def _arguments(lark: Lark, calls: CallFormat, tool: Tool, guides_all: bool) -> str:
    if tool.is_strict or guides_all:
        # A strict tool with no schema takes no arguments.
        schema = tool.parameters or {"additionalProperties": not tool.is_strict}
        try:
            trial = lark.for_trial()  # a failure would leave half of its rules behind
            ArgumentGrammar(trial, calls, schema, tool.is_strict).expression()
        # The schema may be malformed in any way.
        except (ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError) as error:
            if tool.is_strict:
                raise strict_refusal(tool, first_line(error)) from None
        else:
            return ArgumentGrammar(lark, calls, schema, tool.is_strict).expression()
    return ArgumentGrammar(lark, calls, {}, is_strict=False).expression()


def strict_refusal(tool: Tool, cause: str) -> ChatError:
    message = f"The schema of the strict tool {tool.name} cannot be used: {cause:.300}. Change it, or leave out strict."
    return ChatError(message, "tools")
