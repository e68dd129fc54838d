"""The rows of `benchmarks.gpu` that time one kernel beside its peers."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qkernels import (
    CODE_BITS,
    GREEDY,
    PAGE_TOKENS,
    AttentionShape,
    CacheKind,
    CacheLayout,
    DeltaShape,
    InputTransform,
    QuantizedKind,
    RecurrentState,
    SamplingSettings,
)
from qkernels.block_samples import LatentShape, delta_step, latent_step
from qkernels.checks import Check, check_kernels
from qkernels.samples import packed, random_cache, random_weight, scattered_batch, usual_layout

from .gpu_baseline import attend, sample_top_p
from .gpu_bench import Bench, Timing

Shapes = Sequence[tuple[int, int]]
Multiply = Callable[[Tensor], Tensor]
Maker = Callable[[Bench, int, int], Multiply]

_TEMPERATURE, _TOP_P = 0.8, 0.9


class Heads(NamedTuple):
    """One rank's attention heads. Its last GQA group may be incomplete."""

    queries: int
    kv: int
    group_size: int
    head_dim: int


def run_checks(bench: Bench) -> list[Check]:
    return list(check_kernels(bench.backend, bench.device, bench.dtype))


def read_bandwidth(bench: Bench) -> float:
    """Measure memory bandwidth in bytes per second: the better of a sum, and a copy's reads and writes."""
    source = torch.randn(bench.cold_bytes, device=bench.device)
    copy = torch.empty_like(source)
    return source.nbytes / min(bench.graph_seconds([source.sum]), bench.graph_seconds([lambda: copy.copy_(source)]) / 2)


