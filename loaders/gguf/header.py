"""Reads the header of one GGUF file. The `gguf` package takes many seconds for a large one, and trusts its counts."""

import itertools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import QinferError
from ..stored import FETCH_AGAIN, check_not_a_pointer, truncated
from .tensors import FileTensor

MAGIC = b"GGUF"
# Several times what any model needs. They bound the time and memory that a damaged header can take.
_LARGEST_HEADER_BYTES = 64 << 20
_MOST_KEYS, _MOST_TENSORS, _MOST_ITEMS, _MOST_AXES, _LONGEST_NAME = 1 << 14, 1 << 16, 1 << 21, 4, 1 << 10
_FIRST_READ_BYTES, _LATER_READ_BYTES = 1 << 16, 1 << 22
# By the number of a value's type.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

# Given an offset and a count, it returns that many of the file's bytes.
Fetch = Callable[[int, int], bytes]


@dataclass(frozen=True, slots=True)
class Array:
    """An array of the metadata, as it is stored. Only a tokenizer needs the long ones decoded."""

    item_type: int
    length: int
    data: bytes

    def items(self) -> list[Any]:
        if self.item_type != _STRING:
            return list(np.frombuffer(self.data, "<" + _NUMBERS[self.item_type]).tolist())
        items, data, at = [], self.data, 0
        for _ in range(self.length):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            items.append(data[start:at].decode(errors="replace"))
        return items


@dataclass(frozen=True, slots=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[FileTensor]


def read_header(path: Path, file_bytes: int, fetch: Fetch) -> Header:
    """Read the metadata and list the tensors, having checked that the file has room for each."""
    reader = _Reader(path, file_bytes, fetch)
    reader.check_version()
    tensor_count, key_count = reader.count(_MOST_TENSORS, "tensors"), reader.count(_MOST_KEYS, "keys")
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := reader.name()) in metadata:
            raise reader.damaged(f'has the key "{key:.60}" twice')
        metadata[key] = reader.value(reader.number("I"))
    listed = [(reader.name(), reader.shape(), reader.number("I"), reader.number("Q")) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise reader.damaged("has an alignment that is no power of two")
    start = math.ceil(reader.at / alignment) * alignment
    tensors = [FileTensor.of(name, path, ggml_type, shape, start + offset) for name, shape, ggml_type, offset in listed]
    if _end_of(tensors, start, alignment, file_bytes) < file_bytes:
        raise reader.damaged("lists fewer tensors than the file holds")
    return Header(metadata, tensors)


def _end_of(tensors: list[FileTensor], start: int, alignment: int, file_bytes: int) -> int:
    """Return where the tensors end. They follow one another, so a wrong shape or type leaves a gap or an overlap."""
    for tensor in sorted(tensors, key=lambda each: each.first_byte):
        if tensor.first_byte + tensor.nbytes > file_bytes:
            raise truncated(tensor.path, tensor.name)
        if tensor.first_byte != start:
            raise tensor.error("does not begin where the tensor before it ends")
        start += tensor.nbytes + -tensor.nbytes % alignment
    return start


class _Reader:
    def __init__(self, path: Path, file_bytes: int, fetch: Fetch) -> None:
        self._path, self._file_bytes, self._fetch = path, file_bytes, fetch
        self._data = bytearray()
        self.at = 0

    def check_version(self) -> None:
        self._reach(min(8, self._file_bytes))
        check_not_a_pointer(self._path, bytes(self._data[:8]))
        if not self._data.startswith(MAGIC):
            raise QinferError(f"{self._path} is no GGUF file. {FETCH_AGAIN}")
        self.at = len(MAGIC)
        if (version := self.number("I")) not in (2, 3):
            kind = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version} of the format"
            raise QinferError(f"{self._path} {kind}. Use a little-endian GGUF file of version 2 or 3.")

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize(code)))[0]

    def count(self, most: int, things: str, code: str = "Q") -> int:
        if (count := int(self.number(code))) > most:
            raise self.damaged(f"lists {count} {things}, where at most {most} are allowed")
        return count

    def name(self) -> str:
        name = self._take(self.count(_LONGEST_NAME, "bytes in a name")).decode(errors="replace")
        if not name.isprintable():
            raise self.damaged("has a name that is not text")
        return name

    def shape(self) -> tuple[int, ...]:
        """Return a shape with its innermost axis last, which the file lists first."""
        shape = [self.number("Q") for _ in range(self.count(_MOST_AXES, "axes in a tensor", "I"))]
        if not (shape and all(shape)):
            raise self.damaged("lists an empty tensor")
        return tuple(reversed(shape))

    def value(self, value_type: int) -> Any:
        if value_type == _STRING:
            return self._take(self.number("Q")).decode(errors="replace")
        if value_type == _ARRAY:
            return self._array(self.number("I"), self.count(_MOST_ITEMS, "items in an array"))
        value = self.number(code := self._code(value_type))
        # The shortest decimal that rounds to this float32 is what the model's config said.
        return float(str(np.float32(value))) if code == "f" else value

    def damaged(self, complaint: str) -> QinferError:
        return QinferError(f"The header of {self._path} is damaged: it {complaint}. {FETCH_AGAIN}")

    def _array(self, item_type: int, length: int) -> Array:
        if item_type != _STRING:
            return Array(item_type, length, self._take(length * struct.calcsize(self._code(item_type))))
        data, end, unpack = self._data, self.at, _LENGTH.unpack_from
        for _ in itertools.repeat(None, length):
            if end + 8 > len(data):
                self._reach(end + 8)
            end += 8 + unpack(data, end)[0]
        return Array(item_type, length, self._take(end - self.at))

    def _code(self, value_type: int) -> str:
        if value_type not in _NUMBERS:
            raise self.damaged(f"has a value of the unknown type {value_type}")
        return _NUMBERS[value_type]

    def _take(self, count: int) -> bytes:
        self._reach(self.at + count)
        self.at += count
        return bytes(memoryview(self._data)[self.at - count : self.at])

    def _reach(self, end: int) -> None:
        if end <= (held := len(self._data)):
            return
        if end <= self._file_bytes:
            if end > _LARGEST_HEADER_BYTES:
                raise self.damaged(f"is longer than {_LARGEST_HEADER_BYTES >> 20} MiB")
            wanted = max(end, held + (_LATER_READ_BYTES if held else _FIRST_READ_BYTES))
            self._data += self._fetch(held, min(wanted, self._file_bytes) - held)
        if end > len(self._data):
            raise QinferError(f"{self._path} is truncated or damaged: it ends inside its header. {FETCH_AGAIN}")
