"""The Responses API through OpenAI's own client, whose streaming helper checks the order of the events."""

import json
import re

import openai
import pytest
from pydantic import BaseModel

from qinfer.server import sending
from tests.qinfer.chat.families import CALLS, FAMILIES, TOOLS
from tests.qinfer.server.servers import scripted_server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

ANSWER = FAMILIES["hermes"].answer
OWN_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
HI = [{"role": "user", "content": "Hi"}]
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def both(server, **fields):
    with server.client.responses.stream(model="m", **fields) as stream:
        return server.client.responses.create(model="m", **fields), stream.get_final_response()


@pytest.fixture
def ask(engine, scripted):
    def response(script, **fields):
        engine.script = script
        return scripted.client.responses.create(model="m", input="Hi", extra_body=fields)

    return response


def said(response):
    return [
        (each.name, json.loads(each.arguments)) if each.type == "function_call" else each.content[0].text
        for each in response.output
    ]


@pytest.mark.parametrize("name", ["hermes", "mistral", "gpt_oss"])
def test_whole_and_streamed_items_are_the_same_and_come_back_as_the_model_wrote_them(engine, name):
    family = FAMILIES[name]
    engine.script = family.answer
    with scripted_server(engine, name) as server:
        responses = both(server, input=HI, tools=OWN_TOOLS)
        assert responses[0].usage == responses[1].usage
        for response in responses:
            assert said(response) == [*filter(None, (family.reasoning, family.text)), *family.calls]
            calls = response.output[-len(family.calls) :]
            results = [{"type": "function_call_output", "call_id": each.call_id, "output": "Done."} for each in calls]
            history = [*HI, *response.output, *results]
            server.client.responses.create(model="m", input=history, tools=OWN_TOOLS, max_output_tokens=1)
            assert f"assistant{family.answer}</s><|start|>tool Done." in engine.prompt


def test_the_events_are_in_order_and_their_deltas_add_up_to_the_items(engine, scripted):
    engine.script = ANSWER
    events = list(scripted.client.responses.create(model="m", input="Hi", tools=OWN_TOOLS, stream=True))
    assert [each.sequence_number for each in events] == list(range(len(events)))

    def item(kind, has_part):
        inner = f"({kind}.delta )+{kind}.done "
        return (
            "output_item.added "
            + (f"content_part.added {inner}content_part.done " if has_part else inner)
            + "output_item.done "
        )

    order = item("reasoning_text", True) + item("output_text", True) + item("function_call_arguments", False) * 2
    assert re.fullmatch(f"created in_progress {order}completed", " ".join(each.type[9:] for each in events))
    items = [each.item for each in events if each.type == "response.output_item.done"]
    assert items == events[-1].response.output
    for each in items:
        deltas = "".join(event.delta for event in events if "delta" in event.type and event.item_id == each.id)
        assert deltas == (each.arguments if each.type == "function_call" else each.content[0].text)


def test_a_silence_gets_events_and_not_comments(engine, scripted, monkeypatch):
    monkeypatch.setattr(sending, "_TICK_S", 0.001)
    monkeypatch.setattr(engine, "pause_s", 0.02)
    engine.script = "<think>A"
    with scripted.client.responses.stream(model="m", input="Hi") as stream:
        assert [each.type for each in stream].count("response.in_progress") > 2
        assert stream.get_final_response().usage.output_tokens_details.reasoning_tokens == 2


def test_codexs_request_is_taken_and_hosted_tools_are_left_out(engine, ask):
    fields = {
        "instructions": "A",
        "input": [
            {"type": "message", "id": "msg_1", "role": "developer", "content": [{"type": "input_text", "text": "B"}]},
            *({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]} for text in "CD"),
        ],
        "tools": [{"type": "web_search", "external_web_access": False}],
        **{"tool_choice": "auto", "parallel_tool_calls": True, "reasoning": {"summary": "auto"}, "store": False},
        **{"include": ["reasoning.encrypted_content"], "prompt_cache_key": "1", "client_metadata": {"a": "b"}},
        "text": {"verbosity": "low"},
    }
    assert ask("Hi", **fields).output_text == "Hi"
    assert engine.prompt == "<|start|>system A\n\nB</s><|start|>user C\n\nD</s><|start|>assistant"
    for off in ({"effort": "none"}, {"enabled": False}):
        ask("Hi", reasoning=off)
        assert engine.prompt.endswith("</think>\n\n")
    ask("Hi", input=[*HI, {"role": "assistant", "content": [{"type": "refusal", "id": "1", "refusal": "No."}]}, *HI])
    assert "assistantNo." in engine.prompt


