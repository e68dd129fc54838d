"""For each family: a short template that writes what the real one writes, and an answer with reasoning and calls."""

# ruff: noqa: RUF001  # DeepSeek's markers have full-width bars

from typing import NamedTuple

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "edit",
            "parameters": {
                "type": "object",
                "properties": {
                    "code": {"type": "string"},
                    "line": {"type": "integer", "minimum": 1, "maximum": 99},
                    "label": {"anyOf": [{"$ref": "#/$defs/label"}, {"type": "null"}]},
                    "more": {"type": "object", "properties": {"on": {"type": "array", "items": {"type": "boolean"}}}},
                },
                "required": ["code"],
                "additionalProperties": False,
                "$defs": {"label": {"type": "string", "enum": ["12", "b"]}},
            },
        },
    },
    {"type": "function", "function": {"name": "now"}},
]
CODE = '  if a<b:\n    say("é日 </tool_call> } \\\\")\n'
# These are not in the order of the schema.
ARGUMENTS = {"line": 7, "code": CODE, "label": "12", "more": {"on": [True, False]}}
CALLS = [("edit", ARGUMENTS), ("now", {})]

_JSON = r'{"line": 7, "code": "  if a<b:\n    say(\"é日 </tool_call> } \\\\\")\n", "label": "12", "more": {"on": [true, false]}}'  # noqa: E501
_RAW = {"line": "7", "code": CODE, "label": "12", "more": '{"on": [true, false]}'}
_OBJECTS = (f'{{"name": "edit", "arguments": {_JSON}}}', '{"name": "now", "arguments": {}}')
_VALUE = "{{ v if v is string else v | tojson }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have 9 letters') }}{% endif %}"
_ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
_LISTED = "{% if tools %}{{ tools | tojson }}{% endif %}"

SPECIAL = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|eom|>", "<|python_tag|>"]
SPECIAL += ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call|>", "<|/tool_call|>", "<|other|>"]
SPECIAL += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
ADDED += ["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"]


class Family(NamedTuple):
    template: str
    answer: str
    reasoning: str | None = None
    text: str | None = "Sure."
    calls: list = CALLS


def template(call="", *, before="{{ m.content }}", opening="", closing="", tools=_LISTED, prompt=""):
    calls = f"{opening}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}{closing}"
    text = (
        f"{tools}{{% for m in messages %}}<|start|>{{{{ m.role }}}}{{% if m.role == 'assistant' %}}{before}"
        f"{{% if m.tool_calls %}}{calls if call else ''}{{% endif %}}{{% else %}} {{{{ m.content }}}}{{% endif %}}</s>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|start|>assistant{prompt}{{% endif %}}"
    )
    return text.replace("%}\n", "%}{{ '\\n' }}")  # Jinja would drop such a newline


def _pairs(form):
    return "".join(form.format(key, value) for key, value in _RAW.items())


def _each(form):
    return "{% for k, v in f.arguments.items() %}" + form.format("{{ k }}", _VALUE) + "{% endfor %}"


_PARAMETER, _PAIR = "<parameter={}>\n{}\n</parameter>\n", "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"
_ATEM = '<atem:parameter name="{}">{}</atem:parameter>\n'
_INVOKE = ' to={0}<|message|><atem:function_calls>\n<atem:invoke name="{0}">\n{1}</atem:invoke>\n</atem:function_calls>'
_DEEP = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{}\n```json\n{}\n```<｜tool▁call▁end｜>"
_DEEP31 = "<｜tool▁call▁begin｜>{}<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
_DEEP_ENDS = {"opening": "<｜tool▁calls▁begin｜>", "closing": "<｜tool▁calls▁end｜>"}
_HERMES = "\n<tool_call>\n{}\n</tool_call>"
_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v.items() %}{{ k }}:{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% else %}{{ v | tojson | replace(' ', '') }}{% endif %}{% endmacro %}"
)

