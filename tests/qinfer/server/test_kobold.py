import asyncio
import json
from contextlib import closing

import pytest

from tests.qinfer.server.servers import scripted_server

GENERATE, STREAM = "/api/v1/generate", "/api/extra/generate/stream"


def test_whole_and_streamed_texts_are_the_same(engine, scripted):
    engine.script, body = "A café\nYou: B", {"prompt": "Hi", "stop_sequence": ["\nYou:"]}
    results = scripted.ask(GENERATE, body | {"n": 2})[1]["results"]
    assert [(each["text"], each["finish_reason"]) for each in results] == [("A café", "stop")] * 2
    names, events = zip(*scripted.events(STREAM, body), strict=True)
    assert (set(names), "".join(each["token"] for each in events)) == ({"message"}, "A café")
    assert events[-1]["finish_reason"] == "stop"
    for fields, text in (
        ({"singleline": True}, "A café"),
        ({"trim_stop": False}, "A café\nYou:"),
        ({"max_length": 1}, "A"),
    ):
        assert scripted.ask(GENERATE, body | fields)[1]["results"][0]["text"] == text


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "<s>MMABCDEFGHIJ"),
        ({"max_context_length": 10, "max_length": 3}, "<s>MMGHIJ"),
        ({"max_context_length": 10, "max_length": 10}, "<s>MMIJ"),
    ],
)
def test_a_long_story_loses_its_start_but_not_the_memory(engine, scripted, fields, prompt):
    assert scripted.ask(GENERATE, {"memory": "MM", "prompt": "ABCDEFGHIJ"} | fields)[0] == 200
    assert engine.prompt == prompt


def test_only_its_key_reads_or_ends_a_request(engine, scripted, monkeypatch):
    monkeypatch.setattr(engine, "pause_s", 0.05)
    engine.script = "X" * 500

    def text_under(key):
        return scripted.ask("/api/extra/generate/check", {"genkey": key})[1]["results"][0]["text"]

    with closing(scripted.send(STREAM, {"prompt": "Hi", "genkey": "KCPP1"})) as connection:
        events = (json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: "))
        next(events)
        assert (text_under("KCPP1")[:1], text_under("other"), text_under("")) == ("X", "", "")
        assert scripted.ask("/api/extra/abort", b"")[1] == {"success": "false"}
        assert scripted.ask("/api/extra/abort", {"genkey": "KCPP1"})[1] == {"success": "true"}
        rest = list(events)
    assert (len(rest) < 400, rest[-1]["finish_reason"]) == (True, "stop")
    assert text_under("KCPP1") == ""


def test_a_genkey_is_its_senders_own_and_ends_a_request_that_still_waits(engine, monkeypatch):
    async def wait_in_the_queue(completions):
        yield await asyncio.Future()

    monkeypatch.setattr(engine, "generate_async", wait_in_the_queue)
    named, mine = {"genkey": "KCPP1"}, {"X-API-Key": "mine"}
    with (
        scripted_server(engine, keys=("mine", "theirs")) as server,
        closing(server.send(STREAM, named | {"prompt": "Hi"}, mine)) as connection,
    ):
        response = connection.getresponse()
        assert server.ask(GENERATE, named | {"prompt": "Hi"}, mine)[0] == 409
        for other in ({"X-API-Key": "theirs"}, mine | {"X-Forwarded-For": "192.0.2.1"}):
            assert server.ask("/api/extra/abort", named, other)[1] == {"success": "false"}
        assert server.ask("/api/extra/abort", named, mine)[1] == {"success": "true"}
        assert json.loads(response.read().partition(b"data: ")[2]) == {"token": "", "finish_reason": "stop"}


def test_the_model_is_described_and_tokens_are_counted(engine, scripted):
    assert scripted.ask("/api/v1/model")[1] == {"result": "m"}
    assert scripted.ask("/api/extra/true_max_context_length")[1] == {"value": 4096}
    tokens = engine.tokenizer.encode("the fox")
    assert scripted.ask("/api/extra/tokencount", {"prompt": "the fox"})[1] == {"value": len(tokens), "ids": tokens}
    assert scripted.ask("/api/extra/tokencount", {"prompt": "the fox", "special": False})[1]["ids"] == tokens[1:]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (GENERATE, {"mirostat": 2}, "mirostat is not supported"),
        (GENERATE, {"images": ["AA=="]}, "images is not supported"),
        (GENERATE, {"memory": "X" * 20, "max_context_length": 20}, "memory has 21 tokens"),
        (GENERATE, {"max_length": 0}, "max_length"),
        (STREAM, {"n": 2}, "n is not valid"),
    ],
)
def test_a_refusal_has_kobolds_shape(scripted, path, fields, cause):
    status, reply = scripted.ask(path, {"prompt": "Hi"} | fields)
    assert (status, reply["detail"]["type"], cause in reply["detail"]["msg"]) == (400, "bad_input", True)


def test_a_failure_ends_a_stream(engine, scripted, failing):
    engine.script = "Hello"
    assert scripted.events(STREAM, {"prompt": "Hi"})[-1][1]["detail"]["msg"] == "Rank 1 has died."
