"""Widths, packings and scales, as GPTQModel, compressed-tensors, transformers and ModelOpt write them."""

import json

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from qinfer import QinferError
from qinfer.loaders.formats import StoredMatrix
from qinfer.loaders.formats.integers import IntegerMatrix
from qinfer.loaders.formats.words import WIDTHS, Packing
from tests.loaders.test_formats import TOLERANCE, assert_matches
from tests.models import edited_copy, oracle, oracle_logits, prompt_ids, relative_error, stored_tensors
from tests.quantizers import (
    compressed_tensors,
    decoded_by_auto_gptq,
    gptq,
    gptqmodel_pack,
    pack_words,
    quantized_copy,
    round_to_grid,
    values_of,
)
from tests.ranks import logits_of, plans_of

# What GPTQModel 7.7's planar_pack_cols gives for the codes 7 * i * i // 3.
PLANAR_WORDS = {
    3: [0x58958958, 0x89589589, 0x58358358],
    5: [0x24A55920, 0xD9A0A9D5, 0x2955A425, 0x24A55920, 0x42851BE8],
    6: [0x24A55920, 0xD9A0A9D5, 0x2955A425, 0x24A55920, 0x016DDE40, 0x3AAC6239],
    7: [0x24A55920, 0xD9A0A9D5, 0x2955A425, 0x24A55920, 0x016DDE40, 0x3AAC6239, 0x81CD54C0],
}


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    """So that bands end inside packed words and blocks."""
    for owner in (StoredMatrix, IntegerMatrix):
        monkeypatch.setattr(owner, "band_values", 7_000)


