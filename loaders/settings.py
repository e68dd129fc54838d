"""JSON settings files, read so that every complaint names the file and the key."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeGuard

from .errors import QinferError


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise QinferError(f"Cannot read {path}: {error.strerror}. Check the folder, or download it again.") from None
    except (ValueError, RecursionError) as error:
        raise QinferError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(content, dict):
        raise QinferError(f"{path} does not hold a JSON object. Correct it, or download it again.")
    return content


@dataclass(frozen=True, slots=True)
class Settings:
    """Typed access to a JSON object. A null counts as absent, and a key with no default must be present."""

    path: Path
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Settings":
        return cls(path, {}).overlaid(read_json(path))

    def overlaid(self, values: Mapping[str, Any]) -> "Settings":
        return Settings(
            self.path, {**self.values, **{key: value for key, value in values.items() if value is not None}}
        )

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        return Settings(self.path, defaults).overlaid(self.values)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def count(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if not _is_number(value) or value < 1 or value != int(value):
            self.refuse(key, "a positive whole number")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if not _is_number(value) or value <= 0:
            self.refuse(key, "a positive number")
        return float(value)

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        value = self.values.get(key)
        if not isinstance(value, list) or len(value) != length or not all(_is_number(x) and x > 0 for x in value):
            self.refuse(key, f"a list of {length} positive numbers")
        return tuple(value)

    def token_ids(self, key: str) -> list[int]:
        value = self.values.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(_is_number(x) and x == int(x) for x in ids):
            self.refuse(key, "a token id or a list of them")
        return [int(x) for x in ids]

    def flag(self, key: str) -> bool:
        value = self.values.get(key, False)
        if value not in (True, False):
            self.refuse(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str):
            self.refuse(key, "a string")
        return value

    def section(self, key: str) -> Mapping[str, Any]:
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "an object")
        return value

    def refuse(self, key: str, expected: str) -> NoReturn:
        found = f"is {json.dumps(self.values[key]):.60}" if key in self else "is missing"
        raise QinferError(f'In {self.path}, "{key}" {found}; it must be {expected}.')


def _is_number(value: Any) -> TypeGuard[float]:
    # The comparison also rules out NaN, and integers too large for a float.
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max
