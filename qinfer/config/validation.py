"""Checks on values that users pass in. Each returns the value as a plain Python type, or raises QinferError."""

import json
import math
import numbers
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

# As in vLLM, small letters are powers of 1000, and capitals are powers of 1024.
_SUFFIXES = {"k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}


def refuse(name: str, value: object, expected: str) -> NoReturn:
    from ..loaders import QinferError  # here, because it imports PyTorch and `qinfer --help` imports this file

    raise QinferError(f"{name} must be {expected}, not {value!r:.80}.")


def whole_number(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or (least is not None and int(value) < least):
        refuse(name, value, "a whole number" + ("" if least is None else f" of at least {least}"))
    return int(value)


def number(name: str, value: object, low: float, high: float = math.inf, *, above_low: bool = False) -> float:
    real = math.nan
    with suppress(OverflowError):
        real = float(value) if isinstance(value, numbers.Real) else real
    if not (math.isfinite(real) and low <= real <= high) or (above_low and real == low):
        limits = f"above {low:g}" if above_low else f"of at least {low:g}"
        refuse(name, value, f"a number {limits}" + (f" and at most {high:g}" if high < math.inf else ""))
    return real


def choice(name: str, value: object, spellings: Mapping[str, T]) -> T:
    spelling = str(value).lower().removeprefix("torch.")
    if spelling not in spellings:
        refuse(name, value, f"one of {', '.join(repr(each) if ',' in each else each for each in spellings)}")
    return spellings[spelling]


def parse_length(text: str) -> int | None:
    """Read a number of tokens, such as 4096 or 32k. "auto" and -1 give None. Anything else raises ValueError."""
    if text.strip().lower() in ("auto", "-1"):
        return None
    if match := re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)([kKmM])\s*", text):
        return int(Decimal(match[1]) * _SUFFIXES[match[2]])
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{text!r:.80} is not a length such as 4096, 32k or auto.") from None


def context_length(name: str, value: object) -> int | None:
    with suppress(ValueError):
        value = parse_length(value) if isinstance(value, str) else value
    return None if value is None or value == -1 else whole_number(name, value, 1)


def name_or_folder(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        refuse(name, value, "a name or a folder")
    return str(os.fspath(value))


def json_object(name: str, value: object) -> dict[str, Any]:
    """Return a copy of a dict of JSON values."""
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(value, Mapping):
            return dict(json.loads(json.dumps(dict(value), allow_nan=False)))
    refuse(name, value, 'a JSON object, such as {"key": 1}')


def count_or_word(name: str, value: object, words: tuple[str, ...]) -> int | str:
    if isinstance(value, str) and value not in words:
        refuse(name, value, f"{', '.join(words)} or a whole number")
    return value if isinstance(value, str) else whole_number(name, value, 0)


def parse_count_or_word(text: str) -> int | str:
    return int(text) if text.isdecimal() else text
