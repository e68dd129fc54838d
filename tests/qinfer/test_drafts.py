"""Drafts through `LLM`, with real workers."""

import re
from unittest import mock

import pytest
import torch

from qinfer import LLM, QinferError, SamplingParams
from qinfer.commands.plan import plan
from qinfer.commands.shared import given_options
from qinfer.config.options import parse_options
from qinfer.loaders import STATE, ModelSource
from qinfer.workflows.load import prepare_model
from qinfer.workflows.plan import forecast
from tests.models import MODELS, byte_level_tokenizer, edited_copy, prompt_ids, write_model
from tests.newer_models import DELTA
from tests.prediction_heads import with_head

PATTERN = "(fox jumps [0-9] ){5}"


def answers(folder, **options):
    """Each request leaves few tokens to choose from, so that its text repeats."""
    few = byte_level_tokenizer().convert_tokens_to_ids(["a", "b"])
    settings = [
        {"temperature": 0, "structured_outputs": {"regex": PATTERN}},
        {"seed": 1, "structured_outputs": {"regex": PATTERN}, "repetition_penalty": 1.2},
        {"seed": 2, "allowed_token_ids": few, "banned_strings": ["aaa", "bb"]},
        {"seed": 3, "allowed_token_ids": few[:1], "stop": "a" * 21},
    ]
    with LLM(folder, dtype="float32", max_model_len=128, **options) as llm:
        params = [SamplingParams(max_tokens=90, **own) for own in settings]
        outputs = llm.generate(["fox jumps 1 fox jumps 2 "] * len(params), params, use_tqdm=False)
        return [each.outputs[0] for each in outputs], llm._engine.client.acceptance


@pytest.fixture(scope="module")
def expected(tiny):
    outputs, acceptance = answers(tiny("llama"), draft="none")
    assert (acceptance.drafted, acceptance.rate) == (0, None)
    return outputs


@pytest.mark.parametrize(
    "options",
    [
        {"pipeline_parallel_size": 2},
        pytest.param({"tensor_parallel_size": 3}, marks=pytest.mark.slow),
        pytest.param({"tensor_parallel_size": 2}, marks=[pytest.mark.slow, pytest.mark.gpu]),
    ],
    ids=str,
)
def test_drafts_keep_to_grammars_bans_and_stops_at_any_rank_count(tiny, expected, options):
    outputs, acceptance = answers(tiny("llama"), **options)
    assert outputs == expected
    assert all(re.fullmatch(PATTERN, each.text) for each in outputs[:2])
    assert 10 < acceptance.accepted < acceptance.drafted


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "quantization"), [("model", "none"), ("mtp", "none"), ("mtp", "nf4")])
def test_the_workers_run_a_draft_in_the_bytes_that_were_planned(tiny, tmp_path, kind, quantization):
    """The model is deep, so that a draft is worth its time, at least without quantization."""
    hybrid = "qwen3_5_text", torch.bfloat16, DELTA | {"layer_types": DELTA["layer_types"] * 8}
    model_type, dtype, settings = MODELS["llama"] if kind == "model" else hybrid
    write_model((model_type, dtype, settings | {"num_hidden_layers": 16}), folder := tmp_path / "deep")
    folder, draft = (folder, tiny("llama")) if kind == "model" else (with_head(folder, tmp_path / "whole")[0], "mtp")
    options = {
        "dtype": "float32",
        "max_model_len": 64,
        "max_num_seqs": 1,
        "quantization": quantization,
        "tensor_parallel_size": 2,
    }
    prompt, params, outputs = prompt_ids(folder, 20), SamplingParams(seed=0, max_tokens=20, detokenize=False), []
    for own in ("none", draft):
        with LLM(folder, draft=own, **options) as llm:
            outputs.append(llm.generate([prompt], params, use_tqdm=False))
            planned = forecast(parse_options(folder, draft=own, **options), None, ram_gb_per_s=1).ranks
            assert [rank.weight_bytes for rank in llm._engine.ranks] == [rank.weight_bytes for rank in planned]
            assert own == "none" or quantization == "nf4" or llm._engine.client.acceptance.drafted
    assert outputs[0] == outputs[1]


