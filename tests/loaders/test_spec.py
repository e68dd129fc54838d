import json
import math

import pytest
import torch
import transformers
from packaging.version import Version
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from qinfer import QinferError
from qinfer.loaders import read_spec
from qinfer.loaders.families import FAMILIES, TEXT_PARTS

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "pad_token_id": 0,
    "vocab_size": 50,
}
FACTORS = {"short_factor": [1.0 + n / 10 for n in range(8)], "long_factor": [1.0 + n for n in range(8)]}
IS_OLD_TRANSFORMERS = Version(transformers.__version__) < Version("5.27")


def write(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def assert_agrees_with_transformers(folder):
    spec, config = read_spec(folder), transformers.AutoConfig.from_pretrained(folder)
    stretch = config.rope_parameters["factor"] if config.rope_parameters["rope_type"] == "linear" else 1
    assert (spec.layers[0].mixer.kv_heads, spec.max_context) == (
        config.num_key_value_heads,
        config.max_position_embeddings * stretch,
    )
    assert (spec.norm_eps, spec.tied_head, spec.dtype) == (
        config.rms_norm_eps,
        config.tie_word_embeddings,
        config.dtype,
    )
    with torch.device("meta"):
        layers = transformers.AutoModelForCausalLM.from_config(config).model.layers
    default = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding.compute_default_rope_parameters
    compute = ROPE_INIT_FUNCTIONS.get(config.rope_parameters["rope_type"], default)
    for ours, theirs in zip(spec.layers, layers, strict=True):
        assert (ours.mixer.head_dim, ours.mixer.scale) == (theirs.self_attn.head_dim, theirs.self_attn.scaling)
        window = getattr(theirs.self_attn, "sliding_window", getattr(config, "sliding_window", None))
        assert ours.mixer.window == (window if window and window < spec.max_context else None)
        assert ("query" in spec.biased_parts) == any("bias" in name for name, _ in theirs.named_parameters())
        if ours.experts:
            assert (ours.experts.count, *ours.shapes["down"]) == theirs.mlp.experts.down_proj.shape
    rope = spec.layers[0].mixer.rope
    for length, ours in [(4096, rope.frequencies), (4097, rope.long_frequencies or rope.frequencies)]:
        frequencies, amplitude = compute(config, seq_len=length)
        torch.testing.assert_close(torch.tensor(ours), frequencies, rtol=1e-6, atol=0)
        assert rope.amplitude == pytest.approx(amplitude)


def test_real_configs_are_read_as_transformers_reads_them(shared):
    kinds = {path.parent: json.loads(path.read_text())["model_type"] for path in shared.glob("configs/*/config.json")}
    assert {"llama", "phi3", "gemma2", "mixtral", "qwen2", "qwen3_moe"} <= set(kinds.values()) & set(FAMILIES)
    for folder, kind in kinds.items():
        if kind not in FAMILIES | TEXT_PARTS:
            with pytest.raises(QinferError, match=kind):
                read_spec(folder)
        elif read_spec(folder).family.allows_unused_tensors:
            assert_agrees_with_transformers(folder)
        else:
            assert_has_the_parameters_of_transformers(folder)


def assert_has_the_parameters_of_transformers(folder):
    config, spec = transformers.AutoConfig.from_pretrained(folder).get_text_config(), read_spec(folder)
    with torch.device("meta"):
        layers = transformers.AutoModelForCausalLM.from_config(config).model.layers
    for ours, theirs in zip(spec.layers, layers, strict=True):
        count = sum(ours.norms.values()) + sum(math.prod(vector.shape) for vector in ours.vectors)
        for owner in ours.owners:
            for part in (part for linear in ours.linears_of(owner) for part in linear.part_names):
                count += ours.shapes[part][0] * (ours.shapes[part][1] + (part in spec.biased_parts))
        assert count == sum(tensor.numel() for tensor in theirs.state_dict().values())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        *({"model_type": name, "num_attention_heads": 32} for name in ("phi3", "mistral", "mixtral", "gemma2")),
        *({"model_type": name, "num_attention_heads": 32} for name in ("qwen2", "qwen3", "qwen3_moe")),
        {"model_type": "phi3", "max_position_embeddings": 8192, "rope_scaling": {"type": "yarn", **FACTORS}},
        {"rope_scaling": None, "head_dim": None, "torch_dtype": "float16", "rope_theta": 100000},
        {"rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}, "dtype": "bfloat16"},
        pytest.param(
            {"model_type": "phi3", "max_position_embeddings": 131072, "rope_scaling": {"type": "su", **FACTORS}},
            marks=pytest.mark.skipif(
                IS_OLD_TRANSFORMERS, reason='needs transformers 5.27: older ones may fail on "su"'
            ),
        ),
    ],
)
def test_defaults_and_spellings_are_those_of_transformers(tmp_path, changes):
    assert_agrees_with_transformers(write(tmp_path, **changes))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_is_read(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding=encoding, newline="\r\n")
    assert read_spec(tmp_path).layers[0].ffn.intermediate_size == 96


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
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 1e308}}, "beta_fast"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma2", "layer_types": ["chunked_attention"]}, "layer_types"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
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


def test_the_callers_default_dtype_changes_nothing(tiny):
    expected = read_spec(tiny("phi3"))
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert read_spec(tiny("phi3")) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_yarn_extends_the_context_as_model_cards_say(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    for context in (32768, 131072):
        assert read_spec(write(tmp_path, max_position_embeddings=context, rope_scaling=scaling)).max_context == 131072
