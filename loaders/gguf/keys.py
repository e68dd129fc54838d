"""Reads the keys of an architecture's metadata, and remembers which, so that no other can be ignored."""

import json
import math
from typing import Any, NoReturn

from ..errors import QinferError
from .file import GgufFile

# As in config.json.
Config = dict[str, Any]


class Keys:
    """Keys are named without the architecture, with which each of them begins."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self._settings, self._prefix = file, file.settings, f"{architecture}."
        self._unread = {key for key in file.settings.values if key.startswith(self._prefix)}

    def get(self, key: str, default: Any = None) -> Any:
        return self._settings.get(self._read(key), default)

    def count(self, key: str, default: int | None = None, **limits: int) -> int:
        return self._settings.count(self._read(key), default, **limits)

    def number(self, key: str, default: float | None = None) -> float:
        return self._settings.number(self._read(key), default)

    def by_layer(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """Return a whole number for each layer. The file has either a list, or one for all."""
        if not isinstance(listed := self.get(key), list):
            return [self.count(key, default, least=0)] * layers
        if len(listed) < layers or not all(isinstance(each, int) for each in listed):
            self.refuse(key, f"a whole number for each of the {layers} layers")
        return list(map(int, listed[:layers]))

    def pattern(self, key: str, layers: int, usual_period: int) -> list[int]:
        """Return 1 or 0 for each layer. The file has either a list, or every how many layers one has 0."""
        if isinstance(self.get(key), list):
            return [int(bool(each)) for each in self.by_layer(key, layers)]
        period = self.count(key, usual_period)
        return [int((layer + 1) % period > 0) for layer in range(layers)]

    def has(self, layer: int, tensor: str) -> bool:
        return f"blk.{layer}.{tensor}" in self.file.tensors

    def expect(self, key: str, value: object) -> None:
        """Refuse a key that is present with any other value."""
        if self.get(key, value) != value:
            self.refuse(key, f"{json.dumps(value)}: qinfer implements nothing else")

    def skip(self, *beginnings: str) -> None:
        self._unread = {key for key in self._unread if not key.removeprefix(self._prefix).startswith(beginnings)}

    def refuse(self, key: str, expected: str) -> NoReturn:
        self._settings.refuse(self._prefix + key, expected)

    def refuse_unread(self) -> None:
        """A zero is the format's way to switch a feature off."""
        if unknown := sorted(key for key in self._unread if self._settings.get(key)):
            raise QinferError(
                f'{self.file.path} sets "{unknown[0]}", which qinfer does not implement for this architecture. '
                "Upgrade qinfer, or use the model's Hugging Face checkpoint."
            )

    def _read(self, key: str) -> str:
        self._unread.discard(self._prefix + key)
        return self._prefix + key


def share(part: int, whole: int) -> float:
    """Return a fraction that gives `part` again when it is multiplied by `whole` and rounded down."""
    return part / whole if int(part / whole * whole) == part else math.nextafter(part / whole, 1)
