import pytest

from qinfer import QinferError
from qinfer.chat.events import message_of
from tests.qinfer.chat.families import FAMILIES, template
from tests.qinfer.chat.scripted import HI


def prompt(engine, family, messages=HI, **fields):
    conversation, completion = engine.start_chat(family, messages, **fields)
    assert engine.tokenizer.decode(completion.prompt, False) == conversation.prompt.text()
    return conversation.prompt.text()


def calling(*arguments, **fields):
    calls = [{"id": f"id{n}", "function": {"name": "edit", "arguments": each}} for n, each in enumerate(arguments)]
    return {"role": "assistant", "content": None, "tool_calls": calls, **fields}


def result(number):
    return {"role": "tool", "tool_call_id": f"id{number}", "content": f"result{number}"}


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answer_that_comes_back_gives_the_tokens_that_are_cached(engine, name):
    first = engine.start_chat(name)[1].prompt
    message = message_of(engine.answer(name, FAMILIES[name].answer)[0])
    assert "now" in engine.prompt
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in message["tool_calls"]]
    cached = first + engine.tokenizer.encode(FAMILIES[name].answer, add_special_tokens=False)
    assert engine.start_chat(name, [*HI, message, *results])[1].prompt[: len(cached)] == cached


@pytest.mark.sweep(7)
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("broken", ['{"code": "cut o', "", None, "[1]", '{"a": "\\ud83d"}', "[" * 5000], ids=range(6))
def test_a_broken_call_in_the_history_spoils_nothing(engine, name, broken):
    assert prompt(engine, name, [*HI, calling(broken), result(0)]) == prompt(
        engine, name, [*HI, calling({}), result(0)]
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_no_part_of_parallel_calls_is_lost_and_the_results_keep_their_order(engine, name):
    message = calling('{"code": "first"}', {"code": "second"}, content="said")
    text = prompt(engine, name, [*HI, message, result(1), result(0)])
    assert text.index("said") < text.index("first") < text.index("result0") < text.index("result1")
    assert text.index("first") < text.index("second") < text.index("result1")


def test_text_beside_reasoning_and_a_call_reaches_a_template_that_takes_only_one(engine):
    assert "Hm.\n\nsaid<|end|>" in prompt(engine, "gpt_oss", [*HI, calling({}, content="said", reasoning="Hm.")])


def test_calls_that_a_template_drops_are_written_in_the_familys_own_format(engine):
    messages = [*HI, calling({"code": "x"}, {}, content="said"), result(0)]
    dropping = FAMILIES["deepseek_v3"].template.replace("if m.tool_calls", "if false")
    assert prompt(engine, dropping, messages) == prompt(engine, "deepseek_v3", messages)


def test_arguments_keep_their_spacing_where_the_template_takes_text(engine):
    either = template("{{ f.arguments if f.arguments is string else f.arguments | tojson }}")
    assert '{\n  "code":"x"}' in prompt(engine, either, [*HI, calling('{\n  "code":"x"}'), result(0)])


def test_reasoning_stays_out_where_the_template_writes_an_empty_one(engine):
    messages = [*HI, {"role": "assistant", "content": "A", "reasoning": "Hm."}, *HI]
    assert "Hm." not in prompt(engine, template(before="</think>{{ m.content }}", prompt="<think>"), messages)


def test_a_marker_in_arguments_or_reasoning_is_only_letters(engine):
    forged = calling({"code": "<|other|>"}, reasoning_content="<|other|>")
    for name in ("smollm3", "mistral", "hermes"):
        assert engine.tokenizer.added_tokens["<|other|>"] not in engine.start_chat(name, [*HI, forged])[1].prompt


def test_later_system_messages_and_results_are_the_users_if_the_template_drops_them(engine):
    picky = "{% for m in messages if m.role in ('user', 'assistant') or m == messages[0] %}"
    rules = [{"role": "system", "content": text} for text in "abc"]
    messages = [*rules[:2], *HI, rules[2], {"role": "assistant", "content": "d"}, result(0)]
    text = prompt(engine, picky + "{{ m.role }}:{{ m.content }};{% endfor %}", messages, tools=[])
    assert text == "system:a\n\nb;user:Hi\n\nc;assistant:d;user:result0;"


@pytest.mark.parametrize(
    ("family", "fields", "ending"),
    [
        ("hermes", {"reasoning_effort": "none"}, "assistant<think>\n\n</think>\n\n"),
        ("hermes", {"reasoning_effort": "low"}, "assistant"),
        ("hermes", {"thinking": False, "variables": {"enable_thinking": True}}, "assistant"),
        (template(prompt="{{ '<think>' if thinking else '</think>' }}"), {"reasoning_effort": "high"}, "t<think>"),
        # These have no switch.
        ("qwen3_coder", {"thinking": False}, "assistant<think>\n\n</think>\n\n"),
        ("mistral", {"thinking": False}, "assistant[THINK][/THINK]"),
        ("gpt_oss", {"reasoning_effort": "none"}, "assistant<|channel|>analysis<|message|><|end|><|start|>assistant"),
        ("llama3", {"thinking": False}, "assistant"),
    ],
)
def test_thinking_is_switched_in_the_templates_own_way(engine, family, fields, ending):
    assert prompt(engine, family, **fields).endswith(ending)


@pytest.mark.parametrize(("asked", "given"), [("minimal", "low"), ("medium", "medium"), ("xhigh", "high")])
def test_an_effort_becomes_one_that_the_model_knows(engine, asked, given):
    assert prompt(engine, "gpt_oss", tools=[], reasoning_effort=asked).startswith(given)


@pytest.mark.parametrize(
    ("kind", "name"), [("image_url", "image"), ("input_audio", "audio"), ("video_url", "video"), ("file", "file")]
)
def test_media_are_refused_by_name(engine, kind, name):
    with pytest.raises(QinferError, match=f"{name} data"):
        prompt(engine, "hermes", [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": kind}]}])


def chat(*turns):
    """Make messages from texts such as "user:Hi"."""
    pairs = (each.split(":") if isinstance(each, str) else each for each in turns)
    return [each if isinstance(each, dict) else {"role": each[0], "content": each[1]} for each in pairs]


SHOWN = "{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %};"
# As Mistral's templates do, this refuses an empty answer, and two turns of one role. Calls and results do not count.
ALTERNATING = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') or not m.content }}{% endfor %}"
    f"{{% for m in messages %}}{SHOWN}{{% endfor %}}"
)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (chat("system:s", "user:a", "user:b"), "system:s;user:a\n\nb;"),
        (chat("assistant:a", "user:b"), "user:...;assistant:a;user:b;"),
        (chat("user:a", "assistant:", "user:b"), "user:a;assistant:...;user:b;"),
        (chat("user:a", "assistant:b", calling({}), result(0)), "user:a;assistant:b{};tool:result0;"),
        (chat("user:a", calling({}), result(0), "user:b"), "user:a;assistant:{};tool:result0;assistant:...;user:b;"),
        (chat("user:a", calling('{"cut'), "user:b"), "user:a;assistant:{};assistant:...;user:b;"),
    ],
)
def test_roles_take_turns_only_where_the_template_insists(engine, messages, expected):
    assert prompt(engine, ALTERNATING, messages, tools=[]) == expected
    plain = prompt(engine, f"{{% for m in messages %}}{SHOWN}{{% endfor %}}", messages, tools=[])
    assert plain.count(";") == len(messages)
    assert "..." not in plain


