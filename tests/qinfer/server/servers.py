"""A real `qinfer serve`, and ways to talk to it."""

import http.client
import json
import re
import subprocess
from contextlib import contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import QINFER


class Server:
    def __init__(self, process, key):
        self.process, self.key, self.notices = process, key, ""
        while not (found := re.search(r"Serving (.+) at http://[^/]+:(\d+)/v1", self.notices)):
            line = process.stderr.readline()
            assert line, self.notices
            self.notices += line
        self.model, self.port = found[1], int(found[2])
        # The client's types are generated from OpenAI's specification, and every response is held against them.
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=key or "-",
            max_retries=0,
            _strict_response_validation=True,
        )

    def send(self, path, body=None, headers=None):
        """Return the connection, with the response still unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def ask(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        response = connection.getresponse()
        content = response.read().decode()
        connection.close()
        return response.status, json.loads(content) if "json" in response.headers["Content-Type"] else content

    def metric(self, name):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return sum(sample.value for family in families for sample in family.samples if sample.name == f"qinfer_{name}")


@contextmanager
def serving(*arguments, key=None):
    command = [*QINFER, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process, key)
            with server.client:
                yield server
        finally:
            process.kill()
