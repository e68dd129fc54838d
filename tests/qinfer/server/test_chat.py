"""Tools, reasoning and formats through OpenAI's own client, whose streaming helper checks the order of the chunks."""

import json
from contextlib import contextmanager

import openai
import pytest
from pydantic import BaseModel

from tests.qinfer.chat.families import CALLS, FAMILIES, TOOLS
from tests.qinfer.chat.scripted import HI, parts
from tests.qinfer.server.servers import scripted_server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

ANSWER = FAMILIES["hermes"].answer
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
NAMED = {"type": "function", "function": {"name": "now"}}


class Weather(BaseModel):
    city: str


@contextmanager
def client_of(engine, family, variables=None):
    with scripted_server(engine, family, template_variables=variables or {}) as server:
        yield server.client


@pytest.fixture
def client(scripted):
    return scripted.client


@pytest.fixture
def ask(engine, client):
    def first_choice(script, messages=HI, **fields):
        engine.script = script
        return client.chat.completions.create(model="m", messages=messages, extra_body=fields).choices[0]

    return first_choice


def streamed(client, **fields):
    with client.chat.completions.stream(model="m", **fields) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("name", ["hermes", "mistral", "gpt_oss"])
def test_whole_and_streamed_calls_are_the_same_and_go_back_into_the_history(engine, name):
    family = FAMILIES[name]
    engine.script, fields = family.answer, {"messages": HI, "tools": TOOLS, "n": 2}
    with client_of(engine, name) as client:
        choices = client.chat.completions.create(model="m", **fields).choices + streamed(client, **fields).choices
        for choice in choices:
            assert parts(choice.message.model_dump()) == (
                family.reasoning,
                family.text or choice.message.content,
                family.calls,
            )
            assert choice.finish_reason == "tool_calls"
        ids = [call.id for choice in choices for call in choice.message.tool_calls]
        assert len(set(ids)) == 4 * len(family.calls)

        for message in (choices[0].message, choices[-1].message):
            results = [{"role": "tool", "tool_call_id": call.id, "content": "Done."} for call in message.tool_calls]
            client.chat.completions.create(model="m", messages=[*HI, message, *results], tools=TOOLS, max_tokens=1)
            assert f"assistant{family.answer}</s><|start|>tool Done." in engine.prompt


def test_a_calls_first_delta_names_it_and_the_others_add_text(engine, client):
    engine.script = ANSWER
    chunks = client.chat.completions.create(model="m", messages=HI, tools=TOOLS, stream=True)
    first, *rest = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or () if not call.index)
    assert (first.id[:5], first.type, first.function.name) == ("call_", "function", "edit")
    assert {(each.id, each.type, each.function.name) for each in rest} == {(None, None, None)}
    assert json.loads("".join(each.function.arguments for each in [first, *rest])) == CALLS[0][1]


def test_a_call_that_is_cut_off_ends_with_length_and_the_chat_goes_on(ask):
    choice = ask(ANSWER, tools=TOOLS, max_tokens=70)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments[:11]) == ("length", '{"line": 7,')
    history = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "That is not JSON."}]
    assert ask("Sorry.", history, tools=TOOLS).message.content == "Sorry."
    assert ask(ANSWER, tools=TOOLS, stop="say").finish_reason == "length"


@pytest.mark.parametrize(
    ("choice", "names", "is_constrained"),
    [
        ("auto", ["edit", "now"], False),
        ("none", [], False),
        ("required", ["edit", "now"], True),
        (NAMED, ["edit", "now"], True),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}, ["now"], False),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}, ["edit", "now"], True),
    ],
)
def test_every_form_of_tool_choice(engine, ask, choice, names, is_constrained):
    assert ask(NOW, tools=TOOLS, tool_choice=choice).finish_reason == ("tool_calls" if names else "stop")
    assert [name for name in ("edit", "now") if name in engine.prompt] == names
    if is_constrained:
        with pytest.raises(openai.InternalServerError):  # the scripted model does not obey its grammar
            ask("Hi" if choice == "required" else NOW.replace("now", "edit"), tools=TOOLS, tool_choice=choice)


def test_the_clients_own_strict_tools_and_formats_are_parsed(engine, client):
    engine.script = '<tool_call>\n{"name": "Weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    [call] = streamed(client, messages=HI, tools=[openai.pydantic_function_tool(Weather)]).choices[0].message.tool_calls
    assert call.function.parsed_arguments == Weather(city="Oslo")
    engine.script = '<think>\nHm.\n</think>\n\n{"city": "Oslo"}'
    message = client.chat.completions.parse(model="m", messages=HI, response_format=Weather).choices[0].message
    assert (message.reasoning_content, message.parsed) == ("Hm.", Weather(city="Oslo"))


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"think": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_every_spelling_switches_thinking_off(engine, ask, fields):
    assert (ask("Hi", **fields).message.content, engine.prompt.endswith("</think>\n\n")) == ("Hi", True)


def test_a_requests_switch_wins_over_the_servers_default(engine):
    with client_of(engine, "hermes", {"enable_thinking": False}) as client:
        for fields, is_off in (({}, True), ({"reasoning_effort": "low"}, False)):
            client.chat.completions.create(model="m", messages=HI, **fields)
            assert ("</think>" in engine.prompt) == is_off


def test_a_server_can_leave_the_reasoning_in_the_text(engine):
    engine.script = ANSWER
    with scripted_server(engine, leaves_reasoning_in_text=True) as server:
        message = server.client.chat.completions.create(model="m", messages=HI, tools=TOOLS).choices[0].message
    assert parts(message.model_dump()) == (None, "<think>\nHm.\n</think>\n\nSure.", CALLS)


def test_reasoning_can_be_left_out(ask):
    assert parts(ask("<think>Hm.</think>Hi", include_reasoning=False).message.model_dump()) == (None, "Hi", [])


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}},
        {"structured_outputs": {"json": '{"type": "object"}', "regex": None}},
        {"guided_json": {"type": "object"}, "guided_regex": "", "guided_choice": []},
        {"guided_regex": r"\{\}"},
        {"guided_choice": ["{}"]},
        {"guided_grammar": 'root ::= "{}"'},
    ],
)
def test_every_spelling_of_a_format_is_enforced_on_both_routes(engine, client, ask, fields):
    assert ask("{}", **fields).message.content == "{}"
    assert client.completions.create(model="m", prompt="Hi", extra_body=fields).choices[0].text == "{}"
    with pytest.raises(openai.InternalServerError):
        ask("Hi", **fields)
    with pytest.raises(openai.InternalServerError):
        client.completions.create(model="m", prompt="Hi", extra_body=fields)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"response_format": {"type": "json_schema", "schema": {"not": {"const": 1}}}}, "response_format", "not"),
        ({"response_format": {"type": "yaml"}}, "response_format", "json_object"),
        ({"guided_regex": "(?=a)"}, "guided_regex", "look-"),
        ({"guided_choice": "a"}, "guided_choice", "list"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "different formats"),
        ({"guided_regex": "a", "tools": TOOLS}, "tools", "JSON schema"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tool_choice": NAMED, "tools": TOOLS[:1]}, "tool_choice", "not in tools"),
        ({"tool_choice": "any", "tools": TOOLS}, "tool_choice", "must be"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "function"),
        ({"reasoning_effort": "huge"}, "reasoning_effort", "medium"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking.budget_tokens", "not supported"),
    ],
)
def test_a_refusal_names_its_field_and_its_cause(ask, fields, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        ask("Hi", **fields)
    assert refusal.value.param == param
