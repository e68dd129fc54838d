"""What `benchmarks.gpu` measures: a case for each row, with its sizes and its targets."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from qkernels import CacheKind, DeltaShape, QuantizedKind
from qkernels.block_samples import LatentShape

from .expert_layers import MIXTURES, Mixture
from .gpu_bench import Bench, Timing
from .gpu_experts import time_handover, time_sending
from .gpu_kernels import (
    Heads,
    Shapes,
    time_decode_attention,
    time_delta_rule,
    time_latent_attention,
    time_matmuls,
    time_prefill_attention,
    time_sampling,
    time_transform,
)
from .gpu_model import Format, Model, fitting_size, time_answer, time_decoding, time_draft, time_prefill

BANDWIDTH = "bandwidth"
# Against cuBLAS, for up to 16 tokens.
MATMUL_TARGETS: dict[QuantizedKind, float] = {"int4": 3.5, "nf4": 3.5, "fp8": 1.8, "grid3": 4.2, "grid6": 2.3}
# gpt-oss's experts, and Q4_K and Q6_K. They are timed on the first model's layer only.
_BLOCK_TARGETS: dict[QuantizedKind, float] = {"mxfp4": 3.2, "affine4_nested": 3.0, "sym6_nested": 2.1}
_ROTATED_CACHES: tuple[CacheKind, ...] = ("int8", "int6", "int4")
_LATENT_CACHES: tuple[CacheKind, ...] = ("plain", "fp8")
_MODEL_FORMATS: tuple[Format, ...] = ("int4", "nf4")


@dataclass(frozen=True, slots=True)
class Case:
    work: str
    model: str
    size: str
    measure: Callable[[Bench], Timing]
    targets: dict[str, float] = field(default_factory=dict)  # ratios of speeds by peer, or a share of the BANDWIDTH

    @property
    def name(self) -> str:
        return f"{self.work}, {self.model}, {self.size}"


@dataclass(frozen=True, slots=True)
class Sizes:
    layers: dict[str, tuple[Shapes, Heads]]  # for each model, the busiest rank's qkv, out, gate_up and down
    token_counts: tuple[int, ...]
    contexts: tuple[tuple[int, int], ...]  # sequences, and the tokens of each
    prefills: tuple[tuple[CacheKind, Heads, int], ...]
    wide_heads: Heads
    delta: DeltaShape
    latents: LatentShape
    mixture: Mixture
    sent_tokens: tuple[int, ...]  # for which experts are sent from RAM to the card
    whole: tuple[int, int, int, int]  # the whole model's width, MLP, heads and KV heads
    most_layers: int
    vocabulary: int
    batch_sizes: tuple[int, ...]
    batch_context: int  # a multiple of a page
    prompts: tuple[int, ...]
    answer_tokens: int
    draft_rows: tuple[int, ...]  # the tokens of steps with a draft
    cold_bytes: int
    repeats: int


_LLAMA_HEADS, _GEMMA_HEADS, _TOY_HEADS = Heads(32, 8, 4, 128), Heads(32, 4, 8, 512), Heads(3, 2, 2, 16)
REAL = Sizes(
    layers={
        "Llama-3.1-8B": ([(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)], _LLAMA_HEADS),
        "Phi-3-medium / 4": ([(2048, 5120), (5120, 1280), (8960, 5120), (5120, 4480)], Heads(10, 3, 4, 128)),
        "Llama-3.1-70B / 6": ([(1920, 8192), (8192, 1408), (9728, 8192), (8192, 4864)], Heads(11, 2, 8, 128)),
    },
    token_counts=(1, 4, 16, 64, 512, 2048),
    contexts=((1, 8192), (1, 65536), (16, 8192)),
    prefills=(
        ("plain", _LLAMA_HEADS, 2048),
        ("plain", _LLAMA_HEADS, 8192),
        ("fp8", _LLAMA_HEADS, 2048),
        ("int4", _LLAMA_HEADS, 2048),
        ("plain", Heads(32, 8, 4, 64), 2048),
        ("plain", Heads(16, 8, 2, 256), 2048),
        ("plain", _GEMMA_HEADS, 2048),
    ),
    wide_heads=_GEMMA_HEADS,
    delta=DeltaShape(16, 3, 128, 128, 4),  # Qwen3.5-27B's
    latents=LatentShape(20, 192, 256, 512, 64),  # GLM-4.7-Flash's
    mixture=MIXTURES["qwen3-30b-a3b"],
    sent_tokens=(256, 4096),
    whole=(4096, 14336, 32, 8),
    most_layers=16,
    vocabulary=128256,
    batch_sizes=(1, 16, 128),
    batch_context=512,
    prompts=(512, 2048),
    answer_tokens=128,
    draft_rows=(2, 4, 8, 16),
    cold_bytes=256 << 20,
    repeats=10,
)
TOY = Sizes(
    layers={"toy": ([(64, 128), (32, 256)], _TOY_HEADS)},
    token_counts=(1, 16),
    contexts=((1, 40),),
    prefills=(("plain", _TOY_HEADS, 20),),
    wide_heads=_TOY_HEADS,
    delta=DeltaShape(1, 1, 16, 16, 4),
    latents=LatentShape(2, 8, 16, 32, 8),
    mixture=Mixture(2, 1, 64, 64),
    sent_tokens=(3,),
    whole=(128, 128, 2, 1),
    most_layers=1,
    vocabulary=64,
    batch_sizes=(2,),
    batch_context=16,
    prompts=(20,),
    answer_tokens=2,
    draft_rows=(2,),
    cold_bytes=1,
    repeats=1,
)


def whole_model(sizes: Sizes, folder: Path, free_bytes: int | None) -> Model:
    """Describe the model to time, shrunk to fit if the GPU's free memory is given."""
    layers, vocabulary = sizes.most_layers, sizes.vocabulary
    if free_bytes is not None:
        layers, vocabulary = fitting_size(layers, vocabulary, folder, free_bytes)
    cached_tokens = max(max(sizes.batch_sizes) * sizes.batch_context, *sizes.prompts)
    return Model(folder, *sizes.whole, vocabulary, layers, cached_tokens, max(sizes.batch_context, *sizes.prompts))


