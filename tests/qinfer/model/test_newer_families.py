"""The families from Qwen3.5 on, against transformers."""

import json
import shutil

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from qinfer import LLM, QinferError, SamplingParams
from qinfer.gptq import calibration
from qinfer.gptq.fitter import LayerFitter
from qinfer.loaders import read_spec
from tests.models import edited_copy, oracle, oracle_greedy, oracle_logits, prompt_ids, relative_error
from tests.newer_models import NEWER_MODELS
from tests.ranks import logits_of, plans_of

TOLERANCE = 1e-4
# One for each block that is new.
DISTINCT = ["qwen3_5_moe", "gemma4_e2b", "gemma4_moe", "gpt_oss", "glm4_moe_lite", "qwen3_next", "muse_glimmer"]


def assert_runs_like(folder, original, ranks=2):
    prompt = prompt_ids(original, 26)
    expected = oracle_logits(oracle(original), prompt)
    assert relative_error(logits_of(folder, prompt, ranks, "cpu", decoded=2), expected) < TOLERANCE


@pytest.mark.parametrize("name", NEWER_MODELS)
def test_prefill_and_cached_decoding_match_transformers_at_any_rank_count(tiny, name):
    prompt = prompt_ids(tiny(name), 90)
    expected = oracle_logits(oracle(tiny(name)), prompt)
    for ranks, backend in [(1, "cpu"), (3, "torch"), (5, "cpu")]:
        assert relative_error(logits_of(tiny(name), prompt, ranks, backend, decoded=3), expected) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", [*DISTINCT, "mistral3", "deepseek_v3"])
def test_the_triton_kernels_match_transformers(tiny, name):
    pytest.importorskip("triton")
    prompt = prompt_ids(tiny(name), 20)
    expected = oracle_logits(oracle(tiny(name)), prompt)
    assert relative_error(logits_of(tiny(name), prompt, 1, "triton", decoded=1), expected) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_vl_moe", "gemma4_moe", "deepseek_v3", "mistral3"])
def test_the_names_that_transformers_has_in_memory_are_read_too(tiny, tmp_path, name):
    """Experts are then stacked, as in the released files of Qwen3.5 and Gemma 4."""
    oracle(tiny(name)).save_pretrained(tmp_path, save_original_format=False)
    assert_runs_like(tmp_path, tiny(name))


