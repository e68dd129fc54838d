"""What front ends send: other servers' names for the samplers, and a `suffix`."""

import pytest

from qinfer import SamplingParams
from tests.qinfer.chat.scripted import HI

BREAKERS = ["\n", ":", '"', "*"]
DRY = {"dry_multiplier": 1}
# The bodies of SillyTavern 1.19 with its default preset, and with the samplers below switched on.
VLLM = {"prompt": "Hi", "model": "m", "max_tokens": 30, "temperature": 0.8, "top_p": 0.95, "min_p": 0.01, "top_k": 0}
VLLM |= {"repetition_penalty": 1.1, "frequency_penalty": 0, "presence_penalty": 0, "min_tokens": 0, "seed": 7, "n": 1}
VLLM |= {"stop": ["\nUser:"], "skip_special_tokens": True, "ignore_eos": False, "spaces_between_special_tokens": True}
_SHARED = VLLM | {
    **{"max_new_tokens": 30, "typical_p": 0.9, "typical": 0.9, "sampler_seed": 7, "skew": 0, "add_bos_token": True},
    **{"smoothing_factor": 0, "smoothing_curve": 1, "dry_allowed_length": 2, "dry_multiplier": 0.8, "dry_base": 1.75},
    **{"dry_penalty_last_n": 0, "max_tokens_second": 0, "stopping_strings": ["\nUser:"], "truncation_length": 4096},
    **{"ban_eos_token": False, "include_reasoning": True, "top_a": 0, "tfs": 1, "mirostat_mode": 0, "mirostat_tau": 5},
    **{"mirostat_eta": 0.1, "banned_strings": ["shivers"], "api_server": "http://127.0.0.1:8000", "min_keep": 0},
    **{"xtc_threshold": 0.1, "xtc_probability": 0.5, "nsigma": 1.5, "top_n_sigma": 1.5},
    **{"adaptive_target": -0.01, "adaptive_decay": 0.9},
}
APHRODITE = _SHARED | {
    **{"api_type": "aphrodite", "dry_sequence_breakers": '["\\n",":","\\"","*"]', "custom_token_bans": [5, 6]},
    **{"early_stopping": False, "epsilon_cutoff": 0, "eta_cutoff": 0, "temperature_last": True},
    **{"include_stop_str_in_output": False, "no_repeat_ngram_size": 0},
}
KOBOLDCPP = _SHARED | {
    **{"api_type": "koboldcpp", "dry_sequence_breakers": BREAKERS, "custom_token_bans": "5,6", "trim_stop": True},
    **{"sampler_order": [6, 0, 1, 3, 4, 2, 5], "rep_pen": 1.1, "rep_pen_range": 0, "repetition_penalty_range": 0},
    **{"guidance_scale": 1, "negative_prompt": "", "repeat_penalty": 1.1, "repeat_last_n": 0, "n_predict": 30},
    **{"num_predict": 30, "num_ctx": 4096, "mirostat": 0, "rep_pen_slope": 1},
}
CLASSIC = {
    **dict.fromkeys(("use_story", "use_memory", "use_authors_note", "use_world_info", "singleline"), False),
    **{"prompt": "Hi", "max_context_length": 8192, "max_length": 30, "rep_pen": 1.1, "rep_pen_range": 600, "tfs": 1},
    **{"rep_pen_slope": 0, "temperature": 0.8, "top_a": 0, "top_k": 0, "top_p": 0.95, "min_p": 0.01, "typical": 1},
    **{"sampler_order": [6, 0, 1, 2, 3, 4, 5], "use_default_badwordsids": False, "mirostat": 0, "mirostat_eta": 0.1},
    **{"mirostat_tau": 5, "grammar": "", "sampler_seed": 7, "stop_sequence": ["\nUser:"]},
}
USUAL = {"max_tokens": 30, "temperature": 0.8, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.1, "seed": 7}
USUAL |= {"stop": ["\nUser:"]}
CREATIVE = USUAL | {"typical_p": 0.9, "nsigma": 1.5, "xtc_probability": 0.5, "dry_multiplier": 0.8}
CREATIVE |= {"banned_strings": ["shivers"], "logit_bias": {5: -100, 6: -100}, "temperature_last": True}


