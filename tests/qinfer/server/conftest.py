import itertools
from contextlib import closing

import pytest

from qinfer import QinferError
from tests.qinfer.chat.scripted import ScriptedEngine
from tests.qinfer.server.servers import scripted_server


@pytest.fixture(scope="package")
def engine(tiny, tmp_path_factory):
    with closing(ScriptedEngine(tiny("llama"), tmp_path_factory.mktemp("tokenizer"))) as engine:
        yield engine


@pytest.fixture(scope="package")
def scripted(engine):
    with scripted_server(engine) as server:
        yield server


@pytest.fixture
def failing(engine, monkeypatch):
    """Makes the model fail after its first tokens, as it does when a worker dies."""
    generate = engine.generate

    def generate_and_fail(completions):
        yield from itertools.islice(generate(completions), 2)
        raise QinferError("Rank 1 has died.")

    monkeypatch.setattr(engine, "generate", generate_and_fail)
