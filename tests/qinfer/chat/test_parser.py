import json
import random
import re

import pytest

from qinfer.chat.events import Arguments, Call, message_of
from qinfer.chat.formats import CALL_FORMATS, CHANNEL_FORMATS, format_of
from qinfer.chat.parser import FormatParser
from tests.qinfer.chat.families import ARGUMENTS, FAMILIES, TOOLS
from tests.qinfer.chat.scripted import parts

NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
RESPONSE_TEMPLATE = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open": "[THINK]", "close": "[/THINK]"},
        "tool_calls": {
            "open": "<|other|>",
            "close": "<|end|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    },
}


def parsed(conversation, pieces, finish_reason="stop"):
    parser = conversation.parser()
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.feed("", finish_reason)
    return re.sub(r"call_\w{24}", "", json.dumps(message_of(events))), parser.ending


def test_each_format_has_a_family_and_is_told_from_its_template():
    formats = CALL_FORMATS | {name: channels.calls for name, channels in CHANNEL_FORMATS.items()}
    assert {name: format_of(FAMILIES[name].template).calls for name in formats} == formats


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answer_is_taken_apart_and_its_arguments_are_streamed(engine, name):
    family = FAMILIES[name]
    events, ending = engine.answer(name, family.answer)
    assert (parts(message_of(events)), ending) == ((family.reasoning, family.text, family.calls), "tool_calls")
    assert sum(isinstance(event, Arguments) for event in events) > 20


@pytest.mark.parametrize("name", FAMILIES)
def test_any_split_of_any_text_gives_the_same_answer(engine, name):
    (conversation, _), answer, chance = engine.start_chat(name), FAMILIES[name].answer, random.Random(0)
    for _ in range(60):
        text = answer
        for _ in range(chance.choice([0, 1, 1, 3])):  # damage it: a part is lost, or comes twice
            text = text[: chance.randint(0, len(text))] + answer[chance.randint(0, len(answer)) :]
        cuts = sorted(chance.choices(range(len(text) + 1), k=chance.choice([1, 10, 100, 1000])))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        reason = chance.choice(["stop", "length"])
        assert parsed(conversation, pieces, reason) == parsed(conversation, [text], reason), pieces


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_ends_with_length(engine, name):
    (conversation, _), family = engine.start_chat(name), FAMILIES[name]
    for length in range(len(family.answer)):
        assert parsed(conversation, [family.answer[:length]], "length")[1] == "length"
        # A stop string or an end token may come in the middle of a call too.
        message, ending = parsed(conversation, [family.answer[:length]], "stop")
        if ending == "tool_calls":
            assert parts(json.loads(message))[2] in (family.calls, family.calls[:1])


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        # A call in the reasoning counts only if the answer ends with it.
        ("hermes", f"<think>\nHm.\n{NOW}", ("Hm.", None, [("now", {})])),
        ("hermes", f"<think>\nHm.\n{NOW}\n</think>\n", ("Hm.", None, [("now", {})])),
        ("hermes", f"<think>\nMaybe {NOW}? No.\n</think>\n\nNoon.", (f"Maybe {NOW}? No.", "Noon.", [])),
        ("hermes", f"<think>{NOW}</think>{NOW}", (NOW, None, [("now", {})])),
        ("hermes", "<think>I use <tool_call> tags.</think>Hi", ("I use <tool_call> tags.", "Hi", [])),
        ("hermes", "\n Use <tool_call> and <think>.\n", (None, "\n Use <tool_call> and <think>.\n", [])),
        ("hermes", f"A<|other|>.\n{NOW}\nB.", (None, "A.B.", [("now", {})])),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "new"}', (None, None, [("new", {"a": 1})])),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}', (None, None, [("now", {"a": 1})])),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', (None, None, [("now", {})])),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "\n"}</tool_call>', (None, None, [("f", {"a": "\n"})])),
        ("llama3", '{"name": "Ann", "parameters": {}}', (None, '{"name": "Ann", "parameters": {}}', [])),
        ("llama3", '{"name": "now", "age": 3}', (None, '{"name": "now", "age": 3}', [])),
        ("llama3", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', (None, None, [("now", {})])),
        ("mistral", "[TOOL_CALLS]now[CALL_ID]a12345678[ARGS]{}", (None, None, [("now", {})])),
        ("mistral_list", '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a"}]', (None, None, [("now", {})])),
        (
            "glm",
            "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
            (None, None, [("f", {"a": 1})]),
        ),
        (
            "qwen3_coder",
            "</think><tool_call><function=edit><parameter=code>\n\n1</parameter>2\n\n</parameter>"
            "<parameter=label>None</parameter><parameter=on>True</parameter></function></tool_call>",
            (None, None, [("edit", {"code": "\n1</parameter>2\n", "label": None, "on": True})]),
        ),
        (
            "gpt_oss",
            "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B",
            ("A", "B", []),
        ),
        (
            "gpt_oss",
            "<|channel|>commentary<|message|>A<|end|><|start|>assistant"
            " to=functions.now<|channel|>analysis<|message|>{}",
            (None, "A", [("now", {})]),
        ),
        ("qwen3_coder", "</think>A\n<function=now>\n</function>\n</tool_call>", (None, "A", [("now", {})])),
        ("qwen3_coder", "</think><function=f></function>", (None, "<function=f></function>", [])),
        ("gpt_oss", "<|channel|>final<|message|>`<|end|>` ends it.<|end|>", (None, "`<|end|>` ends it.", [])),
        ("gpt_oss", "No header.", (None, "No header.", [])),
        ("muse_glimmer", " to=user<|message|>Hi", (None, "Hi", [])),
    ],
)
def test_what_is_a_call_and_what_is_not(engine, family, text, expected):
    events, ending = engine.answer(family, text)
    assert (parts(message_of(events)), ending) == (expected, "tool_calls" if expected[2] else "stop")


