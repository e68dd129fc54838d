"""generation_config.json, held against transformers' own reading of it."""

import json
import shutil

import pytest
import torch
import transformers

from qinfer import QinferError, SamplingParams
from qinfer.config.options import parse_options
from qinfer.engine.model_settings import ModelSettings
from qinfer.loaders import read_spec
from qinfer.planning.load_plan import find_source, open_model
from qinfer.text.tokenizer import Tokenizer
from qinfer.worker.sampler import Sampler, sample
from qkernels import TorchBackend
from tests.models import oracle, oracle_logits

PROMPT = [1, 5, 9]
# These concern speed, the form of the result, an assistant model, or beam search, which `num_beams` turns on.
IDLE = {
    *("use_mtp", "use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory", "compile_config"),
    *("disable_compile", "continuous_batching_config", "prefill_chunk_size", "renormalize_logits", "pad_token_id"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("bos_token_id", "decoder_start_token_id", "remove_invalid_values", "transformers_version", "_from_model_config"),
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "speculation_type"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "target_lookbehind"),
}


@pytest.fixture
def settings_of(tiny, tmp_path):
    def settings(generation, **options):
        shutil.copy(tiny("mistral") / "config.json", tmp_path)
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return ModelSettings(tmp_path, read_spec(tmp_path, {"eos_token_id": 3}), parse_options("model", **options))

    return settings


@pytest.fixture(scope="module")
def model(tiny):
    return oracle(tiny("mistral"))


def test_every_key_of_transformers_is_obeyed_refused_or_idle(settings_of):
    plain = settings_of({"do_sample": True}).defaults
    for key in vars(transformers.GenerationConfig()).keys() - IDLE - {"do_sample"}:
        if "assistant" not in key and not key.startswith("_"):
            value = {"stop_strings": "x", "bad_words_ids": [[7]], "sequence_bias": [[[7], 1.0]]}.get(key, 7)
            assert settings_of({"do_sample": True, key: value}).defaults != plain, key


@pytest.mark.parametrize(
    "generation",
    [
        {"suppress_tokens": [7, 500]},
        {"begin_suppress_tokens": [7]},
        {"bad_words_ids": [[7, 7, 7], [9, 7], [2]]},
        {"sequence_bias": [[[7], 20.0], [[7, 7, 8], 50.0], [[8, 2], 90.0]], "repetition_penalty": 1.2},
        {"sequence_bias": [[[2], 50.0]], "min_new_tokens": 3},
        {"sequence_bias": [[[2], 50.0]], "min_length": 5},
        {"temperature": 5.0, "typical_p": 0.5, "sequence_bias": None},
    ],
    ids=lambda each: list(each)[-1],
)
def test_the_answer_is_that_of_transformers(settings_of, model, generation):
    common = {"do_sample": False, "eos_token_id": 2, "max_new_tokens": 7, "sequence_bias": [[[7], 50.0]]}
    settings = settings_of(common | generation)
    params, tokens = settings.with_rules(settings.default_params({}), None), list(PROMPT)
    sampler = Sampler(params, "seed", PROMPT)
    while len(tokens) - len(PROMPT) < params.max_tokens and tokens[-1] not in params.end_tokens:
        tokens += sample(oracle_logits(model, tokens)[-1:].detach(), [sampler], TorchBackend()).tolist()
        sampler.count(tokens[-1])
    assert tokens == model.generate(torch.tensor([PROMPT]), **common | generation)[0].tolist()


@pytest.mark.parametrize(
    ("generation", "with_tokenizer", "expected"),
    [
        ({"eos_token_id": [7, 9]}, True, {2, 7, 9}),
        ({"eos_token_id": 7}, False, {7}),
        ({}, True, {2}),
        ({}, False, {3}),
        (None, True, {2, 3}),
    ],
)
def test_the_configs_end_token_counts_only_for_want_of_others(settings_of, tiny, generation, with_tokenizer, expected):
    tokenizer = Tokenizer(tiny("llama")) if with_tokenizer else None
    assert settings_of(generation).with_rules(SamplingParams(), tokenizer).end_tokens == expected


