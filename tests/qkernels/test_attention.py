import itertools

import pytest
import torch

from qkernels import FLOAT16_LIMIT, PAGE_TOKENS, AttentionShape, CacheLayout, PagedBatch, Rotation, TorchBackend
from qkernels.samples import random_cache, scattered_batch
from tests.models import fp8_round_trip, relative_error
from tests.qkernels.conftest import EMULATED, NATIVE, TOLERANCES
from tests.ranks import DEVICE
from tests.rotated_cache import rotation, round_trip, widths_of

AS_CACHED = {
    "plain": lambda x: x.float(),
    "fp8": lambda x: fp8_round_trip(x.flatten(0, 1)).view(x.shape),
    "fp8_e5m2": lambda x: x.float().to(torch.float8_e5m2).float(),
}
# For cases that the cards' tiles would only repeat.
WITHOUT_CARDS = pytest.mark.parametrize("backend", ["torch", "triton", *NATIVE, *EMULATED], indirect=True)


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def as_cached(kind, keys_and_values):
    if kind in AS_CACHED:
        return AS_CACHED[kind](keys_and_values).chunk(2, dim=1)
    return map(round_trip, keys_and_values.chunk(2, dim=1), widths_of(kind))


def coarse_normal(*shape):
    """Any sum of these is exact in float32, so the oracle's rotation gives the same bits as a kernel's."""
    return (torch.randn(shape) * 1024).round() / 1024


def write_cache(backend, cache, keys_and_values, slots):
    """Beside one query head, and turned by an angle of zero."""
    zeros = torch.zeros(len(slots), 1, device=DEVICE)
    qkv = torch.cat([keys_and_values[:, :1], keys_and_values], dim=1).to(DEVICE)
    backend.rotate_and_cache(qkv, None, Rotation(zeros + 1, zeros), cache, indices(slots))


def poisoned_cache(kind, kv_heads, head_dim, dtype, pages):
    """Reading a slot that was never written spoils the result."""
    cache = CacheLayout(kind, kv_heads, head_dim, dtype).empty(pages, DEVICE)
    for tensor in (cache.keys, cache.values, cache.key_scales, cache.value_scales):
        if tensor is not None:
            tensor[-26:] = 0x7E if tensor.dtype == torch.uint8 else torch.nan
    return cache


def textbook_attention(queries, keys, values, shape):
    result = torch.empty(queries.shape)
    for token, head in itertools.product(*map(range, queries.shape[:2])):
        stop = len(keys) - len(queries) + token + 1
        seen = slice(max(stop - (shape.window or stop), 0), stop)
        kv_head = (head + shape.head_offset) // shape.group_size
        scores = keys[seen, kv_head] @ queries[token, head].float() * shape.scale
        weights = ((scores / shape.soft_cap).tanh() * shape.soft_cap if shape.soft_cap else scores).softmax(0)
        result[token, head] = weights @ values[seen, kv_head]
    return result


def attention_error(backend, kind, dtype, heads, head_dim, shape, pages=26, longest=70):
    """Two sequences decode, one prefills behind its history and one from the start, on scattered pages."""
    torch.manual_seed(0)
    lengths, counts = [longest, 1, 41, 7], [1, 1, 19, 7]
    kv_heads = (heads - 1 + shape.head_offset) // shape.group_size + 1
    cache = poisoned_cache(kind, kv_heads, head_dim, dtype, pages)
    table = (pages - 1 - torch.randperm(26)).split([20, 1, 3, 2])
    queries = torch.randn(sum(counts), heads, head_dim).to(dtype)
    expected, is_rotated = [], kind not in AS_CACHED
    for own_pages, length, own_queries in zip(table, lengths, queries.split(counts), strict=True):
        both = coarse_normal(length, 2 * kv_heads, head_dim).to(dtype)
        slots = [own_pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(length)]
        # Every backend writes the same rotated entries, which takes Triton's interpreter long.
        write_cache(TorchBackend() if is_rotated else backend, cache, both, slots)
        expected.append(textbook_attention(own_queries, *as_cached(kind, both), shape))

    starts = indices(list(itertools.accumulate(counts, initial=0)))
    batch = PagedBatch(
        indices([]),
        starts,
        indices(lengths),
        indices(torch.cat(table).tolist()),
        indices([0, 20, 21, 24]),
        2,
        max(counts),
    )
    queries = (queries.float() @ rotation(head_dim)).to(dtype) if is_rotated else queries
    result = backend.attend(queries.to(DEVICE), cache, batch, shape)
    assert result.dtype == dtype
    return relative_error(result, torch.cat(expected))


@pytest.mark.parametrize("kind", [*AS_CACHED, "int8,int6", pytest.param("int4,int8", marks=pytest.mark.slow)])
@pytest.mark.sweep(5, of="triton")
def test_attention_reads_every_kind_of_cache_with_unequal_groups(backend, dtype, kind):
    shape = AttentionShape(group_size=3, head_offset=2, scale=0.2, window=None)
    assert attention_error(backend, kind, dtype, 3, 80, shape) < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("heads", "head_dim", "group_size", "head_offset", "window"),
    [(2, 96, 1, 0, 9), (5, 64, 4, 0, 20), (1, 256, 2, 1, None), (18, 8, 18, 0, None)],
)
@pytest.mark.sweep(3, of="triton")
def test_attention_takes_any_heads_and_window(backend, heads, head_dim, group_size, head_offset, window):
    shape = AttentionShape(group_size, head_offset, head_dim**-0.5, window)
    assert attention_error(backend, "fp8", torch.float32, heads, head_dim, shape) < 1e-5


