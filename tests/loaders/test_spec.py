import json

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from qinfer import QinferError
from qinfer.loaders import read_generation_defaults, read_spec

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "vocab_size": 50,
}
FACTORS = {"short_factor": [1.0 + n / 10 for n in range(8)], "long_factor": [1.0 + n for n in range(8)]}


def write(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def assert_agrees_with_transformers(folder):
    spec, config = read_spec(folder), transformers.AutoConfig.from_pretrained(folder)
    assert (spec.kv_heads, spec.max_context) == (config.num_key_value_heads, config.max_position_embeddings)
    assert (spec.norm_eps, spec.tied_head, spec.dtype) == (
        config.rms_norm_eps,
        config.tie_word_embeddings,
        config.dtype,
    )
    default = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding.compute_default_rope_parameters
    compute = ROPE_INIT_FUNCTIONS.get(config.rope_parameters["rope_type"], default)
    for length in (1, 4096, 4097):
        frequencies, amplitude = compute(config, seq_len=length)
        ours = torch.tensor(spec.rope.frequencies[spec.rope.regime(length)])
        torch.testing.assert_close(ours, frequencies, rtol=1e-6, atol=0)
        assert spec.rope.amplitude == pytest.approx(amplitude)


@pytest.mark.parametrize("name", ["llama-3.1-70b", "llama-3.2-1b", "phi-3-medium-128k", "phi-3.5-mini"])
def test_real_configs_are_read_as_transformers_reads_them(shared, name):
    assert_agrees_with_transformers(shared / "configs" / name)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model_type": "phi3"},
        {"rope_scaling": None, "head_dim": None, "torch_dtype": "float16", "rope_theta": 100000},
        {"rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}, "dtype": "bfloat16"},
        {"model_type": "phi3", "max_position_embeddings": 131072, "rope_scaling": {"type": "su", **FACTORS}},
    ],
)
def test_defaults_and_spellings_are_those_of_transformers(tmp_path, changes):
    assert_agrees_with_transformers(write(tmp_path, **changes))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_is_read(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding=encoding, newline="\r\n")
    assert read_spec(tmp_path).mlp_size == 96


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, '"mamba".*not supported.*llama'),
        ({"hidden_size": None}, '"hidden_size" is missing'),
        ({"vocab_size": "50"}, '"vocab_size" is "50"'),
        ({"num_hidden_layers": 0}, '"num_hidden_layers" is 0'),
        ({"num_key_value_heads": 3}, "num_key_value_heads.*divisor"),
        ({"head_dim": 10**12}, "head_dim"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "novel"}}, '"rope_type" is "novel"'),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor.*8"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"quantization_config": {"quant_method": "awq"}}, r"already quantized \(awq\)"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, changes, words):
    with pytest.raises(QinferError, match=words):
        read_spec(write(tmp_path, **changes))


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\x00\x01"])
def test_a_damaged_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(QinferError, match=r"config\.json"):
        read_spec(tmp_path)


def test_end_tokens_come_from_both_files(tmp_path):
    write(tmp_path, eos_token_id=2)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9], "do_sample": true, "top_p": 0.9}')
    defaults = read_generation_defaults(tmp_path)
    assert (defaults.end_tokens, defaults.greedy, defaults.sampling) == ({2, 7, 9}, False, {"top_p": 0.9})
