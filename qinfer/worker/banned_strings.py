"""Keeps strings out of an answer, by masking each token that would complete one. Case in ASCII does not matter."""

import functools
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from .vocabulary import Mask, Pieces, Vocabulary


class BannedStrings:
    """One sequence's progress toward each banned string."""

    def __init__(
        self, strings: tuple[str, ...], vocabulary: Vocabulary, skips_special: bool, ends: frozenset[int]
    ) -> None:
        self._index = _index_of(strings, vocabulary, skips_special)
        self._ends = vocabulary.mask_of(ends)  # they are no part of the text
        self._begun: list[bytes] = []  # the ends of the text with which a banned string starts

    def allowed(self) -> Mask:
        flags = self._index.harmless.copy()
        for start in self._begun:
            flags[self._index.completing(start)] = False
        return np.packbits(flags, bitorder="little") | self._ends

    def count(self, token: int) -> None:
        piece = self._index.pieces[token]
        endings = [start + piece for start in self._begun] + [piece[at:] for at in range(len(piece))]
        self._begun = [each for each in endings if each in self._index.strings_by_start]


class _Index:
    """What the sequences that ban the same strings share."""

    def __init__(self, strings: tuple[str, ...], vocabulary: Vocabulary, skips_special: bool) -> None:
        self.pieces = _as_shown(vocabulary, skips_special)
        self.harmless = np.ones(vocabulary.size, bool)
        self.strings_by_start: defaultdict[bytes, list[bytes]] = defaultdict(list)
        self._completing: dict[bytes, NDArray[np.intp]] = {}
        for string in {each.encode().lower() for each in strings}:
            self.harmless[self.pieces.containing(string)] = False
            for length in range(1, len(string)):
                self.strings_by_start[string[:length]].append(string)

    def completing(self, start: bytes) -> NDArray[np.intp]:
        if start not in self._completing:
            rests = (string[len(start) :] for string in self.strings_by_start[start])
            tokens = [token for rest in rests for token in self.pieces.starting_with(rest)]
            self._completing[start] = np.array(tokens, np.intp)
        return self._completing[start]


_index_of = functools.lru_cache(maxsize=8)(_Index)


@functools.lru_cache(maxsize=2)
def _as_shown(vocabulary: Vocabulary, skips_special: bool) -> Pieces:
    # The text closes up around a token that is skipped, so a string could form across one.
    skipped = vocabulary.special if skips_special else ()
    return Pieces([b"" if token in skipped else vocabulary.pieces[token].lower() for token in range(vocabulary.size)])
