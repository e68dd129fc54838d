"""The matmul and attention rows of `benchmarks.gpu`: each kernel beside its peers, all replayed as CUDA graphs."""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qkernels import PAGE_TOKENS, AttentionShape, Backend, CacheKind, CacheLayout
from qkernels.samples import least_seconds, packed, random_cache, random_weight, scattered_batch, usual_layout

Shapes = Sequence[tuple[int, int]]
Multiply = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Bench:
    backend: Backend
    device: torch.device
    dtype: torch.dtype
    cold_bytes: int  # operands are copied until they are this large, so that none is found in the L2 cache
    repeats: int

    def seconds(self, calls: Sequence[Callable[[], object]]) -> float:
        """Of all the calls together."""

        def step() -> None:
            for call in calls:
                call()

        return least_seconds(self.backend.record(step), self.device, self.repeats)

    def copies(self, nbytes: int) -> range:
        return range(math.ceil(self.cold_bytes / nbytes))


def read_bandwidth(bench: Bench) -> float:
    """In bytes a second: the better of a sum, and a copy's reads and writes."""
    source = torch.ones(bench.cold_bytes, device=bench.device)
    copy = torch.empty_like(source)
    return source.nbytes / min(bench.seconds([source.sum]), bench.seconds([lambda: copy.copy_(source)]) / 2)


def layer_seconds(bench: Bench, contender: str, shapes: Shapes, token_counts: Sequence[int]) -> dict[int, float]:
    """By number of tokens, for the four matmuls of one layer."""
    bits = {"cuBLAS": 16, "fp8": 8}.get(contender, 4)
    copies = bench.copies(sum(rows * columns for rows, columns in shapes) * bits // 8)
    matrices = [(_MAKERS.get(contender, _ours(contender))(bench, *shape), shape[1]) for _ in copies for shape in shapes]
    dtype = torch.bfloat16 if contender == "PyTorch int4" else bench.dtype
    seconds = {}
    for tokens in token_counts:
        inputs = {columns: torch.randn(tokens, columns, dtype=dtype, device=bench.device) for _, columns in shapes}
        seconds[tokens] = bench.seconds([partial(multiply, inputs[columns]) for multiply, columns in matrices]) / len(
            copies
        )
    return seconds


def _ours(kind: Any) -> Callable[[Bench, int, int], Multiply]:
    def make(bench: Bench, rows: int, columns: int) -> Multiply:
        layout = usual_layout(kind, rows, columns, bench.dtype)
        return packed(bench.backend, layout, random_weight(layout, bench.device)).multiply

    return make


def _cublas(bench: Bench, rows: int, columns: int) -> Multiply:
    weights = torch.randn(rows, columns, dtype=bench.dtype, device=bench.device) / columns**0.5
    return lambda x: F.linear(x, weights)


def _pytorch_int4(bench: Bench, rows: int, columns: int) -> Multiply:
    """gpt-fast's kernel. It takes bfloat16 only, and so no T4."""
    scales = torch.rand(columns // 128, rows, 2, dtype=torch.bfloat16, device=bench.device)
    if bench.device.type == "cpu":
        codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(
            torch.randint(16, (rows, columns), dtype=torch.int32), 1
        )
        return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, codes, 128, scales)
    pairs = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=bench.device)
    codes = torch.ops.aten._convert_weight_to_int4pack(pairs, 8)
    return lambda x: torch.ops.aten._weight_int4pack_mm(x, codes, 128, scales)


def _bitsandbytes(bench: Bench, rows: int, columns: int) -> Multiply:
    library: Any = importlib.import_module("bitsandbytes")
    weights = torch.randn(rows, columns, dtype=bench.dtype, device=bench.device) / columns**0.5
    codes, state = library.functional.quantize_4bit(weights, blocksize=64, quant_type="nf4")
    return lambda x: library.matmul_4bit(x, codes.t(), state)


_MAKERS = {"cuBLAS": _cublas, "PyTorch int4": _pytorch_int4, "bitsandbytes": _bitsandbytes}


def attention_seconds(
    bench: Bench, kind: CacheKind, heads: tuple[int, int, int], sequences: int, context: int
) -> tuple[float, int]:
    """For one decoding step of one layer with (query heads, KV heads, head size): its time, and its bytes of cache."""
    query_heads, kv_heads, head_dim = heads
    layout, pages = CacheLayout(kind, kv_heads, head_dim, bench.dtype), sequences * math.ceil(context / PAGE_TOKENS)
    caches = [random_cache(layout, pages, bench.device) for _ in bench.copies(layout.page_bytes * pages)]
    batch = scattered_batch([context] * sequences, [1] * sequences, bench.device)
    queries = torch.randn(sequences, query_heads, head_dim, dtype=bench.dtype, device=bench.device)
    shape = AttentionShape(2 ** math.ceil(math.log2(query_heads / kv_heads)), 0, head_dim**-0.5, None)
    calls = [partial(bench.backend.attend, queries, cache, batch, shape) for cache in caches]
    return bench.seconds(calls) / len(caches), caches[0].nbytes
