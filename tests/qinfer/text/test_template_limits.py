import gc
import sys

import jinja2
import pytest

from qinfer import QinferError
from qinfer.text import template_limits
from qinfer.text.tokenizer import Tokenizer

HI = [{"role": "user", "content": "Hi"}]
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny("llama"))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (LOOP.replace("BODY", ""), "did not end"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n else '' }}{% endmacro %}{{ f(60) }}", "did not end"),
        ("{{ messages | slice(10 ** 12) | map('length') | sum }}", "did not end"),
        (LOOP.replace("BODY", "{{ messages[0].content * 999999 }}"), "characters"),
        ("{% set n = namespace(s='x') %}" + LOOP.replace("BODY", "{% set n.s = n.s ~ n.s %}"), "characters"),
    ],
)
def test_a_template_that_never_ends_fails_and_leaves_nothing_behind(tokenizer, monkeypatch, template, words):
    if words == "did not end":
        monkeypatch.setattr(template_limits, "_MOST_S", 0.05)
    tracer = sys.gettrace()
    with pytest.raises(QinferError, match=words):
        tokenizer.encode_chat(HI, chat_template=template)
    assert (sys.gettrace(), tokenizer.render_chat(HI)) == (tracer, "<s>[user] Hi\n")


@pytest.mark.parametrize("given", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_reaches_the_template_under_each_of_its_names(tokenizer, given):
    template = "{% for m in messages %}{{ m.reasoning }}{{ m.reasoning_content }}{{ m.thinking }}{% endfor %}"
    assert tokenizer.render_chat([HI[0] | {given: "a"}], chat_template=template) == "aaa"


def test_collecting_what_a_failed_template_left_does_not_end_the_limits():
    failing = jinja2.Template("{% for m in [1, 2, 3] if m %}{{ loop.index / 0 }}{% endfor %}")
    with template_limits.limited_rendering(1, None), pytest.raises(ZeroDivisionError) as failure:
        failing.render()
    with template_limits.limited_rendering(1, None):
        hook = sys.gettrace()
        del failure
        gc.collect()
        assert sys.gettrace() is hook
