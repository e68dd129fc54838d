"""Nothing that a worker runs mixes the host's tensors with a card's. The card is pretended, so none is needed."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._C._distributed_c10d import HashStore

from qinfer import SamplingParams
from qinfer.gptq.job import Job
from qinfer.loaders import CalibrationStore, Scheme, StoredModel, read_spec
from qinfer.model.rotary import Rotary
from qinfer.planning.hardware import Gpu
from qinfer.planning.placement import Placement, RankDevice
from qinfer.worker import communicator as communicator_module
from qinfer.worker import model_runner as runner_module
from qinfer.worker.messages import Load
from qinfer.worker.offload import load_rank_weights
from qinfer.worker.sampler import Sampler, sample, score
from qkernels import Groups, load_backend
from tests.models import oracle, oracle_logits, prompt_ids, relative_error
from tests.pretend_gpu import CARD, HOST, MixedDevicesError, checked_launches, pretend_gpu
from tests.quantizers import awq, bitsandbytes, compressed_tensors, fp8, gptq, quantized_copy
from tests.ranks import DEVICE, logits_of, plans_of
from tests.runners import chunk_of, runner_of

PROMPT = [1, 5, 9, 4]
SETTINGS = [
    {"temperature": 0, "logit_bias": {3: 2.0}},
    {"top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 1},
    {"top_p": 0.5},
]
STORED = {
    "gptq": ("llama-ragged", lambda: gptq(8, 50, version=2)),
    "gptq act-order experts": ("qwen3_moe", lambda: gptq(act_order=True, version=1)),
    "awq": ("mistral", lambda: awq(32)),
    "nested nf4": ("llama-ragged", lambda: bitsandbytes(nested=True, block=128)),
    "fp8 in blocks": (
        "qwen3",
        lambda: ({"quant_method": "fp8", "weight_block_size": [32, 64]}, fp8(lambda *_: (32, 64))),
    ),
    "w4a16 act-order": ("qwen2", lambda: compressed_tensors("pack-quantized", 4, 32, True, act_order=True)),
    "w8a8": ("qwen3", lambda: compressed_tensors("int-quantized", 8, -1, symmetric=True)),
}


def kernels_of(backend):
    if backend == "torch":
        return nullcontext()
    pytest.importorskip("triton")
    if DEVICE.type == "cuda":
        pytest.skip("the kernels run on the real card")
    return checked_launches()


def last_logits(folder, backend="torch", **options):
    """Of PROMPT, whose last token is decoded beside another sequence's prefill."""
    with kernels_of(backend), pretend_gpu() as card:
        runner = runner_of(folder, backend, load_backend(backend), card, torch.float32, 2, **options)
        spec = read_spec(folder)
        runner.forward(*runner.pack([chunk_of(spec, 0, PROMPT[:-1], 0)]))
        logits = runner.forward(*runner.pack([chunk_of(spec, 0, PROMPT[-1:], 3), chunk_of(spec, 1, [7, 2], 0)]))
        assert logits.device == card
        return logits[0].cpu()


@pytest.mark.parametrize(
    ("name", "backend", "options"),
    [
        ("phi3", "torch", {"quantization": "nf4"}),
        ("gemma2", "torch", {"quantization": "fp8", "quantize_head": True}),
        ("mixtral", "torch", {}),
        ("mistral", "torch", {"cpu_offload_gb": 4e-5}),  # the embedding alone
        ("qwen3_moe", "triton", {"quantization": "nf4"}),
    ],
)
def test_quantizing_steps_and_routing(tiny, name, backend, options):
    expected = oracle(tiny(name), options.get("quantization"), options.get("quantize_head", False))
    assert relative_error(last_logits(tiny(name), backend, **options), oracle_logits(expected, PROMPT)[-1]) < 1e-4


@pytest.mark.parametrize(
    ("cache", "backend"), [("fp8", "torch"), ("fp8_e5m2", "torch"), ("fp8", "triton"), ("int8,int6", "torch")]
)
def test_quantized_caches(tiny, cache, backend):
    expected = oracle_logits(oracle(tiny("qwen3")), PROMPT)[-1]
    assert 0 < relative_error(last_logits(tiny("qwen3"), backend, kv_cache_dtype=cache), expected) < 0.3


@pytest.mark.parametrize(
    ("case", "backend"), [*((case, "torch") for case in STORED), ("gptq act-order experts", "triton")]
)
@pytest.mark.sweep(2)
def test_stored_formats(tiny, tmp_path, case, backend):
    name, make = STORED[case]
    quantized, decoded = quantized_copy(tiny(name), tmp_path, *make())
    assert relative_error(last_logits(quantized, backend), oracle_logits(oracle(decoded), PROMPT)[-1]) < 1e-4


def test_a_converted_folder(tiny, converted):
    folder = converted(tiny("mistral"), quantization="nf4", tensor_parallel_size=2)
    assert relative_error(last_logits(folder), oracle_logits(oracle(tiny("mistral"), "nf4"), PROMPT)[-1]) < 1e-4


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_sampler_with_penalties(backend):
    logits = torch.randn(4, 50, generator=torch.Generator().manual_seed(0))

    def answers(name, device):
        samplers, found = [Sampler(SamplingParams(**each), "seed", PROMPT) for each in SETTINGS], []
        for _ in range(3):
            found.append(tokens := sample(logits.to(device), [*samplers, None], load_backend(name)).tolist())
            for sampler, token in zip(samplers, tokens, strict=False):
                sampler.count(token)
        return found, score(logits[0].to(device), 3, count=2)

    with kernels_of(backend), pretend_gpu() as card:
        on_card = answers(backend, card)
    assert on_card == answers("torch", HOST)