def kernel_cases(sizes: Sizes, arch: int) -> Iterator[Case]:
    for (model, (shapes, _)), kind, tokens in itertools.product(
        sizes.layers.items(), MATMUL_TARGETS, sizes.token_counts
    ):
        measure = partial(time_matmuls, kind, shapes, tokens)
        yield Case(f"{kind} matmul", model, str(tokens), measure, _matmul_targets(kind, tokens, arch))
    for (model, (_, heads)), (sequences, context) in itertools.product(sizes.layers.items(), sizes.contexts):
        measure = partial(time_decode_attention, "fp8", heads, sequences, context)
        targets = {BANDWIDTH: 0.8, "our 16-bit cache": 1.6}
        yield Case("FP8 attention", model, f"{sequences} x {context}", measure, targets)
    model, (shapes, heads) = next(iter(sizes.layers.items()))
    for kind, tokens in itertools.product(_BLOCK_TARGETS, sizes.token_counts):
        measure = partial(time_matmuls, kind, shapes, tokens)
        yield Case(f"{kind} matmul", model, str(tokens), measure, _matmul_targets(kind, tokens, arch))
    for cache, (sequences, context) in itertools.product(_ROTATED_CACHES, sizes.contexts):
        measure = partial(time_decode_attention, cache, heads, sequences, context)
        yield Case(f"{cache} attention", model, f"{sequences} x {context}", measure, {"our 16-bit cache": 1.6})
    for cache, heads, tokens in sizes.prefills:
        model = f"{heads.queries} heads of {heads.head_dim}, {cache} cache"
        yield Case("prefill attention", model, str(tokens), partial(time_prefill_attention, cache, heads, tokens))
    yield from _block_cases(sizes)
    for tokens in sizes.batch_sizes:
        yield Case(
            "rotated gate", f"{sizes.whole[1]} columns", str(tokens), partial(time_transform, tokens, sizes.whole[1])
        )
    for work, rows in itertools.product(("greedy", "top-p"), sizes.batch_sizes):
        measure = partial(time_sampling, work == "greedy", rows, sizes.vocabulary)
        yield Case(f"{work} sampling", f"{sizes.vocabulary} logits", str(rows), measure)