def test_arguments_that_are_wrong_but_ended_are_passed_on(engine):
    events, ending = engine.answer("hermes", '<tool_call>{"name": "now", "arguments": {"a": [1</tool_call>')
    assert (message_of(events)["tool_calls"][0]["function"]["arguments"], ending) == ('{"a": [1', "tool_calls")


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"properties": {"a": {"type": ["string", "integer"]}}}, "3.10", "3.10"),
        ({"properties": {"a": {"type": ["string", "integer"]}}}, "3", 3),
        ({"additionalProperties": {"type": "string"}}, "3", "3"),
        ({"$ref": "#/$defs/a%20b", "$defs": {"a b": {"properties": {"a": {"type": "string"}}}}}, "true", "true"),
        ({"anyOf": [{"properties": {"b": {}}}, {"properties": {"a": {"type": "string"}}}]}, "[]", "[]"),
    ],
)
def test_a_value_without_quotes_gets_the_type_that_any_part_of_the_schema_gives_it(engine, schema, raw, value):
    text = f"<tool_call>f<arg_key>a</arg_key><arg_value>{raw}</arg_value></tool_call>"
    events, _ = engine.answer("glm", text, tools=[{"function": {"name": "f", "parameters": schema}}])
    assert parts(message_of(events))[2] == [("f", {"a": value})]


def test_a_loop_of_calls_in_the_reasoning_is_not_read_again_from_each_call(engine, monkeypatch):
    reads, read = [], FormatParser._read_call
    monkeypatch.setattr(FormatParser, "_read_call", lambda *given: reads.append(1) or read(*given))
    message, _ = parsed(engine.start_chat("hermes")[0], ["<think>" + NOW * 50], "length")
    assert json.loads(message)["reasoning_content"] == NOW * 50
    assert len(reads) <= 100


def test_a_required_call_that_a_stop_string_cuts_in_its_name_is_no_text(engine):
    assert engine.answer("hermes", NOW, tool_choice="required", sampling={"stop": ["now"]}) == ([], "length")


def test_an_answer_in_a_format_may_quote_a_call(engine):
    text = '{"a": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}"}'  # noqa: RUF001
    conversation, _ = engine.start_chat("deepseek_v31", sampling={"structured_outputs": {"json_object": True}})
    assert parsed(conversation, text) == (json.dumps({"role": "assistant", "content": text}), "stop")


def test_the_prompt_decides_whether_the_answer_begins_with_reasoning(engine):
    def said(family, text, **fields):
        return parts(message_of(engine.answer(family, text, **fields)[0]))[:2]

    assert said("qwen3_coder", "Hm") == ("Hm", "")
    assert said("hermes", "Hi", thinking=False) == (None, "Hi")
    assert said("hermes", "Hi", messages=[{"role": "user", "content": "<think>"}]) == (None, "Hi")
    continuing = {"continue_final_message": True, "add_generation_prompt": False}
    assert said("hermes", "m</think>A", messages=[{"role": "assistant", "content": "<think>H"}], **continuing) == (
        "m",
        "A",
    )
    assert said("gpt_oss", " to=x", messages=[{"role": "assistant", "content": "Go"}], **continuing) == (None, " to=x")


def test_calls_are_text_without_tools_and_one_is_kept_if_that_is_asked_for(engine):
    for fields in ({"tools": []}, {"tool_choice": "none"}):
        assert parts(message_of(engine.answer("hermes", NOW, **fields)[0])) == (None, NOW, [])
        assert "edit" not in engine.prompt
    events, _ = engine.answer("hermes", FAMILIES["hermes"].answer, parallel_tool_calls=False)
    assert parts(message_of(events))[2] == [("edit", ARGUMENTS)]


def test_a_checkpoints_own_response_template_is_used_for_an_unknown_format(engine, monkeypatch):
    monkeypatch.setattr(engine.tokenizer.inner, "response_template", RESPONSE_TEMPLATE)
    template, text = "{{ tools }}<|start|>assistant", '[THINK]Hm.[/THINK]Sure.<|other|>{"name": "edit", "arguments": '
    events, ending = engine.answer(template, text + '{"line": "7"}}<|end|>', tools=TOOLS)
    assert (parts(message_of(events)), ending) == (("Hm.", "Sure.", [("edit", {"line": 7})]), "tool_calls")
    events, ending = engine.answer(template, text)
    assert (any(isinstance(event, Call) for event in events), ending) == (False, "length")
    assert message_of(engine.answer(template, "<|other|>{oops}<|end|> More.")[0])["content"] == "{oops} More."
