"""GGUF files of llama.cpp's converter and quantizer, against transformers on the weights that `gguf` decodes."""

import json
import math
import os
import pickle
import re

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from qinfer import LLM, QinferError, SamplingParams
from qinfer.config.options import parse_options
from qinfer.loaders import StoredModel, find_model, read_spec
from qinfer.loaders.formats import StoredMatrix
from qinfer.loaders.gguf.architectures import ARCHITECTURES
from qinfer.loaders.gguf.blocks import BLOCK_TYPES
from qinfer.loaders.gguf.choice import choose
from qinfer.loaders.gguf.lattices import HELD_AS, requantize
from qinfer.planning.load_plan import find_source, open_model
from qinfer.workflows.plan import forecast
from tests.adapters import write_adapter
from tests.gguf_files import DATA, EXPECTED, NAMES, error_of, rewritten
from tests.models import oracle, oracle_logits, relative_error
from tests.ranks import logits_of, plans_of

PROMPT, TOLERANCE = EXPECTED["input_ids"].tolist(), 1e-4
# Its lattice types are quantized again.
LATTICE_MODEL, LATTICE_TOLERANCE = "mistral", 0.04


@pytest.fixture(autouse=True)
def small_bands(monkeypatch, tmp_path):
    """So that bands end inside heads."""
    monkeypatch.setattr(StoredMatrix, "band_values", 3000)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def decoded(matrix):
    return matrix.read_rows(range(matrix.layout.rows), torch.device("cpu")).decode()


def as_floats(tensors):
    tensors |= {name: (gguf.dequantize(data, kind), Type.F32) for name, (data, kind) in tensors.items()}


def test_every_architecture_has_a_file():
    assert {read_spec(DATA / f"{name}.gguf").gguf.architecture for name in NAMES} == ARCHITECTURES.keys()


@pytest.mark.parametrize("name", NAMES)
def test_a_file_gives_the_logits_of_transformers(name):
    tolerance = LATTICE_TOLERANCE if name == LATTICE_MODEL else TOLERANCE
    assert error_of(DATA / f"{name}.gguf", name, 3) < tolerance


@pytest.mark.sweep(13)
@pytest.mark.parametrize("name", sorted({*NAMES} - {LATTICE_MODEL}))
def test_a_file_gives_them_on_one_rank_and_in_c(name):
    assert error_of(DATA / f"{name}.gguf", name) < TOLERANCE
    assert error_of(DATA / f"{name}.gguf", name, 2, "cpu") < 2e-3


@pytest.mark.sweep(13)
@pytest.mark.parametrize("name", sorted({*NAMES} - {LATTICE_MODEL}, key=lambda name: (name != "llama", name)))
def test_a_converted_file_gives_them_on_other_ranks(converted, name):
    folder = converted(DATA / f"{name}.gguf", tensor_parallel_size=2)
    assert error_of(folder, name, 3) < TOLERANCE
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [2]
    assert (folder / "tokenizer.json").exists()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "gpt_oss"])
def test_a_file_gives_them_in_triton(name):
    assert error_of(DATA / f"{name}.gguf", name, 2, "triton") < 2e-3


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3", LATTICE_MODEL])
def test_a_file_of_floats_is_an_unquantized_model(tmp_path, name):
    path = rewritten(name, tmp_path / "model.gguf", edit=as_floats)
    assert error_of(path, name, 2) < TOLERANCE
    assert error_of(path, name, 2, quantization="fp8") > TOLERANCE


def test_transformers_opens_what_a_file_of_floats_is_exported_as(tmp_path, converted):
    """The divisors of Llama 3's RoPE must get into config.json."""
    folder = converted(rewritten("llama", tmp_path / "model.gguf", edit=as_floats), as_hf=True, quantization="none")
    logits = oracle_logits(oracle(folder), PROMPT)
    assert relative_error(logits[EXPECTED["positions"]], EXPECTED["llama"]) < TOLERANCE


