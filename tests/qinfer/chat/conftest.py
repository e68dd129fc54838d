from contextlib import closing

import pytest

from tests.qinfer.chat.scripted import ScriptedEngine


@pytest.fixture(scope="package")
def engine(tiny, tmp_path_factory):
    with closing(ScriptedEngine(tiny("llama"), tmp_path_factory.mktemp("tokenizer"))) as engine:
        yield engine
