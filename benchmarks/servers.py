"""Starting a server for a benchmark, and a client that is light enough to share its cores."""

import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import click

_START_S = 600


@dataclass(frozen=True, slots=True)
class Server:
    pid: int
    port: int

    def send(self, path: str, body: dict[str, Any] | str | None = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=_START_S)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, {"Content-Type": "application/json"})
        return connection

    def ask(self, path: str, body: dict[str, Any] | str | None = None) -> tuple[int, str]:
        with closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        return self.events(path, body | {"stream": True, "stream_options": {"include_usage": True}})

    def events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with closing(self.send(path, body)) as connection:
            yield from (json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {"))


@contextmanager
def running(command: Sequence[object]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            server, deadline = Server(process.pid, port), time.monotonic() + _START_S
            while not _is_healthy(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise click.ClickException(f"{words[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def _is_healthy(server: Server) -> bool:
    with suppress(OSError):
        return server.ask("/health")[0] == http.HTTPStatus.OK
    return False