def _block_cases(sizes: Sizes) -> Iterator[Case]:
    """Yield the cases of the blocks that only some families have."""
    wide, delta, latents, prompt = sizes.wide_heads, sizes.delta, sizes.latents, max(sizes.prompts)
    for sequences, context in sizes.contexts:
        model, measure = (
            f"{wide.queries} heads of {wide.head_dim}",
            partial(time_decode_attention, "fp8", wide, sequences, context),
        )
        yield Case("FP8 attention", model, f"{sequences} x {context}", measure)
    for sequences, tokens in [*((each, 1) for each in sizes.batch_sizes), (1, prompt)]:
        measure, targets = partial(time_delta_rule, delta, sequences, tokens), {BANDWIDTH: 0.7} if sequences > 1 else {}
        yield Case(
            "delta rule", f"{delta.value_heads} heads of {delta.value_dim}", f"{sequences} x {tokens}", measure, targets
        )
    for cache in _LATENT_CACHES:
        model = f"{latents.heads} heads, {cache} cache"
        for sequences, context in sizes.contexts:
            measure = partial(time_latent_attention, cache, latents, sequences, context, 1)
            yield Case("latent attention", model, f"{sequences} x {context}", measure)
        measure = partial(time_latent_attention, cache, latents, 1, prompt, prompt)
        yield Case("latent prefill", model, str(prompt), measure)
    model = f"{sizes.mixture.active} of {sizes.mixture.experts} experts"
    for tokens in sizes.batch_sizes:
        measure = partial(time_handover, sizes.mixture, tokens)
        yield Case("experts on the CPU", model, str(tokens), measure, {"the CPU alone": 0.85})
    for tokens in sizes.sent_tokens:
        measure = partial(time_sending, sizes.mixture, tokens)
        yield Case("experts sent to the card", model, str(tokens), measure, {"the copy alone": 0.8})


def model_cases(sizes: Sizes, model: Model) -> Iterator[Case]:
    """Yield the whole-model cases, grouped by format, since only one format is kept loaded."""
    name, context = f"{model.layers} layers", sizes.batch_context
    for kind in _MODEL_FORMATS:
        for sequences in sizes.batch_sizes:
            measure = partial(time_decoding, model, kind, sequences, context)
            yield Case(f"{kind} decoding step", name, f"{sequences} x {context}", measure, {BANDWIDTH: 0.7})
        for tokens in sizes.prompts:
            yield Case(f"{kind} prefill", name, str(tokens), partial(time_prefill, model, kind, tokens))
    for tokens in sizes.draft_rows:
        measure = partial(time_draft, model, _MODEL_FORMATS[-1], tokens, context)
        yield Case(f"{_MODEL_FORMATS[-1]} step with a draft", name, f"{tokens} of {context}", measure)
    targets = {BANDWIDTH: 0.6, "transformers with bitsandbytes": 3.0}
    yield Case("nf4 token, end to end", name, "1", partial(time_answer, model, sizes.answer_tokens), targets)


def _matmul_targets(kind: QuantizedKind, tokens: int, arch: int) -> dict[str, float]:
    """Return a matmul's target speed ratios. Triton uses no tensor cores on a T4, so it has one-token targets only."""
    if arch == 75 and tokens > 1:
        return {}
    if tokens <= 16:
        return {"cuBLAS": (MATMUL_TARGETS | _BLOCK_TARGETS)[kind], "PyTorch int4": 1.0, "bitsandbytes": 1.0}
    return {"bitsandbytes": 1.0} | ({"cuBLAS": 0.9} if tokens >= 512 else {})
