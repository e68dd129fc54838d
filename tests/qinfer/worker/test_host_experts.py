"""With experts in RAM, the logits are the same whether the CPU computes them or they are sent to the card."""

import pytest
import torch

from qinfer import LLM, QinferError, SamplingParams
from qinfer.planning import host_experts
from qkernels import Handover, why_no_cpu_backend
from qkernels.sent_experts import SentExperts
from tests.models import SMALL, oracle, oracle_greedy, oracle_logits, prompt_ids, relative_error, write_model
from tests.quantizers import gptq, quantized_copy
from tests.ranks import logits_of, plans_of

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


@pytest.mark.parametrize("ranks", [1, 2])
def test_experts_may_be_in_act_order(tiny, tmp_path, paths, ranks):
    settings = SMALL | {"hidden_size": 128, "intermediate_size": 256, "num_local_experts": 3}
    write_model(("mixtral", torch.float16, settings), tmp_path / "source")
    quantized, decoded = quantized_copy(tmp_path / "source", tmp_path, *gptq(group_size=32, act_order=True))
    prompt = prompt_ids(decoded, 9)
    logits = logits_of(quantized, prompt, ranks, decoded=2, cpu_experts="all")
    assert paths == {"cpu": {1}, "card": {7}}
    assert relative_error(logits, oracle_logits(oracle(decoded), prompt)) < 1e-4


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


def test_real_processes_in_stages_give_the_answers_of_transformers(tiny):
    folder = tiny("mixtral")
    expected, prompts = oracle(folder), [prompt_ids(folder, length, seed=length) for length in (150, 1, 9)]
    with LLM(folder, dtype="float32", backend="torch", pipeline_parallel_size=2, cpu_experts="all") as llm:
        outputs = llm.generate(prompts, SamplingParams(max_tokens=4, temperature=0, ignore_eos=True))
    assert [each.outputs[0].token_ids for each in outputs] == [oracle_greedy(expected, each, 4) for each in prompts]


def test_experts_that_the_c_kernels_cannot_read_are_refused(tmp_path):
    write_model(("mixtral", torch.float16, SMALL | {"intermediate_size": 68, "num_local_experts": 2}), tmp_path)
    with pytest.raises(QinferError, match=r"--cpu-experts cannot be used: .* nf4 matrix of 8 rows"):
        plans_of(tmp_path, tensor_parallel_size=2, quantization="nf4", cpu_experts="all")
