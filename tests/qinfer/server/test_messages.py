"""Anthropic's API through its own client, whose streaming helper builds the message from the events."""

import re

import pytest
from pydantic import BaseModel

from qinfer.server import sending
from tests.qinfer.chat.families import CALLS, FAMILIES, TOOLS
from tests.qinfer.chat.scripted import HI
from tests.qinfer.server.servers import scripted_server

anthropic = pytest.importorskip("anthropic")

ANSWER = FAMILIES["hermes"].answer
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
OWN_TOOLS = [{"name": "edit", "input_schema": TOOLS[0]["function"]["parameters"]}, {"name": "now", "input_schema": {}}]
REQUEST = {"model": "m", "max_tokens": 999, "messages": HI}
THINKING = {"thinking": {"type": "adaptive"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def both(server, **fields):
    with server.anthropic.messages.stream(**REQUEST | fields) as stream:
        return server.anthropic.messages.create(**REQUEST | fields), stream.get_final_message()


@pytest.fixture
def ask(engine, scripted):
    def message(script, **fields):
        engine.script = script
        return scripted.anthropic.messages.create(**REQUEST, extra_body=fields)

    return message


def said(message):
    return [
        (each.name, each.input) if each.type == "tool_use" else each.text if each.type == "text" else [each.thinking]
        for each in message.content
    ]


def call_and(*result, **fields):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "now", "input": {}}]}
    return [
        *HI,
        call,
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": list(result), **fields}]},
    ]


@pytest.mark.parametrize("name", ["hermes", "mistral", "gpt_oss"])
def test_whole_and_streamed_blocks_are_the_same_and_come_back_as_the_model_wrote_them(engine, name):
    family = FAMILIES[name]
    engine.script = family.answer
    with scripted_server(engine, name) as server:
        messages = both(server, tools=OWN_TOOLS, **THINKING)
        assert messages[0].usage == messages[1].usage
        for message in messages:
            assert said(message) == [
                *filter(None, (family.reasoning and [family.reasoning], family.text)),
                *family.calls,
            ]
            assert message.stop_reason == "tool_use"
            results = [
                {"type": "tool_result", "tool_use_id": each.id, "content": "Done."}
                for each in message.content[-len(family.calls) :]
            ]
            history = [*HI, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
            server.anthropic.messages.create(model="m", max_tokens=1, messages=history, tools=OWN_TOOLS, **THINKING)
            assert f"assistant{family.answer}</s><|start|>tool Done." in engine.prompt


def test_the_events_come_in_anthropics_order_and_a_silence_gets_pings(engine, scripted, monkeypatch):
    engine.script, body = ANSWER, REQUEST | THINKING | {"tools": OWN_TOOLS, "stream": True}
    events = scripted.events("/v1/messages?beta=true", body)
    assert all(name == data["type"] for name, data in events)
    block = "content_block_start (content_block_delta )+content_block_stop "
    assert re.fullmatch(f"message_start ({block}){{4}}message_delta message_stop", " ".join(name for name, _ in events))

    monkeypatch.setattr(sending, "_TICK_S", 0.001)
    monkeypatch.setattr(engine, "pause_s", 0.02)
    engine.script = "<think>A"
    assert [name for name, _ in scripted.events("/v1/messages", body)][:2] == ["message_start", "ping"]


@pytest.mark.parametrize("arguments", ['{"a": b}', '{"a": 1,}', "[1]", '{"a": 1, "b": "cut off'])
def test_broken_arguments_are_empty_in_a_stream_too(engine, scripted, arguments):
    engine.script = NOW.replace("{}", arguments)
    assert [said(each) for each in both(scripted, tools=OWN_TOOLS)] == [[("now", {})]] * 2


def test_arguments_come_in_pieces_only_on_request_and_otherwise_show_life(engine, scripted, monkeypatch):
    def pieces(**fields):
        events = scripted.events("/v1/messages", REQUEST | {"tools": [OWN_TOOLS[1] | fields], "stream": True})
        return [data["delta"]["partial_json"] for name, data in events if name == "content_block_delta"]

    engine.script = NOW.replace("{}", '{"a": 1}')
    eager = pieces(eager_input_streaming=True)
    assert (len(eager) > 1, "".join(eager)) == (True, '{"a": 1}')
    monkeypatch.setattr(sending, "_TICK_S", 0.001)
    monkeypatch.setattr(engine, "pause_s", 0.003)
    *empty, whole = pieces()
    assert (set(empty), whole) == ({""}, '{"a": 1}')


def test_each_way_to_end_has_its_reason(engine, scripted, ask):
    assert ask("Hi").stop_reason == "end_turn"
    for message in both(scripted, stop_sequences=["i"]):
        assert (said(message), message.stop_reason, message.stop_sequence) == (["H"], "stop_sequence", "i")
    cut = ask(ANSWER, tools=OWN_TOOLS, max_tokens=70)
    assert (said(cut)[-1], cut.stop_reason, cut.usage.output_tokens) == (("edit", {}), "max_tokens", 70)
    full = ask("X" * 200, messages=[{"role": "user", "content": "X" * 4000}], max_tokens=32_000)
    assert full.stop_reason == "model_context_window_exceeded"


def test_usage_counts_the_prompt_as_count_tokens_does_and_the_thinking(engine, scripted, ask):
    fields = {"system": "Be brief.", "tools": OWN_TOOLS, **THINKING}
    usage = ask("<think>ABCDE</think>XY", **fields).usage
    counted = scripted.anthropic.messages.count_tokens(model="m", messages=HI, **fields).input_tokens
    assert usage.input_tokens == counted == len(engine.tokenizer.encode(engine.prompt, add_special_tokens=False))
    assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens) == (10, 6)