@pytest.mark.sweep(7)
@pytest.mark.parametrize("kind", sorted(map(Type, BLOCK_TYPES)), ids=lambda kind: kind.name)
def test_weights_take_little_more_than_the_file(tmp_path, kind):
    """The file is a layer of Llama-3.1-8B with no values. `logits_of` checks that a plan's bytes are those loaded."""
    writer, path = gguf.GGUFWriter(tmp_path / "model.gguf", "llama"), tmp_path / "model.gguf"
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 4096, "feed_forward_length": 14336}
    for key, value in (sizes | {"head_count": 32, "head_count_kv": 8, "layer_norm_rms_eps": 1e-5}).items():
        getattr(writer, f"add_{key}")(value)
    heights = {"attn_q": 4096, "attn_k": 1024, "attn_v": 1024, "attn_output": 4096, "ffn_gate": 14336, "ffn_up": 14336}
    shapes = {f"blk.0.{name}": (rows, 4096) for name, rows in heights.items()}
    shapes |= {"blk.0.ffn_down": (4096, 14336), "token_embd": (4008, 4096)}
    for name, shape in (shapes | dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (4096,))).items():
        own = kind if name in shapes else Type.F32
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(shape, own))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f"), nbytes, own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    total = sum(each.nbytes for each in writer.tensors[0].values())
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, 32) + total)
    for ranks in (1, 3):
        plans = plans_of(path, torch.bfloat16, tensor_parallel_size=ranks)[1]
        ratio = sum(plan.weight_bytes for plan in plans) / total
        print(f"{kind.name} on {ranks} rank(s) takes {ratio:.3f} times its file.")
        assert ratio < 1.1


@pytest.mark.parametrize("kind", sorted(map(Type, HELD_AS)), ids=lambda kind: kind.name)
def test_quantizing_a_lattice_again_adds_little_to_its_own_error(kind):
    tensors = {tensor.tensor_type: tensor.data for tensor in gguf.GGUFReader(DATA / "lattices.gguf").tensors}
    original, stored = (torch.tensor(gguf.dequantize(tensors[each], each)) for each in (Type.F32, kind))
    growth = (requantize(kind, stored).decode() - original).norm() / (stored - original).norm()
    print(f"The error of {kind.name} grows by {growth - 1:.1%}.")
    assert growth < 1.06
    assert not requantize(kind, torch.zeros(1, 256)).decode().any()


def test_quantizing_again_comes_with_a_notice(caplog):
    options = parse_options(str(DATA / f"{LATTICE_MODEL}.gguf"), quantization="gguf", load_format="gguf")
    open_model(find_source(options), options)
    forecast(options, "T4")
    assert caplog.messages == caplog.messages[:1] * 2
    assert re.match(r"2 tensor\(s\) in IQ3_S are quantized again.* takes 9 KiB in place of 7 KiB", caplog.messages[0])


def test_quantized_matrices_are_not_exported(converted):
    with pytest.raises(QinferError, match="does not write gguf"):
        converted(DATA / "llama.gguf", as_hf=True)


def as_q8_0(blocks):
    """Return the values of Q4_0's blocks in those of Q8_0."""
    scales, codes = np.split(blocks.reshape(-1, 18), [2], axis=1)
    return np.hstack([scales, (codes & 15) - 8, (codes >> 4) - 8]).reshape(*blocks.shape[:-1], -1), Type.Q8_0


def mixed_parts(tensors):
    tensors |= {name: as_q8_0(data) for name, (data, _) in tensors.items() if "attn_k." in name or "up_exps" in name}


def apart_and_mixed(tensors):
    """As in early files of Mixtral, but each expert has types of its own."""
    for name in [name for name in tensors if "_exps" in name]:
        data, kind = tensors.pop(name)
        for expert, blocks in enumerate(data):
            versions = (blocks, kind), as_q8_0(blocks), (gguf.dequantize(blocks, kind), Type.F32)
            tensors[name.replace("_exps", f".{expert}")] = versions[(expert + ("up" in name)) % 3]