def test_vllms_two_options(settings_of, tmp_path):
    own = {"eos_token_id": 7, "do_sample": False, "top_k": 5, "max_new_tokens": 9, "stop_strings": ["END"]}

    def summary(**options):
        settings = settings_of(own, **options)
        params = settings.with_rules(settings.default_params({}), None)
        sampling = params.temperature, params.top_k, params.max_tokens, params.stop
        return *sampling, params.end_tokens, settings.defaults.most_tokens

    assert summary() == (0, 5, 9, ["END"], {7}, None)
    assert summary(generation_config="vllm") == (1, 0, 16, [], {7}, None)
    override = {"temperature": 0.5, "max_new_tokens": 4, "stop_strings": None}
    assert summary(override_generation_config=override) == (0.5, 5, 4, [], {7}, 4)
    assert summary(generation_config="vllm", override_generation_config=override) == (0.5, 0, 4, [], {7}, 4)
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "generation_config.json").write_text('{"top_k": 2, "max_new_tokens": 3, "eos_token_id": 8}')
    assert summary(generation_config=tmp_path / "other") == (1, 2, 3, [], {8}, 3)


@pytest.mark.parametrize(
    ("generation", "options", "words"),
    [
        ({"num_beams": 4}, {}, 'sets num_beams.*{"num_beams": null}'),
        ({"forced_eos_token_id": 0}, {}, "sets forced_eos_token_id"),
        ({"bad_words_ids": [7]}, {}, "bad_words_ids.*lists of token ids"),
        ({"top_p": 7}, {}, "generation_config.json.*top_p"),
        ({}, {"override_generation_config": {"max_tokens": 5}}, "cannot set max_tokens.*max_new_tokens"),
        ({}, {"generation_config": "no/such"}, "no/such has no generation_config.json"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(settings_of, generation, options, words):
    with pytest.raises(QinferError, match=words):
        settings_of(generation, **options).default_params({})


def test_the_advice_for_a_lacking_key_works_and_max_length_is_not_dropped_in_silence(settings_of, caplog):
    settings = settings_of({"num_beams": 4, "max_length": 50}, override_generation_config={"num_beams": None})
    assert settings.default_params({}) == SamplingParams()
    settings.warn_of_max_length(100)
    assert "max_length of 50" in caplog.text


def test_a_folder_of_sampling_defaults_keeps_the_models_end_tokens(settings_of, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "generation_config.json").write_text('{"temperature": 0.5}')
    defaults = settings_of({"eos_token_id": [7, 9], "top_k": 5}, generation_config=tmp_path / "other").defaults
    assert (defaults.end_tokens, defaults.sampling) == ({7, 9}, {"temperature": 0.5})


@pytest.mark.parametrize("has_file", [False, True])
def test_an_override_of_the_config_that_cannot_count_is_named(tiny, tmp_path, caplog, has_file):
    shutil.copytree(tiny("mistral"), tmp_path / "model", ignore=shutil.ignore_patterns("generation_config.json"))
    if has_file:
        (tmp_path / "model" / "generation_config.json").write_text('{"eos_token_id": 2}')
    options = parse_options(tmp_path / "model", hf_overrides={"eos_token_id": 5})
    open_model(find_source(options), options)
    assert ("no effect on eos_token_id" in caplog.text) == has_file


def test_the_answers_of_a_request_share_its_allowed_tokens(settings_of):
    params = settings_of({}).with_rules(SamplingParams(allowed_token_ids=[9, 5, 9]), None)
    first, second = (Sampler(params, seed, PROMPT).penalties.allowed for seed in "ab")
    assert (first.tolist(), first.ctypes.data) == ([5, 9], second.ctypes.data)


def test_a_checkpoints_typical_p_is_a_default(settings_of):
    assert settings_of({"do_sample": True, "typical_p": 0.5}).default_params({}).typical_p == 0.5
    asked = settings_of({"do_sample": False}).default_params({"typical_p": 0.5})
    assert (asked.typical_p, asked.temperature) == (0.5, 1)
