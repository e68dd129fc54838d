"""Files as Ollama's converter spells them, against the files of llama.cpp's that they are edited from."""

import gguf
import numpy as np
import pytest

from qinfer import QinferError
from qinfer.loaders import StoredModel, read_spec
from qinfer.loaders.gguf.file import read_gguf
from tests.gguf_files import DATA, error_of, rewritten, written

ENCODERS = dict.fromkeys(
    ["v.blk.0.attn_q.weight", "a.blk.0.ffn_up.weight", "mm.linear_1.weight", "mtp.fc.weight"],
    (np.ones((2, 32), np.float32), gguf.GGMLQuantizationType.F32),
)
QWEN = {"vision.block_count": 27, "image_token_id": 5, "vision_start_token_id": 6, "rope.mrope_interleaved": True}
QWEN |= {"mrope_sections": [1, 1, 0], "rope.mrope_section": [1, 1, 0], "norm_top_k_prob": True}
DELTA = {"ssm_dt.bias": "ssm_dt"}
# Each has its architecture, its keys, and how it respells tensors. A text is the key whose value moves, or else itself.
FILES = {
    "gemma3": (
        "gemma3",
        {"vision.block_count": 27, "mm.tokens_per_image": 256, "attention.layer_norm_rms_epsilon": None}
        | {"rope.scaling.type": None, "rope.scaling.factor": None}
        | {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"},
        {},
    ),
    "gemma4_moe": (
        "gemma4",
        {"vision.block_count": 16, "audio.block_count": 12},
        {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
    ),
    "glm4_moe_lite": (
        "glm4moelite",
        {"attention.key_length": "attention.key_length_mla", "attention.value_length": "attention.value_length_mla"}
        | {"attention.key_length_mla": 64, "attention.value_length_mla": 32, "attention.head_count_kv": 4},
        {},
    ),
    "gpt_oss": (
        "gptoss",
        {"rope.scaling.type": None, "rope.scaling.yarn_truncate": None, "expert_feed_forward_length": None},
        {"attn_output.": "attn_out.", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
    ),
    "mistral3": (
        "mistral3",
        {"rope.scaling_beta": "attention.temperature_scale", "image_token_index": 10, "spatial_merge_size": 2}
        | {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier"},
        {},
    ),
    "qwen3_5_moe": ("qwen35moe", QWEN | {"ssm.v_head_reordered": True, "attention.head_count_kv": [0, 2]}, DELTA),
    "qwen3_next": ("qwen35moe", {"norm_top_k_prob": True}, DELTA),
    "qwen3_vl_moe": ("qwen3vlmoe", QWEN | {"rope.scaling.type": ""}, {}),
}


def as_ollama_writes(name, target):
    (architecture, changes, respellings), reader = FILES[name], gguf.GGUFReader(DATA / f"{name}.gguf")
    prefix = reader.fields["general.architecture"].contents() + "."
    keys = {key.removeprefix(prefix): each.contents() for key, each in reader.fields.items() if key.startswith(prefix)}
    keys |= {key: keys.pop(value, value) if isinstance(value, str) else value for key, value in changes.items()}
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for usual, own in respellings.items():
        tensors = {key.replace(usual, own): value for key, value in tensors.items()}
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": keys[key] for key in keys}
    return written(target, metadata, tensors | ENCODERS)


@pytest.mark.parametrize("name", FILES)
def test_a_file_has_the_config_and_tensors_of_llama_cpps(tmp_path, name):
    spec = read_spec(path := as_ollama_writes(name, tmp_path / "sha256-12 34:é"))
    usual = read_spec(DATA / f"{name}.gguf")
    assert spec.config.values == usual.config.values
    assert len(spec.gguf.tensors) == len(usual.gguf.tensors)
    StoredModel.open(spec, path).check_layers()


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_logits_of_transformers(tmp_path, name):
    assert error_of(as_ollama_writes(name, tmp_path / "model"), name, 2) < 1e-4


@pytest.mark.parametrize(("context", "factor"), [(32_768, None), (131_072, 8)])
def test_gemma_3_gets_the_rope_that_ollama_has_in_its_code(tmp_path, context, factor):
    unwritten = ("attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.scaling.type", "rope.scaling.factor")
    keys = {f"gemma3.{key}": None for key in unwritten} | {"gemma3.context_length": context}
    rope = read_spec(rewritten("gemma3", tmp_path / "model", keys)).config.get("rope_parameters")["full_attention"]
    assert (rope["rope_theta"], rope.get("factor")) == (1e6, factor)


@pytest.mark.parametrize(("architecture", "pattern"), [("gptoss", "gpt-4o"), ("mistral3", "tekken"), ("llama", None)])
def test_a_pattern_is_supplied_only_where_the_architecture_has_one(tmp_path, architecture, pattern):
    path = written(tmp_path / "model", {"general.architecture": architecture, "tokenizer.ggml.pre": "default"})
    assert read_gguf(path).settings.get("tokenizer.ggml.pre") == (pattern or "default")


def test_interleaved_experts_are_refused(tmp_path):
    tensors = {"blk.0.ffn_gate_up_exps.weight": ENCODERS["mtp.fc.weight"]}
    with pytest.raises(QinferError, match=r"interleaved rows.*ollama pull"):
        read_gguf(written(tmp_path / "model", {"general.architecture": "gptoss"}, tensors))
