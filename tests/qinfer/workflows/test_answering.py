from contextlib import closing

import pytest

from qinfer.workflows import answering
from qinfer.workflows.chat import chat
from tests.qinfer.chat.families import FAMILIES
from tests.qinfer.chat.scripted import HI, ScriptedEngine, parts

ANSWER = "<|channel|>analysis<|message|>H\x07<|end|><|start|>assistant<|channel|>final<|message|>Hello."


@pytest.fixture(scope="module")
def prompter(tiny, tmp_path_factory):
    with closing(ScriptedEngine(tiny("llama"), tmp_path_factory.mktemp("tokenizer"))) as engine:
        engine.tokenizer.inner.chat_template, engine.script = FAMILIES["gpt_oss"].template, ANSWER
        yield answering.Prompter(engine, {}, raw=False, system=None)


def test_a_chat_dims_the_reasoning_and_takes_it_back(prompter, monkeypatch, capsys):
    lines = iter(["one", "two", "/bye"])
    monkeypatch.setattr("builtins.input", lambda *_: next(lines))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    chat(prompter)
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\x1b[2mH\x1b[0m\x1b[2m\\x07\x1b[0m")) == ("Hello.\n" * 2, 2)
    assert ANSWER in prompter.engine.prompt


def test_json_has_the_plain_text_and_its_parts(prompter):
    prompt = prompter.encode(HI)
    completion = prompt.prepare(prompter.engine, prompter.params)
    list(prompter.engine.generate([completion]))
    report = prompt.report(completion)
    assert (report["text"], parts(report["message"])) == ("analysisH\x07assistantfinalHello.", ("H\x07", "Hello.", []))
