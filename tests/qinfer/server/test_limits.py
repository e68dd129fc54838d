"""What one request, and all of them together, may cost."""

import asyncio
import json
import socket
import tracemalloc
from contextlib import ExitStack, closing

import pytest
from fastapi import Response

from qinfer import SamplingParams
from qinfer.engine.detokenizer import Completion
from qinfer.server import middleware
from qinfer.server.admission import ADMITTED_BYTES, MOST_BYTES_EACH, Capacity, Share
from qinfer.server.choices import CompletionReply
from qinfer.server.errors import ApiError
from qinfer.server.json_text import pieces_of, read_object
from qinfer.server.protocol import CompletionBody
from qinfer.worker.messages import Score, Token
from tests.processes import eventually
from tests.qinfer.server.servers import serving

TEMPLATE = (
    "{% if messages[0].content == 'loop' %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}"
    "{% endfor %}{% endif %}{{ messages[0].reasoning }}{{ messages[0].content }}{{ enable_thinking }}"
)


@pytest.fixture(scope="module")
def server(tiny):
    override = '{"max_new_tokens": 20}'
    flags = ["--chat-template", TEMPLATE, "--override-generation-config", override, "--dtype", "float32"]
    with serving(tiny("llama"), *flags) as server:
        yield server


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields


def test_templates_that_never_end_hold_up_no_other_chat(server):
    with ExitStack() as connections:
        for _ in range(12):
            connections.enter_context(closing(server.send("/v1/chat/completions", chat("loop"))))
        assert server.ask("/v1/chat/completions", chat("Hi"))[0] == 200
        assert server.metric("http_responses_total") < 12  # loops are still open
    status, reply = server.ask("/v1/chat/completions", chat("loop"))
    assert (status, "did not end" in reply["error"]["message"]) == (400, True)


def test_reasoning_a_refusal_and_the_thinking_switch_reach_the_template(server):
    message = {"role": "assistant", "content": None, "refusal": "No.", "reasoning": "Hm. "}
    tokens = server.ask("/tokenize", {"messages": [message], "enable_thinking": False, "add_special_tokens": True})
    assert server.ask("/detokenize", {"tokens": tokens[1]["tokens"]})[1] == {"prompt": "<s>Hm. No.False"}


def test_an_overridden_max_new_tokens_limits_every_answer(server):
    reply = server.ask("/v1/chat/completions", chat("Hi", max_tokens=250, ignore_eos=True))[1]
    assert reply["usage"]["completion_tokens"] == 20


def test_open_bodies_fill_the_memory_limit_and_give_it_back(server):
    size = 15 << 20
    head = f"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: {size + 1}\r\n\r\n".encode()
    large = json.dumps({"prompt": "Hi", "metadata": "x" * size})
    with ExitStack() as connections:
        for _ in range(ADMITTED_BYTES // (2 * size)):
            connections.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(head + b" " * size)
        assert eventually(lambda: server.ask("/tokenize", large)[0] == 429)
        assert server.ask("/health")[0] == 200
    assert eventually(lambda: server.ask("/tokenize", large)[0] == 200)


def test_a_stream_is_generated_while_its_client_does_not_read(server):
    before = server.metric("generation_tokens_total")
    body = {"prompt": [5], "n": 64, "max_tokens": 10, "logprobs": 20, "ignore_eos": True, "return_token_ids": True}
    with closing(server.send("/v1/completions", body | {"stream": True})) as connection:
        assert eventually(lambda: server.metric("generation_tokens_total") - before == 640, seconds=60)
        chunks = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == 63]
    assert [(len(each["token_ids"]), each["finish_reason"]) for each in own] == [(1, None)] * 9 + [(1, "length")]


def test_a_request_is_refused_for_its_own_size_or_for_the_sum():
    def completions(count, **fields):
        return [Completion(0, [5] * 10_000, SamplingParams(**fields), None, 10_001)] * count

    capacity = Capacity(most_sequences=10_000)
    with pytest.raises(ApiError, match="fewer prompts") as refusal:
        Share(capacity).admit(completions(128, prompt_logprobs=20), streamed=False)
    assert (refusal.value.status, capacity.held_bytes) == (400, 0)
    shares = [Share(capacity) for _ in range(3)]
    for share in shares[:2]:
        share.take(MOST_BYTES_EACH)
    with pytest.raises(ApiError) as refusal:
        shares[2].admit(completions(150), streamed=False)
    assert refusal.value.status == 429
    shares[0].release()
    shares[2].admit(completions(150), streamed=False)
    assert capacity.sequences == 150


def test_a_large_reply_is_never_held_whole():
    body = CompletionBody(prompt=[5], echo=True, logprobs=20, max_tokens=0)
    completion = Completion(0, [5] * 1001, SamplingParams(), None, 1001)
    score = Score.of(5, -1.0, 1, [(token, -0.5) for token in range(20)])
    completion.add(Token(None, "length", None, [score] * 1000))
    tracemalloc.start()
    try:
        size = sum(map(len, pieces_of(CompletionReply(body, [completion], "model", None, [None]).whole())))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_what_is_outside_strings_is_counted(encoding):
    text = {"prompt": '\\", [{"' * 300_000 + "\\"}
    assert read_object(json.dumps(text).encode(encoding)) == text
    for value, words in ((0, "values"), ("", "keys and strings")):
        with pytest.raises(ApiError, match=words):
            read_object(json.dumps(text | {"more": [value] * (2 << 20) + [0]}).encode(encoding))


def test_a_client_that_reads_nothing_loses_its_share(monkeypatch):
    monkeypatch.setattr(middleware, "_BODY_SILENCE_S", 0.05)
    monkeypatch.setattr(middleware, "_READER_SILENCE_S", 0.01)
    capacity, held, statuses = Capacity(1), [], []
    messages = [{"type": "http.request", "body": b"{}"}]

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        held.append(capacity.held_bytes > 0)
        await asyncio.Future()

    guard = middleware.Guard(Response("text"), [], capacity, statuses.append)
    asyncio.run(guard({"type": "http", "path": "/", "headers": []}, receive, send))
    assert (held, capacity.held_bytes, statuses) == ([True], 0, [499])