def test_the_penalties_of_a_long_prompt_are_sent_from_pinned_memory():
    """From any other, CUDA copies more than 64 KiB only after the forward pass, and the host waits."""
    tokens, pinned = list(range(10_000)), []
    sampler = Sampler(SamplingParams(temperature=0, repetition_penalty=1.1, allowed_token_ids=tokens), "", tokens)
    with mock.patch.object(torch.Tensor, "pin_memory", lambda own: pinned.append(own.numel()) or own), pretend_gpu():
        sample(torch.zeros(1, len(tokens), device=CARD), [sampler], load_backend("torch"))
    assert sorted(pinned) == [len(tokens), len(tokens), 3 * len(tokens)]


@pytest.mark.parametrize(("name", "kind"), [("gemma3", "int4"), ("qwen3_moe", "grid3")])
def test_calibration(tiny, tmp_path, name, kind):
    folder = tiny(name)
    model, windows = StoredModel.open(read_spec(folder), folder), [prompt_ids(folder, 20, seed) for seed in range(2)]
    # Whole rows, since each operation is slow here.
    store = CalibrationStore(model, Scheme(kind, Groups()), tmp_path)
    with pretend_gpu() as card:
        Job(store, windows, card, first_layer=0, resumable=True)(lambda done: None)
    assert store.finished_layers() == len(model.spec.layers)


def test_a_table_that_the_decoder_leaves_on_the_host_is_caught(tiny, monkeypatch):
    monkeypatch.setattr("qinfer.model.rank.Rotary", lambda rope, device: Rotary(rope, HOST))
    with pytest.raises(MixedDevicesError, match=r"aten\.mul.* \[12\] tensor of the host"):
        last_logits(tiny("mistral"))


def test_a_kernel_that_is_given_the_hosts_memory_is_caught():
    with kernels_of("triton"), pretend_gpu(), pytest.raises(MixedDevicesError, match="_gate"):
        load_backend("triton").gate(torch.ones(1, 4), "silu")


@pytest.mark.parametrize(
    "mix",
    [
        lambda card, host: (card * 2)[1:].float() + host[1:],
        lambda card, host: torch.cat([card.new_zeros(1), host]),
        lambda card, host: F.linear(torch.ones(2, 3, device=card.device), host),
        lambda card, host: card.index_select(0, host),
        lambda card, host: host[card],
        lambda card, host: card.__setitem__(card, host),
        lambda card, host: torch.add(card, card, out=host),
        lambda card, host: card.cpu() + host.to(card),
        lambda card, host: card.numpy(),
    ],
)
def test_what_cuda_refuses_is_refused(mix):
    with pretend_gpu(), pytest.raises(MixedDevicesError):
        mix(torch.arange(3, device=CARD), torch.arange(3))


def test_what_cuda_allows_is_allowed():
    with pretend_gpu():
        card, host = torch.arange(3, device=CARD), torch.arange(3)
        card[:2] = host[1:]
        host[:] = card[host] * torch.tensor(2)
        assert (card.device, host.device, host.tolist()) == (CARD, HOST, [2, 4, 4])


def collectives_that_check_devices():
    """A group is the name of its backend. NCCL takes only a card's tensors, and gloo is to get only the host's."""

    def transfer(tensor, parts=None, group=None, **places):
        for each in (tensor, *(parts if isinstance(parts, list) else ())):
            assert each.device == (CARD if group == "nccl" else HOST)
            each.zero_()

    return SimpleNamespace(
        init_process_group=lambda *arguments, **options: None,
        new_subgroups=lambda width, timeout, backend: [backend],
        new_group=lambda backend: backend,
        **dict.fromkeys(("all_reduce", "gather", "send", "recv"), transfer),
    )


@pytest.mark.parametrize("cards", [1, 2])
@pytest.mark.parametrize("stages", [1, 2])
def test_two_ranks_on_one_card_or_on_two(tiny, monkeypatch, cards, stages):
    monkeypatch.setattr(communicator_module, "dist", collectives_that_check_devices())
    spec, plans = plans_of(tiny("mistral"), tensor_parallel_size=2 // stages, pipeline_parallel_size=stages)
    rank_devices = tuple(
        RankDevice(0, CARD, Gpu("card", 1, (8, 6), uuid=f"card {rank % cards}"), 1) for rank in range(2)
    )
    placement, backend = Placement(rank_devices, stages, "torch", torch.float32), load_backend("torch")
    devices = []
    for load in Load.for_each(placement, plans):
        with pretend_gpu() as card:
            loaded_weights = load_rank_weights(load.plan, backend, card, lambda done: None)
            caches = load.plan.empty_caches(dict.fromkeys(spec.pools, 4), card)
            group = communicator_module.Communicator(load.rank, placement, HashStore(), backend)
            runner = runner_module.ModelRunner(load, loaded_weights, caches, backend, group)
            logits = runner.forward(*runner.pack([chunk_of(spec, 0, PROMPT, 0)]))
            devices.append(None if logits is None else logits.device)
    # The sampler's kernel needs them there.
    assert devices == [CARD, None]


@pytest.mark.parametrize(
    ("name", "backend", "options"),
    [
        ("mistral", "torch", {"cpu_offload_gb": 1e-5}),  # the embedding alone
        ("qwen3_moe", "torch", {}),
        pytest.param("qwen3_moe", "triton", {"kv_cache_dtype": "int8"}, marks=pytest.mark.slow),
    ],
)
def test_rotated_weights(tiny, name, backend, options):
    options = options | {"quantization": "int", "bits": 4.6}
    expected = logits_of(tiny(name), PROMPT, **options)[-1]
    assert relative_error(last_logits(tiny(name), backend, **options), expected) < 1e-2