def whole_expansion(tensors):
    for layer in range(2):
        keys, values = (gguf.dequantize(*tensors.pop(f"blk.{layer}.attn_{side}_b.weight")) for side in "kv")
        joined = np.concatenate([keys.transpose(0, 2, 1), values], axis=1)
        tensors[f"blk.{layer}.attn_kv_b.weight"] = joined.reshape(-1, joined.shape[-1]), Type.F32


def projections_by_key_head(tensors):
    (qkv, kind), (gates, _) = tensors.pop("blk.0.attn_qkv.weight"), tensors.pop("blk.0.attn_gate.weight")
    parts = [part.reshape(3, -1, qkv.shape[1]) for part in (*np.split(qkv, [48, 96]), gates)]
    tensors["blk.0.ssm_in.weight"] = np.concatenate(parts, axis=1).reshape(-1, qkv.shape[1]), kind


OTHER_LAYOUTS = {
    "mixed parts": ("mixtral", {}, mixed_parts),
    "experts apart": ("mixtral", {}, apart_and_mixed),
    "kv_b whole": (
        "deepseek_v3",
        {"deepseek2.attention.key_length": 48, "deepseek2.attention.value_length": 16}
        | {"deepseek2.attention.key_length_mla": None, "deepseek2.attention.value_length_mla": None},
        whole_expansion,
    ),
    "ssm_in": ("qwen3_next", {}, projections_by_key_head),
    "no key for truncating": ("gpt_oss", {"gpt-oss.rope.scaling.yarn_truncate": None}, None),
}


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_mixed_types_and_earlier_converters_layouts_give_the_same_logits(tmp_path, layout):
    name, metadata, edit = OTHER_LAYOUTS[layout]
    path = rewritten(name, tmp_path / "model.gguf", metadata, edit)
    assert error_of(path, name, 2) < TOLERANCE
    assert error_of(path, name, 1, "cpu") < 2e-3


def test_nvfp4_is_multiplied_by_its_factors(tmp_path):
    blocks = np.random.default_rng(0).integers(0x20, 0x50, (3, 32, 36), dtype=np.uint8)
    factors = np.array([0.01, 0.02, 0.04], np.float32)
    values = gguf.dequantize(blocks, Type.NVFP4) * factors[:, None, None]
    name = "blk.0.ffn_down_exps"
    packed = {f"{name}.weight": (blocks, Type.NVFP4), f"{name}.scale": (factors, Type.F32)}
    packed[f"{name}.input_scale"] = packed[f"{name}.scale"]
    first, second = (
        logits_of(rewritten("gpt_oss", tmp_path / f"{at}.gguf", edit=lambda t, own=own: t.update(own)), PROMPT)
        for at, own in enumerate([packed, {f"{name}.weight": (values, Type.F32)}])
    )
    assert relative_error(first, second) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "glm4_moe_lite"])
def test_a_prediction_head_has_the_values_that_were_converted(name):
    """`with_head` gave it the last layer's weights times 1.25, and drew the others from this seed."""
    model = StoredModel.open(read_spec(path := DATA / f"{name}.gguf"), path)
    head, generator, layer = model.prediction_head(), torch.Generator().manual_seed(1), model.spec.layers[1]
    norms = [0.3 * torch.randn(32, generator=generator) + name.startswith("glm") for _ in range(4)]
    *inputs, projection = head.prediction_input()
    torch.testing.assert_close([each.read() for each in (*inputs, head.final_norm())], [*norms[:2], norms[3]])
    assert relative_error(decoded(projection), torch.randn(32, 64, generator=generator) / 32**0.5) < 0.15
    for norm in layer.norms:
        torch.testing.assert_close(head.norm(0, norm).read(), 1.25 * model.norm(1, norm).read())
    for owner in layer.owners:
        for part in (part for linear in layer.linears_of(owner) for part in linear.part_names):
            own, last = head.part(0, part, owner).matrix, model.part(1, part, owner).matrix
            assert relative_error(decoded(own), 1.25 * decoded(last)) < 0.15, part


