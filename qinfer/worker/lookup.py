"""Drafts by lookup: the text goes on as it did after the longest earlier copy of its last tokens."""

import sys
from collections.abc import Sequence

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 32
# By the bit length of a match's length: how often its next token is right, before a sequence has shown its own rate.
_FIRST_CHANCES = (0.0, 0.0, 0.3, 0.55, 0.75, 0.85, 0.92)
# Those chances count as this many trials, and each trial makes the earlier ones count this much less.
_FIRST_TRIALS, _FADING = 4, 0.95


class Lookup:
    """One sequence's guesses. It learns from every guess, whether or not the model was asked to check it."""

    def __init__(self) -> None:
        # A character for each token: `str.rfind` searches 100,000 in about 0.1 ms, with no index to build or to keep.
        self._text = ""
        self._hits, self._trials = [0.0] * len(_FIRST_CHANCES), [0.0] * len(_FIRST_CHANCES)
        self._match, self._distance = 0, 0  # the length of the copy, and how far before the end it ends

    def guess(self, tokens: Sequence[int], most: int) -> list[float]:
        """Return, for each of up to `most` next tokens, the chance that the guess is right up to there."""
        if len(tokens) > len(self._text):
            self._learn(tokens)
            self._text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])
            self._search()
        chances = [1.0]
        for match in range(self._match, self._match + most) if self._match else ():
            kind = min(match, _LONGEST_MATCH).bit_length()
            hits = self._hits[kind] + _FIRST_TRIALS * _FIRST_CHANCES[kind]
            chances.append(chances[-1] * hits / (self._trials[kind] + _FIRST_TRIALS))
        return chances[1:]

    def draft(self, tokens: Sequence[int], count: int) -> list[int]:
        """Return the tokens of the last guess. A copy that runs into the end goes round again."""
        return [tokens[len(tokens) - self._distance + place % self._distance] for place in range(count)]

    def _learn(self, tokens: Sequence[int]) -> None:
        for match, place in enumerate(range(len(self._text), len(tokens)) if self._match else (), self._match):
            kind, is_hit = min(match, _LONGEST_MATCH).bit_length(), tokens[place] == tokens[place - self._distance]
            self._hits[kind] = _FADING * self._hits[kind] + is_hit
            self._trials[kind] = _FADING * self._trials[kind] + 1
            if not is_hit:
                break

    def _search(self) -> None:
        """Find the latest of the longest copies. Each search goes on from where the last one stopped."""
        text, length, stop = self._text, _SHORTEST_MATCH, len(self._text) - 1
        self._match = 0
        while length <= _LONGEST_MATCH and (start := text.rfind(text[-length:], 0, stop)) >= 0:
            stop = start + length
            self._match, self._distance = length, len(text) - stop
            length += 1
