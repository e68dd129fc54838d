"""The bytes of each token, for the sampling settings that are about text, and sets of tokens as bit masks."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# A bit for each token of the model, the lowest bit first.
Mask = NDArray[np.uint8]


@dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    """Also a message to rank 0, which is sent once, before the first request that needs it."""

    tokenizer_json: str
    size: int  # of the model's logits
    size_with_tokenizer: int  # a tokenizer may have tokens that the model lacks
    end_token: int  # the one that llguidance takes for the end of the text
    special: frozenset[int]  # the tokens that `skip_special_tokens` leaves out
    padding: frozenset[int]  # the model's tokens that the tokenizer lacks

    @property
    def tokenizer_arguments(self) -> tuple[str, int, int]:
        return self.tokenizer_json, self.size_with_tokenizer, self.end_token

    @cached_property
    def for_llguidance(self) -> "LLTokenizer":
        import llguidance

        return llguidance.LLTokenizer(*self.tokenizer_arguments)

    @cached_property
    def pieces(self) -> "Pieces":
        decode = self.for_llguidance.decode_bytes
        return Pieces([b"" if token in self.padding else decode([token]) for token in range(self.size)])

    @cached_property
    def everything(self) -> Mask:
        return np.packbits(np.ones(self.size, bool), bitorder="little")

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        flags = np.zeros(self.size, bool)
        flags[[token for token in tokens if token < self.size]] = True
        return np.packbits(flags, bitorder="little")


class Pieces:
    """Finds tokens by their bytes."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._order = sorted(range(len(pieces)), key=pieces.__getitem__)
        # UTF-8 never has this byte, so no text is found across two tokens.
        self._joined = b"\xff".join(pieces)
        self._ends = list(itertools.accumulate(len(piece) + 1 for piece in pieces))

    def __getitem__(self, token: int) -> bytes:
        return self._pieces[token]

    def starting_with(self, text: bytes) -> list[int]:
        def start_of(token: int) -> bytes:
            return self._pieces[token][: len(text)]

        first, last = (find(self._order, text, key=start_of) for find in (bisect.bisect_left, bisect.bisect_right))
        return self._order[first:last]

    def containing(self, text: bytes) -> list[int]:
        tokens, start = [], 0
        while (at := self._joined.find(text, start)) >= 0:
            tokens.append(token := bisect.bisect_right(self._ends, at))
            start = self._ends[token]
        return tokens
