"""Quantized checkpoints, against the tools that write them and transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file

from qinfer import LLM, QinferError
from qinfer.loaders.formats import StoredMatrix
from qinfer.loaders.formats.integers import IntegerMatrix
from tests import quantizers
from tests.models import edited_copy, oracle, oracle_logits, prompt_ids, relative_error
from tests.quantizers import awq, bitsandbytes, compressed_tensors, fp8, gptq, quantized_copy
from tests.ranks import logits_of, plans_of

TOLERANCE = 1e-4
CHECKPOINTS = [
    *("gptq-4bit-sym", "gptq-4bit-asym", "gptq-4bit-actorder", "gptq-8bit", "gptq-per-channel", "gptq-phi3-fused"),
    *("gptq-mixtral", "gptq-v2", "awq-4bit", "bnb-nf4", "bnb-nf4-double", "bnb-nf4-phi3-fused"),
    *("fp8-channel", "fp8-tensor", "fp8-block", "w4a16"),
]
PHI3_PARTS = {"qkv_proj": [384, 192, 192], "gate_up_proj": [320, 320]}


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    """So that even tiny matrices are read in several, whose edges fall inside packed words."""
    for owner in (StoredMatrix, IntegerMatrix):
        monkeypatch.setattr(owner, "band_values", 30_000)


def assert_matches(quantized, decoded, counts=(1, 3), backend="torch"):
    prompt = prompt_ids(decoded, 12)
    expected = oracle_logits(oracle(decoded), prompt)
    for ranks in counts:
        assert relative_error(logits_of(quantized, prompt, ranks, backend, decoded=1), expected) < TOLERANCE, ranks


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoints_of_the_real_tools_give_their_logits_and_stay_packed(shared, name):
    folder = shared / "checkpoints" / name
    expected = load_file(folder / "expected.safetensors")
    for ranks, backend in [(1, "torch"), (2, "torch"), (3, "cpu"), (5, "torch"), (1, "cpu")]:
        logits = logits_of(folder, expected["input_ids"].tolist(), ranks, backend, decoded=1)
        assert relative_error(logits, expected["logits"]) < TOLERANCE, (ranks, backend)
    [plan] = plans_of(folder, torch.float16)[1]
    assert plan.weight_bytes < 1.1 * next(folder.glob("*model*.safetensors")).stat().st_size


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.sweep(6)
def test_checkpoints_of_the_real_tools_give_their_logits_in_triton(shared, name):
    expected = load_file(shared / "checkpoints" / name / "expected.safetensors")
    logits = logits_of(shared / "checkpoints" / name, expected["input_ids"].tolist(), 2, "triton", decoded=1)
    assert relative_error(logits, expected["logits"]) < TOLERANCE


FORMATS = {
    # The last group is short, and every module has an order of its own.
    "gptq act-order": ("llama", lambda: gptq(group_size=128, act_order=True)),
    "gptq 8-bit act-order, fused": ("phi3", lambda: gptq(8, 96, symmetric=True, act_order=True)),
    "gptq act-order with biases": ("llama-ragged", lambda: gptq(group_size=16, act_order=True, version=2)),
    "gptq act-order experts": ("qwen3_moe", lambda: gptq(act_order=True)),
    "gptq with real biases": ("qwen2", lambda: gptq(group_size=16, symmetric=True)),
    "gptq with groups wider than rows": ("gemma2", lambda: gptq(group_size=1024, act_order=True, version=1)),
    "gptq 8-bit v2": ("llama-ragged", lambda: gptq(8, 50, version=2)),
    "awq, fused": ("phi3", lambda: awq(32)),
    "awq experts": ("mixtral", lambda: awq(-1)),
    "nf4 with blocks across rows": ("llama-ragged", bitsandbytes),
    "nf4 nested, blocks of 128": ("llama", lambda: bitsandbytes(nested=True, block=128)),
    "nf4 stored as bfloat16": ("phi3", lambda: bitsandbytes(storage=torch.bfloat16)),
    "fp8 with a scale for each fused part": (
        "phi3",
        lambda: ({"quant_method": "fp8"}, fp8(lambda name, w: (PHI3_PARTS.get(name.split(".")[-2], 999), w.numel()))),
    ),
    "fp8 with partial blocks, larger than a shard": (
        "llama",
        lambda: ({"quant_method": "fp8", "weight_block_size": [128, 256]}, fp8(lambda name, w: (128, 256))),
    ),
    "w4a16 asymmetric": ("llama-ragged", lambda: compressed_tensors("pack-quantized", 4, 20, symmetric=False)),
    "w4a16 act-order": ("phi3", lambda: compressed_tensors("pack-quantized", 4, 64, True, act_order=True)),
    "w8a16": ("phi3", lambda: compressed_tensors("pack-quantized", 8, -1, symmetric=False)),
    "w8a8": ("qwen3", lambda: compressed_tensors("int-quantized", 8, -1, symmetric=True)),
}


@pytest.mark.parametrize("case", FORMATS)
@pytest.mark.sweep(2)
def test_other_shapes_and_settings(tiny, tmp_path, case):
    model, make = FORMATS[case]
    folders = quantized_copy(tiny(model), tmp_path, *make())
    assert_matches(*folders, counts=(1, 2, 5))


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (FORMATS[c][0] in ("llama", "phi3"))) for c in FORMATS]
)
@pytest.mark.sweep(3)
def test_other_shapes_and_settings_in_triton(tiny, tmp_path, case):
    model, make = FORMATS[case]
    assert_matches(*quantized_copy(tiny(model), tmp_path, *make()), counts=[2], backend="triton")


def test_modules_may_differ_in_bits_and_groups_or_stay_in_16_bits(tiny, tmp_path):
    (settings, usual), (_, finer) = gptq(act_order=True), gptq(8, 64, act_order=True, version=1)

    def chosen(name):
        return "lm_head" in name or ("_proj" in name and "k_proj" not in name and "0.mlp.gate" not in name)

    def quantize(name, weight):
        return (finer if "v_proj" in name or "1.mlp.down" in name else usual)(name, weight)

    assert_matches(*quantized_copy(tiny("mistral"), tmp_path, settings, quantize, chosen))


@pytest.mark.parametrize("options", [{"symmetric": True}, {"act_order": True, "version": 2}])
def test_a_quantized_router_is_decoded(tiny, tmp_path, options):
    folders = quantized_copy(tiny("mixtral"), tmp_path, *gptq(**options), chosen=lambda name: "sparse_moe" in name)
    assert_matches(*folders)
    assert plans_of(folders[0])[1][0].slices.matrices["0.router"][0].layout.kind == "dense"


@pytest.mark.parametrize(
    ("version", "rows"), [(None, slice(7, None, 8)), (1, slice(0, None, 3)), (2, slice(0, None, 3))]
)
def test_a_zero_point_of_0(tiny, tmp_path, version, rows):
    """auto-gptq keeps one only in the last field of a word."""

    def quantize(name, weight):
        grid = quantizers.round_to_grid(weight, 4, 32, symmetric=False)
        grid.zeros[rows, 0] = 0
        stored = quantizers.gptqmodel_pack(grid, 4, version) if version else quantizers.auto_gptq_pack(grid, 4)
        return stored, quantizers.values_of(grid)

    assert_matches(*quantized_copy(tiny("qwen3_moe"), tmp_path, gptq(version=version)[0], quantize))


@pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (8, True), (4, False), (8, False)])
@pytest.mark.parametrize(("version", "label"), [(2, "gptq"), (1, "gptq_v2")])
def test_a_wrong_version_label_is_noticed(tiny, tmp_path, caplog, bits, symmetric, version, label):
    settings, quantize = gptq(bits, symmetric=symmetric, version=version)
    assert_matches(*quantized_copy(tiny("llama"), tmp_path, settings | {"checkpoint_format": label}, quantize), [1])
    assert f"its zero points are v{version}'s" in caplog.text


@pytest.mark.parametrize("seed", range(8))
def test_noise_in_tiny_8_bit_matrices_does_not_overturn_a_right_label(tiny, tmp_path, caplog, seed):
    settings, quantize = gptq(8, version=1)
    generator = torch.Generator().manual_seed(seed)
    folder, _ = quantized_copy(
        tiny("mistral"), tmp_path, settings, lambda name, w: quantize(name, torch.randn(w.shape, generator=generator))
    )
    plans_of(folder)
    assert not caplog.messages


def test_zero_points_that_auto_gptq_destroyed_are_reported(tiny, tmp_path, caplog):
    def quantize(name, weight):
        grid = quantizers.round_to_grid(weight, 4, 32, symmetric=False)
        grid.zeros[0, 0] = 0
        return quantizers.auto_gptq_pack(grid, 4), weight

    plans_of(quantized_copy(tiny("qwen3_moe"), tmp_path, gptq()[0], quantize)[0])
    assert "zero points look destroyed" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}},
    ],
)
def test_a_label_left_on_16_bit_weights_does_not_stop_quantizing_them(tiny, tmp_path, caplog, settings):
    folder = edited_copy(tiny("mistral"), tmp_path / "model", {"quantization_config": settings})
    assert plans_of(folder, quantization="fp8")[1][0].slices.matrices["0.qkv"][0].layout.kind == "fp8"
    assert "its weights are not quantized" in caplog.text


def test_compressed_tensors_with_a_preset_and_an_unset_order(tiny, tmp_path):
    settings, compress = compressed_tensors("pack-quantized", 4, 32, symmetric=True)

    def quantize(name, weight):
        stored, decoded = compress(name, weight)
        return stored | {"weight_g_idx": torch.full(weight.shape[1:], -1, dtype=torch.int32)}, decoded

    assert_matches(
        *quantized_copy(tiny("mistral"), tmp_path, settings | {"config_groups": {"W4A16": ["Linear"]}}, quantize)
    )


def test_act_order_under_a_label_that_denies_it(tiny, tmp_path):
    settings, quantize = gptq(act_order=True, version=1)
    assert_matches(*quantized_copy(tiny("mistral"), tmp_path, settings | {"desc_act": False}, quantize))


@pytest.mark.parametrize(
    ("make", "file_name", "settings"),
    [
        (lambda: gptq(version=1), "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        (lambda: awq(32), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_may_be_only_in_the_quantizers_own_file(tiny, tmp_path, make, file_name, settings):
    quantized, decoded = quantized_copy(tiny("mistral"), tmp_path, None, make()[1])
    with pytest.raises(QinferError, match=r"quantized tensor.*qweight.*quantize_config\.json"):
        plans_of(quantized)
    (quantized / file_name).write_text(json.dumps(settings))
    assert_matches(quantized, decoded, [2])


def test_real_workers_run_a_quantized_checkpoint_with_a_flag_that_agrees(tiny, tmp_path):
    quantized, decoded = quantized_copy(tiny("mixtral"), tmp_path, *gptq(act_order=True, version=2))
    prompt = prompt_ids(decoded, 20)
    with LLM(quantized, quantization="gptq", tensor_parallel_size=3, dtype="float32") as llm:
        assert relative_error(llm.logits(prompt), oracle_logits(oracle(decoded), prompt)) < TOLERANCE


@pytest.mark.parametrize(
    ("asked", "words"), [("nf4", "quantizing twice"), ("awq", "quantizing twice"), ("none", "16-bit weights are gone")]
)
def test_another_quantization_is_refused(tiny, tmp_path, asked, words):
    quantized, _ = quantized_copy(tiny("mistral"), tmp_path, *gptq(version=2))
    with pytest.raises(QinferError, match=rf"already quantized \(gptq\).*{words}"):
        LLM(quantized, quantization=asked)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "exl2"}, "EXL2.*GPTQ"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "gptq", "bits": 1}, '"bits" is 1.*2, 3, 4, 5, 6, 7, 8'),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "af4"}, "af4"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:fake"}, "auto_round:fake"),
        ({"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"}, "mxfp6"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized", "transform_config": {"a": 1}}, "transform"),
    ],
)
def test_a_format_that_is_not_implemented_is_refused_by_name(tiny, tmp_path, settings, words):
    with pytest.raises(QinferError, match=words):
        plans_of(edited_copy(tiny("mistral"), tmp_path / "model", {"quantization_config": settings}))


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("make", "suffix", "damage", "words"),
    [
        (lambda: gptq(version=2), "qweight", lambda tensor: tensor[:-1], "does not hold 96 codes"),
        (lambda: gptq(version=2), "scales", lambda tensor: tensor[:, :-1], "has shape"),
        (lambda: gptq(version=2), "scales", lambda tensor: tensor * torch.inf, "NaN or infinity"),
        (lambda: gptq(version=2), "g_idx", lambda tensor: tensor + 7, "does not describe groups of 32"),
        (lambda: gptq(version=2), "bias", lambda tensor: torch.ones(160), "bias that the config does not allow"),
        (bitsandbytes, "weight.quant_map", lambda tensor: tensor.flip(0), "NF4's 16 values"),
        (bitsandbytes, "weight.quant_state.bitsandbytes__nf4", lambda tensor: tensor[:9], "damaged"),
        (
            lambda: ({"quant_method": "fp8"}, fp8(lambda name, w: (1, w.numel()))),
            "weight",
            lambda tensor: torch.full(tensor.shape, torch.nan).to(tensor.dtype),
            "holds NaN",
        ),
    ],
)
def test_a_damaged_tensor_is_named(tiny, tmp_path, make, suffix, damage, words):
    quantized, _ = quantized_copy(tiny("mistral"), tmp_path, *make())
    name = f"{UP}.{suffix}"
    folder = edited_copy(
        quantized, tmp_path / "damaged", tensors=lambda each: each.update({name: damage(each.get(name)).contiguous()})
    )
    with pytest.raises(QinferError, match=f"{name} .*{words}"):
        logits_of(folder, [1])
