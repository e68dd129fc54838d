"""Every family against transformers, in prefill and token by token."""

import pytest
import torch

from qinfer.loaders.families import FAMILIES, TEXT_PARTS
from tests.models import MODELS, edited_copy, oracle, oracle_logits, prompt_ids, relative_error, round_cache
from tests.newer_models import NEWER_MODELS
from tests.ranks import logits_of

TOLERANCE = 1e-4
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SETTINGS = [
    (1, "torch", None, 30),
    (2, "torch", "fp8", 3),
    (3, "cpu", None, 30),
    (1, "cpu", "nf4", 30),
    (7, "torch", "nf4", 3),
]
# They reach no Triton code that the others do not.
REPEATS = ("llama", "mistral", "mixtral", "qwen2", "qwen3")

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def logits_as_generated(model, token_ids, decoded):
    """transformers with its own cache, as `generate` runs it."""
    output = model(torch.tensor([token_ids[:-decoded]]))
    rows = [output.logits[0]]
    for token in token_ids[-decoded:]:
        output = model(torch.tensor([[token]]), past_key_values=output.past_key_values)
        rows.append(output.logits[0])
    return torch.cat(rows)


def test_every_family_has_a_tiny_model():
    entries = (MODELS | NEWER_MODELS).values()
    types = {own.get("text_config", {}).get("model_type") or TEXT_PARTS.get(kind, kind) for kind, _, own in entries}
    assert {id(FAMILIES[model_type]) for model_type in types} == set(map(id, FAMILIES.values()))


@pytest.mark.parametrize(
    ("name", "ranks", "backend", "quantization", "decoded"),
    [
        *((name, *setting) for name in MODELS for setting in SETTINGS),
        *(pytest.param(name, 2, "triton", "nf4", 2, marks=[pytest.mark.slow] * (name in REPEATS)) for name in MODELS),
    ],
)
@pytest.mark.sweep(3, of="triton")
def test_logits_are_those_of_transformers(tiny, name, ranks, backend, quantization, decoded):
    prompt = prompt_ids(tiny(name), 60 if backend == "triton" else 130)  # long enough to leave every window
    logits = logits_of(tiny(name), prompt, ranks, backend, decoded, quantization=quantization)
    assert relative_error(logits, oracle_logits(oracle(tiny(name), quantization), prompt)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2", {"rope_parameters": None, "rope_theta": 900, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("qwen2", {"rope_parameters": None, "rope_scaling": YARN}),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}}),
        ("mistral", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("mixtral", {"rope_parameters": None, "head_dim": 24, "rope_scaling": YARN | {"attention_factor": 1.3}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 45}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 20}),
        ("llama", {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0}}),
        ("llama", {"hidden_act": "gelu"}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 24}),
        ("qwen2", {"use_sliding_window": False, "layer_types": None}),
        ("qwen2", {"layer_types": None, "max_window_layers": 0}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "layer_types": None}),
        # As transformers 4 wrote Gemma 3.
        (
            "gemma3",
            {"rope_parameters": None, "rope_theta": 5e3, "rope_local_base_freq": 50.0, "layer_types": None}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2},
        ),
    ],
)
def test_settings_that_change_the_maths(tiny, tmp_path, name, changes):
    folder, prompt = edited_copy(tiny(name), tmp_path / "model", changes), prompt_ids(tiny(name), 50)
    expected = logits_as_generated(oracle(folder), prompt, decoded=10)
    assert relative_error(logits_of(folder, prompt, ranks=2, decoded=10), expected) < TOLERANCE
    assert relative_error(oracle_logits(oracle(tiny(name)), prompt), expected) > 10 * TOLERANCE


@pytest.mark.parametrize("backend", ["torch", "triton", "cpu"])
@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.sweep(3, of="triton")
def test_gemmas_activations_may_outgrow_float16(tiny, tmp_path, name, backend, quantization):
    factors = {"pre_feedforward": 3e4, "post_feedforward": 1e5, "post_attention": 1e5, "down_proj": 1e3, "o_proj": 3e4}

    def enlarge(tensors):
        for key in tensors:
            tensors[key] *= next((factor for part, factor in factors.items() if part in key), 1)

    folder, prompt = edited_copy(tiny(name), tmp_path / "model", tensors=enlarge), prompt_ids(tiny(name), 20)
    model = oracle(folder, quantization)
    logits = logits_of(folder, prompt, 2, backend, decoded=1, dtype=torch.float16, quantization=quantization)
    expected, in_bfloat16 = oracle_logits(model, prompt), oracle_logits(oracle(folder, quantization).bfloat16(), prompt)
    assert relative_error(logits, expected) < relative_error(in_bfloat16, expected) / 4
    assert not oracle_logits(model.half(), prompt).isfinite().all()


def test_the_padding_of_a_replayed_step_changes_nothing(tiny, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("qkernels.triton.backend.TritonBackend.replayed_sizes", (4,))
    prompt = prompt_ids(tiny("mixtral"), 6)
    logits = logits_of(tiny("mixtral"), prompt, 1, "triton", decoded=3)
    assert relative_error(logits, oracle_logits(oracle(tiny("mixtral")), prompt)) < TOLERANCE


def test_gemmas_values_are_clamped_to_float16(tiny, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"] *= 3e4

    folder = edited_copy(tiny("gemma3"), tmp_path / "model", tensors=enlarge)
    assert logits_of(folder, [1, 5, 9], dtype=torch.float16).isfinite().all()


@pytest.mark.parametrize("backend", ["torch", "triton", "cpu"])
@pytest.mark.parametrize("cache", ["fp8", "fp8_e5m2"])
@pytest.mark.parametrize("outlier", [600, 6e4])  # beyond e4m3's largest number, and beyond e5m2's
def test_keys_with_outlier_channels_survive_an_fp8_cache(tiny, tmp_path, backend, cache, outlier):
    def add_outliers(tensors):
        for layer in range(2):
            tensors[f"model.layers.{layer}.self_attn.k_proj.bias"][[11, 35]] = torch.tensor([outlier, -outlier]).half()

    folder, prompt = edited_copy(tiny("qwen2"), tmp_path / "model", tensors=add_outliers), prompt_ids(tiny("qwen2"), 30)
    assert logits_of(folder, prompt, 2, backend, 1, torch.float16, kv_cache_dtype=cache).isfinite().all()
    if outlier < 1000:
        expected = oracle_logits(round_cache(oracle(folder), cache), prompt)
        assert relative_error(logits_of(folder, prompt, 2, backend, 1, kv_cache_dtype=cache), expected) < 0.01