@WITHOUT_CARDS
@pytest.mark.parametrize(
    ("kind", "heads", "head_dim", "shape"),
    [
        ("int6,int4", 2, 96, AttentionShape(1, 0, 0.1, 9)),
        ("int4", 3, 64, AttentionShape(2, 0, 0.5, 20, soft_cap=2.0)),
        ("int6", 2, 6, AttentionShape(2, 0, 0.4, None)),
        pytest.param("int8", 1, 256, AttentionShape(2, 1, 0.06, None), marks=pytest.mark.slow),
    ],
)
def test_a_rotated_cache_takes_any_heads_window_and_cap(backend, kind, heads, head_dim, shape):
    assert attention_error(backend, kind, torch.float32, heads, head_dim, shape, longest=30) < 1e-5


@WITHOUT_CARDS
def test_a_rotated_cache_keeps_float16s_extremes(backend):
    """One head has the largest values. In the other, faint tokens with tiny values follow a sink that holds zeros."""
    cache, both = poisoned_cache("int8", 2, 32, torch.float16, 20), torch.zeros(300, 4, 32, dtype=torch.float16)
    signs = rotation(32)[:, 0].sign()
    both[:, 2], both[1:, 3], both[0, 1, 0] = 65504 * signs, 0.001, 10
    write_cache(TorchBackend(), cache, both, range(300))
    queries = torch.stack([65504 * signs, torch.eye(32)[0]])[None]
    batch = PagedBatch(indices([]), indices([0, 1]), indices([300]), indices(range(20)), indices([0]), 1, 1)
    shape = AttentionShape(1, 0, 1.0, None)
    largest, faint = backend.attend((queries @ rotation(32)).half().to(DEVICE), cache, batch, shape)[0].cpu()
    assert torch.equal(largest.float(), FLOAT16_LIMIT * signs)
    assert relative_error(faint, textbook_attention(queries, *as_cached("int8", both), shape)[0, 1]) < 0.01


@pytest.mark.parametrize(
    ("kind", "head_dim"), [("fp8", 128), ("plain", 256), pytest.param("int6,int4", 128, marks=pytest.mark.slow)]
)
@pytest.mark.sweep(3, of="triton")
def test_a_prompt_may_fill_several_tiles_of_wide_heads(backend, kind, head_dim):
    shape = AttentionShape(group_size=7, head_offset=5, scale=head_dim**-0.5, window=None)
    assert attention_error(backend, kind, torch.float16, 2, head_dim, shape, longest=20) < 2e-3


@pytest.mark.parametrize(("kind", "window"), [("fp8", None), ("fp8", 290), ("int4", 290)])
@pytest.mark.sweep(2, of="triton")
def test_a_long_sequence_is_split_into_parts(backend, kind, window, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    shape = AttentionShape(group_size=2, head_offset=0, scale=0.5, window=window)
    assert attention_error(backend, kind, torch.float16, 2, 32, shape, longest=310) < 2e-3


@pytest.mark.parametrize("soft_cap", [0.05, pytest.param(2.0, marks=pytest.mark.slow), 50.0])
@pytest.mark.sweep(3, of="triton")
def test_scores_may_be_capped(backend, soft_cap):
    shape = AttentionShape(group_size=2, head_offset=1, scale=0.5, window=20, soft_cap=soft_cap)
    assert attention_error(backend, "fp8", torch.float32, 2, 64, shape) < 1e-5


@pytest.mark.parametrize("kind", ["fp8", pytest.param("int8,int6", marks=pytest.mark.slow)])
def test_pages_beyond_two_billion_elements_are_addressed(backend, kind):
    # On a CPU, the pages that are never touched take no memory.
    pages = 2**31 // (PAGE_TOKENS * 96) + 26
    assert attention_error(backend, kind, torch.float32, 1, 128, AttentionShape(1, 0, 0.1, None), pages) < 1e-5


@pytest.mark.parametrize("backend", NATIVE, indirect=True)
@pytest.mark.parametrize(("heads", "offset", "window"), [(15, 0, None), (13, 1, 100)])
def test_on_a_cpu_a_token_has_the_same_bits_alone_and_in_a_draft(six_threads, backend, heads, offset, window):
    cache, shape = (
        random_cache(CacheLayout("plain", 5, 64, torch.float32), 20, "cpu"),
        AttentionShape(3, offset, 0.1, window),
    )
    queries, results = torch.randn(4, heads, 64), []
    for count in (1, 4):
        torch.manual_seed(0)
        results.append(backend.attend(queries[-count:], cache, scattered_batch([300], [count], "cpu"), shape)[-1])
    assert torch.equal(*results)
