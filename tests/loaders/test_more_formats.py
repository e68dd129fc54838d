"""NVFP4, MXFP4, auto-round, bitsandbytes' FP4 and 8 bits, and the newer families' usual quantized checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from qinfer import QinferError
from qinfer.config.options import parse_options
from qinfer.loaders import Sizer, find_model, open_headers_only, read_spec
from qinfer.planning.ranks import plan_ranks
from tests.loaders.test_formats import TOLERANCE, assert_matches, small_bands  # noqa: F401
from tests.models import edited_copy, oracle_logits, prompt_ids, relative_error
from tests.quantizers import fp8, gptq, quantized_copy
from tests.ranks import logits_of, plans_of

# make.py there wrote them with auto-round and ModelOpt.
WRITTEN = sorted(path.parent for path in (Path(__file__).parents[1] / "data/quantizers").glob("*/config.json"))
UP = "model.layers.1.mlp.up_proj"


def assert_planned_from_the_config(folder, scratch):
    """Without the weight files, the plan has the same bytes."""
    shutil.copytree(folder, scratch, ignore=shutil.ignore_patterns("*.safetensors"))
    model, options = open_headers_only(find_model(str(scratch)), read_spec(scratch)), {"tensor_parallel_size": 3}
    guessed = plan_ranks(Sizer(model), parse_options(scratch, **options), torch.float16, None)
    known = plans_of(folder, torch.float16, **options)[1]
    assert [plan.weight_bytes for plan in guessed] == [plan.weight_bytes for plan in known]


@pytest.mark.parametrize("folder", WRITTEN, ids=lambda path: path.name)
def test_checkpoints_of_auto_round_and_modelopt(folder, converted, tmp_path):
    expected = load_file(folder / "expected.safetensors")
    sharded = converted(folder, tensor_parallel_size=2)
    for source, ranks, backend in [(folder, 1, "cpu"), (folder, 3, "torch"), (sharded, 3, "cpu")]:
        logits = logits_of(source, expected["input_ids"].tolist(), ranks, backend, decoded=1)
        # auto-round's loader forces float16 on the model, RoPE's frequencies included.
        assert relative_error(logits, expected["logits"]) < (1e-3 if "auto" in folder.name else TOLERANCE), ranks
    [plan] = plans_of(folder, torch.float16)[1]
    assert plan.weight_bytes < 1.1 * (folder / "model.safetensors").stat().st_size
    assert_planned_from_the_config(folder, tmp_path / "bare")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("modelopt-mixed", None),
        ("modelopt-nvfp4", {"quant_method": "modelopt_fp4"}),
        ("auto-round-gptq", {"packing_format": None}),
    ],
    ids=["only ModelOpt's own file", "vLLM's name for the method", "no layout"],
)
def test_settings_as_other_tools_leave_them(tmp_path, name, settings):
    source = WRITTEN[0].with_name(name)
    settings = settings and json.loads((source / "config.json").read_text())["quantization_config"] | settings
    folder = edited_copy(source, tmp_path / "model", {"quantization_config": settings})
    expected = load_file(source / "expected.safetensors")
    error = relative_error(logits_of(folder, expected["input_ids"].tolist()), expected["logits"])
    assert error < (1e-3 if "auto" in name else TOLERANCE)


def compressed_floats(presets):
    """compressed-tensors quantizes each module by the first of its preset schemes whose pattern is in the name."""
    pytest.importorskip("compressed_tensors", reason="pip install --no-deps compressed-tensors==0.20.1 loguru")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    layouts = {"NVFP4": "nvfp4-pack-quantized", "MXFP4": "mxfp4-pack-quantized", "FP8_DYNAMIC": "float-quantized"}
    schemes = {word: preset_name_to_scheme(preset, [f"re:.*{word}"]) for word, preset in presets.items()}

    def quantize(name, weight):
        word = next(word for word in presets if word in name)
        scheme, is_nvfp4 = schemes[word], presets[word] == "NVFP4"
        groups = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
        factor = generate_gparam(weight.min(), weight.max()) if is_nvfp4 else None
        scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, factor)
        state = {"weight": weight, "weight_scale": scales} | ({"weight_global_scale": factor} if is_nvfp4 else {})
        compressor = BaseCompressor.get_value_from_registry(layouts[presets[word]])
        stored = compressor.compress(state, scheme)
        if not is_nvfp4:
            return stored, compressor.decompress(stored, scheme)["weight"].float()
        # Its compressor would round the result to bfloat16.
        levels = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
        scales = stored["weight_scale"].float()
        return stored, dequantize(levels, scales, args=scheme.weights, global_scale=factor, dtype=torch.float32)

    groups = {f"group_{at}": json.loads(each.model_dump_json()) for at, each in enumerate(schemes.values())}
    layout = "mixed-precision" if len(presets) > 1 else layouts[next(iter(presets.values()))]
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, quantize


@pytest.mark.parametrize(
    ("model", "presets"),
    [
        ("qwen3_moe", {"experts": "NVFP4", "self_attn": "FP8_DYNAMIC", "mlp": "MXFP4", "lm_head": "NVFP4"}),
        pytest.param("mistral", {"_proj": "MXFP4"}, marks=pytest.mark.slow),
        pytest.param("phi3", {"_proj": "NVFP4"}, marks=pytest.mark.slow),
    ],
)
def test_four_bit_floats_of_compressed_tensors(tiny, tmp_path, converted, model, presets):
    def chosen(name):
        return "_proj." in name or name.removesuffix(".weight") in presets

    quantized, decoded = quantized_copy(tiny(model), tmp_path, *compressed_floats(presets), chosen)
    assert_matches(quantized, decoded)
    assert_matches(converted(quantized, tensor_parallel_size=2), decoded, [3], "cpu")
    assert_planned_from_the_config(quantized, tmp_path / "bare")
    with pytest.raises(QinferError, match=r"--format hf cannot hold.*(nv|mx)fp4"):
        converted(quantized, as_hf=True)


def test_the_parts_of_a_fused_matrix_may_each_have_a_factor(tiny, tmp_path):
    settings, quantize = compressed_floats({"input_linear": "NVFP4"})

    def by_part(name, weight):
        parts = [quantize(name, each) for each in (weight[:256], weight[256:] * 1.5)]
        stored = {key: torch.cat([each[key].view(torch.uint8) for each, _ in parts]) for key in parts[0][0]}
        return {key: each.view(parts[0][0][key].dtype) for key, each in stored.items()}, torch.cat(
            [v for _, v in parts]
        )

    assert_matches(*quantized_copy(tiny("granite4"), tmp_path, settings, by_part, lambda name: "input_linear" in name))


@pytest.mark.parametrize(
    ("suffix", "damage", "words"),
    [
        ("weight_scale", lambda each: torch.full_like(each, torch.nan), "holds NaN"),
        ("weight_scale", lambda each: each[:, :3].contiguous(), "has shape"),
        ("weight_global_scale", torch.zeros_like, "scale of infinity"),
        ("pre_quant_scale", lambda _: torch.ones(96), "does not implement"),
    ],
)
def test_nvfp4_tensors_that_cannot_be_obeyed_are_named(tiny, tmp_path, suffix, damage, words):
    folder, _ = quantized_copy(tiny("mistral"), tmp_path, *compressed_floats({"_proj": "NVFP4"}))
    name = f"{UP}.{suffix}"
    folder = edited_copy(folder, tmp_path / "damaged", tensors=lambda all: all.update({name: damage(all.get(name))}))
    with pytest.raises(QinferError, match=f"{name}.*{words}"):
        logits_of(folder, [1])


@pytest.mark.parametrize(
    "settings",
    [{"load_in_4bit": True}, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}],
    ids=["fp4", "fp4 nested", "int8"],
)
@pytest.mark.sweep(2)
def test_bitsandbytes_as_transformers_saves_it(tiny, tmp_path, converted, settings):
    pytest.importorskip("bitsandbytes")
    folder, load = tmp_path / "model", transformers.AutoModelForCausalLM.from_pretrained
    config = transformers.BitsAndBytesConfig(**settings, llm_int8_skip_modules=["lm_head", "k_proj"])
    load(tiny("granite"), quantization_config=config, dtype=torch.float32, device_map="cpu").save_pretrained(folder)
    prompt = prompt_ids(folder, 12)
    with torch.no_grad():
        expected = oracle_logits(load(folder, dtype=torch.float32, device_map="cpu").dequantize(torch.float32), prompt)
    sources = [(folder, 1), (folder, 3), (converted(folder, tensor_parallel_size=2), 3), (converted(folder, True), 1)]
    for source, ranks in sources:
        assert relative_error(logits_of(source, prompt, ranks, "cpu", decoded=1), expected) < TOLERANCE, ranks
    assert_planned_from_the_config(folder, tmp_path / "bare")


def in_text_layers(*left_out):
    def chosen(name):
        is_linear = "proj" in name and ".layers." in name and "vis" not in name
        return is_linear and not any(word in name for word in left_out)

    return chosen


def without_group_index(make):
    settings, quantize = make

    def store(name, weight):
        stored, decoded = quantize(name, weight)
        return {key: each for key, each in stored.items() if key != "g_idx"}, decoded

    return settings, store


def auto_round():
    rates = {r".*linear_attn\.in_proj_[ab].*": {"bits": 16, "data_type": "fp"}}
    settings = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "extra_config": rates}
    return without_group_index((settings | {"bits": 4, "group_size": 32}, gptq(symmetric=True, version=1)[1]))


def static_fp8(name, weight):
    """As in Ministral 3: both scales are single bfloat16 numbers."""
    scale = (weight.abs().max() / 440).bfloat16()
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scale, "activation_scale": scale.clone()}, codes.float() * scale


def fp8_blocks(*left_out):
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [64, 64]}
    return settings | {"modules_to_not_convert": list(left_out)}, fp8(lambda name, weight: (64, 64))


RATES = ("in_proj_a", "in_proj_b")
PUBLISHED = {
    "Qwen3.5 in GPTQ": (
        "qwen3_5",
        lambda: (gptq(version=1)[0] | {"dynamic": {"-:.*attn.*": {}}}, gptq(version=1)[1]),
        in_text_layers("attn"),
    ),
    "Qwen3.5 in auto-round": ("qwen3_5", auto_round, in_text_layers(*RATES)),
    "Qwen3.5 in FP8 blocks": ("qwen3_5", lambda: fp8_blocks(*RATES), in_text_layers(*RATES)),
    "Qwen3.5 with only z in 16 bits": ("qwen3_5", lambda: fp8_blocks("in_proj_z"), in_text_layers("in_proj_z")),
    "Qwen3.5 MoE in FP8 blocks": ("qwen3_5_moe", lambda: fp8_blocks(*RATES), in_text_layers(*RATES)),
    "Ministral 3 in FP8": (
        "mistral3",
        lambda: ({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}, static_fp8),
        in_text_layers(),
    ),
    # The latent and its key have 80 rows here, and so end in part of a block, as DeepSeek's 576 do.
    "DeepSeek in FP8 blocks": ("deepseek_v3", fp8_blocks, in_text_layers()),
    "GLM-4.7-Flash in NVFP4": ("glm4_moe_lite", lambda: compressed_floats({"proj": "NVFP4"}), in_text_layers()),
}


@pytest.mark.parametrize("case", PUBLISHED)
@pytest.mark.sweep(7)
def test_the_newer_families_open_as_they_are_published(tiny, tmp_path, converted, case):
    model, make, chosen = PUBLISHED[case]
    quantized, decoded = quantized_copy(tiny(model), tmp_path, *make(), chosen)
    assert read_spec(quantized).format
    assert_matches(quantized, decoded, backend="cpu")
    assert_matches(converted(quantized, tensor_parallel_size=2), decoded, [3], "cpu")
    assert_planned_from_the_config(quantized, tmp_path / "bare")
