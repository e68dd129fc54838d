"""Finding the compiled kernels, and calling them."""

import ctypes
import functools
import importlib.machinery
import os
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .checksum import sources_checksum

# In the order of the C enum.
_TYPES = (torch.float32, torch.float16, torch.bfloat16, "fp8", "fp8_e5m2", "nf4", "int4", "int8", "packed")
_TYPE_NUMBERS: dict[object, int] = {each: number for number, each in enumerate(_TYPES)}
FLOAT_TYPES = _TYPES[:3]
# The type number passed for indices, bytes and None, where the kernel already knows the type.
_UNTYPED = _TYPE_NUMBERS["int8"]


@dataclass(frozen=True, slots=True)
class Codes:
    """A uint8 tensor, and the kind of codes that it holds."""

    tensor: Tensor
    kind: str


Argument = Tensor | Codes | int | float | None


class UnavailableError(Exception):
    """The C kernels cannot be used. The message says why, and how to fix it."""


class Library:
    """The kernels for one instruction set: by default, the quickest that this processor has."""

    def __init__(self, instruction_set: str | None = None) -> None:
        self.functions = _load()
        self.instruction_set = instruction_set or instruction_sets()[0]

    def kernel(self, name: str) -> Any:
        return getattr(self.functions, f"{name}_{self.instruction_set}")

    def call(self, name: str, *arguments: Argument) -> None:
        self.kernel(name)(pack(arguments))


def pack(arguments: tuple[Argument, ...]) -> bytes:
    """Pack the arguments as a kernel's struct. A tensor, or None, is an `Array`: its address and its type."""
    # A step that is not replayed comes here for every kernel, so the commonest arguments are tried first.
    fields, layout = list[float](), ""
    for each in arguments:
        if isinstance(each, int):
            fields.append(each)
            layout += "q"
        elif each is None:
            fields += (0, _UNTYPED)
            layout += "Qq"
        elif isinstance(each, float):
            fields.append(each)
            layout += "d"
        else:
            tensor, kind = (each.tensor, each.kind) if isinstance(each, Codes) else (each, each.dtype)
            assert tensor.is_contiguous()
            fields += (tensor.data_ptr(), _TYPE_NUMBERS.get(kind, _UNTYPED))
            layout += "Qq"
    return struct.pack(layout, *fields)


def instruction_sets() -> list[str]:
    """Return the instruction sets that this processor can run, the quickest first."""
    return str(_load().instruction_sets().decode()).split()


@functools.cache
def why_unavailable() -> str | None:
    try:
        _load()
    except UnavailableError as error:
        return str(error)
    return None


@functools.cache
def _load() -> ctypes.CDLL:
    reason = "the C kernels were not built, which needs a C compiler. Install gcc 9+ or clang, and then qinfer again"
    for path in _built_files():
        try:
            library = ctypes.CDLL(str(path))
            if ctypes.c_uint32.in_dll(library, "sources_checksum").value != sources_checksum():
                raise ValueError("they are of another version")
        except (OSError, ValueError) as error:
            reason = f"the C kernels cannot be loaded ({error}). Install qinfer again"
            continue
        library.instruction_sets.restype = ctypes.c_char_p
        library.replay.argtypes = (ctypes.c_void_p, ctypes.c_int64)
        library.start_crew.argtypes, library.start_crew.restype = (ctypes.c_int64,), ctypes.c_void_p
        library.dismiss_crew.argtypes = (ctypes.c_void_p,)
        library.prefer_huge_pages.argtypes = (ctypes.c_size_t, ctypes.c_int64)
        # A symbol is also looked for in the libraries that this one needs.
        pytorch = ctypes.CDLL(torch._C.__file__)
        library.use_threads(pytorch.torch_parallel_for, pytorch.torch_get_num_threads)
        return library
    raise UnavailableError(reason)


def _built_files() -> Iterator[Path]:
    """Yield every built library on the path, since a checkout without one may shadow an installed package with one."""
    for folder in (Path(__file__).parent, *(Path(entry, "qkernels", "cpu") for entry in sys.path)):
        candidates = (folder.absolute() / f"_kernels{suffix}" for suffix in importlib.machinery.EXTENSION_SUFFIXES)
        yield from filter(os.path.isfile, candidates)