FAMILIES = {
    "hermes": Family(
        template(_HERMES.format(_OBJECT), before=_THINK + "{{ m.content }}", prompt=_SWITCH),
        "<think>\nHm.\n</think>\n\nSure." + "".join(map(_HERMES.format, _OBJECTS)),
        "Hm.",
    ),
    "smollm3": Family(
        template(tools="{% if xml_tools %}{{ xml_tools }} <think> <tool_call>arguments</tool_call>{% endif %}"),
        "<think>\nHm.\n</think>\nSure." + "".join(map(_HERMES.format, _OBJECTS)),
        "Hm.",
    ),
    "qwen3_coder": Family(
        template(
            _HERMES.format("<function={{ f.name }}>\n" + _each(_PARAMETER) + "</function>"),
            before=_THINK + "{{ m.content }}",
            prompt="<think>\n",
        ),
        "Hm.\n</think>\n\nSure."
        + _HERMES.format(f"<function=edit>\n{_pairs(_PARAMETER)}</function>")
        + _HERMES.format("<function=now>\n</function>"),
        "Hm.",
    ),
    "glm": Family(
        template(
            "\n<tool_call>{{ f.name }}\n" + _each(_PAIR) + "</tool_call>",
            before="\n<think>{{ m.reasoning }}</think>\n{{ m.content }}",
        ),
        f"\n<think>Hm.</think>\nSure.\n<tool_call>edit\n{_pairs(_PAIR)}</tool_call>\n<tool_call>now\n</tool_call>",
        "Hm.",
    ),
    "gemma4": Family(
        _GEMMA_VALUE
        + template(
            "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
            before="{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}{{ m.content }}",
        ),
        f'<|channel>thought\nHm.\n<channel|>Sure.<|tool_call>call:edit{{line:7,code:<|"|>{CODE}<|"|>,'
        'label:<|"|>12<|"|>,more:{on:[true,false]}}<tool_call|><|tool_call>call:now{}<tool_call|>',
        "Hm.",
    ),
    "mistral": Family(
        template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", tools=_LISTED + "[THINK][/THINK]."),
        f"[THINK]Hm.\n[/THINK]Sure.[TOOL_CALLS]edit[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
        "Hm.\n",
    ),
    "mistral_list": Family(
        template(_NINE + _OBJECT + "{{ ', ' if not loop.last }}", opening="[TOOL_CALLS][", closing="]"),
        f"Sure.[TOOL_CALLS][{', '.join(_OBJECTS)}]",
    ),
    "deepseek_v3": Family(
        template(
            _DEEP.format("{{ f.name }}", "{{ '' + f.arguments }}") + "{{ '\\n' if not loop.last }}",
            tools="",
            **_DEEP_ENDS,
        ),
        f"Sure.<｜tool▁calls▁begin｜>{_DEEP.format('edit', _JSON)}\n{_DEEP.format('now', '{}')}<｜tool▁calls▁end｜>",
    ),
    "deepseek_v31": Family(
        template(_DEEP31.format("{{ f.name }}", "{{ f.arguments | tojson }}"), **_DEEP_ENDS),
        f"Sure.<｜tool▁calls▁begin｜>{_DEEP31.format('edit', _JSON)}{_DEEP31.format('now', '{}')}<｜tool▁calls▁end｜>",
    ),
    "phi4_mini": Family(
        template(tools="{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}"),
        f"Sure.<|tool_call|>[{', '.join(_OBJECTS)}]<|/tool_call|>",
    ),
    "granite3": Family(
        template(tools=_LISTED + "<|start_of_role|>Call with <|tool_call|>."),
        f"Sure.<|tool_call|>[{', '.join(_OBJECTS)}]",
    ),
    "llama3": Family(
        template(_ONE + _OBJECT.replace('"arguments"', '"parameters"'), tools=_LISTED + "<|start_header_id|>"),
        f'{{"name": "edit", "parameters": {_JSON}}}',
        text=None,
        calls=CALLS[:1],
    ),
    "gpt_oss": Family(
        template(
            "{% if loop.first %}<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>"
            "{{ f.arguments | tojson }}{% endif %}",
            before="{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('not both') }}{% endif %}"
            "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
            "{% if m.content %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
            tools="{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
            "{{ reasoning_effort }}",
        ),
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{_JSON}",
        "Hm.",
        None,
        CALLS[:1],
    ),
    "muse_glimmer": Family(
        template(
            _INVOKE.format("{{ f.name }}", _each(_ATEM)) + "{{ '<|eom|><|start|>assistant' if not loop.last }}",
            before="{% if m.reasoning %} to=self<|message|>{{ m.reasoning }}<|eom|><|start|>assistant{% endif %}"
            "{% if m.content %} to=user<|message|>{{ m.content }}{% endif %}",
        ),
        f" to=self<|message|>Hm.<|eom|><|start|>assistant{_INVOKE.format('edit', _pairs(_ATEM))}"
        f"<|eom|><|start|>assistant{_INVOKE.format('now', '')}",
        "Hm.",
        None,
    ),
}
