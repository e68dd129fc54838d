"""What holds for all routes: the key, the limits, the metrics, CORS and their description."""

import asyncio
import importlib.metadata
import json
import random
import threading
from contextlib import ExitStack, closing

import pytest
from fastapi.openapi.models import OpenAPI

from qinfer import QinferError
from qinfer.server.settings import read_cors
from tests.processes import ROOT
from tests.qinfer.chat.families import FAMILIES
from tests.qinfer.chat.scripted import HI
from tests.qinfer.server.servers import scripted_server
from tests.qinfer.server.test_front_ends import CLASSIC, KOBOLDCPP

GENERATING = {
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
    "/api/v1/generate": {"prompt": "Hi"},
    "/api/extra/generate/stream": {"prompt": "Hi"},
}
VALUES = {"prompt": "Hi", "input": "Hi", "messages": HI, "tokens": [5]}
SITE = "http://localhost:3000"


def test_every_route_of_the_document_answers_as_it_says_needs_the_key_and_is_in_the_manual(engine, scripted):
    engine.script, document = "Hi", scripted.ask("/openapi.json")[1]
    manual = (ROOT / "docs" / "server.md").read_text()
    assert OpenAPI.model_validate(document).info.version == importlib.metadata.version("qinfer")
    for path, operations in document["paths"].items():
        [operation], body = operations.values(), None
        if "requestBody" in operation:
            name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            required = document["components"]["schemas"][name].get("required", ["prompt"] * ("tokenize" in path))
            body = {each: VALUES[each] for each in required}
        with closing(scripted.send(path.replace("{name}", "m"), body)) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            assert response.headers.get_content_type() in operation["responses"]["200"]["content"]
        assert (scripted.ask(path, body, {})[0] == 401) == ("security" in operation) == (path != "/health")
        assert path.replace("{name}", "NAME") in manual
    assert "openapi.json" in scripted.ask("/docs")[1]


def test_the_version_and_the_tokenizer_are_described(scripted):
    assert scripted.ask("/version")[1] == {"version": importlib.metadata.version("qinfer")}
    info = scripted.ask("/tokenizer_info")[1]
    assert (info["bos_token"], info["eos_token"], info["chat_template"]) == ("<s>", "</s>", FAMILIES["hermes"].template)


def test_every_api_counts_in_the_metrics_and_is_refused_by_a_full_queue(engine, monkeypatch):
    with scripted_server(engine) as server, ExitStack() as connections:
        engine.script = "XY"
        assert {server.ask(path, body)[0] for path, body in GENERATING.items()} == {200}
        assert server.metric("generation_tokens_total") == 3 * len(GENERATING)
        monkeypatch.setattr(engine, "pause_s", 60)
        body = {"prompt": "Hi", "n": 16, "stream": True}
        connections.enter_context(closing(server.send("/v1/completions", body))).getresponse()
        refusals = [server.ask(path, body) for path, body in GENERATING.items()]
    assert {status for status, _ in refusals} == {429}
    kinds = [(reply.get("detail") or reply["error"])["type"] for _, reply in refusals]
    assert kinds == ["rate_limit_error"] * 2 + ["service_unavailable"] * 2


def test_only_an_allowed_origin_may_read_responses_and_its_preflight_needs_no_key(engine, scripted):
    def allowed(server, origin, method="GET", **headers):
        with closing(server.send("/v1/models", None, {"Origin": origin, **headers}, method)) as connection:
            response = connection.getresponse()
            return response.status, response.headers["Access-Control-Allow-Origin"]

    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    assert allowed(scripted, SITE) == allowed(scripted, SITE, "OPTIONS", **preflight) == (401, None)
    with scripted_server(engine, cors=read_cors(json.dumps([SITE]), '["*"]', "*", False)) as server:
        assert allowed(server, SITE, "OPTIONS", **preflight) == (200, SITE)
        assert allowed(server, SITE) == (401, SITE)
        assert allowed(server, SITE, Authorization=f"Bearer {server.key}") == (200, SITE)
        assert allowed(server, "http://localhost:3001", "OPTIONS", **preflight) == (400, None)


