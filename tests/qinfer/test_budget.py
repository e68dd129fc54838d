import dataclasses

import pytest
import torch

from qinfer import QinferError
from qinfer.budget import CPU_CACHE_CAP_BYTES, GIB, Budget, CacheSize
from qinfer.hardware import Gpu, Machine
from qinfer.options import parse_options
from qinfer.placement import place
from tests.ranks import plans_of

PAGE_BYTES = 1 << 20


@pytest.fixture
def budget_of(tiny):
    """Each rank has 4 GiB of weights, and a cache page of 1 MiB."""

    def make(cards, windows=(None,), **settings):
        folder, machine = tiny("llama"), Machine((Gpu("card", 20 * GIB, (8, 6)),) * cards, 8, True)
        options, (spec, plans) = parse_options(folder, **settings), plans_of(folder, **settings)
        spec = dataclasses.replace(spec, layers=tuple(dataclasses.replace(spec.layers[0], window=w) for w in windows))
        sizes = {"weight_bytes": 4 * GIB, "page_bytes": dict.fromkeys(windows, PAGE_BYTES)}
        plans = [dataclasses.replace(plan, **sizes) for plan in plans]
        return Budget(spec, options, machine, place(options, machine, torch.float16), plans)

    return make


def cache_gib(budget, free_gib):
    return budget.size_cache([free * GIB for free in free_gib], 8192, None).pages[None] * PAGE_BYTES / GIB


def test_the_cache_fills_the_allowed_share_of_memory_that_is_free(budget_of):
    assert 13 < cache_gib(budget_of(1), [15]) < 14
    assert 5 < cache_gib(budget_of(1, gpu_memory_utilization=0.5), [15]) < 6
    assert 2 < cache_gib(budget_of(2, tensor_parallel_size=2), [15, 3]) < 3


def test_ranks_on_one_card_divide_it(budget_of):
    assert 4 < cache_gib(budget_of(1, tensor_parallel_size=2), [11, 11]) < 5
    with pytest.raises(QinferError, match=r"Out of memory.*22\.5 GiB on cuda:0.*--quant fp8"):
        budget_of(1, tensor_parallel_size=5).check_weights(free_host_bytes=100 * GIB)


def test_known_prompts_get_just_their_pages(budget_of):
    assert budget_of(1).size_cache([15 * GIB], 8192, [16, 17]) == CacheSize({None: 3}, 8192, False)


def test_a_cpu_cache_is_capped_unless_a_longer_context_is_asked_for(budget_of):
    capped = CPU_CACHE_CAP_BYTES // PAGE_BYTES
    assert budget_of(0).size_cache([64 * GIB], 131072, None) == CacheSize({None: capped}, capped * 16, False)
    assert budget_of(0, max_model_len=131072).size_cache([64 * GIB], 131072, None) == CacheSize(
        {None: 8192}, 131072, False
    )
    with pytest.raises(QinferError, match=r"not for 131072.*--max-model-len.*--kv-cache fp8"):
        budget_of(0, max_model_len=131072).size_cache([2 * GIB], 131072, None)


def test_a_window_layer_gets_its_window_and_a_chunk_however_long_the_sequence(budget_of):
    pages = budget_of(1, windows=(None, 4096)).size_cache([15 * GIB], 131072, [100_000]).pages
    assert pages == {None: 100_000 // 16, 4096: (4096 + 512) // 16 + 1}
    assert budget_of(1, windows=(4096,)).size_cache([GIB], 10**6, None).context == 10**6


def test_spare_memory_serves_short_sequences_in_every_pool(budget_of):
    size = budget_of(1, windows=(None, 512)).size_cache([15 * GIB], 65536, None)
    assert size.pages[512] > 4000
    assert size.pages[None] - size.pages[512] == 65536 // 16 - 65


def test_a_context_that_memory_limits_is_the_longest_that_can_be_asked_for(budget_of):
    size = budget_of(1).size_cache([2 * GIB], 131072, None)
    assert size.memory_bound
    assert budget_of(1, max_model_len=size.context).size_cache([2 * GIB], size.context, None).pages == size.pages
    with pytest.raises(QinferError, match="Out of memory"):
        budget_of(1, max_model_len=size.context + 1).size_cache([2 * GIB], size.context + 1, None)