def test_a_model_runs_without_a_head_that_is_not_whole(tmp_path, caplog):
    path = rewritten("glm4_moe", tmp_path / "model.gguf", edit=lambda tensors: tensors.pop("blk.2.nextn.hnorm.weight"))
    assert error_of(path, "glm4_moe") < TOLERANCE
    assert "prediction head is left out. Tensor blk.2.nextn.hnorm.weight is missing" in caplog.text


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_an_adapter_runs_beside_a_file_as_in_peft(tmp_path, converted, name):
    base = converted(rewritten(name, tmp_path / "model.gguf", edit=as_floats), as_hf=True, quantization="none")
    expected = oracle_logits(write_adapter(base, tmp_path / "adapter", target_modules="all-linear"), PROMPT)
    assert relative_error(expected[EXPECTED["positions"]], EXPECTED[name]) > 0.1
    for ranks in (1, 3):
        logits = logits_of(DATA / f"{name}.gguf", PROMPT, ranks, lora=str(tmp_path / "adapter"))
        assert relative_error(logits, expected) < TOLERANCE


def test_a_split_file_opens_by_any_part_or_by_its_folder(tmp_path):
    rewritten("qwen3_moe", tmp_path / "model-Q4_K_M.gguf", split_max_tensors=12, small_first_shard=True)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 4
    for stray in ("mmproj-F16.gguf", "imatrix.gguf", "._model-Q4_K_M.gguf", "quantize_config.json", "config.json"):
        (tmp_path / stray).write_text("{}")
    assert {find_model(str(each)).folder for each in (*parts, tmp_path, f"{tmp_path}:q4_k_m")} == {parts[0]}
    assert error_of(tmp_path, "qwen3_moe", 2) < TOLERANCE

    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(QinferError, match=r"00003-of-00004\.gguf is part 2 of 4"):
        find_model(str(tmp_path))
    parts[2].unlink()
    for model in (tmp_path, parts[0]):
        with pytest.raises(QinferError, match=r"00003-of-00004\.gguf"):
            find_model(str(model))
    with pytest.raises(QinferError, match="part 1 of 4, but its name"):
        find_model(str(parts[0].rename(tmp_path / "renamed.gguf")))


@pytest.mark.parametrize("model", ["/my models: é/a.gguf", "./a:b.gguf", "https://example.invalid/a/b.gguf"])
def test_a_missing_file_with_a_colon_is_not_looked_for_on_the_hub(model):
    with pytest.raises(QinferError, match=f'no file "{re.escape(model)}"'):
        find_model(model)


def test_a_tag_passes_over_a_split_copy_and_a_draft_model():
    parts = "model-q8_0-00001-of-00002.gguf", "model-q8_0-00002-of-00002.gguf"
    sizes = dict.fromkeys(("model-q8_0.gguf", *parts, "eagle3-model-Q8_0.gguf", "dflash-model-Q8_0.gguf"), 1)
    assert choose("repo", sizes, "Q8_0").parts == choose("repo", sizes, None).parts == ("model-q8_0.gguf",)
    assert choose("repo", sizes, parts[0]).parts == parts


def test_an_early_file_of_gemma_2_has_the_window_that_llama_cpp_assumes(tmp_path):
    metadata = {"gemma2.attention.sliding_window": None, "gemma2.attention.layer_norm_epsilon": 1e-5}
    config = read_spec(rewritten("gemma2", tmp_path / "model.gguf", metadata)).config
    assert (config.get("sliding_window"), config.get("layer_types")[0]) == (4096, "sliding_attention")


def test_a_file_answers_from_workers_and_its_folder_is_left_alone(tmp_path):
    (folder := tmp_path / "blobs").mkdir()
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    path = rewritten("qwen3_5", folder / "sha256-1234", sampling)
    with LLM(str(path), tensor_parallel_size=2, dtype="float32", device="cpu", draft="mtp") as llm:
        [answer] = llm.generate([{"prompt_token_ids": PROMPT}], SamplingParams(temperature=0, max_tokens=8))
        [chat] = llm.chat([{"role": "user", "content": "the fox"}], SamplingParams(max_tokens=1))
        defaults = llm.get_default_sampling_params()
    assert answer.outputs[0].token_ids[0] == EXPECTED["qwen3_5"][-1].argmax()
    assert chat.prompt == "<s>[user] the fox\n[assistant]"
    assert (defaults.temperature, defaults.top_k) == (0.6, 20)
    assert list(folder.iterdir()) == [path]


