"""Builds a grammar in llguidance's Lark, in which a model's markers are its own tokens."""

import re
import time
from collections.abc import Mapping

from ..engine.grammars import MOST_CHARACTERS, quoted
from .request import ChatError

_ANY = "/(?s:.*)/"
# llguidance sees at once that nothing is outside of this. With _ANY, it would try each length up to a `maxLength`.
_ANY_BYTES = '(~("a" & "b"))'
_MOST_S = 1.0  # of the thread's processor time


class Lark:
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._tokens = {text: token for text, token in added_tokens.items() if text.strip()}
        self._names: dict[str, str] = {}
        self._lines = ["GAP: /[ \\n]{1,2}/"]
        self._characters, self._deadline = 0, time.thread_time() + _MOST_S

    def for_trial(self) -> "Lark":
        """Return an empty grammar, which has only the time that is left to this one."""
        trial = Lark({})
        trial._deadline = self._deadline
        return trial

    def check_size(self) -> None:
        """A small schema can stand for a vast grammar, if its parts refer to each other."""
        if self._characters > MOST_CHARACTERS or time.thread_time() > self._deadline:
            raise ChatError("The tools' schemas are too large to enforce. Simplify them, or leave out strict.", "tools")

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._lines.append("")
        return f"rule{len(self._lines)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._characters += len(body)

    def rule(self, body: str, is_terminal: bool = False) -> str:
        """Return the name of a rule with this body."""
        self.check_size()
        if body not in self._names:
            self._names[body] = self.new_name().upper() if is_terminal else self.new_name()
            self.define(self._names[body], body)
        return self._names[body]

    def literal(self, text: str) -> str:
        """Return the expression for some markers. A newline among them stands for a little spacing, or none."""
        return " ".join(map(self._expression, self._pieces(text)))

    def text_without(self, marker: str, form: str = _ANY) -> str:
        """Return a terminal for any text of this form that does not spell out the marker."""
        return self.rule(f"({form}) & ~({_ANY} {quoted(marker)} {_ANY_BYTES})", is_terminal=True)

    def text_then(self, marker: str, form: str = _ANY, padding: str = "") -> str:
        """Return the expression for text of this form, and then markers that it does not hold."""
        first, *rest = self._pieces(marker)
        text = self.text_without(marker.split()[0] if first not in self._tokens else first, form)
        # The lexer never backs up, so it has to see the letters that end a text as a part of the same terminal.
        letters = padding + ("" if first in self._tokens else first)
        terminal = self.rule(f"{text} {quoted(letters)}", is_terminal=True) if letters else text
        return " ".join([terminal, *map(self._expression, [first, *rest] if first in self._tokens else rest)])

    def _pieces(self, text: str) -> list[str]:
        tokens = sorted((token for token in self._tokens if token in text), key=len, reverse=True)
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, [*tokens, chr(10)]))})", text)))

    def _expression(self, piece: str) -> str:
        return "GAP?" if piece == "\n" else f"<[{self._tokens[piece]}]>" if piece in self._tokens else quoted(piece)