def test_custom_tools_and_namespaces_are_functions_to_the_model_and_themselves_to_the_client(engine, scripted):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+b"}}
    clock = {"type": "namespace", "name": "clock", "description": "Time.", "tools": [OWN_TOOLS[1]]}
    engine.script = "\n" + call_of("patch", input='a\n"b"') + "\n" + call_of("clock__now")
    added = {"type": "additional_tools", "role": "developer", "tools": [clock]}
    for response in both(scripted, input=[added, *HI], tools=[patch]):
        custom, named = response.output
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", 'a\n"b"')
        assert (named.type, named.namespace, named.name) == ("function_call", "clock", "now")
    assert ("a+b" in engine.prompt, "Time." in engine.prompt) == (True, True)
    results = [
        {"type": "function_call_output", "call_id": named.call_id, "output": [IMAGE]},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done."},
    ]
    scripted.client.responses.create(model="m", input=[*HI, custom, named, *results], tools=[patch, clock])
    assert f"{engine.script}</s><|start|>tool Done.</s><|start|>tool [The tool returned an image" in engine.prompt


def test_a_call_that_is_cut_off_is_incomplete_and_the_chat_goes_on(engine, scripted, ask):
    response = ask(ANSWER, tools=OWN_TOOLS, max_output_tokens=70)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [each.status for each in response.output] == ["completed", "completed", "incomplete"]
    body = {"input": "Hi", "tools": OWN_TOOLS, "max_output_tokens": 70, "stream": True}
    assert scripted.events("/v1/responses", body)[-1][0] == "response.incomplete"
    history = [*HI, *(each.model_dump() for each in response.output), *HI]
    assert ask("Sorry.", input=history, tools=OWN_TOOLS).output_text == "Sorry."


def test_tool_choices_and_formats_are_enforced(engine, scripted, ask):
    class Weather(BaseModel):
        city: str

    named = {"type": "function", "name": "now"}
    assert ask(call_of("now"), tools=OWN_TOOLS, tool_choice="none").output[0].type == "message"
    assert said(ask(ANSWER, tools=OWN_TOOLS, parallel_tool_calls=False))[2:] == CALLS[:1]
    for choice in ("required", named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        assert said(ask(call_of("now"), tools=OWN_TOOLS, tool_choice=choice)) == [("now", {})]
        with pytest.raises(openai.InternalServerError):  # the scripted model does not obey its grammar
            ask("Hi", tools=OWN_TOOLS, tool_choice=choice)
    engine.script = '{"city": "Oslo"}'
    assert scripted.client.responses.parse(model="m", input="Hi", text_format=Weather).output_parsed.city == "Oslo"
    assert engine.params.grammar


def test_a_stream_whose_prompt_is_too_long_fails_with_the_code_that_codex_knows(scripted):
    body = {"model": "m", "input": "X" * 5000}
    name, data = scripted.events("/v1/responses", body | {"stream": True})[-1]
    assert (name, data["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="maximum context length is 4096"):
            list(scripted.client.responses.create(**body, stream=stream))


def test_a_failure_ends_a_stream(engine, scripted, failing):
    engine.script = "Hello"
    name, data = scripted.events("/v1/responses", {"input": "Hi", "stream": True})[-1]
    assert (name, data["response"]["error"]) == (
        "response.failed",
        {"code": "server_error", "message": "Rank 1 has died."},
    )


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole history"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input", "whole history"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "web_search_call"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input", "takes only text"),
        ({"input": [{"role": "user", "content": "\ud800"}]}, "input", "not valid"),
        ({"input": []}, "input", "has 0 messages"),
        ({"background": True}, "background", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"tools": TOOLS}, "tools", "no name"),
        ({"tools": [OWN_TOOLS[1], {"type": "custom", "name": "now"}]}, "tools", "Rename one"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "must be"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {"const": 1}}}}}, "text", "text cannot be used"),
    ],
)
def test_a_refusal_names_its_field_and_its_cause(scripted, fields, param, cause):
    status, reply = scripted.ask("/v1/responses", {"input": "Hi"} | fields)
    assert (status, reply["error"]["param"], cause in reply["error"]["message"]) == (400, param, True), reply
