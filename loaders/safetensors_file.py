"""Windows of safetensors files.

The `safetensors` package maps a file, and mapped pages count as resident memory; it also cannot say which tensor a
short file has lost. So we read the header ourselves, and then only the bytes that are asked for.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .errors import QinferError

_FLOAT_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_LARGEST_HEADER_BYTES = 100_000_000  # the format's own limit
_FETCH_AGAIN = "Download or copy the file again."


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    path: Path
    type_name: str
    shape: tuple[int, ...]
    first_byte: int  # from the start of the file
    nbytes: int

    @property
    def dtype(self) -> torch.dtype:
        if self.type_name not in _FLOAT_TYPES:
            raise QinferError(
                f"Tensor {self.name} in {self.path} has type {self.type_name}. Use a 16- or 32-bit float checkpoint."
            )
        return _FLOAT_TYPES[self.type_name]

    def read_rows(self, rows: range) -> Tensor:
        window = torch.empty(len(rows), *self.shape[1:], dtype=self.dtype)
        try:
            with self.path.open("rb") as file:
                file.seek(self.first_byte + rows.start * (self.nbytes // self.shape[0]))
                bytes_read = file.readinto(window.view(-1).view(torch.uint8).numpy().data)
        except OSError as error:
            raise _unreadable(self.path, error) from None
        if bytes_read != window.nbytes:
            raise _truncated(self)
        return window


def read_header(path: Path) -> dict[str, StoredTensor]:
    """List a file's tensors, having checked that each lies inside it."""
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            header_bytes = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise QinferError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
            if header_bytes > min(file_bytes - 8, _LARGEST_HEADER_BYTES):
                raise QinferError(f"{path} is truncated, or is no safetensors file. {_FETCH_AGAIN}")
            header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        tensors = [_entry(name, entry, path, 8 + header_bytes) for name, entry in header.items()]
    except OSError as error:
        raise _unreadable(path, error) from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise QinferError(f"The safetensors header of {path} is damaged. {_FETCH_AGAIN}") from None

    for tensor in sorted(tensors, key=lambda tensor: tensor.first_byte):
        if tensor.first_byte + tensor.nbytes > file_bytes:
            raise _truncated(tensor)
        if tensor.type_name in _FLOAT_TYPES and tensor.nbytes != math.prod(tensor.shape) * tensor.dtype.itemsize:
            raise QinferError(
                f"Tensor {tensor.name} in {path} has {tensor.nbytes} bytes, which does not match its shape "
                f"{list(tensor.shape)} and type {tensor.type_name}. {_FETCH_AGAIN}"
            )
    return {tensor.name: tensor for tensor in tensors}


def _entry(name: str, entry: Any, path: Path, data_start: int) -> StoredTensor:
    start, stop = entry["data_offsets"]
    if not all(isinstance(size, int) and size >= 0 for size in (start, stop - start, *entry["shape"])):
        raise ValueError(name)
    return StoredTensor(name, path, str(entry["dtype"]), tuple(entry["shape"]), data_start + start, stop - start)


def _truncated(tensor: StoredTensor) -> QinferError:
    return QinferError(f"{tensor.path} is truncated: it ends before the end of tensor {tensor.name}. {_FETCH_AGAIN}")


def _unreadable(path: Path, error: OSError) -> QinferError:
    return QinferError(f"Cannot read {path}: {error.strerror}. {_FETCH_AGAIN}")
