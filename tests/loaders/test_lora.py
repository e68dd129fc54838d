"""LoRA adapters, against PEFT: merged into 16-bit models, and beside quantized ones."""

import contextlib
import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from qinfer import QinferError
from qinfer.loaders.formats import StoredMatrix
from qinfer.loaders.lora.config import LoraConfig
from qkernels import InputTransform
from tests.adapters import ALL_LINEAR, STACKED, WEIGHTS, edit, write_adapter
from tests.gguf_files import DATA
from tests.models import LLAMA3_ROPE, edited_copy, oracle, oracle_logits, prompt_ids, relative_error
from tests.newer_models import YARN
from tests.qinfer.model.test_newer_families import mxfp4  # noqa: F401
from tests.quantizers import bitsandbytes, fp8, gptq, quantized_copy
from tests.ranks import logits_of, plans_of

TOLERANCE = 1e-4
PROMPT = [3, 17, 5, 20, 9, 1, 14, 7, 18, 4, 11, 2]
TABLES = ["embed_tokens", "lm_head"]


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(StoredMatrix, "band_values", 5000)


def assert_matches(base, adapter, reference, runs=((1, "cpu"), (3, "torch")), prompt=PROMPT, **options):
    expected = oracle_logits(reference, prompt)
    for ranks, backend in runs:
        logits = logits_of(base, prompt, ranks, backend, decoded=2, lora=adapter and str(adapter), **options)
        assert relative_error(logits, expected) < TOLERANCE, (ranks, backend)