def test_workers_get_nothing_of_the_tokenizer_or_the_gguf_package():
    sent = pickle.dumps(plans_of(DATA / "llama.gguf")[1])
    assert b"tokenizer.ggml" not in sent
    assert b"gguf.constants" not in sent


def put(name, values):
    return lambda tensors: tensors.update({name: (np.asarray(values, np.float32), Type.F32)})


def with_a_nan_scale(tensors):
    data, kind = tensors["blk.1.ffn_up.weight"]
    tensors["blk.1.ffn_up.weight"] = np.full_like(data, 0xFF), kind


REFUSALS = {
    "architecture": ("llama", {"general.architecture": "mamba2"}, None, "architecture 'mamba2'.*one of.*qwen35"),
    "adapter": ("llama", {"general.type": "adapter"}, None, "type 'adapter', and no model"),
    "key": ("llama", {"llama.attention.clamp_kqv": 8.0}, None, '"llama.attention.clamp_kqv"'),
    "rotation": ("qwen3", {"prism.hadamard.version": 1}, None, "prism.hadamard.version"),
    "encoder": ("qwen3", {"qwen3.attention.causal": False}, None, "qwen3.attention.causal"),
    "softmax": ("deepseek_v3", {"deepseek2.expert_gating_func": 1}, None, "expert_gating_func.*DeepSeek-V2"),
    "rope": ("llama", {"llama.rope.scaling.type": "spiral"}, None, "llama.rope.scaling.type"),
    "router": ("qwen3_moe", {"qwen3moe.norm_top_k_prob": False}, None, "qwen3moe.norm_top_k_prob"),
    "value heads": ("qwen3_5", {"qwen35.ssm.v_head_reordered": False}, None, "qwen35.ssm.v_head_reordered"),
    "no divisors": ("gemma4", {}, lambda t: t.pop("rope_freqs.weight"), "lacks rope_freqs.weight"),
    "no key": ("llama", {"llama.context_length": None}, None, 'llama.context_length" is missing'),
    "tensor": ("llama", {}, put("blk.0.attn_sub_norm.weight", [1]), "blk.0.attn_sub_norm.weight.*no place"),
    "bias": ("qwen3_5", {}, put("blk.0.ffn_up.bias", [1] * 64), "blk.0.ffn_up.bias.*no place"),
    "no tensor": ("gemma2", {}, lambda t: t.pop("blk.1.ffn_norm.weight"), "blk.1.ffn_norm.weight is missing"),
    "shape": ("qwen2", {"qwen2.attention.head_count_kv": 4}, None, r"attn_k.weight.*\[16, 32\], not \[32, 32\]"),
    "trained norm": ("muse_glimmer", {}, put("blk.1.attn_k_norm.weight", range(16)), "attn_k_norm.*not 1 throughout"),
    "growth": ("qwen3_next", {}, put("blk.0.ssm_a", [1] * 6), "ssm_a.*NaN"),
    "scale": ("granite", {}, with_a_nan_scale, "blk.1.ffn_up.weight.*NaN"),
    "type": ("llama", {}, lambda t: t.update(x=(np.zeros((1, 292), np.uint8), Type.Q8_K)), "x in.*type Q8_K"),
}


@pytest.mark.parametrize("fault", REFUSALS)
def test_what_qinfer_cannot_obey_is_refused_by_name(tmp_path, fault):
    name, metadata, edit, words = REFUSALS[fault]
    with pytest.raises(QinferError, match=words):
        error_of(rewritten(name, tmp_path / "model.gguf", metadata, edit), name)