def test_one_sequence_gets_recurrent_states_for_its_drafts(tiny):
    def states(draft):
        with prepare_model(parse_options(tiny("qwen3_5"), draft=draft, max_num_seqs=1)) as load_plan:
            return load_plan.budget.size_cache([1 << 40], [100]).pages[STATE]

    assert (states("none"), states("auto")) == (3, 3 + 16)


def test_the_plan_counts_a_real_prediction_head(shared):
    def first_rank(draft):
        options = parse_options(shared / "configs/qwen3.6-27b", draft=draft, quantization="nf4", max_model_len=4096)
        return forecast(options, "3090").ranks[0]

    without, with_mtp = first_rank("lookup"), first_rank("mtp")
    layer, projection = 5120 * (3 * 17408 + (3 * 24 + 2 * 4) * 256), 2 * 5120 * 5120
    assert with_mtp.weight_bytes - without.weight_bytes == pytest.approx(layer + 2 * projection, rel=0.001)
    assert with_mtp.kv_bytes - without.kv_bytes == 4096 * 2 * 4 * 256 * 2 + 4 * without.state_bytes


@pytest.mark.parametrize(
    ("model", "draft", "words"),
    [
        ("llama", "mtp", "has no prediction head"),
        ("qwen3_5", "mtp", "has no prediction head"),
        ("llama", "qwen3_5", "Its vocabulary has 131 tokens, and the model's has 331"),
        ("deepseek_v3", "qwen3_5", "It has recurrent layers"),
        ("windowed", "llama", "attends further back"),
        ("llama", "retokenized", "another tokenizer"),
        ("llama", "./no such folder", "There is no folder"),
    ],
)
def test_a_draft_that_cannot_work_is_refused_before_the_download(tiny, tmp_path, model, draft, words):
    def folder_of(name):
        if name == "windowed":
            return edited_copy(tiny("llama"), tmp_path / name, {"model_type": "mistral", "sliding_window": 16})
        if name == "retokenized":
            tokenizer = byte_level_tokenizer().train_new_from_iterator(["other words, quite different"] * 3, 280)
            tokenizer.save_pretrained(edited_copy(tiny("llama"), tmp_path / name))
            return tmp_path / name
        return name if name in ("mtp", "./no such folder") else tiny(name)

    with (
        mock.patch.object(ModelSource, "download_weights", side_effect=AssertionError),
        pytest.raises(QinferError, match=f"^--draft .* cannot be used. .*{words}"),
    ):
        LLM(folder_of(model), draft=folder_of(draft))


@pytest.mark.parametrize(
    ("config", "meant"),
    [
        ('{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}', ("lookup", 5)),
        ('{"model": "[ngram]"}', ("lookup", None)),
        ('{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}', ("mtp", 2)),
        ('{"model": "owner/small", "method": null, "draft_tensor_parallel_size": 1}', ("owner/small", None)),
    ],
)
def test_vllms_spelling_names_a_draft(config, meant):
    flags = plan.make_context("plan", ["model", "--speculative-config", config]).params
    options = parse_options(**given_options({name: flags[name] for name in ("model", "speculative_config")}))
    assert (options.draft, options.longest_draft) == meant


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"speculative_config": {"method": "eagle3", "model": "a/b"}}, "must be ngram, suffix, mtp or draft_model"),
        ({"speculative_config": {"method": "mtp", "model": "a/b"}}, 'takes no "model"'),
        ({"speculative_config": {"method": "mtp", "tree": 1}}, "no setting 'tree'"),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 0}}, "at least 1"),
        ({"speculative_config": {}}, '"model" in --speculative-config must be a name'),
        ({"speculative_config": {"method": "mtp"}, "draft": "lookup"}, "Leave one out"),
        ({"draft": 3}, "draft must be a name"),
    ],
)
def test_a_bad_draft_option_is_refused_by_name(keywords, words):
    with pytest.raises(QinferError, match=words):
        LLM("model", **keywords)
