"""Kernels against the reference at the sizes of real models, where a card's pipelines and splits are in full use.

The interpreter gets small sizes instead.
"""

import math

import pytest
import torch

from qkernels import PAGE_TOKENS, AttentionShape, CacheLayout, DeltaShape, TorchBackend, choose_experts
from qkernels.block_samples import LatentShape, delta_step, latent_step
from qkernels.samples import packed, random_cache, random_weight, scattered_batch, usual_layout
from tests.models import relative_error
from tests.qkernels.conftest import TOLERANCES
from tests.qkernels.test_router import assert_routes_lead_to
from tests.ranks import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("backend", ["triton"], indirect=True)]

ON_CARD = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_CARD and torch.cuda.get_device_capability() >= (8, 0) else torch.float16


@pytest.mark.parametrize("kind", ["fp8", "nf4", "int4", "int8", "grid3", "grid8"])
def test_a_matmul_is_right_and_the_same_each_time_with_every_tile(backend, kind):
    torch.manual_seed(0)
    layout = usual_layout(kind, *((6144, 4096) if ON_CARD else (48, 128)), DTYPE)
    weight = random_weight(layout, DEVICE)
    matrix, values = packed(backend, layout, weight), weight.decode()
    for tokens in (1, 7, 16, 31, 100, 256, 500, 2000) if ON_CARD else (1, 7):
        x = torch.randn(tokens, layout.columns, dtype=DTYPE, device=DEVICE)
        result = matrix.multiply(x)
        assert relative_error(result, x.float() @ values.T) < TOLERANCES[DTYPE], tokens
        assert torch.equal(matrix.multiply(x), result), tokens


@pytest.mark.parametrize("kind", ["plain", "fp8", "int8,int4", "int6"])
@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
def test_attention_is_right_and_the_same_each_time_over_long_contexts(backend, kind, head_dim):
    torch.manual_seed(0)
    # The lengths and the new tokens of: one sequence in many parts, a batch, and two prompts beside it.
    long, sequences = (9000, 40) if ON_CARD else (90, 2)
    steps = [
        ([long], [1]),
        ([long // 3] * sequences + [long // 4, long // 9], [1] * sequences + [long // 30, long // 9]),
    ]
    shape = AttentionShape(group_size=4, head_offset=0, scale=head_dim**-0.5, window=None)
    sinks = torch.arange(8.0, device=DEVICE) * 2 if head_dim == 64 else None
    for lengths, counts in steps:
        pages = sum(math.ceil(length / PAGE_TOKENS) for length in lengths)
        cache = random_cache(CacheLayout(kind, 2, head_dim, DTYPE), pages, DEVICE)
        batch = scattered_batch(lengths, counts, DEVICE)
        # Large, so that a few keys matter. Otherwise a long context averages any error away.
        queries = 3 * torch.randn(sum(counts), 8, head_dim, dtype=DTYPE, device=DEVICE)
        result = backend.attend(queries, cache, batch, shape, sinks)
        assert relative_error(result, TorchBackend().attend(queries, cache, batch, shape, sinks)) < TOLERANCES[DTYPE]
        assert torch.equal(backend.attend(queries, cache, batch, shape, sinks), result)


@pytest.mark.parametrize("group_size", [2, 3])
def test_the_delta_rule_is_right_and_the_same_each_time_in_place(backend, group_size):
    shape = DeltaShape(16, group_size, 128, 128, 4) if ON_CARD else DeltaShape(1, group_size, 16, 16, 4)
    for counts in ([1], [1] * 100 + [2, 16, 17, 2000]) if ON_CARD else ([1, 17],):
        runs = []
        for each in (backend, backend, TorchBackend()):
            torch.manual_seed(0)
            *inputs, state, batch = delta_step(shape, counts, DTYPE, DEVICE)
            runs.append([each.delta_rule(*inputs, state, batch), *state.tensors])
        for first, again, expected in zip(*runs, strict=True):
            assert relative_error(first, expected) < 2 * TOLERANCES[DTYPE]
            assert torch.equal(first, again)


@pytest.mark.parametrize(("kind", "heads"), [("plain", 20), ("plain", 128), ("fp8", 20), ("int8,int6", 20)])
def test_latent_attention_is_right_and_the_same_each_time_over_long_contexts(backend, kind, heads):
    torch.manual_seed(0)
    shape = LatentShape(heads, 128, 128, 512, 64) if ON_CARD else LatentShape(heads, 8, 8, 32, 16)
    long, sequences = (9000, 40) if ON_CARD else (90, 2)
    for lengths, counts in (([long], [1]), ([long // 3] * sequences + [long // 4], [1] * sequences + [long // 30])):
        queries, *rest = latent_step(shape, kind, lengths, counts, DTYPE, DEVICE)
        result = backend.latent_attention(queries := 3 * queries, *rest)
        assert torch.equal(backend.latent_attention(queries, *rest), result)
        assert relative_error(result, TorchBackend().latent_attention(queries, *rest)) < 3 * TOLERANCES[DTYPE]


@pytest.mark.parametrize(("experts", "active"), [(256, 8), (512, 10)])
def test_few_and_many_tokens_are_routed_to_hundreds_of_experts(backend, experts, active):
    torch.manual_seed(0)
    for tokens in (1, 32, 33, 2048) if ON_CARD else (33,):
        scores = torch.randn(tokens, experts, dtype=DTYPE, device=DEVICE)
        assert_routes_lead_to(backend.route(scores, active), choose_experts(scores, active).tolist())
