"""A real `qinfer serve`, a server in this process whose model is scripted, and ways to talk to them."""

import functools
import http.client
import json
import re
import socket
import subprocess
import threading
from contextlib import closing, contextmanager

import openai
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from qinfer.server.routes import build_app
from qinfer.server.settings import ServerSettings
from tests.processes import QINFER
from tests.qinfer.chat.families import FAMILIES


class Endpoint:
    def __init__(self, port, key):
        self.port, self.key = port, key
        # The client's types are generated from OpenAI's specification, and every response is held against them.
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=key or "-",
            max_retries=0,
            _strict_response_validation=True,
        )

    @functools.cached_property
    def anthropic(self):
        return pytest.importorskip("anthropic").Anthropic(
            base_url=f"http://127.0.0.1:{self.port}",
            api_key=self.key or "-",
            max_retries=0,
            timeout=120,
            _strict_response_validation=True,
        )

    def close(self):
        self.client.close()
        if "anthropic" in vars(self):
            self.anthropic.close()

    def send(self, path, body=None, headers=None, method=None):
        """Return the connection, with the response still unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
        return connection

    def ask(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        response = connection.getresponse()
        content = response.read().decode()
        connection.close()
        return response.status, json.loads(content) if "json" in response.headers["Content-Type"] else content

    def events(self, path, body):
        """Return each event's name and data."""
        status, text = self.ask(path, body)
        assert status == 200, text
        return [(name, json.loads(data)) for name, data in re.findall(r"event: (.+)\ndata: (.+)\n\n", text)]

    def metric(self, name):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return sum(sample.value for family in families for sample in family.samples if sample.name == f"qinfer_{name}")


class Server(Endpoint):
    def __init__(self, process, key):
        self.process, self.notices = process, ""
        while not (found := re.search(r"Serving (.+) at http://[^/]+:(\d+)/v1", self.notices)):
            line = process.stderr.readline()
            assert line, self.notices
            self.notices += line
        self.model = found[1]
        super().__init__(int(found[2]), key)


@contextmanager
def serving(*arguments, key=None):
    command = [*QINFER, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            with closing(Server(process, key)) as server:
                yield server
        finally:
            process.kill()


@contextmanager
def scripted_server(engine, family="hermes", keys=("sk-scripted",), **settings):
    app = build_app(engine, ServerSettings("", 0, ("m",), FAMILIES[family].template, 16, keys, **settings))
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with closing(Endpoint(listener.getsockname()[1], "sk-scripted")) as endpoint:
                yield endpoint
        finally:
            server.should_exit = True
            thread.join()