@pytest.mark.parametrize("bits", PLANAR_WORDS)
def test_planar_words_are_those_of_gptqmodel(bits):
    codes, words = (torch.arange(32) ** 2 * 7 // 3 % 2**bits).byte()[None], torch.tensor([PLANAR_WORDS[bits]]).int()
    assert torch.equal(Packing(bits, "planar").unpack(words), codes)
    assert torch.equal(Packing(bits, "planar").pack(codes), words)
    assert torch.equal(pack_words(codes, bits, planar=True), words)


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("layout", ["continuous", "padded", "planar"])
def test_any_run_of_codes_is_found_in_its_words(bits, layout):
    codes, packing = torch.randint(2**bits, (3, 120), dtype=torch.uint8), Packing(bits, layout)
    if layout == "padded":
        words = pack_words(codes.unflatten(1, (-1, 32 // bits)) if 8 % bits else codes, bits).flatten(1)
    else:
        words = pack_words(codes, bits, planar=layout == "planar")
    assert words.shape[1] == packing.words_for(120)
    for run in (range(120), range(31, 33), range(43, 101), range(119, 120)):
        around, own = packing.words_around(run)
        assert torch.equal(packing.unpack(words[:, around.start : around.stop])[:, own], codes[:, run.start : run.stop])


INTEGERS = {
    "auto-gptq 2": ("gemma2", lambda: gptq(2, act_order=True)),
    "auto-gptq 3": ("gemma2", lambda: gptq(3, act_order=True)),
    "3, experts": ("qwen3_moe", lambda: gptq(3, symmetric=True, act_order=True, version=1)),
    "3, ragged sizes": ("llama-ragged", lambda: gptq(3, 16, act_order=True, version=2)),
    "3, planar": ("mistral", lambda: gptq(3, -1, version="planar")),
    "5, planar": ("gemma2", lambda: gptq(5, act_order=True, version="planar")),
    "6, v1": ("gemma2", lambda: gptq(6, version=1)),
    "7, planar": ("gemma2", lambda: gptq(7, 64, symmetric=True, version="planar")),
    "2 in int64": ("mistral", lambda: gptq(2, version=1, dtype=torch.int64)),
    "4 in int16": ("mistral", lambda: gptq(4, act_order=True, version=1, dtype=torch.int16)),
    "8 in int8": ("mistral", lambda: gptq(8, version=1, dtype=torch.int8)),
    "compressed-tensors 2": ("mistral", lambda: compressed_tensors("pack-quantized", 2, 32, symmetric=True)),
    "compressed-tensors 3": ("llama-ragged", lambda: compressed_tensors("pack-quantized", 3, 20, symmetric=False)),
    "compressed-tensors 6": ("gemma2", lambda: compressed_tensors("pack-quantized", 6, 32, True, act_order=True)),
}


@pytest.mark.parametrize("case", INTEGERS)
@pytest.mark.sweep(3)
def test_every_width_runs_and_converts_without_loss(tiny, tmp_path, converted, caplog, case):
    name, make = INTEGERS[case]
    source, decoded = quantized_copy(tiny(name), tmp_path, *make())
    caplog.clear()
    assert_matches(source, decoded, counts=(3,))
    exported = converted(converted(source, tensor_parallel_size=3), as_hf=True)
    assert_matches(exported, decoded, counts=(2,), backend="cpu")
    assert not caplog.messages
    if case.startswith("auto-gptq"):
        found, expected = stored_tensors(exported), stored_tensors(source)
        assert all(torch.equal(found[key], expected[key]) for key in found if "self_attn" in key)
        prompt, theirs = prompt_ids(decoded, 8), decoded_by_auto_gptq(exported, tmp_path / "theirs")
        assert relative_error(oracle_logits(oracle(theirs), prompt), oracle_logits(oracle(decoded), prompt)) < TOLERANCE


def test_3_bits_in_triton(tiny, tmp_path):
    assert_matches(*quantized_copy(tiny("mixtral"), tmp_path, *gptq(3, act_order=True, version=1)), [2], "triton")


@pytest.mark.parametrize("bits", [3, 7])
def test_older_compressed_tensors_pad_each_word(tiny, tmp_path, bits):
    def quantize(name, weight):
        grid, per_word = round_to_grid(weight, bits, 32, symmetric=True), 32 // bits
        runs = torch.nn.functional.pad(grid.codes, (0, -weight.shape[1] % per_word)).unflatten(1, (-1, per_word))
        return {"weight_packed": pack_words(runs, bits).flatten(1), "weight_scale": grid.scales}, values_of(grid)

    groups = {"group_0": {"weights": {"num_bits": bits, "group_size": 32}}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    assert_matches(*quantized_copy(tiny("mistral"), tmp_path, settings, quantize), [2])


@pytest.mark.parametrize(
    ("is_old", "symmetric", "quantizer"),
    [(True, False, "gptqmodel:5.8.0"), (True, True, None), (False, True, "gptqmodel:2.2.0"), (False, False, None)],
)
def test_3_bit_zero_points_of_an_older_gptqmodel(tiny, tmp_path, caplog, is_old, symmetric, quantizer):
    def quantize(name, weight):
        grid = round_to_grid(weight, 3, 32, symmetric)
        stored = gptqmodel_pack(grid, 3, version=2 if is_old else 1)
        for first, offset in enumerate([0o4444444444, 0o22222222222, 0o11111111111] if is_old else []):
            stored["qzeros"][:, first::3] -= torch.tensor(offset).int()
        return stored, values_of(grid)

    settings = gptq(3, symmetric=symmetric)[0] | {"meta": {"quantizer": [quantizer]}}
    assert_matches(*quantized_copy(tiny("mistral"), tmp_path, settings, quantize), [2])
    assert not caplog.messages


@pytest.mark.parametrize("name", ["mistral", "qwen3_moe"])
def test_dynamic_rules_change_single_modules(tiny, tmp_path, converted, name):
    rules = {
        "up_proj": {"desc_act": True, "bits": 3},
        "v_proj": {"desc_act": True, "bits": 8},
        "1.down_proj": {"bits": 2, "group_size": 16},
    }

    def quantize(module, weight):
        own = {"bits": 4, "group_size": 32} | next((rule for key, rule in rules.items() if key in module), {})
        return gptq(own["bits"], own["group_size"], act_order="desc_act" in own, version=1)[1](module, weight)

    settings = gptq()[0] | {"dynamic": {f"+:.*{key}": rule for key, rule in rules.items()} | {"-:lm_head": {}}}
    source, decoded = quantized_copy(tiny(name), tmp_path, settings, quantize)
    assert_matches(source, decoded, [3], "cpu")
    assert_matches(converted(source, tensor_parallel_size=2), decoded, [2])


def test_gptqmodels_embedding_is_refused(tiny, tmp_path):
    settings, quantize = gptq(version=2)
    folder, _ = quantized_copy(
        tiny("llama"), tmp_path, settings, lambda name, w: (quantize(name, w.T)[0], w), lambda name: "embed" in name
    )
    with pytest.raises(QinferError, match="embedding in GPTQModel's layout"):
        plans_of(folder)


def scaled(block, store):
    """FP8 in whole blocks, whose scales `store` turns into tensors. A side of None is the matrix's."""

    def quantize(name, weight):
        height, width = (side or whole for side, whole in zip(block(name), weight.shape, strict=True))
        blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        return {"weight": codes.view(weight.shape), **store(scales)}, (codes.float() * scales).view(weight.shape)

    return quantize


def reciprocals(scales):
    return {"weight_scale_inv": 1 / scales.squeeze()}


def exponents(name):
    return lambda scales: {name: (scales[:, 0, :, 0].log2() + 127).byte()}


GPTQMODEL_FP8 = {"quant_method": "fp8", "format": "float8_e4m3fn", "weight_scale_semantics": "inverse"}
FLOATS = {
    "GPTQModel, by tensor": (GPTQMODEL_FP8, scaled(lambda _: (None, None), reciprocals)),
    "GPTQModel, by row": (GPTQMODEL_FP8, scaled(lambda _: (1, None), reciprocals)),
    # 96 columns make two blocks of 64, and two of 48.
    "GPTQModel, by blocks that a rule changes": (
        GPTQMODEL_FP8 | {"weight_block_size": [16, 64], "dynamic": {"+:.*": {"weight_block_size": [16, 48]}}},
        scaled(lambda name: (16, 32 if "down" in name else 48), reciprocals),
    ),
    "exponents as bytes": (
        {"quant_method": "fp8", "scale_fmt": "ue8m0"},
        scaled(lambda _: (8, 32), exponents("scale")),
    ),
    "ModelOpt, by row": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        scaled(lambda _: (1, None), lambda scales: {"weight_scale": scales.flatten()}),
    ),
    "ModelOpt, by block": (
        {"quant_algo": "fp8_pb_wo"},
        scaled(lambda _: (16, 16), lambda scales: {"weight_scale": scales}),
    ),
    "ModelOpt, under the name of DeepSeek's blocks": (
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8_BLOCK_SCALES"}}},
        scaled(lambda _: (16, 32), lambda scales: {"weight_scale_inv": scales}),
    ),
    "ModelOpt, MXFP8": (
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
        scaled(lambda _: (1, 32), exponents("weight_scale")),
    ),
}


@pytest.mark.parametrize("case", FLOATS)
def test_fp8_scales_apply_as_their_writer_means(tiny, tmp_path, case):
    assert_matches(*quantized_copy(tiny("mistral"), tmp_path, *FLOATS[case]), [3])


@pytest.mark.parametrize(
    ("label", "file_name", "settings", "store"),
    [
        (
            None,
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "FP8"}},
            lambda s: {"weight_scale": s.squeeze()},
        ),
        (None, "quantize_config.json", GPTQMODEL_FP8, reciprocals),
        ({"quant_method": "fp8"}, "quantize_config.json", GPTQMODEL_FP8, reciprocals),
    ],
)
def test_fp8_settings_may_be_in_the_quantizers_own_file(tiny, tmp_path, label, file_name, settings, store):
    quantized, decoded = quantized_copy(tiny("mistral"), tmp_path, label, scaled(lambda _: (None, None), store))
    (quantized / file_name).write_text(json.dumps(settings))
    assert_matches(quantized, decoded, [2])


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_transformers_fp8_with_stacked_experts(tiny, tmp_path, scale_format):
    settings = transformers.FineGrainedFP8Config(weight_block_size=(32, 32), scale_fmt=scale_format)
    quantizer, model = Fp8Quantize(type("Quantizer", (), {"quantization_config": settings})), oracle(tiny("mixtral"))
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)

    def quantize(tensors):
        for name, parameter in model.named_parameters():
            if "experts" in name or "q_proj" in name:
                tensors.update(stored := quantizer.convert({name: parameter}))
                codes, scales = stored.values()
                parameter.copy_(codes.float() * scales.float().repeat_interleave(32, -1).repeat_interleave(32, -2))

    folder = edited_copy(tmp_path / "stacked", tmp_path / "fp8", {"quantization_config": settings.to_dict()}, quantize)
    prompt = prompt_ids(folder, 8)
    assert relative_error(logits_of(folder, prompt, ranks=2), oracle_logits(model, prompt)) < TOLERANCE


@pytest.mark.parametrize(
    ("store", "words"),
    [
        (lambda scales: {"weight_scale_inv": 0 * scales.squeeze()}, "weight_scale_inv .*NaN or infinity"),
        (
            lambda scales: reciprocals(scales) | {"pre_quant_scale": torch.ones(96)},
            "pre_quant_scale .*scales the input",
        ),
    ],
)
def test_fp8_tensors_that_cannot_be_obeyed_are_named(tiny, tmp_path, store, words):
    folder, _ = quantized_copy(tiny("mistral"), tmp_path, GPTQMODEL_FP8, scaled(lambda _: (1, None), store))
    with pytest.raises(QinferError, match=words):
        logits_of(folder, [1])


@pytest.mark.parametrize(
    ("method", "settings", "words"),
    [
        ("gptq", {"rotation": "hadamard"}, '"rotation"'),
        ("awq", {"rotation": "random"}, '"rotation"'),
        ("gptq", {"adapter": {"name": "lora"}}, '"adapter"'),
        ("gptq", {"format": "bitblas", "checkpoint_format": "gptq"}, "bitblas"),
        ("gptq", {"dynamic": {"+:.*": {"bits": 1}}}, '"bits" is 1'),
        ("awq", {"dynamic": {"+:.*": {"format": "gemv"}}}, "gemv"),
        ("bitsandbytes", {"pack_dtype": "int32"}, "GPTQModel"),
        ("fp8", {"format": "float8_e5m2"}, "float8_e5m2"),
        ("fp8", {"dynamic": {"+:.*": {"fmt": "e4m3fnuz"}}}, "e4m3fnuz"),
        ("fp8", {"weight_scale_semantics": "direct"}, "weight_scale_semantics"),
        ("fp8", {"expert_dtype": "fp4"}, "expert_dtype"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("modelopt", {"quant_algo": "NVFP4", "group_size": 32}, "group_size"),
        ("auto-round", {"packing_format": "auto_round", "rotation_config": {"block_size": 32}}, "rotation_config"),
        ("auto-round", {"packing_format": "auto_round", "extra_config": {"a": {"data_type": "mx_fp"}}}, "mx_fp"),
        ("modelopt", {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8"),
    ],
)
def test_settings_that_are_not_implemented_are_refused_by_name(tiny, tmp_path, method, settings, words):
    config = {"quantization_config": {"quant_method": method, "bits": 4} | settings}
    with pytest.raises(QinferError, match=words):
        plans_of(edited_copy(tiny("mistral"), tmp_path / "model", config))
