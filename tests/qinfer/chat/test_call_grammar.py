import json
import random
from datetime import date, datetime, time
from ipaddress import IPv4Address, IPv6Address
from typing import Annotated, Literal
from uuid import UUID

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from qinfer.chat import lark
from qinfer.chat.events import message_of
from qinfer.chat.request import ChatError, ChatRequest
from qinfer.worker.messages import Token
from tests.qinfer.chat.families import FAMILIES, TOOLS
from tests.qinfer.chat.scripted import HI, ForbiddenError, parts

SYNTAXES = ["hermes", "qwen3_coder", "glm", "gemma4"]


def tool(schema, strict=True, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


STRICT = [tool(each["function"].get("parameters"), name=each["function"]["name"]) for each in TOOLS]


class Place(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    code: Annotated[str, Field(pattern="^[A-C]{2}/[0-9]$")]
    tags: Annotated[list[Literal["x", "1"]], Field(min_length=1, max_length=2)]


class Trip(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    days: Annotated[int, Field(ge=1, le=30)]
    note: Annotated[str, Field(max_length=3)]
    to: Place | None
    way: Literal["air", "2"] = "air"
    key: Annotated[str, Field(pattern="^k[0-9]$")] = "k0"


def random_answer(engine, family, seed, **fields):
    """Return the message and the ending of a model that writes any ASCII or marker that its grammar allows."""
    (conversation, completion), chance = engine.start_chat(family, **fields), random.Random(seed)
    constraint, [end] = engine.constraint(completion), engine.tokenizer.end_tokens
    while not completion.output.finished():
        assert len(completion.output.token_ids) < 5000
        allowed = np.flatnonzero(np.unpackbits(constraint.allowed(), bitorder="little")).tolist()
        token = chance.choice([each for each in allowed if engine.tokenizer.bytes_of(each).isascii()] or allowed)
        completion.add(Token(token, "stop" if token == end else None))
        constraint.count(token)
    parser = conversation.parser()
    return message_of(parser.feed(completion.output.text, "stop")), parser.ending


@pytest.mark.parametrize("name", FAMILIES)
def test_a_grammar_allows_the_models_own_way_to_write_in_any_order_of_parameters(engine, name):
    family = FAMILIES[name]
    events, ending = engine.answer(name, family.answer, tools=STRICT)
    assert (parts(message_of(events)), ending) == ((family.reasoning, family.text, family.calls), "tool_calls")
    at_once = family.answer.replace("Sure.\n", "").replace("Sure.", "")
    assert parts(message_of(engine.answer(name, at_once, tool_choice="required")[0]))[2] == family.calls
    with pytest.raises(ForbiddenError):
        engine.answer(name, family.answer.replace("7", "700"), tools=STRICT)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_model_writes_a_required_strict_call_is_valid(engine, name):
    tools = [tool({}, name="other"), tool(Trip.model_json_schema())]
    for seed in range(4):
        fields = {"tool_choice": "required", "allowed_tools": ["f"], "parallel_tool_calls": False, "thinking": False}
        message, ending = random_answer(engine, name, seed, tools=tools, **fields)
        [(called, arguments)] = parts(message)[2]
        assert (called, ending, message["content"]) == ("f", "tool_calls", None)
        Trip.model_validate_json(json.dumps(arguments))


@pytest.mark.parametrize(
    ("name", "text"), [("hermes", "Hi {"), ("llama3", "Hi {"), ("gpt_oss", "<|channel|>final<|message|>Hi {")]
)
def test_text_is_allowed_beside_strict_tools_but_not_where_a_call_is_required(engine, name, text):
    assert parts(message_of(engine.answer(name, text, tools=STRICT)[0])) == (None, "Hi {", [])
    with pytest.raises(ForbiddenError):
        engine.answer(name, text, tool_choice="required")


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    "value", [{"type": "string", "pattern": "(?=a)"}, {"not": {"type": "null"}}, {"$ref": "#/none"}, {"type": 5}, 7]
)
def test_only_a_strict_tool_is_refused_for_its_schema(engine, name, value):
    schema = {"type": "object", "properties": {"a": value}}
    assert engine.start_chat(name, tools=[tool(schema, False)], tool_choice="required")[1].params.grammar
    with pytest.raises(ChatError, match="strict tool f cannot be used") as refusal:
        engine.start_chat(name, tools=[STRICT[0], tool(schema), STRICT[1]])
    assert "GAP" not in str(refusal.value)


@pytest.mark.parametrize(
    ("option", "wrong"), [("disable_any_whitespace", '{"a":  1}'), ("disable_additional_properties", '{"b": 1}')]
)
def test_the_options_of_a_format_hold_beside_tools(engine, option, wrong):
    sampling = {"structured_outputs": {"json": {"properties": {"a": {}}}, option: True}}
    assert engine.answer("hermes", '{"a": 1}', sampling=sampling)[1] == "stop"
    with pytest.raises(ForbiddenError):
        engine.answer("hermes", wrong, sampling=sampling)


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("hermes", "<think>\nHm.\n</think>\n\n"),
        ("qwen3_coder", "Hm.\n</think>\n\n"),
        ("gpt_oss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["alone", "with tools"])
def test_a_format_leaves_the_reasoning_free(engine, name, before, tools):
    fields = {"sampling": {"structured_outputs": {"json_object": True}}, "tools": tools}
    assert parts(message_of(engine.answer(name, before + '{"a": 1}', **fields)[0])) == ("Hm.", '{"a": 1}', [])
    with pytest.raises(ForbiddenError):
        engine.answer(name, before + "Hi", **fields)
    if tools:
        assert engine.answer(name, FAMILIES[name].answer.replace("Sure.\n", ""), **fields)[1] == "tool_calls"


def call_of(value):
    return f"</think>\n<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "raw", "value", "wrong"),
    [
        ({"type": "string", "minLength": 1, "maxLength": 100_000}, "<b>", "<b>", ""),
        ({"type": "string", "pattern": r"^1\$"}, "1$ or so", "1$ or so", "1"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-02-29", "2100-02-29"),
        ({"type": "string", "format": "email"}, "a.b@c.de", "a.b@c.de", "a..b@c.de"),
        ({"type": ["integer", "null"]}, "None", None, "True"),
        ({"const": True}, "True", True, "false"),
    ],
)
def test_a_strict_value_without_quotes(engine, schema, raw, value, wrong):
    fields = {"tools": [tool({"properties": {"a": schema, "never": False}})], "tool_choice": "required"}
    assert parts(message_of(engine.answer("qwen3_coder", call_of(raw), **fields)[0]))[2] == [("f", {"a": value})]
    with pytest.raises(ForbiddenError):
        engine.answer("qwen3_coder", call_of(wrong), **fields)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("form", "read"),
    {
        "date": date.fromisoformat,
        "time": time.fromisoformat,
        "date-time": datetime.fromisoformat,
        "uuid": UUID,
        "ipv4": IPv4Address,
        "ipv6": IPv6Address,
    }.items(),
)
def test_whatever_a_model_writes_a_string_has_its_format(engine, form, read):
    schema = {"properties": {"a": {"type": "string", "format": form}}, "required": ["a"]}
    fields = {"tools": [tool(schema)], "tool_choice": "required", "parallel_tool_calls": False, "thinking": False}
    for seed in range(5):
        [(_, arguments)] = parts(random_answer(engine, "gemma4", seed, **fields)[0])[2]
        assert read(arguments["a"]) is not None


def test_a_required_call_may_follow_the_templates_newline(engine):
    closed = FAMILIES["glm"].template + "\n<think></think>"
    events, _ = engine.answer(closed, "\n<tool_call>now\n</tool_call>", tool_choice="required")
    assert parts(message_of(events)) == (None, None, [("now", {})])


def test_references_that_double_at_each_step_are_given_up(engine, monkeypatch):
    monkeypatch.setattr(lark, "_MOST_S", 0.1)
    steps = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {"type": "string"}}
    schema = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": steps}
    with pytest.raises(ChatError, match="too large to enforce"):
        engine.start_chat("glm", tools=[tool(schema)])
    assert engine.start_chat("glm", tools=[tool(schema, strict=False)], tool_choice="required")[1].params.grammar


def test_each_parameter_takes_only_its_own_definitions_along(engine):
    definitions = {f"{n}/a": {"$ref": f"#/$defs/{n}"} for n in range(30)}
    definitions |= {str(n): {"type": "integer", "description": "x" * 400} for n in range(30)}
    schema = {"properties": {str(n): {"$ref": f"#/$defs/{n}~1a"} for n in range(30)}, "$defs": definitions}
    request = ChatRequest(messages=HI, tools=[tool(schema)])
    conversation = engine.chats.start(request, FAMILIES["hermes"].template)
    assert len(conversation.prepare([5], engine.model_sampling())[0].params.grammar.text) < 30_000


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("gpt_oss", "<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        ("gpt_oss", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
        ("muse_glimmer", " to=user<|message|>", "<|message|>"),
    ],
)
def test_a_format_cannot_be_dodged_under_another_header(engine, name, right, wrong):
    fields = {"sampling": {"structured_outputs": {"choice": ["yes"]}}, "tools": []}
    for reasoning in ("", FAMILIES[name].answer.partition("assistant")[0] + "assistant"):
        assert message_of(engine.answer(name, f"{reasoning}{right}yes", **fields)[0])["content"] == "yes"
        with pytest.raises(ForbiddenError) as refusal:
            engine.answer(name, f"{reasoning}{wrong}no", **fields)
        assert "no" not in str(refusal.value)
