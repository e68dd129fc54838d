"""A trained model on two ranks calls a tool and uses its result, through each API's own client."""

import ast
import json

import pytest

from tests.qinfer.chat.scripted import HI, parts
from tests.qinfer.server.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get a city's weather."}
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
CALL, RESULT = ("get_weather", {"city": "Oslo"}), '{"temperature_celsius": 17, "condition": "rain"}'


@pytest.fixture(scope="module")
def server():
    flags = "--tp 2 --max-model-len 1024 --served-model-name m --enable-auto-tool-choice --tool-call-parser hermes"
    with serving("ibm-granite/granite-4.0-350m", *flags.split(), "--api-key", "sk-test", key="sk-test") as server:
        yield server


def full_pages_of(tokens):
    return (tokens - 1) // 16 * 16


def test_chat_completions(server):
    def ask(messages, **fields):
        tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
        fields |= {"tools": tools, "temperature": 0, "max_tokens": 60, "stream_options": {"include_usage": True}}
        with server.client.chat.completions.stream(model="m", messages=messages, **fields) as stream:
            return stream.get_final_completion()

    first = ask(QUESTION)
    message = first.choices[0].message
    assert parts(message.model_dump())[2] == [CALL]
    second = ask([*QUESTION, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": RESULT}])
    assert ("17" in second.choices[0].message.content, second.choices[0].finish_reason) == (True, "stop")
    assert second.usage.prompt_tokens_details.cached_tokens == full_pages_of(first.usage.total_tokens)

    forced = ask(HI, tool_choice="required").choices[0]
    assert (forced.finish_reason, parts(forced.message.model_dump())[2][0][1].keys()) == ("tool_calls", {"city"})


def test_responses(server):
    def ask(items):
        fields = {"tools": [{"type": "function", **TOOL, "parameters": SCHEMA}], "temperature": 0}
        with server.client.responses.stream(model="m", input=items, max_output_tokens=60, **fields) as stream:
            return stream.get_final_response()

    first = ask(QUESTION)
    [call] = first.output
    assert (call.name, json.loads(call.arguments)) == CALL
    second = ask([*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}])
    assert ("17" in second.output_text, second.status) == (True, "completed")
    assert second.usage.input_tokens_details.cached_tokens >= full_pages_of(first.usage.total_tokens)


def test_messages(server):
    def ask(messages):
        fields = {"tools": [TOOL | {"input_schema": SCHEMA}], "extra_body": {"temperature": 0}}
        with server.anthropic.messages.stream(model="m", messages=messages, max_tokens=60, **fields) as stream:
            return stream.get_final_message()

    first = ask(QUESTION)
    [call], usage = first.content, first.usage
    assert ((call.name, call.input), first.stop_reason) == (CALL, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = ask([*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}])
    assert ("17" in second.content[0].text, second.stop_reason) == (True, "end_turn")
    total = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens
    assert second.usage.cache_read_input_tokens >= full_pages_of(total)


def test_the_middle_of_a_program_is_filled_in(server):
    prompt, suffix = "import math\n\ndef", "(radius):\n    return math.pi * radius**2\n\nprint(disc_size(2))\n"
    fields = {"prompt": prompt, "suffix": suffix, "temperature": 0, "max_tokens": 60}
    [choice] = server.client.completions.create(model="m", **fields).choices
    assert ("radius" in choice.text, choice.finish_reason) == (True, "stop"), choice.text
    assert isinstance(ast.parse(prompt + choice.text + suffix).body[-2], ast.FunctionDef)