def test_stacked_experts_may_be_transposed(tiny, tmp_path):
    def transpose(tensors):
        stacked = {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
        assert len(stacked) == 4
        tensors |= stacked

    oracle(tiny("qwen3_vl_moe")).save_pretrained(tmp_path / "plain", save_original_format=False)
    assert_runs_like(edited_copy(tmp_path / "plain", tmp_path / "model", tensors=transpose), tiny("qwen3_vl_moe"))


def test_gemma4_is_read_from_the_keys_of_its_released_configs(tiny, tmp_path):
    released = {"per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1}
    assert read_spec(edited_copy(tiny("gemma4"), tmp_path / "model", released)) == read_spec(tiny("gemma4"))


@pytest.fixture
def mxfp4(tiny, tmp_path):
    """gpt-oss as it is released, and a copy with the values that transformers decodes from it."""
    generator, decoded = torch.Generator().manual_seed(0), {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), generator=generator).byte()
            scales = torch.randint(120, 124, blocks.shape[:3], generator=generator).byte()
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            decoded[name] = convert_moe_packed_tensors(blocks, scales).contiguous()

    settings = {"quantization_config": {"quant_method": "mxfp4"}}
    released = edited_copy(tiny("gpt_oss"), tmp_path / "mxfp4", settings, quantize)
    return released, edited_copy(tiny("gpt_oss"), tmp_path / "plain", tensors=lambda tensors: tensors.update(decoded))


def test_mxfp4_experts_run_as_they_are_stored(mxfp4, converted):
    released, plain = mxfp4
    assert_runs_like(released, plain, 3)
    assert_runs_like(converted(released, tensor_parallel_size=2), plain, 3)
    [segment] = plans_of(released)[1][0].slices.matrices["0.0.gate_up"]
    assert segment.nbytes * 8 == 4.25 * 2 * 160 * 128


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_moe", "muse_glimmer"])
def test_float16_does_not_overflow_in_the_mlp_or_the_experts(tiny, tmp_path, name):
    def enlarge(tensors):
        for key in (key for key in tensors if key.endswith(("down_proj", "down_proj.weight"))):
            tensors[key] = (tensors[key] * 1e5).clamp(-6e4, 6e4)

    folder, prompt = edited_copy(tiny(name), tmp_path / "model", tensors=enlarge), prompt_ids(tiny(name), 12)
    expected = oracle_logits(oracle(folder), prompt)
    for backend in ("torch", "cpu"):
        assert relative_error(logits_of(folder, prompt, 2, backend, 2, torch.float16), expected) < 0.02


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", [*DISTINCT, "granite4", "deepseek_v3"])
def test_gptq_follows_transformers_and_beats_rounding(tiny, tmp_path, converted, monkeypatch, name):
    streams, fit = [], LayerFitter.fit
    monkeypatch.setattr(calibration, "run_jobs", lambda jobs, advance, advice: jobs[0].work(advance))
    monkeypatch.setattr(LayerFitter, "fit", lambda self: fit(self) or streams.append(self._streams.exact))
    source, text = tiny(name), prompt_ids(tiny(name), 1280, seed=1)
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": text}))

    folder = converted(source, quantization="gptq", bits=3, calibration=tmp_path / "ids.jsonl", calibration_tokens=1280)

    model, prompt = oracle(source), text[-256:]
    decoder, last = model.get_decoder(), []
    decoder.norm.register_forward_pre_hook(lambda module, inputs: last.append(inputs[0][0]))
    expected = oracle_logits(model, prompt)
    assert relative_error(streams[-1][-256:], last[0]) < TOLERANCE
    fitted, rounded = logits_of(folder, prompt, 3, "cpu"), logits_of(source, prompt, 1, "cpu", quantization="int3")
    assert (fitted - expected).norm() < (rounded - expected).norm()


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gemma4_e2b", "mistral3", "granite4", "glm4_moe_lite"])
@pytest.mark.sweep(2)
def test_transformers_opens_an_export(tiny, converted, name):
    prompt, exported = prompt_ids(tiny(name), 20), converted(tiny(name), as_hf=True)
    assert torch.equal(oracle_logits(oracle(exported), prompt), oracle_logits(oracle(tiny(name)), prompt))


@pytest.mark.parametrize(("name", "reason"), [("gpt_oss", "stacked"), ("muse_glimmer", "text part")])
def test_an_export_that_no_tool_would_open_is_refused(tiny, converted, name, reason):
    with pytest.raises(QinferError, match=reason):
        converted(tiny(name), as_hf=True)


def test_a_folder_whose_layers_differ_has_format_version_3(tiny, converted):
    folder = converted(tiny("qwen3_5"), tensor_parallel_size=3)
    assert json.loads((folder / "qinfer-manifest.json").read_text())["format_version"] == 3
    assert_runs_like(folder, tiny("qwen3_5"), 3)


def test_an_unknown_tensor_is_refused_and_those_of_a_draft_head_are_not(tiny, tmp_path):
    def adding(*names):
        return lambda tensors: tensors.update({name: torch.ones(4) for name in names})

    harmless = "mtp.fc.weight", "model.layers.2.eh_proj.weight", "model.layers.1.self_attn.k_scale"
    assert_runs_like(edited_copy(tiny("glm4_moe"), tmp_path / "a", tensors=adding(*harmless)), tiny("glm4_moe"))
    for name in ("model.layers.1.self_attn.sinks", "model.layers.0.input_layernorm.bias"):
        shutil.rmtree(tmp_path / "b", ignore_errors=True)
        with pytest.raises(QinferError, match=f"{name} .* has no place"):
            plans_of(edited_copy(tiny("glm4_moe"), tmp_path / "b", tensors=adding(name)))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_next", "output_gate_type", "sigmoid"),
        ("qwen3_next", "linear_num_value_heads", 7),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"1": {"sliding_window": 4}}),
        ("gemma4_e2b", "num_kv_shared_layers", 3),
        ("granite4", "layer_types", ["attention", "mamba"]),
        ("granite4", "num_local_experts", 4),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "n_group", 3),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tiny, name, key, value):
    with pytest.raises(QinferError, match=key):
        read_spec(tiny(name), {key: value})


def test_a_pipeline_cannot_split_layers_that_share_a_cache(tiny):
    with pytest.raises(QinferError, match="--pp cannot split"):
        plans_of(tiny("gemma4_e2b"), pipeline_parallel_size=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "split", ["tensor_parallel_size", pytest.param("pipeline_parallel_size", marks=pytest.mark.slow)]
)
def test_a_batch_and_its_next_turn_get_the_answers_of_each_alone(tiny, split):
    folder, greedy = tiny("qwen3_5_moe"), SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
    model, prompts = oracle(folder), [prompt_ids(folder, length, seed=length) for length in (70, 3, 30)]
    with LLM(folder, dtype="float32", max_num_batched_tokens=40, **{split: 2}) as llm:
        answers = [each.outputs[0].token_ids for each in llm.generate(prompts, greedy)]
        [turn] = llm.generate([prompt := [*prompts[0], *answers[0], 5, 6]], greedy)
    for own, answer in zip(prompts, answers, strict=True):
        assert answer == oracle_logits(model, own + answer)[len(own) - 1 : -1].argmax(1).tolist()
    assert (turn.num_cached_tokens, turn.outputs[0].token_ids[:4]) == (80, oracle_greedy(model, prompt, 4))
