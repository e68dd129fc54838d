"""What `LLM` does with the Triton kernels, against transformers: on the card, or else in the interpreter.

Each case compiles its own kernels in the warm-up, so there are few, and each tries several things at once.
"""

import pytest
import torch

from qinfer import LLM, SamplingParams
from tests.adapters import ALL_LINEAR, write_adapter
from tests.models import SMALL, oracle, oracle_logits, prompt_ids, relative_error, round_cache, write_model
from tests.quantizers import gptq, quantized_copy
from tests.ranks import DEVICE

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# Other tests share the card. Small steps leave fewer sizes of tile to compile.
MODEST = {"gpu_memory_utilization": 0.4, "max_num_seqs": 4, "max_num_batched_tokens": 16}
HAS_BFLOAT16 = DEVICE.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
# Of the largest logit. In 16 bits, three times what the reference's own rounding gives, or more.
TOLERANCES = {"float32": 1e-4, "float16": 0.025, "bfloat16": 0.06}


def assert_matches(folder, expected, dtype, tolerance=None, longest=21, **options):
    """A prompt's logits, and three answers in one batch: a padded graph, if the options allow graphs."""
    prompts = [prompt_ids(folder, length, seed=length) for length in (longest, 1, 6)]
    sampling = [{"temperature": 0}, {"temperature": 0, "logit_bias": {3: -100}}, {"top_k": 3, "top_p": 0.9, "seed": 0}]
    params = [SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0, **each) for each in sampling]
    with LLM(folder, backend="triton", dtype=dtype, **MODEST | options) as llm:
        outputs = llm.generate(prompts, params, use_tqdm=False)
        logits = llm.logits(prompts[0])
    tolerance = tolerance or TOLERANCES[dtype]
    assert relative_error(logits, oracle_logits(expected, prompts[0])) < tolerance

    # The oracle is fed our tokens, so a near tie that rounding decides otherwise does no harm.
    for prompt, output, allowed in zip(prompts, outputs, (1, 2, 3), strict=True):
        [answer] = output.outputs
        rows = oracle_logits(expected, prompt + answer.token_ids[:-1])[len(prompt) - 1 :]
        slack = 2 * tolerance * float(rows.abs().max())
        assert len(answer.token_ids) == 4
        for row, token, found in zip(rows.log_softmax(1), answer.token_ids, answer.logprobs, strict=True):
            assert found[token].logprob == pytest.approx(float(row[token]), abs=slack)
            assert row[token] >= row.topk(allowed).values[-1] - slack


def test_fp8_on_two_ranks(tiny):
    dtype = "bfloat16" if HAS_BFLOAT16 else "float16"
    assert_matches(tiny("llama"), oracle(tiny("llama"), "fp8"), dtype, quantization="fp8", tensor_parallel_size=2)


def test_nf4_with_the_default_limits_and_a_prompt_long_enough_for_every_tile(tmp_path):
    settings = SMALL | {"hidden_size": 128, "intermediate_size": 192, "max_position_embeddings": 1024}
    write_model(("llama", torch.float16, settings), tmp_path)
    limits = {"max_num_seqs": 256, "max_num_batched_tokens": None}
    assert_matches(tmp_path, oracle(tmp_path, "nf4"), "float16", longest=600, quantization="nf4", **limits)


def test_gemma_in_float16_with_a_quantized_head(tiny):
    expected = oracle(tiny("gemma2"), quantize_head=True)
    assert_matches(tiny("gemma2"), expected, "float16", quantize_head=True)


def test_experts_of_an_act_order_gptq_checkpoint(tiny, tmp_path):
    quantized, decoded = quantized_copy(tiny("qwen3_moe"), tmp_path, *gptq(act_order=True, version=2))
    assert_matches(quantized, oracle(decoded), "float32")


def test_an_adapter_beside_a_gptq_checkpoint_on_two_ranks(tiny, tmp_path):
    quantized, decoded = quantized_copy(tiny("llama"), tmp_path, *gptq())
    expected = write_adapter(decoded, tmp_path / "adapter", r=16, target_modules=ALL_LINEAR)
    assert_matches(quantized, expected, "float16", lora=tmp_path / "adapter", tensor_parallel_size=2)


def test_an_offloaded_embedding_and_layers_that_take_turns_in_two_slots(tmp_path):
    write_model(("mistral", torch.float16, SMALL | {"num_hidden_layers": 5}), tmp_path)
    assert_matches(tmp_path, oracle(tmp_path, "fp8"), "float32", quantization="fp8", cpu_offload_gb=1)


def test_an_fp8_cache_in_two_pipeline_stages(tiny):
    # A last-bit difference in a key can flip its FP8 code.
    expected, options = round_cache(oracle(tiny("qwen2")), "fp8"), {"pipeline_parallel_size": 2}
    assert_matches(tiny("qwen2"), expected, "float32", tolerance=0.03, kv_cache_dtype="fp8", **options)
