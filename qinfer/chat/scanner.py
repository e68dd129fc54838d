"""Reads a text that is still arriving.

Each method is a generator, which pauses whenever its result depends on text that has not come yet. So a parser that is
written with them reads like one for a whole text, and gives the same result however the text is split.
"""

import functools
import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Found = TypeVar("Found")
Reading = Generator[None, None, Found]
Sink = Callable[[str], object]

_CONTROL = re.compile(r"[\x00-\x1f]")
_SPACING = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.has_ended = False
        self.ran_out = False  # set when something was left unfinished by the end of the text

    def extend(self, more: str) -> None:
        # Python extends a string in place only if a local variable is its sole owner. Otherwise it copies all of it.
        text, self.text = self.text, ""
        text += more
        self.text = text

    def peek(self) -> Reading[str]:
        """Return the next character, or "" at the end."""
        while self.at == len(self.text) and not self.has_ended:
            yield
        self.ran_out |= self.at == len(self.text)
        return self.text[self.at : self.at + 1]

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read as far as a pattern such as `[a-z]*` matches."""
        start = self.at
        while (yield from self.peek()) and (found := characters.match(self.text, self.at)) and found[0]:
            self.at = found.end()
        return self.text[start : self.at]

    def skip_spacing(self) -> Reading[str]:
        """Move to the next character that is no space, and return it."""
        yield from self.run(_SPACING)
        return (yield from self.peek())

    def take_exactly(self, literal: str) -> Reading[bool]:
        while not self.text.startswith(literal, self.at):
            may_follow = literal.startswith(self.text[self.at : self.at + len(literal)])
            if self.has_ended or not may_follow:
                self.ran_out |= may_follow
                return False
            yield
        self.at += len(literal)
        return True

    def take(self, literal: str) -> Reading[bool]:
        """Read these words, with any spacing before each. If they are not next, read nothing."""
        start = self.at
        for word in literal.split():
            yield from self.skip_spacing()
            if not (yield from self.take_exactly(word)):
                self.at = start
                return False
        return True

    def sees(self, literal: str) -> Reading[bool]:
        start = self.at
        found = yield from self.take(literal)
        self.at = start
        return found

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text to `sink` up to the first of the markers. Read that too and return it, or "" at the end."""
        pattern, beginnings, longest = _searching(markers)
        while True:
            places = range(max(self.at, len(self.text) - longest), 0 if self.has_ended else len(self.text))
            certain = next((at for at in places if self.text[at:] in beginnings), len(self.text))
            found = pattern.search(self.text, self.at)
            if found and found.start() < certain:
                sink(self.text[self.at : found.start()])
                self.at = found.end()
                return found[0]
            sink(self.text[self.at : certain])
            self.at = certain
            if self.has_ended:
                self.ran_out = True
                return ""
            yield

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Pass on a JSON string, list or object. Return whether its end came, and not a marker or the text's end."""
        depth = 0
        while (mark := (yield from self.until(('"', "{", "}", "[", "]", "<", "`"), sink))) not in ("", "<", "`"):
            sink(mark)
            if mark == '"' and not (yield from self._rest_of_string(sink)):
                return False
            depth += (mark in "{[") - (mark in "}]")
            if depth <= 0:
                return True
        self.at -= len(mark)
        return False

    def _rest_of_string(self, sink: Sink) -> Reading[bool]:
        def escaping(text: str) -> None:
            # Models often put a raw newline in a string.
            sink(_CONTROL.sub(lambda found: json.dumps(found[0])[1:-1], text))

        while mark := (yield from self.until(('"', '\\"', "\\\\"), escaping)):
            sink(mark)
            if mark == '"':
                return True
        return False


@functools.lru_cache(64)
def _searching(markers: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str], int]:
    """Return a pattern for the markers, every unfinished beginning of one, and the length of the longest."""
    pattern = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    beginnings = frozenset(marker[:length] for marker in markers for length in range(1, len(marker)))
    return re.compile(pattern), beginnings, max(map(len, markers), default=0)
