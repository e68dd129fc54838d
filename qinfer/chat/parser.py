"""Takes an answer apart as it comes. Whole and streamed answers go through the same code, so they cannot differ."""

import json
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ..outputs import FinishReason
from .arguments import arguments_begin, read_arguments
from .events import Arguments, Call, Event, Reasoning, Text
from .formats import CallFormat, Channels, Format
from .request import Tool
from .scanner import Reading, Scanner

Ending = Literal["stop", "length", "tool_calls"]
# What the prompt leaves the model in: it is yet to choose, it is reasoning, or it is past that.
Start = Literal["either", "reasoning", "text"]

_NAME = re.compile(r"[\w.:/-]*")
_LONGEST_NAME = 256
_SCALAR = re.compile(r"[\w.+-]*")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


@dataclass(frozen=True, slots=True)
class Expected:
    """What to look for in the answers to one request."""

    format: Format
    start: Start
    tools: Mapping[str, Tool]  # if it is empty, nothing is a call
    has_one_call: bool = False
    is_constrained: bool = False
    has_format: bool = False  # the answer is either calls or text in a format, and never both


class Parser(ABC):
    """Call `feed` with each piece of an answer's text, and give the finish reason with the last."""

    def __init__(self, has_one_call: bool) -> None:
        self.ending: Ending | None = None
        self._has_one_call, self._events = has_one_call, list[Event]()
        self._calls, self._is_cut_off = 0, False
        self._held = ""  # padding, if a marker follows; otherwise text

    def feed(self, text: str, finish_reason: FinishReason | None = None) -> list[Event]:
        self._advance(text, finish_reason)
        if finish_reason:
            # A client runs the calls only on "tool_calls", so one that is unfinished must not end that way.
            is_whole = finish_reason == "stop" and not self._is_cut_off
            self.ending = "length" if not is_whole else "tool_calls" if self._calls else "stop"
        events, self._events = self._events, []
        return events

    @abstractmethod
    def _advance(self, text: str, finish_reason: FinishReason | None) -> None: ...

    def _say(self, kind: type[Text | Reasoning], text: str, padding: str = "") -> None:
        certain = text.rstrip(padding)
        if (certain or not padding) and (said := self._held + certain):
            self._events.append(kind(said))
            self._held = ""
        self._held += text[len(certain) :]

    def _begin_call(self, name: str) -> None:
        self._calls, self._held = self._calls + 1, ""
        if self._is_wanted:
            self._events.append(Call(self._calls - 1, f"call_{uuid.uuid4().hex[:24]}", name))

    def _add_arguments(self, text: str) -> None:
        if text and self._is_wanted:
            self._events.append(Arguments(self._calls - 1, text))

    @property
    def _is_wanted(self) -> bool:
        return self._calls == 1 or not self._has_one_call


