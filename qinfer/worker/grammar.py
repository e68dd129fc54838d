"""Keeps one sequence within a grammar, by a mask of the tokens that may come next."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..loaders import QinferError
from .vocabulary import Mask, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Templates put up to this many between the reasoning and the answer.
_NEWLINES = 2
# Every other request waits for a mask. A usual one takes under a millisecond.
_SLOWEST_MASK_S = 0.2


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str  # in llguidance's own form
    reasoning_start: tuple[int, ...] = ()  # if there is one, the model chooses whether to reason
    reasoning_end: bytes = b""  # if there is one, the grammar applies after it
    after_reasoning: tuple[int, ...] = ()  # the model must write these between that end and the grammar's text
    without_reasoning: tuple[int, ...] = ()  # and these first, if it does not reason


@functools.lru_cache(maxsize=8)
def _compiled(text: str, vocabulary: Vocabulary) -> "LLMatcher":
    """Compile a grammar. llguidance's limits bound the work for each mask: past them, the matcher has an error."""
    import llguidance

    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary.for_llguidance, text, log_level=0, limits=limits)
    matcher.compute_bitmask()  # the first is often the slowest
    return matcher


class Constraint:
    """One sequence's place in its grammar. Making one may take a second, so it is not done between steps."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, ends: frozenset[int]) -> None:
        self._vocabulary, self._ends = vocabulary, vocabulary.mask_of(ends)
        self._matcher = _compiled(grammar.text, vocabulary).deep_copy()
        self._reasoning = _Reasoning(grammar, vocabulary, ends) if grammar.reasoning_end else None
        # An end token that is also text would cut the answer short. A special one comes where the grammar names it.
        words = vocabulary.for_llguidance
        known = (token for token in ends if token < vocabulary.size)
        self._inside = vocabulary.everything & ~vocabulary.mask_of(t for t in known if not words.is_special_token(t))
        self._not_own_end = ~vocabulary.mask_of({vocabulary.end_token})

    def allowed(self) -> Mask:
        return self._reasoning.allowed(self._by_grammar) if self._reasoning else self._by_grammar()

    def count(self, token: int) -> None:
        if not (self._reasoning and self._reasoning.takes(token)):
            self._reasoning = None
            self._matcher.consume_token(token)

    def _by_grammar(self) -> Mask:
        matcher, began = self._matcher, time.thread_time()
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8, len(self._inside)) & self._inside
        if matcher.is_error() or time.thread_time() - began > _SLOWEST_MASK_S:
            cause = matcher.get_error().partition("\n")[0] or "it is too slow"
            raise QinferError(f"structured_outputs could not be followed to its end ({cause:.200}). Simplify it.")
        return mask & self._not_own_end | self._ends if matcher.is_accepting() else mask


class _Reasoning:
    """The free text before the grammar applies: its start, the text up to its end, and newlines or a header."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, ends: frozenset[int]) -> None:
        self._vocabulary, self._pieces, self._end = vocabulary, vocabulary.pieces, grammar.reasoning_end
        self._start, self._header = grammar.reasoning_start, grammar.without_reasoning
        self._is_optional, self._after_end = bool(self._start and not self._header), grammar.after_reasoning
        self._tail = b""
        self._newlines_left: int | None = None  # None until the end has come
        self._free = vocabulary.everything & ~vocabulary.mask_of(
            {*ends, *(token for token in self._pieces.containing(self._end) if self._overshoots(token))}
        )

    def allowed(self, by_grammar: Callable[[], Mask]) -> Mask:
        mask_of, pieces, end = self._vocabulary.mask_of, self._pieces, self._end
        if firsts := self._start[:1] + self._header[:1]:
            return mask_of(firsts) | by_grammar() if self._is_optional else mask_of(firsts)
        if self._newlines_left is not None:
            return by_grammar() | mask_of(filter(self._is_gap, pieces.starting_with(b"\n")))
        rests = [end[length:] for length in range(1, len(end)) if self._tail.endswith(end[:length])]
        too_long = [token for rest in rests for token in pieces.starting_with(rest) if self._overshoots(token)]
        return self._free & ~mask_of(too_long) if too_long else self._free

    def takes(self, token: int) -> bool:
        """Advance by a token. Return False if it is the grammar's first."""
        if firsts := self._start[:1] + self._header[:1]:
            if self._header == (token,):
                self._newlines_left = 0
            self._start, self._header = (way[1:] if way[:1] == (token,) else () for way in (self._start, self._header))
            self._is_optional = False
            return token in firsts
        if self._newlines_left is not None:
            is_gap = self._is_gap(token)
            self._newlines_left -= len(self._pieces[token])
            return is_gap
        text = self._tail + self._pieces[token]
        _, end, after = text.partition(self._end)
        self._tail, self._newlines_left = text[-len(self._end) :], _NEWLINES - len(after) if end else None
        self._header = self._after_end if end else ()
        return True

    def _overshoots(self, token: int) -> bool:
        """True if the token would run on from the end into the answer, unseen by the grammar."""
        after = (self._tail + self._pieces[token]).partition(self._end)[2]
        return not (b"\n" * _NEWLINES).startswith(after)

    def _is_gap(self, token: int) -> bool:
        return bool(piece := self._pieces[token]) and (b"\n" * (self._newlines_left or 0)).startswith(piece)
