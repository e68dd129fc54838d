"""Features multiply: a seeded draw of them gives the logits of the reference on one rank, in the planned bytes."""

import random

import pytest
import torch

from qinfer.loaders import read_spec
from qinfer.planning.host_experts import expert_layers
from qkernels import why_no_cpu_backend
from tests.models import MODELS, prompt_ids
from tests.newer_models import NEWER_MODELS
from tests.ranks import logits_of

WEIGHTS = [
    {},
    {"quantization": "fp8", "quantize_head": True},
    {"quantization": "nf4"},
    {"quantization": "int3"},
    {"quantization": "int6", "head_bits": 5},
    {"quantization": "int8", "quantize_head": True},
    {"quantization": "int", "bits": 2.9},
    {"quantization": "int", "bits": 4.6},
    {"quantization": "int", "bits": 7.1, "head_bits": 16},
]
CACHES = ["auto", "auto", "fp8", "fp8_e5m2", "int8", "int6", "int4", "int8,int4", "int4,int6"]
# The error that each compute type may add.
NOISE = {torch.float32: 1e-4, torch.float16: 0.1, torch.bfloat16: 0.2}
QUICK_DRAWS, ALL_DRAWS = 16, 200


def shares(draw):
    """Up to six ranks, of which some may get nothing."""
    listed = [1, *draw.choices([0, 1, 1, 2, 5], k=5)][: draw.randint(1, 6)]
    return draw.sample(listed, len(listed))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK_DRAWS)) for seed in range(ALL_DRAWS)]
)
def test_a_random_combination_agrees_with_the_reference(tiny, converted, seed):
    draw = random.Random(seed)
    source, weights, cache = tiny(draw.choice([*MODELS, *NEWER_MODELS])), draw.choice(WEIGHTS), draw.choice(CACHES)
    backend = "triton" if seed % 25 == 24 else draw.choice(["cpu", "cpu", "torch"])
    dtype = torch.float32 if backend == "triton" else draw.choice([torch.float32, *NOISE])
    split, options = shares(draw), {"kv_cache_dtype": cache, "cpu_offload_gb": draw.choice([0, 0, 1])}
    # The weights are quantized while loading, by `convert`, or while loading a folder that `convert` only sharded.
    folder, left = draw.choice(
        [
            lambda: (source, weights),
            lambda: (converted(source, tensor_split=shares(draw), **weights), {}),
            lambda: (converted(source, tensor_split=shares(draw)), weights),
        ]
    )()
    prompt = prompt_ids(source, 20, seed)
    if backend != "cpu" and expert_layers(read_spec(source)) and not why_no_cpu_backend():
        options["cpu_experts"] = draw.choice([None, 1, "all"])

    logits = logits_of(folder, prompt, len(split), backend, 2, dtype, tensor_split=split, **options, **left)

    expected = logits_of(source, prompt, kv_cache_dtype=cache, **weights)
    # A last-bit difference in a key can flip a code, so the limit grows with the cache's own effect.
    effect = 0 if cache == "auto" else (logits_of(source, prompt, **weights) - expected).norm()
    errors = (logits - expected).norm(dim=1).sort().values
    if (dtype != torch.float32 or cache != "auto") and expert_layers(read_spec(source)):
        errors = errors[:-1]  # after such rounding, a near tie may send a token to another expert
    assert errors.norm() < NOISE[dtype] * expected.norm() + effect / (2 if dtype == torch.float32 else 1)