class FormatParser(Parser):
    """Reads the formats of `formats.py`. What begins like a call and is none stays text."""

    def __init__(self, expected: Expected, scanner: Scanner | None = None) -> None:
        super().__init__(expected.has_one_call)
        self._expected, self._format, self._tools = expected, expected.format, expected.tools
        self._scanner = scanner or Scanner()
        self._hit_limit = False
        self._tried_until = 0  # or a long series of calls in the reasoning would be read again from each of them
        self._steps: Reading[None] | None = None

    def _advance(self, text: str, finish_reason: FinishReason | None) -> None:
        self._scanner.extend(text)
        self._scanner.has_ended, self._hit_limit = bool(finish_reason), finish_reason == "length"
        if self._steps is None:
            channels = self._format.channels
            self._steps = self._read_channels(channels) if channels else self._read_answer()
        next(self._steps, None)

    def _read_answer(self) -> Reading[None]:
        scanner, start = self._scanner, self._expected.start
        if start == "reasoning" or (start == "either" and (yield from scanner.take(self._format.reasoning.opening))):
            yield from self._read_reasoning()
        calls = self._format.calls if self._tools else None
        if calls and calls.may_be_bare:
            yield from self._read_call(calls, must_be_offered=True)
        if not calls or (self._expected.has_format and not (yield from scanner.sees(_opener(calls)))):
            yield from scanner.until((), lambda text: self._say(Text, text))
            return
        openers = (_opener(calls), calls.before_name) if self._may_lack_opening(calls) else (_opener(calls),)
        while True:
            if self._calls:
                yield from scanner.skip_spacing()
            opener = yield from scanner.until(openers, lambda text: self._say(Text, text, calls.padding))
            if not opener:
                self._say(Text, "")
                return
            scanner.at, scanner.ran_out = scanner.at - len(opener), False
            if not (yield from self._read_calls(calls)):
                if self._is_cut_off_in_name():
                    return
                scanner.at += len(opener)
                self._say(Text, opener)

    def _read_reasoning(self) -> Reading[None]:
        scanner, calls, reasoning = self._scanner, self._format.calls, self._format.reasoning
        closing, padding = reasoning.closing.strip(), "\n" if "\n" in reasoning.closing else ""
        openers = (_opener(calls),) if calls and self._tools and not self._expected.is_constrained else ()
        while padding and (yield from scanner.take_exactly(padding)):
            pass
        while mark := (yield from scanner.until((closing, *openers), lambda t: self._say(Reasoning, t, padding))):
            if mark == closing:
                break
            scanner.at -= len(mark)
            if calls and scanner.at >= self._tried_until and (yield from self._only_calls_follow(calls, closing)):
                yield from self._read_calls(calls)
                yield from scanner.take(closing)
                break
            scanner.at += len(mark)
            self._say(Reasoning, mark)
        self._held = ""
        while padding and (yield from scanner.take_exactly(padding)):
            pass

    def _only_calls_follow(self, calls: CallFormat, closing: str) -> Reading[bool]:
        """A call inside the reasoning is meant if the answer ends with it. Otherwise it is only a thought."""
        scanner, start = self._scanner, self._scanner.at
        trial = FormatParser(self._expected, scanner)
        are_calls = (yield from trial._read_calls(calls)) and not trial._is_cut_off
        if are_calls := are_calls and all(each.name in self._tools for each in trial._events if isinstance(each, Call)):
            yield from scanner.take(closing)
            are_calls = not (yield from scanner.skip_spacing()) and not self._hit_limit
        scanner.at, self._tried_until = start, scanner.at
        return are_calls

    def _read_channels(self, channels: Channels) -> Reading[None]:
        scanner, is_in_text = self._scanner, self._expected.start == "text"
        while is_in_text or (yield from scanner.peek()):
            header, start = list[str](), scanner.at
            has_header = not is_in_text and ((yield from scanner.sees("<|")) or (yield from scanner.sees("to=")))
            if has_header and not (yield from scanner.until((channels.body,), header.append)):
                self._is_cut_off |= "to=" in scanner.text[start:]
                return
            is_in_text = False
            yield from self._read_message(channels, "".join(header) + channels.body)
            yield from scanner.take(channels.start)

    def _read_message(self, channels: Channels, header: str) -> Reading[None]:
        scanner, calls = self._scanner, channels.calls
        kind: type[Text | Reasoning] = Reasoning if channels.reasoning.opening.strip() in header else Text
        found = _RECIPIENT.search(header)
        if self._tools and found and (found[1] not in ("user", "self") or "to=functions." in header):
            scanner.ran_out = False
            is_call = yield from (self._read_calls(calls) if calls.opening else self._read_named(calls, found[1]))
            if is_call or scanner.ran_out:
                self._is_cut_off |= not is_call
                yield from scanner.until(channels.ends, lambda text: None)
                return
            # gpt-oss addresses its built-in tools from within the reasoning.
            kind = Reasoning if "analysis" in header else kind
        # A marker that the model only quotes is followed by more of the text.
        while mark := (yield from scanner.until(channels.ends, lambda text: self._say(kind, text))):
            scanner.ran_out = False
            if (yield from scanner.sees("<|")) or scanner.ran_out:
                return
            self._say(kind, mark)

    def _read_calls(self, calls: CallFormat) -> Reading[bool]:
        """Read a series of calls. If there is none, read nothing."""
        scanner, start = self._scanner, self._scanner.at
        is_opened = yield from scanner.take(calls.opening)
        if not ((is_opened or self._may_lack_opening(calls)) and (yield from self._read_call(calls, not is_opened))):
            scanner.at = start
            return False
        while calls.between is not None:
            start, scanner.ran_out = scanner.at, False
            if not ((yield from scanner.take(calls.between)) and (yield from self._read_call(calls))):
                # If the limit came in the next call's first words, they are no text.
                scanner.at = len(scanner.text) if scanner.ran_out and self._hit_limit else start
                break
        yield from self._take_or_end(calls.closing)
        return True

    def _may_lack_opening(self, calls: CallFormat) -> bool:
        return calls.may_lack_opening and not self._expected.is_constrained  # a grammar takes that for text

    def _is_cut_off_in_name(self) -> bool:
        """Under a grammar, only a call begins like one. So if it ends before its arguments, a stop string cut it."""
        is_cut_off = self._scanner.ran_out and (self._hit_limit or self._expected.is_constrained)
        self._is_cut_off |= is_cut_off
        return is_cut_off

    def _read_call(self, calls: CallFormat, must_be_offered: bool = False) -> Reading[bool]:
        """Read one call. It counts from where its arguments begin; if it does not get that far, read nothing."""
        scanner, start = self._scanner, self._scanner.at
        if calls.arguments_key:
            is_call = yield from self._read_object(calls, must_be_offered)
        elif is_call := (yield from scanner.take(calls.before_name)):
            yield from scanner.skip_spacing()
            name = yield from scanner.run(_NAME)
            if calls.before_id and (yield from scanner.take(calls.before_id)):
                yield from scanner.run(_NAME)
            is_call = (yield from scanner.take(calls.after_name)) and (name in self._tools or not must_be_offered)
            is_call = is_call and (yield from self._read_named(calls, name))
        if not is_call:
            scanner.at = start
        return is_call

    def _read_named(self, calls: CallFormat, name: str) -> Reading[bool]:
        scanner = self._scanner
        if not (self._is_name(name) and (yield from arguments_begin(scanner, calls))):
            return False
        self._begin_call(name)
        schema = self._tools[name].parameters if name in self._tools else {}
        is_whole = yield from read_arguments(scanner, calls, schema, self._add_arguments)
        # Arguments that a marker has ended are only wrong, and the client can tell the model so.
        self._is_cut_off |= not is_whole and self._is_wanted and not (yield from scanner.peek())
        yield from self._take_or_end(calls.after_arguments)
        return True

    def _take_or_end(self, literal: str) -> Reading[None]:
        """Read a closing marker, or as much of it as there is before the text ends."""
        self._scanner.ran_out = False
        if not (yield from self._scanner.take(literal)) and self._scanner.ran_out:
            self._scanner.at = len(self._scanner.text)

    def _read_object(self, calls: CallFormat, must_be_offered: bool) -> Reading[bool]:
        """Read a call that is a JSON object. Its arguments are streamed, unless they come before the name."""
        scanner, has_begun = self._scanner, False
        entries: dict[object, object] = {}
        if not (yield from scanner.take("{")):
            return False
        while isinstance(key := (yield from self._read_json()), str) and (yield from scanner.take(":")):
            key, name = "arguments" if key == "parameters" else key, entries.get("name")
            if isinstance(name, str) and key == "arguments" and not has_begun:
                if must_be_offered and name not in self._tools:
                    return False
                has_begun = yield from self._read_named(calls, name)
            if not (has_begun and key == "arguments"):
                entries[key] = yield from self._read_json()
            if not (yield from scanner.take(",")):
                break
        is_closed, name = (yield from scanner.take("}")), entries.get("name")
        if has_begun or not (is_closed and isinstance(name, str) and self._is_name(name)):
            return has_begun
        if must_be_offered and not (name in self._tools and "arguments" in entries):
            return False
        self._begin_call(name)
        arguments = entries.get("arguments") or {}
        self._add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        return True

    def _read_json(self) -> Reading[object]:
        """Return the next JSON value, or None if it is not valid."""
        pieces: list[str] = []
        if (yield from self._scanner.skip_spacing()) in ('"', "{", "["):
            yield from self._scanner.json_value(pieces.append)
        else:
            pieces.append((yield from self._scanner.run(_SCALAR)))
        with suppress(ValueError, RecursionError):
            return json.loads("".join(pieces))
        return None

    def _is_name(self, name: str) -> bool:
        """A call of a tool that was not offered is passed on too, so that the client can tell the model."""
        return name in self._tools or (0 < len(name) <= _LONGEST_NAME and bool(_NAME.fullmatch(name)))


def _opener(calls: CallFormat) -> str:
    return calls.opening.split()[0]