def test_claude_codes_request_is_taken_and_its_changing_header_stays_out_of_the_prompt(engine, ask):
    cached = {"cache_control": {"type": "ephemeral"}}
    fields = {
        "model": "claude-opus-5",
        "max_tokens": 128_000,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1"},
            {"type": "text", "text": "A", **cached},
        ],
        "messages": [
            *HI,
            {"role": "system", "content": [{"type": "text", "text": "B"}], "output_config": {"effort": "low"}},
        ],
        "tools": [{"type": "web_search_20250305", "name": "web_search"}, {"name": "later", "defer_loading": True}],
        "metadata": {"user_id": "1"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
    }
    assert said(ask("Hi", **fields)) == ["Hi"]
    assert engine.prompt == "<|start|>system A</s><|start|>user Hi</s><|start|>system B</s><|start|>assistant"
    ask("Hi", system="x-anthropic-billing-header: cch=1\n\nA")
    assert engine.prompt.startswith("<|start|>system A</s>")


def test_a_deferred_tool_is_offered_from_when_it_is_looked_up_until_it_is_removed(engine, ask):
    tools, found = (
        [{"name": "later", "defer_loading": True}],
        call_and({"type": "tool_reference", "tool_name": "later"}),
    )

    def change(kind):
        return {"role": "system", "content": [{"type": kind, "tool": {"type": "tool_reference", "name": "later"}}]}

    for messages, is_offered in (
        (found, True),
        ([*HI, change("tool_addition")], True),
        ([*found, change("tool_removal")], False),
    ):
        ask("Hi", tools=tools, messages=messages)
        assert ('"name": "later"' in engine.prompt) == is_offered


def test_a_results_image_and_error_are_told_to_the_model(engine, ask):
    ask("Hi", messages=call_and({"type": "text", "text": "Look."}, IMAGE, is_error=True))
    assert "tool Error: Look.\n[The tool returned an image" in engine.prompt


def test_thinking_is_off_unless_it_is_asked_for_and_a_last_answer_is_continued(engine, ask):
    budget = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    none = {"output_config": {"effort": "none"}}
    for fields, is_off in (({}, True), (none, True), ({"thinking": {"type": "disabled"}}, True), (budget, False)):
        ask("Hi", **fields)
        assert engine.prompt.endswith("</think>\n\n") == is_off
    assert said(ask(" Oslo", messages=[*HI, {"role": "assistant", "content": "It is"}])) == [" Oslo"]
    assert engine.prompt.endswith("assistantIt is")


def test_tool_choices_and_formats_are_enforced(engine, scripted, ask):
    class Weather(BaseModel):
        city: str

    assert ask(NOW, tools=OWN_TOOLS, tool_choice={"type": "none"}).stop_reason == "end_turn"
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert said(ask(ANSWER, tools=OWN_TOOLS, tool_choice=one, **THINKING))[2:] == CALLS[:1]
    for choice in ({"type": "any"}, {"type": "tool", "name": "now"}):
        assert said(ask(NOW, tools=OWN_TOOLS, tool_choice=choice)) == [("now", {})]
        with pytest.raises(anthropic.InternalServerError):  # the scripted model does not obey its grammar
            ask("Hi", tools=OWN_TOOLS, tool_choice=choice)
    engine.script = '{"city": "Oslo"}'
    assert scripted.anthropic.messages.parse(**REQUEST, output_format=Weather).parsed_output == Weather(city="Oslo")
    assert engine.params.grammar


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": "X" * 5000}]}, r"prompt is too long: 5\d+ tokens > 4096 maximum"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "takes only text"),
        ({"messages": [{"role": "user", "content": [{"type": "compaction"}]}]}, r"messages\[0\].content\[0\]"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "Only an assistant's"),
        ({"messages": [{"role": "system", "content": ""}]}, "has 0 messages"),
        ({"tools": TOOLS}, "input_schema"),
        ({"tools": OWN_TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "not in tools"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format must be"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"not": {"const": 1}}}}},
            "output_config cannot",
        ),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_refusal_has_anthropics_shape_and_names_its_cause(ask, fields, cause):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask("Hi", **fields)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert re.search(cause, refusal.value.body["error"]["message"])


def test_other_errors_have_that_shape_too(engine, scripted, failing):
    assert scripted.ask("/v1/messages", REQUEST, {"x-api-key": "wrong"})[1]["error"]["type"] == "authentication_error"
    assert scripted.ask("/v1/messages", REQUEST | {"model": "other"})[1]["error"]["type"] == "not_found_error"
    engine.script = "Hello"
    with pytest.raises(anthropic.APIStatusError, match="Rank 1 has died"):
        list(scripted.anthropic.messages.create(**REQUEST, stream=True))
