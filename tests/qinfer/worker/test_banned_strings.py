import random

import numpy as np
import pytest

from qinfer.engine.grammars import Grammars
from qinfer.text.tokenizer import Tokenizer
from qinfer.worker.banned_strings import BannedStrings

BANNED = ("The Q", "ox", "oo o", "é", "日本", "h<s")


@pytest.mark.parametrize("skips_special", [True, False])
def test_exactly_the_tokens_that_would_put_a_string_in_the_text_are_masked(tiny, skips_special):
    tokenizer, draw, end = Tokenizer(tiny("llama")), random.Random(0), 2
    vocabulary = Grammars(len(tokenizer.inner) + 3).read_vocabulary(tokenizer)
    # Spellings of the strings: in whole tokens, letter by letter, and around tokens that have no text.
    pieces = [part for each in ("the q", "THe", "oo ox", "é日本") for part in (each, *each)]
    ways = [tokenizer.encode(each, add_special_tokens=False) for each in pieces] + [[1], [vocabulary.size - 1]] * 4
    candidates = sorted({token for way in ways for token in way})
    banned, tokens = BannedStrings(BANNED, vocabulary, skips_special, frozenset({end})), []
    for token in (token for _ in range(150) for token in draw.choice(ways)):
        allowed = np.unpackbits(banned.allowed(), bitorder="little")
        texts = [tokenizer.decode([*tokens[-12:], each], skips_special).lower() for each in candidates]
        assert allowed[candidates].tolist() == [all(s.lower() not in text for s in BANNED) for text in texts]
        assert allowed[end]
        if allowed[token]:
            banned.count(token)
            tokens.append(token)
