import dataclasses

import pytest
import torch

from qinfer import QinferError
from qinfer.budget import CPU_CACHE_CAP_BYTES, GIB, Budget
from qinfer.hardware import Gpu, Machine
from qinfer.loaders import Checkpoint, read_spec
from qinfer.options import parse_options
from qinfer.placement import place
from qinfer.plan import make_plan

PAGE_BYTES = 1 << 20


@pytest.fixture
def budget_of(tiny):
    """Each rank has 4 GiB of weights, and a cache page of 1 MiB."""

    def make(cards, **settings):
        folder, machine = tiny("llama"), Machine((Gpu("card", 20 * GIB, (8, 6)),) * cards, 8, True)
        spec, options = read_spec(folder), parse_options(folder, **settings)
        plans = make_plan(spec, Checkpoint(folder), options, torch.float16)
        plans = [dataclasses.replace(plan, weight_bytes=4 * GIB, page_bytes=PAGE_BYTES) for plan in plans]
        return Budget(spec, options, machine, place(options, machine, torch.float16), plans)

    return make


def cache_gib(budget, free_gib):
    pages, _ = budget.size_cache([free * GIB for free in free_gib], 8192, None)
    return pages * PAGE_BYTES / GIB


def test_the_cache_fills_the_allowed_share_of_memory_that_is_free(budget_of):
    assert 13 < cache_gib(budget_of(1), [15]) < 14
    assert 5 < cache_gib(budget_of(1, gpu_memory_utilization=0.5), [15]) < 6
    assert 2 < cache_gib(budget_of(2, tensor_parallel_size=2), [15, 3]) < 3


def test_ranks_on_one_card_divide_it(budget_of):
    assert 4 < cache_gib(budget_of(1, tensor_parallel_size=2), [11, 11]) < 5
    with pytest.raises(QinferError, match=r"Out of memory.*22\.5 GiB on cuda:0.*--quant fp8"):
        budget_of(1, tensor_parallel_size=5).check_weights(free_host_bytes=100 * GIB)


def test_known_prompts_get_just_their_pages(budget_of):
    assert budget_of(1).size_cache([15 * GIB], 8192, [16, 17]) == (3, 8192)


def test_a_cpu_cache_is_capped_unless_a_longer_context_is_asked_for(budget_of):
    capped = CPU_CACHE_CAP_BYTES // PAGE_BYTES
    assert budget_of(0).size_cache([64 * GIB], 131072, None) == (capped, capped * 16)
    assert budget_of(0, max_model_len=131072).size_cache([64 * GIB], 131072, None) == (8192, 131072)
    with pytest.raises(QinferError, match=r"not for 131072.*--max-model-len.*--kv-cache fp8"):
        budget_of(0, max_model_len=131072).size_cache([2 * GIB], 131072, None)