def test_without_a_key_no_other_sites_page_can_run_the_model(engine):
    def status(origin, path="/api/v1/generate", **headers):
        return server.ask(path, GENERATING[path], {"Origin": origin, "Content-Type": "text/plain", **headers})[0]

    engine.script = "Hi"
    with scripted_server(engine, keys=(), cors=read_cors(SITE, "*", "*", False)) as server:
        assert {status("https://other.example", path) for path in GENERATING} == {403}
        assert status("null") == status("http://localhost:3001") == 403
        assert status(SITE + "1", **{"Content-Type": "text/plain; application/json"}) == 403
        assert server.metric("generation_tokens_total") == 0
        assert status(SITE) == status(f"http://127.0.0.1:{server.port}") == status("chrome-extension://a") == 200
        assert status("https://proxy.example", **{"Sec-Fetch-Site": "same-origin"}) == 200
        # Front ends behind a proxy, which keeps the host or answers preflights itself.
        assert status("http://proxy.example", Host="proxy.example") == 200
        assert status("http://other.example", **{"Content-Type": "application/json"}) == 200


def test_a_client_that_hangs_up_leaves_nothing_running_in_any_api(engine, scripted, monkeypatch):
    running = threading.Semaphore(0)

    async def wait_in_the_queue(completions):
        running.release()
        try:
            yield await asyncio.Future()
        finally:
            running.release()

    monkeypatch.setattr(engine, "generate_async", wait_in_the_queue)
    for path, body in GENERATING.items():
        for more in [{}] if "api" in path else [{}, {"stream": True}]:
            with closing(scripted.send(path, body | more)):
                assert running.acquire(timeout=30)
            assert running.acquire(timeout=30)


def test_origins_are_read_as_people_write_them():
    for given in (f'["{SITE}", "*"]', f"{SITE}/,*", f" {SITE.upper()} *"):
        assert read_cors(given, "*", "*", False)["allow_origins"] == [SITE, "*"]
    assert read_cors(None, "*", "*", True) == read_cors("[]", "*", "*", False) == {}
    for given, cause in (("localhost:3000", "no origin"), (f"{SITE}/chat", "no origin"), ("[*]", "JSON list")):
        with pytest.raises(QinferError, match=cause):
            read_cors(given, "*", "*", False)


_CALL = {"call_id": "1", "name": "now", "namespace": "a"}
_NOW = {"name": "now", "description": "Time.", "strict": False}
FULL_BODIES = {
    "/v1/completions": KOBOLDCPP,
    "/api/v1/generate": CLASSIC | {"memory": "A", "genkey": "B", "logit_bias": {"5": 1}},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", **_CALL, "arguments": "{}"},
            {"type": "custom_tool_call", **_CALL, "input": "A"},
            {"type": "function_call_output", "call_id": "1", "output": "Noon."},
        ],
        "tools": [
            {"type": "namespace", "name": "a", "tools": [{"type": "function", **_NOW, "parameters": {}}]},
            {"type": "custom", "name": "b", "format": {"syntax": "regex", "definition": "b"}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "b"}]},
        **{"instructions": "A", "reasoning": {"effort": "low"}, "text": {"format": {"type": "text"}}, "include": []},
    },
    "/v1/messages": {
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "Hi"}}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "now", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Noon."}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": {"name": "b"}}}]},
        ],
        "tools": [_NOW | {"input_schema": {"properties": {"a": {"type": "string"}}}}],
        **{"model": "m", "system": "A", "thinking": {"type": "adaptive"}, "tool_choice": {"type": "auto"}},
        **{"output_config": {"effort": "low"}, "stop_sequences": ["A"], "max_tokens": 99},
    },
}


def with_one_value_changed(value):
    yield from (None, True, -1, 1.5, 10**400, "", "\ud800", [], [[]], {}, {"type": {}})
    for key in value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0):
        for other in with_one_value_changed(value[key]):
            yield value | {key: other} if isinstance(value, dict) else [*value[:key], other, *value[key + 1 :]]


@pytest.mark.parametrize("share", [0.03, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", FULL_BODIES)
def test_a_wrong_value_anywhere_is_answered_or_refused_and_never_a_failure(engine, scripted, path, share):
    engine.script = '<tool_call>{"name": "now", "arguments": {"a": "B"}}</tool_call>'
    assert scripted.ask(path, FULL_BODIES[path])[0] == 200
    bodies = list(with_one_value_changed(FULL_BODIES[path]))
    for body in random.Random(0).sample(bodies, int(share * len(bodies))):
        assert scripted.ask(path, json.dumps(body))[0] in (200, 400, 404), body
