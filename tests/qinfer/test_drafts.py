"""Drafts through `LLM`, with real workers."""

import re

import pytest

from qinfer import LLM, QinferError, SamplingParams
from qinfer.commands.plan import plan
from qinfer.commands.shared import given_options
from qinfer.config.options import parse_options
from tests.models import byte_level_tokenizer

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
    ],
    ids=str,
)
def test_drafts_keep_to_grammars_bans_and_stops_at_any_rank_count(tiny, expected, options):
    outputs, acceptance = answers(tiny("llama"), **options)
    assert outputs == expected
    assert all(re.fullmatch(PATTERN, each.text) for each in outputs[:2])
    assert 10 < acceptance.accepted < acceptance.drafted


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