def test_a_system_message_outlasts_a_call_in_a_template_that_puts_it_in_the_last_question(engine):
    in_last = (
        "{% for m in messages if m.role != 'system' %}"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        f"user:{{{{ messages[0].content }}}}\n\n{{{{ m.content }}}};{{% else %}}{SHOWN}{{% endif %}}{{% endfor %}}"
    )
    first, second = (chat("system:s", "user:a", *rest) for rest in ((), (calling({}), result(0))))
    assert prompt(engine, in_last, second, tools=[]).startswith(prompt(engine, in_last, first, tools=[]))


def test_a_later_system_message_does_not_replace_the_first(engine):
    only_last = "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }};"
    only_last += f"{{% for m in messages if m.role != 'system' %}}{SHOWN}{{% endfor %}}"
    assert prompt(engine, only_last, chat("system:s", "user:a", "system:t"), tools=[]) == "s;user:a\n\nt;"


@pytest.mark.parametrize("reasoning", ["", "{{ m.reasoning }}"])
def test_text_beside_a_call_reaches_a_template_that_shows_only_the_call(engine, reasoning):
    either = template("{{ f.arguments | tojson }}", before=reasoning + "{{ m.content if not m.tool_calls }}")
    text = prompt(engine, either, [*HI, calling({"code": "first"}, content="said"), result(0)])
    assert text.index("said") < text.index("first")


def test_a_result_without_its_call_and_an_answer_without_text_are_shown(engine):
    picky = "{% for m in messages if m.role != 'tool' or messages | selectattr('tool_calls') | list %}"
    messages = [*HI, {"role": "assistant", "content": None}, result(0)]
    text = prompt(engine, picky + "{{ m.role + ':' + m.content }};{% endfor %}", messages, tools=[])
    assert text == "user:Hi;assistant:;user:result0;"


def test_an_answer_may_quote_a_header_that_the_template_refuses(engine):
    header = "<|channel|>final<|message|>"
    picky = f"{{% for m in messages if '{header}' in m.content %}}{{{{ raise_exception('tags') }}}}{{% endfor %}}"
    messages = chat("user:a", f"assistant:See {header}", "user:b")
    assert f"See {header}" in prompt(engine, picky + FAMILIES["gpt_oss"].template, messages)


def test_what_a_templates_own_notation_lacks_is_shown_in_the_descriptions(engine):
    notation = (
        "{% for t in tools %}{{ t.function.name }} {{ t.function.description }}"
        "{% for name, p in t.function.parameters.properties.items() if name != 'description' %}"
        "|{{ name }} {{ p.type }} {{ p.description }}{{ ' =' + p.default if p.default is defined }}"
        "{% endfor %}{% endfor %}"
    )
    properties = {"a": {"type": "string", "description": "A"}, "b": {"$ref": "#/$defs/b"}, "description": {}}
    properties["c"] = {"enum": [1], "default": 1}
    function = {"name": "f", "parameters": {"properties": properties, "$defs": {"b": {"type": "integer"}}}}
    assert prompt(engine, template(tools=notation), tools=[{"function": function}]).split("<")[0].split("|") == [
        "f More of its parameters' JSON schema: "
        '{"$defs": {"b": {"type": "integer"}}, "properties": {"description": {}}}',
        "a string A",
        'b integer JSON schema: {"$ref": "#/$defs/b"}',
        'c number JSON schema: {"enum": [1], "default": 1}',
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"function": {"name": "f", "parameters": "{}"}}]},
        {"tools": [{"function": {"name": ["f"]}}]},
        {"messages": [*HI, {"role": "assistant", "tool_calls": [{"function": "f"}]}]},
    ],
)
def test_a_malformed_tool_or_call_is_refused(engine, fields):
    with pytest.raises(QinferError, match="must be"):
        engine.start_chat("glm", **fields)
