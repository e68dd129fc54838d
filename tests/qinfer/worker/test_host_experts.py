"""With experts in RAM, the logits are the same whether the CPU computes them or they are sent to the card."""

from unittest import mock

import pytest
import torch

from benchmarks.expert_layers import ExpertLayer, Mixture
from qinfer import LLM, QinferError, SamplingParams
from qinfer.config.options import parse_options
from qinfer.loaders import read_spec
from qinfer.planning import host_experts
from qinfer.worker import offload
from qinfer.worker.communicator import Communicator
from qinfer.worker.messages import Limits, Load
from qinfer.worker.rank_models import RankModels
from qinfer.workflows.load import prepare_model
from qkernels import Handover, load_backend, why_no_cpu_backend
from qkernels.sent_experts import SentExperts
from tests import gguf_files
from tests.loaders.test_lora import quantized_with_adapter
from tests.models import SMALL, oracle, oracle_greedy, oracle_logits, prompt_ids, relative_error, write_model
from tests.qinfer.model.test_newer_families import mxfp4  # noqa: F401
from tests.quantizers import gptq, quantized_copy
from tests.ranks import DEVICE, logits_of, plans_of
from tests.runners import chunk_of, runner_of

pytestmark = pytest.mark.skipif(bool(why_no_cpu_backend()), reason=str(why_no_cpu_backend()))


@pytest.fixture
def paths(monkeypatch):
    """The CPU takes at most four tokens, and a chunk is a few experts. Returns the token counts that took each path."""
    for name, value in {"_REPLAYED_TOKENS": 4, "_TOKENS_AN_EXPERT": 0, "CHUNK_BYTES": 40 << 10}.items():
        monkeypatch.setattr(host_experts, name, value)
    seen, run, multiply = {"cpu": set(), "card": set()}, Handover.run, SentExperts.multiply

    def counted_run(self, work, chosen, *others):
        seen["cpu"].add(len(chosen))
        return run(self, work, chosen, *others)

    def counted_multiply(self, x, routes, wide):
        seen["card"].add(len(routes.chosen))
        return multiply(self, x, routes, wide)

    monkeypatch.setattr(Handover, "run", counted_run)
    monkeypatch.setattr(SentExperts, "multiply", counted_multiply)
    return seen


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_moe", "gemma4_moe", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("split", [[1], [2, 0, 1]], ids=["one", "three"])
def test_both_paths_give_the_logits_of_transformers(tiny, paths, name, split):
    prompt = prompt_ids(tiny(name), 42)
    logits = logits_of(tiny(name), prompt, len(split), decoded=2, tensor_split=split, cpu_experts="all")
    assert max(paths["cpu"]) <= 4 < min(paths["card"])
    assert relative_error(logits, oracle_logits(oracle(tiny(name)), prompt)) < 1e-4


@pytest.mark.gpu
@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("name", "ranks", "quantization"),
    [
        ("qwen3_moe", 1, "int4"),
        ("gpt_oss", 2, "int3"),
        ("gemma4_moe", 1, "nf4"),
        ("mixtral", 3, "fp8"),
        ("glm4_moe", 1, "none"),
    ],
)
def test_triton_and_c_together_give_the_logits_of_the_reference(tiny, paths, name, ranks, quantization):
    pytest.importorskip("triton")
    prompt = prompt_ids(tiny(name), 6)
    logits = logits_of(tiny(name), prompt, ranks, "triton", 1, quantization=quantization, cpu_experts=1)
    assert paths == {"cpu": {1}, "card": {5}}
    assert relative_error(logits, logits_of(tiny(name), prompt, quantization=quantization)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_experts_may_be_in_act_order(tmp_path, paths, ranks):
    settings = SMALL | {"hidden_size": 128, "intermediate_size": 256, "num_local_experts": 3}
    write_model(("mixtral", torch.float16, settings), tmp_path / "source")
    quantized, decoded = quantized_copy(tmp_path / "source", tmp_path, *gptq(group_size=32, act_order=True))
    prompt = prompt_ids(decoded, 9)
    logits = logits_of(quantized, prompt, ranks, decoded=2, cpu_experts="all")
    assert paths == {"cpu": {1}, "card": {7}}
    assert relative_error(logits, oracle_logits(oracle(decoded), prompt)) < 1e-4


def test_mxfp4_experts_with_biases_run_as_they_are_stored(mxfp4, paths):  # noqa: F811
    released, plain = mxfp4
    prompt = prompt_ids(plain, 9)
    logits = logits_of(released, prompt, 2, decoded=2, cpu_experts="all")
    assert paths == {"cpu": {1}, "card": {7}}
    assert relative_error(logits, oracle_logits(oracle(plain), prompt)) < 1e-4


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "gemma4_moe", "qwen3_5_moe"])
def test_experts_may_come_from_a_gguf_file(paths, name):
    assert gguf_files.error_of(gguf_files.DATA / f"{name}.gguf", name, 2, cpu_experts="all") < 1e-4
    assert max(paths["cpu"]) <= 4 < min(paths["card"])


def test_an_adapter_runs_beside_experts_in_ram(tiny, tmp_path, paths):
    base, adapter, with_peft = quantized_with_adapter(tiny, tmp_path, "act-order experts")
    prompt = prompt_ids(base, 9)
    logits = logits_of(base, prompt, 2, decoded=2, lora=str(adapter), cpu_experts="all")
    assert paths == {"cpu": {1}, "card": {7}}
    assert relative_error(logits, oracle_logits(with_peft, prompt)) < 1e-4