@pytest.fixture
def complete(engine, scripted):
    def ask(**fields):
        engine.script = "Hello"
        return scripted.ask("/v1/completions", {"prompt": "Hi"} | fields)

    return ask


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/completions", VLLM, USUAL),
        ("/v1/completions", APHRODITE, CREATIVE),
        ("/v1/completions", KOBOLDCPP, CREATIVE),
        ("/api/v1/generate", CLASSIC, USUAL | {"repetition_penalty_range": 600, "temperature_last": True}),
    ],
    ids=["vllm", "aphrodite", "koboldcpp", "classic"],
)
def test_sillytaverns_settings_reach_the_sampler_in_each_mode(engine, scripted, path, body, expected):
    engine.script = "Hello"
    status, reply = scripted.ask(path, body)
    assert status == 200, reply
    expected = vars(SamplingParams(**expected))
    assert {name: getattr(engine.params, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"top_n_sigma": -1}, {"nsigma": 0}),
        ({"dry_multiplier": 1, "dry_penalty_last_n": -1}, {"dry_multiplier": 1, "dry_range": 0}),
        ({"dry_multiplier": 1, "dry_penalty_last_n": 0}, {"dry_multiplier": 0}),
        ({"dry_multiplier": 1, "dry_penalty_last_n": 9}, {"dry_multiplier": 1, "dry_range": 9}),
        ({"repeat_penalty": 2, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        (DRY | {"dry_sequence_breakers": '"\\n", ","'}, {"dry_sequence_breakers": ["\n", ","]}),
        ({"repetition_penalty": 2, "rep_pen": 1, "repeat_last_n": 0}, {"repetition_penalty": 2}),
        ({"n_probs": 0, "bypass_eos": False, "ignore_eos": True}, {"logprobs": None, "ignore_eos": True}),
        (DRY | {"dry_sequence_breakers": "a,b"}, {"dry_sequence_breakers": ["a", "b"]}),
        (DRY | {"dry_sequence_breakers": ""}, {"dry_sequence_breakers": []}),
        ({"ban_eos_token": True, "logit_bias": {"7": 1}}, {"logit_bias": {7: 1, 2: -100}}),
        ({"n_predict": -1, "render_special": True}, {"max_tokens": 16, "skip_special_tokens": False}),
        ({"top_p": 0.5, "sampler_order": [5, 6, 0, 1, 3, 4, 2]}, {"temperature_last": False}),
    ],
)
def test_another_servers_spelling_keeps_its_meaning(engine, complete, fields, expected):
    assert complete(**fields)[0] == 200
    assert {name: getattr(engine.params, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"typical": 0.5, "typical_p": 0.6}, "typical"),
        ({"rep_pen": 2, "top_k": 5, "sampler_order": [0, 1, 2, 3, 4, 5, 6]}, "sampler_order"),
        ({"top_p": 0.5, "typical": 0.5, "sampler_order": [2, 5, 4]}, "sampler_order"),
        ({"sampler_order": "6"}, "sampler_order"),
        ({"custom_token_bans": "the"}, "custom_token_bans"),
        (DRY | {"dry_sequence_breakers": "[1]"}, "dry_sequence_breakers[0]"),
        ({"banned_strings": ["x" * 200]}, "banned_strings"),
        ({"adaptive_target": 0.5}, "adaptive_target"),
        ({"rep_pen_slope": 0.7}, "rep_pen_slope"),
        ({"suffix": "!"}, "suffix"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(complete, fields, param):
    status, reply = complete(**fields)
    assert (status, reply["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("markers", "prompt"),
    [
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], "<s><|fim_prefix|>Hi<|fim_suffix|>!<|fim_middle|>"),
        (["[PREFIX]", "[SUFFIX]"], "<s>[SUFFIX]![PREFIX]Hi"),
    ],
)
def test_a_suffix_is_put_between_the_markers_of_the_vocabulary(engine, complete, monkeypatch, markers, prompt):
    added = {marker: token for token, marker in enumerate([*markers, "<|endoftext|>"], 300)}
    monkeypatch.setattr(engine.tokenizer, "added_tokens", added)
    assert complete(suffix="!")[1]["choices"][0]["text"] == "Hello"
    assert (engine.prompt, set(engine.params.stop_token_ids)) == (prompt, set(added.values()))
    for fields in ({"echo": True}, {"prompt": [5]}, {"truncate_prompt_tokens": 3}):
        assert complete(suffix="!", **fields)[1]["error"]["param"] == "suffix"


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/completions", {"prompt": "Hi", "add_special_tokens": False}), ("/v1/chat/completions", {"messages": HI})],
)
def test_what_is_switched_off_changes_nothing_whatever_its_type(engine, scripted, path, body):
    def outcome(fields):
        status, reply = scripted.ask(path, body | fields)
        assert status == 200, reply
        return engine.prompt, engine.params

    names = ("banned_strings", "bad_words", "grammar", "guided_choice", "structured_outputs", "tools", "suffix")
    engine.script = "Hello"
    plain = outcome({})
    for off in (0, False, "", [], {}):
        assert outcome(dict.fromkeys((*names, "nsigma", "min_tokens", "temperature_last"), off)) == plain
    settings = {"dry_sequence_breakers": [198, 25], "dry_allowed_length": -1, "xtc_threshold": -1}
    assert outcome(settings | {"add_bos_token": True, "guidance_scale": 0, "reasoning_effort": ""}) == plain


def test_a_plain_switch_of_thinking_is_obeyed_and_a_clients_notes_on_it_pass(engine, scripted):
    messages = [*HI, {"role": "assistant", "content": "A", "thinking": True, "reasoning": {"seconds": 2}}, *HI]
    for name in ("thinking", "reasoning"):
        for value in (False, True, {}):
            assert scripted.ask("/v1/chat/completions", {"messages": messages, name: value})[0] == 200
            assert engine.prompt.endswith("</think>\n\n") == (value is False)