# qwen3 has a tied head and biases, and mistral neither.
MERGED = {
    "patterns": ("mistral", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 20, "down_proj": 1}}),
    "rslora in one layer": ("mistral", {"use_rslora": True, "layers_to_transform": [1], "layers_pattern": "layers"}),
    "dora, fused": ("granite4", {"use_dora": True, "target_modules": "all-linear"}),
    "biases": ("llama-ragged", {"bias": "all", "lora_bias": True, "exclude_modules": r".*0\.mlp.*"}),
    "tables": ("mistral", {"target_modules": TABLES}),
    "saved modules": ("qwen3", {"modules_to_save": ["norm", "o_proj"], "bias": "lora_only"}),
    "a larger vocabulary": ("mistral", {"modules_to_save": TABLES, "vocabulary": 101}),
    "a larger, tied vocabulary": ("qwen3", {"vocabulary": 101}),
    "a smaller, tied vocabulary": ("qwen3", {"vocabulary": 70, "target_modules": ["embed_tokens"]}),
    "tied tables saved apart": ("qwen3", {"modules_to_save": TABLES, "vocabulary": 101}),
    "only the tied embedding saved": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "only the tied embedding saved, larger": ("qwen3", {"modules_to_save": ["embed_tokens"], "vocabulary": 101}),
    "only the tied head": ("qwen3", {"target_modules": ["lm_head"], "save_embedding_layers": False}),
    "tying kept for saved tables": ("qwen3", {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
    "tying kept for adapted tables": ("gemma3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("qwen3", {"trainable_token_indices": [17, 3, 99], "vocabulary": 101}),
    "tokens by table": ("mistral", {"trainable_token_indices": {"embed_tokens": [5, 1], "lm_head": [2]}}),
    "stacked experts": ("qwen3_moe", STACKED | {"alpha_pattern": {"experts.down_proj": 11}}),
    "experts by their old names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "alternating experts": ("gpt_oss", STACKED | {"target_modules": ["q_proj"]}),
    "the delta rule, with images": ("qwen3_5", {"target_modules": "all-linear"}),
    "grouped experts": ("deepseek_v3", STACKED | {"target_modules": "all-linear"}),
    "experts beside an MLP": ("gemma4_moe", STACKED | {"target_modules": ALL_LINEAR}),
    "latent attention": ("glm4_moe_lite", {"target_modules": "all-linear"}),
    "embeddings for each layer": ("gemma4_e2b", {"target_modules": "all-linear"}),
}


@pytest.mark.parametrize("case", MERGED)
@pytest.mark.sweep(6)
def test_an_adapter_is_merged_into_a_16_bit_model(tiny, tmp_path, case):
    model, settings = MERGED[case]
    reference = write_adapter(tiny(model), tmp_path, **settings)
    assert_matches(tiny(model), tmp_path, reference)
    assert relative_error(oracle_logits(reference, PROMPT)[:, :21], logits_of(tiny(model), PROMPT)[:, :21]) > 0.01
    [plan] = plans_of(tiny(model), lora=str(tmp_path))[1]
    assert not any("lora" in key for key in pickle.loads(pickle.dumps(plan)).slices.matrices)
    assert (plan.model.head is None) >= settings.get("ensure_weight_tying", False)


@pytest.mark.parametrize("quantization", ["int4", "nf4", "fp8"])
@pytest.mark.sweep(3)
def test_merging_comes_before_quantizing(tiny, tmp_path, converted, quantization):
    adapter, base = tmp_path / "adapter", tiny("llama-ragged")
    write_adapter(base, adapter, target_modules=ALL_LINEAR).merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = logits_of(tmp_path / "merged", PROMPT, quantization=quantization)
    written = converted(base, quantization=quantization, lora=str(adapter), tensor_parallel_size=2)
    for logits in (logits_of(adapter, PROMPT, 3, "cpu", quantization=quantization), logits_of(written, PROMPT)):
        assert relative_error(logits, expected) < 2e-3


@pytest.mark.slow
def test_merging_changes_no_size_and_no_rank_count_changes_the_result(tiny, tmp_path):
    write_adapter(tiny("mistral"), tmp_path)
    [[plain], [merged]] = (plans_of(each, torch.float16, quantization="nf4")[1] for each in (tiny("mistral"), tmp_path))
    assert merged.weight_bytes == plain.weight_bytes
    one, three = (logits_of(tmp_path, PROMPT, *run, quantization="nf4") for run in [(1, "triton"), (3, "cpu")])
    assert relative_error(one, three) < TOLERANCE


@pytest.mark.parametrize(
    "case", ["biases", "tied tables saved apart", "only the tied head", "a larger, tied vocabulary"]
)
@pytest.mark.sweep(4)
def test_convert_writes_the_merged_model(tiny, tmp_path, converted, case):
    model, settings = MERGED[case]
    base = tmp_path / "base"
    oracle(tiny(model)).save_pretrained(base)  # in float32, so that the merged weights are not rounded
    reference = write_adapter(base, tmp_path / "adapter", **settings)
    assert_matches(converted(tmp_path / "adapter", tensor_parallel_size=2), None, reference, [(3, "torch")])
    exported = oracle(converted(tmp_path / "adapter", as_hf=True))
    assert relative_error(oracle_logits(exported, PROMPT), oracle_logits(reference, PROMPT)) < TOLERANCE


@pytest.mark.slow
def test_gptq_calibrates_the_merged_model(tiny, tmp_path, converted):
    reference = write_adapter(tiny("mistral"), tmp_path / "adapter", target_modules=ALL_LINEAR)
    (text := tmp_path / "ids.json").write_text(json.dumps(prompt_ids(tiny("mistral"), 512)))
    written = converted(tmp_path / "adapter", quantization="gptq", bits=8, calibration=str(text))
    assert relative_error(logits_of(written, PROMPT), oracle_logits(reference, PROMPT)) < 0.05


def everything_but(*words):
    return lambda name: "proj" in name and ".layers." in name and not any(word in name for word in words)


def fp8_blocks():
    return {"quant_method": "fp8", "weight_block_size": [32, 32]}, fp8(lambda name, weight: (32, 32))


BESIDE = {
    "act-order with biases": (
        "llama-ragged",
        lambda: gptq(group_size=16, act_order=True, version=2),
        {"target_modules": ALL_LINEAR, "rank_pattern": {"k_proj": 7}, "lora_bias": True},
    ),
    "nf4, fused": ("phi3", bitsandbytes, {"target_modules": "all-linear", "r": 16}),
    "act-order experts": ("qwen3_moe", lambda: gptq(act_order=True, version=2), STACKED),
    "a saved matrix": ("mistral", lambda: gptq(act_order=True, version=2), {"modules_to_save": ["up_proj", "lm_head"]}),
    "latent attention": ("glm4_moe_lite", fp8_blocks, {"target_modules": "all-linear"}),
    "the delta rule": ("qwen3_5_moe", fp8_blocks, {"target_modules": "all-linear"}),
    "grouped experts": ("deepseek_v3", fp8_blocks, STACKED | {"target_modules": "all-linear", "r": 16}),
    "embeddings for each layer": ("gemma4_e2b", fp8_blocks, {"target_modules": "all-linear"}),
    "experts beside an MLP": ("gemma4_moe", fp8_blocks, STACKED | {"target_modules": ALL_LINEAR}),
}


def quantized_with_adapter(tiny, tmp_path, case):
    model, make, settings = BESIDE[case]
    base, decoded = quantized_copy(tiny(model), tmp_path, *make(), everything_but("in_proj_z", "0.self_attn.v_proj"))
    return base, tmp_path / "adapter", write_adapter(decoded, tmp_path / "adapter", **settings)


@pytest.mark.parametrize("case", BESIDE)
@pytest.mark.sweep(5)
def test_an_adapter_runs_beside_quantized_matrices(tiny, tmp_path, case):
    base, adapter, reference = quantized_with_adapter(tiny, tmp_path, case)
    assert_matches(base, adapter, reference, [(1, "cpu"), (3, "cpu"), (5, "torch")])
    [plan] = plans_of(base, lora=str(adapter))[1]
    assert plan.slices.matrices["1.qkv" if "1.qkv" in plan.slices.matrices else "1.out"][0].layout.kind != "dense"
    assert any(key.endswith(".lora_a") for key in plan.slices.matrices)


@pytest.mark.parametrize(("name", "rope"), [("llama", LLAMA3_ROPE), ("qwen2", YARN)])
@pytest.mark.sweep(2)
def test_an_adapter_runs_beside_a_gguf_file(tmp_path, name, rope):
    """llama.cpp reorders Llama's queries and keys, and the adapter has them in their first order."""
    decoded = transformers.AutoModelForCausalLM.from_pretrained(DATA, gguf_file=f"{name}.gguf", dtype=torch.float32)
    decoded.config.rope_parameters = rope  # transformers does not read the file's scaling
    decoded.hf_quantizer = None
    vars(decoded.config).pop("quantization_config", None)
    decoded.save_pretrained(tmp_path / "decoded", save_original_format=False)
    settings = {"target_modules": [*ALL_LINEAR, "lm_head"], "save_embedding_layers": False}
    reference = write_adapter(tmp_path / "decoded", tmp_path / "adapter", **settings)
    assert_matches(DATA / f"{name}.gguf", tmp_path / "adapter", reference)


@pytest.mark.slow
def test_an_adapter_runs_beside_mxfp4_experts(mxfp4, tmp_path):  # noqa: F811
    released, plain = mxfp4
    assert_matches(released, tmp_path, write_adapter(plain, tmp_path, target_modules=["q_proj"], **STACKED))


@pytest.mark.parametrize("case", ["embeddings for each layer", "nf4, fused", "experts beside an MLP"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.sweep(6)
def test_in_16_bits_with_empty_shards_and_offloaded_layers(tiny, tmp_path, case, dtype):
    """Gemma's activations are float32 even then."""
    base, adapter, reference = quantized_with_adapter(tiny, tmp_path, case)
    expected, options = oracle_logits(reference, PROMPT), {"tensor_split": [2, 0, 1], "cpu_offload_gb": 1}
    for backend in ("cpu", "torch"):
        logits = logits_of(base, PROMPT, 3, backend, 2, dtype, lora=adapter, **options)
        assert (logits - expected).norm() < (0.02 if dtype == torch.float16 else 0.15) * expected.norm()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("case", ["act-order with biases", "act-order experts"])
def test_an_adapter_runs_beside_quantized_matrices_in_triton(tiny, tmp_path, case):
    assert_matches(*quantized_with_adapter(tiny, tmp_path, case), [(2, "triton")], PROMPT[:4])


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("llama-ragged", {"target_modules": ALL_LINEAR}),
        ("qwen3_moe", STACKED | {"target_modules": ["o_proj", *TABLES], "save_embedding_layers": False}),
    ],
)
@pytest.mark.sweep(2)
def test_an_adapter_runs_beside_rotated_matrices(tiny, tmp_path, converted, model, settings):
    """transformers gets the values that the rotated matrices stand for."""
    base = converted(tiny(model), quantization="int4", quantize_head=True, tensor_parallel_size=2)
    stored = plans_of(base)[1][0].model

    def restored(matrix, factors, run=0):
        width, whole = matrix.layout.columns, matrix.read_rows(range(matrix.layout.rows), torch.device("cpu"))
        own = InputTransform(factors.read()[run * width : (run + 1) * width].float())
        return {f"{matrix.module.name}.weight": own.restore(whole.decode(), matrix.module.columns).contiguous()}

    def restore(tensors):
        for table in (stored.embedding, stored.head):
            tensors |= restored(table, stored.table_factors(table))
        for index, layer in enumerate(stored.spec.layers):
            for part, expert in layer.quantizable_parts():
                linear = next(each for each in layer.linears_of(expert) if part in each.part_names)
                matrix = stored.part(index, part, expert).matrix
                tensors |= restored(matrix, stored.factors(index, linear), linear.factor_run(expert))

    decoded = edited_copy(tiny(model), tmp_path / "decoded", tensors=restore)
    reference = write_adapter(decoded, tmp_path / "adapter", **settings)
    assert_matches(base, tmp_path / "adapter", reference, [(1, "cpu"), (3, "torch")])


def test_the_adapters_of_earlier_releases_work(tiny, tmp_path):
    """They have a pair for each expert, or the stacked product transposed."""
    reference = write_adapter(tiny("mixtral"), tmp_path, target_modules=[], **STACKED)
    stacked, apart, transposed = load_file(tmp_path / WEIGHTS), {}, {}
    for name in (name for name in stacked if "lora_A" in name):
        a, b = stacked[name].unflatten(0, (5, 4)), stacked[other := name.replace("_A", "_B")].unflatten(1, (4, 5))
        transposed |= {name: b.permute(2, 1, 0).flatten(0, 1), other: a.permute(2, 1, 0).flatten(1)}
        modules = ["w1", "w3"] if len(b) == 320 else ["w2"]
        for expert in range(5):
            for module, rows in zip(modules, b[..., expert].chunk(len(modules)), strict=True):
                own = f"{name.partition('.mlp')[0]}.block_sparse_moe.experts.{expert}.{module}"
                apart |= {f"{own}.lora_A.default.weight": a[expert], f"{own}.lora_B.default.weight": rows}
    for tensors in (apart, transposed):
        save_file({name: each.clone().contiguous() for name, each in tensors.items()}, tmp_path / WEIGHTS)
        assert_matches(tiny("mixtral"), tmp_path, reference, [(2, "torch")])


def test_what_cannot_be_done_with_a_quantized_base_is_refused(tiny, tmp_path, converted):
    base, adapter, _ = quantized_with_adapter(tiny, tmp_path, "act-order with biases")
    for as_hf in (False, True):
        with pytest.raises(QinferError, match="cannot be merged into quantized matrices"):
            converted(base, as_hf, lora=str(adapter))
    with pytest.raises(QinferError, match="converted from an act-order checkpoint"):
        plans_of(converted(base), lora=str(adapter))
    write_adapter(tiny("llama-ragged"), adapter, use_dora=True)
    with pytest.raises(QinferError, match=r"use_dora.*16-bit"):
        plans_of(base, lora=str(adapter))


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    write_adapter(tiny("mistral"), folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture
def adapter(written, tmp_path):
    return edited_copy(written, tmp_path / "adapter")


@pytest.mark.parametrize(
    "settings",
    [
        *({"peft_type": "IA3"}, {"task_type": "SEQ_CLS"}, {"r": 8}, {"r": "4"}, {"lora_alpha": "x"}),
        *({"init_lora_weights": each} for each in ("pissa_niter_4", "olora", "loftq", "corda", "astra", "lora_ga")),
        *({key: {"a": 1}} for key in ("arrow_config", "kasa_config", "velora_config", "monteclora_config")),
        *({"megatron_config": {"a": 1}}, {"use_bdlora": {"nblocks": 2}}, {"use_qalora": True}, {"use_newer": True}),
        *({"alora_invocation_tokens": [5]}, {"layer_replication": [[0, 2]]}, {"use_dora": True}),
        *({"alpha_pattern": {"(": 2}}, {"target_modules": ["q_proj"]}, {"target_modules": 3}),
        *({"exclude_modules": ["v_proj"]}, {"layers_to_transform": 0}),
    ],
    ids=str,
)
def test_options_that_are_not_obeyed_are_refused_by_name(tiny, adapter, settings):
    edit(adapter, **settings)
    with pytest.raises(QinferError, match=f'"{next(iter(settings))}"'):
        plans_of(tiny("mistral"), lora=str(adapter))


def test_every_option_of_peft_is_known(tiny, adapter, caplog):
    """PEFT has written them all, so each can be switched on here."""
    for key in json.loads((adapter / "adapter_config.json").read_text()):
        (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", key: [1]}))
        with contextlib.suppress(QinferError):
            LoraConfig.read(adapter)
    assert not caplog.text
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "trained_by": "me"}))
    LoraConfig.read(adapter)
    assert "trained_by" in caplog.text


LAYER = "base_model.model.model.layers.1."


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda all: {name.replace("s.1.", "s.2."): each for name, each in all.items()}, r"layers\.2.*matches nothing"),
        (lambda all: all | {"base_model.model.score.weight": torch.ones(2, 96)}, "score.*matches nothing"),
        (lambda all: all | {f"{LAYER}mlp.down_proj.lora_E": torch.ones(4)}, "lora_E.*matches nothing"),
        (lambda all: all | {f"{LAYER}mlp.down_proj.lora_B.bias": torch.ones(96)}, "lora_bias"),
        (lambda all: all | {f"{LAYER}input_layernorm.weight": torch.ones(95)}, r"\[95\], not \[96\]"),
        (lambda all: all | {f"{LAYER}mlp.down_proj.lora_A.weight": torch.ones(4, 9)}, r"\[96, 9\], not \[96, 160\]"),
        (lambda all: all | {f"{LAYER}mlp.up_proj.lora_A.weight": torch.ones(4, 96)}, "lacks the other matrix"),
        (lambda all: all | {"base_model.model.lm_head.weight": torch.ones(99, 96)}, "lacks model.embed_tokens"),
        (lambda all: {name: each / 0 for name, each in all.items()}, "NaN or infinity"),
        (lambda all: all | {f"{LAYER}mlp.down_proj.lora_A.default.weight": torch.ones(4, 160)}, "same place"),
        (lambda all: {}, "no tensors"),
    ],
)
def test_a_tensor_that_fits_nowhere_is_an_error(tiny, adapter, change, words):
    edit(adapter, change)
    with pytest.raises(QinferError, match=words):
        logits_of(tiny("mistral"), [1], lora=str(adapter))