@pytest.mark.parametrize(
    ("name", "dtype"), [("gemma4_moe", torch.float16), ("gpt_oss", torch.float16), ("qwen3_moe", torch.bfloat16)]
)
def test_in_16_bits_the_cpu_adds_little_to_the_cards_own_error(tiny, name, dtype):
    """Gemma's activations outgrow float16, so the CPU gets them in bfloat16."""
    prompt, options = prompt_ids(tiny(name), 12), {"quantization": "int8"}
    errors = (
        logits_of(tiny(name), prompt, dtype=dtype, cpu_experts="all", **options)
        - (exact := logits_of(tiny(name), prompt, **options))
    ).norm(dim=1) / exact.norm(dim=1)
    # A token in a while goes to another expert.
    assert errors.median() < 0.05


def test_the_handover_has_room_for_the_most_tokens_that_the_cpu_takes(tiny, monkeypatch, paths):
    monkeypatch.setattr(host_experts, "_REPLAYED_TOKENS", 37)
    monkeypatch.setattr("qkernels.cpu.experts.SCRATCH_BYTES", {"cpu": 0})
    logits_of(tiny("gpt_oss"), prompt_ids(tiny("gpt_oss"), 37), 2, quantization="int4", cpu_experts="all")
    assert paths == {"cpu": {37}, "card": set()}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
@torch.inference_mode()
def test_replayed_steps_give_the_eager_logits(tiny, paths, dtype):
    """On a card, the graphs hold the copies and the host functions. A long prompt comes between their replays."""
    folder, backend = tiny("qwen3_moe"), load_backend("triton" if DEVICE.type == "cuda" else "torch")
    spec, options = read_spec(folder), {"quantization": "int8"}
    in_ram = runner_of(folder, "triton", backend, DEVICE, dtype, 4, cpu_experts="all", **options)
    resident = runner_of(folder, "triton", backend, DEVICE, dtype, 4, replays=False, **options)
    tokens, lengths = prompt_ids(folder, 64), [0] * 4
    for counts in ([5, 6, 7, 8], [1] * 4, [1], [1] * 3, [1, 20], [1], [1] * 4, [1] * 4):
        chunks = [
            chunk_of(spec, at, tokens[lengths[at] + at :][:count], lengths[at]) for at, count in enumerate(counts)
        ]
        lengths[: len(counts)] = map(sum, zip(lengths, counts, strict=False))
        logits, expected = (each.forward(*each.pack(chunks))[: len(counts)].cpu() for each in (in_ram, resident))
        assert relative_error(logits, expected) < (1e-4 if dtype == torch.float32 else 0.1), counts
    assert paths["card"] == {26, 21}


@pytest.mark.gpu
def test_real_processes_in_stages_give_the_answers_of_transformers(tiny):
    folder, backend = tiny("mixtral"), None if DEVICE.type == "cuda" else "torch"
    expected, prompts = oracle(folder), [prompt_ids(folder, length, seed=length) for length in (150, 1, 9)]
    with LLM(folder, dtype="float32", backend=backend, pipeline_parallel_size=2, cpu_experts="all") as llm:
        outputs = llm.generate(prompts, SamplingParams(max_tokens=4, temperature=0, ignore_eos=True))
    assert [each.outputs[0].token_ids for each in outputs] == [oracle_greedy(expected, each, 4) for each in prompts]


def test_experts_that_the_c_kernels_cannot_read_are_refused(tmp_path):
    write_model(("mixtral", torch.float16, SMALL | {"intermediate_size": 68, "num_local_experts": 2}), tmp_path)
    with pytest.raises(QinferError, match=r"--cpu-experts cannot be used: .* nf4 matrix of 8 rows"):
        plans_of(tmp_path, tensor_parallel_size=2, quantization="nf4", cpu_experts="all")


def test_a_system_that_pins_nothing_is_named_and_not_taken_for_a_full_card(tiny, monkeypatch):
    monkeypatch.setattr(offload, "Handover", mock.Mock(side_effect=MemoryError))
    _, [plan] = plans_of(tiny("mixtral"), cpu_experts="all")
    with pytest.raises(QinferError, match=r"--cpu-experts cannot be used: the system will not pin \d+ MiB"):
        offload.load_rank_weights(plan, load_backend("torch"), torch.device("cpu"), lambda done: None)


@torch.inference_mode()
def test_a_rank_advances_while_the_cpu_computes_blocks_that_were_launched_long_before(tiny):
    options = parse_options(tiny("mixtral"), device="cpu", backend="torch", max_model_len=16, cpu_experts="all")
    with prepare_model(options) as load_plan:
        [load] = Load.for_each(load_plan.budget.placement, load_plan.budget.plans)
    backend = load_backend("torch")
    models = RankModels(load, backend, Communicator(0, load.placement, None, backend), lambda done: None)
    models.start(Limits(dict.fromkeys(load.spec.pools, 8), 16, 1, 16))
    with mock.patch.object(Handover, "compute", autospec=True, side_effect=Handover.compute) as compute:
        models.runner.launch([chunk_of(load.spec, 0, [1, 2], 0)])
    launched = models.progress()
    Handover.compute(*compute.call_args.args)
    assert launched < models.progress() == models.progress()


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf])
def test_garbage_in_a_graphs_padding_rows_leaves_the_real_row_alone(garbage):
    backend = load_backend("torch")
    layer = ExpertLayer(Mixture(4, 2, 128, 128), "int4", torch.bfloat16, backend, torch.device("cpu"), 4)
    x, routing = layer.random_step(4)
    expected = layer.experts(x, routing)[0]
    x[1:] = garbage
    assert torch.equal(layer.experts(x, routing)[0], expected)
