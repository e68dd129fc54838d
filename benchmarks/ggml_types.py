"""llama.cpp's own quantizers, applied to one matrix at a time. They need llama-cpp-python and gguf."""

import ctypes
import functools
import importlib.util
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

GGML_TYPES = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")


def bits_of(name: str) -> float:
    _, block, block_bytes = _type(name)
    return 8 * block_bytes / block


def round_trip(weight: Tensor, name: str, importance: Tensor | None) -> Tensor:
    """Return a float32 matrix as that type holds it. `importance` is the mean square of each column's input.

    If the width is no multiple of the type's block, a few rows are joined. llama.cpp would take a larger type instead.
    """
    block = _type(name)[1]
    joined = block // math.gcd(weight.shape[1], block)
    rows = weight.reshape(-1, joined * weight.shape[1]).contiguous()
    packed = as_blocks(rows, name, None if importance is None else importance.repeat(joined))
    decoded = torch.empty_like(rows)
    decode = getattr(_library(), f"dequantize_row_{name.lower().replace('_k', '_K')}")
    decode(_address(packed), _address(decoded), ctypes.c_int64(rows.numel()))
    return decoded.view(weight.shape)


def as_blocks(rows: Tensor, name: str, importance: Tensor | None = None) -> Tensor:
    """Return contiguous float32 rows, which are whole blocks, as the bytes of that type."""
    number, block, block_bytes = _type(name)
    packed = torch.empty(len(rows), rows.shape[1] // block * block_bytes, dtype=torch.uint8)
    shape = map(ctypes.c_int64, (0, *rows.shape))
    _library().ggml_quantize_chunk(number, _address(rows), _address(packed), *shape, _address(importance))
    return packed


def _type(name: str) -> tuple[int, int, int]:
    gguf = importlib.import_module("gguf")
    kind = gguf.GGMLQuantizationType[name]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return int(kind), block, block_bytes


def _address(tensor: Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


@functools.cache
def _library() -> Any:
    package = importlib.util.find_spec("llama_cpp")
    if not (package and package.origin):
        raise SystemExit("The peer is missing. docs/benchmarks.md says how to install llama-cpp-python.")
    return ctypes.CDLL(str(min(Path(package.origin).parent.glob("lib/libggml-base.*"))))