def time_matmuls(kind: QuantizedKind, shapes: Shapes, tokens: int, bench: Bench) -> Timing:
    """Time the four matmuls of one layer."""

    def seconds(make: Maker, bits: int, dtype: torch.dtype = bench.dtype) -> float:
        copies = bench.copies(sum(rows * columns for rows, columns in shapes) * bits // 8)
        inputs = {columns: torch.randn(tokens, columns, dtype=dtype, device=bench.device) for _, columns in shapes}
        calls = [partial(make(bench, rows, columns), inputs[columns]) for _ in copies for rows, columns in shapes]
        return bench.graph_seconds(calls) / len(copies)

    peers = {"cuBLAS": partial(seconds, _cublas, 16)}
    if kind == "int4":
        peers["PyTorch int4"] = partial(seconds, _pytorch_int4, 4, torch.bfloat16)
    elif kind == "nf4":
        peers["bitsandbytes"] = partial(seconds, _bitsandbytes, 4)
    weight_bytes = sum(usual_layout(kind, *shape, bench.dtype).nbytes for shape in shapes)
    activation_bytes = tokens * sum(map(sum, shapes)) * bench.dtype.itemsize
    return bench.compared(seconds(partial(_ours, kind), CODE_BITS[kind]), weight_bytes + activation_bytes, peers)


def time_decode_attention(kind: CacheKind, heads: Heads, sequences: int, context: int, bench: Bench) -> Timing:
    """Time one layer's decode attention over a quantized KV cache."""
    peers: dict[str, Callable[[], float]] = {
        "SDPA": partial(_sdpa_seconds, bench, heads, sequences, context, 1),
        "our 16-bit cache": lambda: _attention(bench, "plain", heads, sequences, context, 1)[0],
    }
    return bench.compared(*_attention(bench, kind, heads, sequences, context, 1), peers)


def time_prefill_attention(kind: CacheKind, heads: Heads, tokens: int, bench: Bench) -> Timing:
    peers = {"SDPA": partial(_sdpa_seconds, bench, heads, 1, tokens, tokens)}
    return bench.compared(*_attention(bench, kind, heads, 1, tokens, tokens), peers)


def time_delta_rule(shape: DeltaShape, sequences: int, tokens: int, bench: Bench) -> Timing:
    """Time one layer, from its projections to the input of its last matmul. The states are read and written."""
    copies, counts = bench.copies(sequences * shape.page_bytes), [tokens] * sequences
    projected, rates, rule, state, batch = delta_step(shape, counts, bench.dtype, bench.device)
    states = [RecurrentState(*(tensor.clone() for tensor in state.tensors)) for _ in copies]
    calls = [partial(bench.backend.delta_rule, projected, rates, rule, each, batch) for each in states]
    result_bytes = sum(counts) * shape.value_heads * shape.value_dim * bench.dtype.itemsize
    return bench.compared(
        bench.graph_seconds(calls) / len(calls), 2 * state.nbytes + projected.nbytes + result_bytes, {}
    )


def time_latent_attention(
    kind: CacheKind, shape: LatentShape, sequences: int, context: int, new_tokens: int, bench: Bench
) -> Timing:
    """Time one layer, beside SDPA over keys and values that were expanded beforehand."""
    make = partial(latent_step, shape, kind, [context] * sequences, [new_tokens] * sequences, bench.dtype, bench.device)
    queries, _, layer, _, cache, _ = first = make()
    nbytes = cache.nbytes + layer.expansion.nbytes + 2 * queries.nbytes
    steps = [first, *(make() for _ in bench.copies(nbytes)[1:])]
    seconds = bench.graph_seconds([partial(bench.backend.latent_attention, *step) for step in steps]) / len(steps)
    expanded = Heads(shape.heads, shape.heads, 1, shape.plain_dim + shape.key_dim)
    return bench.compared(
        seconds, nbytes, {"SDPA": partial(_sdpa_seconds, bench, expanded, sequences, context, new_tokens)}
    )


def time_transform(tokens: int, width: int, bench: Bench) -> Timing:
    """Time a gate that also transforms its result for a grid, beside one that does not."""
    gate_up = torch.randn(tokens, 2 * width, dtype=bench.dtype, device=bench.device)

    def seconds(then: InputTransform | None) -> float:
        # One launch is too short to time.
        calls = [partial(bench.backend.gate, gate_up, "silu", then)] * bench.repeats
        return bench.graph_seconds(calls) / len(calls)

    ours = seconds(InputTransform(torch.ones(width, device=bench.device)))
    return bench.compared(ours, gate_up.nbytes * 3 // 2, {"our plain gate": partial(seconds, None)})


def time_sampling(is_greedy: bool, rows: int, vocabulary: int, bench: Bench) -> Timing:
    """Time sampling without a CUDA graph, as in a real step, where the settings come from the host each time."""
    logits = 3 * torch.randn(rows, vocabulary, dtype=bench.dtype, device=bench.device)
    drawn = [SamplingSettings(_TEMPERATURE, top_p=_TOP_P, draw=1 - draw) for draw in torch.rand(rows).tolist()]
    ours = partial(bench.backend.sample, logits, [GREEDY] * rows if is_greedy else drawn)

    def theirs() -> Tensor:
        return logits.argmax(dim=1) if is_greedy else sample_top_p(logits, _TEMPERATURE, _TOP_P)

    return bench.compared(bench.eager_seconds(ours), logits.nbytes, {"PyTorch": partial(bench.eager_seconds, theirs)})


def _ours(kind: QuantizedKind, bench: Bench, rows: int, columns: int) -> Multiply:
    layout = usual_layout(kind, rows, columns, bench.dtype)
    return packed(bench.backend, layout, random_weight(layout, bench.device)).multiply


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


def _attention(
    bench: Bench, kind: CacheKind, heads: Heads, sequences: int, context: int, new_tokens: int
) -> tuple[float, int]:
    """Return the seconds, and the bytes of the cache, the queries and the result."""
    layout = CacheLayout(kind, heads.kv, heads.head_dim, bench.dtype)
    pages = sequences * math.ceil(context / PAGE_TOKENS)
    caches = [random_cache(layout, pages, bench.device) for _ in bench.copies(layout.page_bytes * pages)]
    batch = scattered_batch([context] * sequences, [new_tokens] * sequences, bench.device)
    queries = torch.randn(sequences * new_tokens, heads.queries, heads.head_dim, dtype=bench.dtype, device=bench.device)
    shape = AttentionShape(heads.group_size, 0, heads.head_dim**-0.5, None)
    calls = [partial(bench.backend.attend, queries, cache, batch, shape) for cache in caches]
    return bench.graph_seconds(calls) / len(caches), caches[0].nbytes + 2 * queries.nbytes


def _sdpa_seconds(bench: Bench, heads: Heads, sequences: int, context: int, new_tokens: int) -> float:
    """Time SDPA. It needs equal GQA groups, so each gets the mean size, rounded up."""

    def random(head_count: int, tokens: int) -> Tensor:
        return torch.randn(sequences, head_count, tokens, heads.head_dim, dtype=bench.dtype, device=bench.device)

    queries = random(heads.kv * math.ceil(heads.queries / heads.kv), new_tokens)
    copies = bench.copies(2 * sequences * heads.kv * context * heads.head_dim * bench.dtype.itemsize)
    calls = [partial(attend, queries, random(heads.kv, context), random(heads.kv, context)) for _ in copies]
    return bench.graph_seconds(calls) / len(copies)
