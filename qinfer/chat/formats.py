"""How each family marks its reasoning and its tool calls. The parser and the grammars both work from these tables."""

# ruff: noqa: RUF001  # DeepSeek's markers have full-width bars

from dataclasses import dataclass, field, fields, is_dataclass


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """Newlines beside the markers are padding: the template writes them, and they are no part of the reasoning."""

    opening: str
    closing: str


@dataclass(frozen=True, slots=True)
class Tags:
    """Arguments as a list of keys and values. A string is written as it is, and any other value as JSON."""

    before_key: str
    after_key: str
    after_value: str
    padding: str = ""  # on both sides of a value


@dataclass(frozen=True, slots=True)
class BareKeys:
    """Arguments like JSON, but with no quotes on keys, and with strings as they are between two markers."""

    quote: str


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """Calls are written as `opening`, a call, `between`, another call, `closing`. A newline stands for any spacing.

    A call is `before_name`, the name, `after_name`, the arguments, `after_arguments`. If `arguments_key` is set, it
    is a JSON object instead, with "name" and that key.
    """

    signs: tuple[str, ...]  # a template that has all of these uses this format
    opening: str
    between: str | None  # None if there is one call in a turn
    closing: str = ""
    arguments_key: str = ""
    before_name: str = ""
    after_name: str = ""
    arguments: Tags | BareKeys | None = None  # None is JSON
    after_arguments: str = ""
    may_be_bare: bool = False  # an answer may be a call with no `opening`
    may_lack_opening: bool = False  # the model often forgets it, and begins with `before_name`
    before_id: str = ""  # the model may write an id of its own after the name
    has_short_ids: bool = False  # ids in the history must be 9 letters or digits
    padding: str = "\n"  # what the template puts between the text and the calls


@dataclass(frozen=True, slots=True, kw_only=True)
class Channels:
    """An answer is a series of messages, and each one's header says what it holds."""

    signs: tuple[str, ...]
    reasoning: ReasoningFormat  # from the first header to the start of the next
    text_header: str
    call_header: str
    calls: CallFormat  # within a message. With no `opening`, the message holds only the arguments
    ends: tuple[str, ...]
    efforts: dict[str, str] = field(default_factory=dict)  # for the levels that the model does not know
    start: str = "<|start|>assistant"
    body: str = "<|message|>"


THINK = ReasoningFormat("<think>\n", "\n</think>\n\n")
# The other formats, by a sign of them in the template.
REASONING_FORMATS = {
    "<|channel>thought": ReasoningFormat("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]"),  # Magistral and Ministral 3
    "<arg_key>": ReasoningFormat("\n<think>", "</think>\n"),  # GLM
}

_NEXT_TOOL_CALL = "\n</tool_call>\n<tool_call>\n"
HERMES = CallFormat(
    signs=("<tool_call>", "</tool_call>", "arguments"),
    opening="<tool_call>\n",
    between=_NEXT_TOOL_CALL,
    closing="\n</tool_call>",
    arguments_key="arguments",
)

# The first whose signs are all in the template is taken.
CALL_FORMATS = {
    "qwen3_coder": CallFormat(
        signs=("<tool_call>", "<function=", "<parameter="),
        opening="<tool_call>\n",
        between=_NEXT_TOOL_CALL,
        closing="\n</tool_call>",
        before_name="<function=",
        after_name=">\n",
        arguments=Tags("<parameter=", ">", "</parameter>", padding="\n"),
        after_arguments="</function>",
        may_lack_opening=True,
    ),
    "glm": CallFormat(
        signs=("<tool_call>", "<arg_key>"),
        opening="<tool_call>",
        between="\n<tool_call>",
        after_name="\n",
        arguments=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
        after_arguments="</tool_call>",
    ),
    "gemma4": CallFormat(
        signs=("<|tool_call>",),
        opening="<|tool_call>",
        between="<|tool_call>",
        before_name="call:",
        arguments=BareKeys('<|"|>'),
        after_arguments="<tool_call|>",
    ),
    "mistral": CallFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"),
        opening="[TOOL_CALLS]",
        between="[TOOL_CALLS]",
        after_name="[ARGS]",
        before_id="[CALL_ID]",
        has_short_ids=True,
        padding="",
    ),
    "mistral_list": CallFormat(
        signs=("[TOOL_CALLS]",),
        opening="[TOOL_CALLS]\n[",
        between=", ",
        closing="]",
        arguments_key="arguments",
        has_short_ids=True,
        padding="",
    ),
    "deepseek_v3": CallFormat(
        signs=("<｜tool▁calls▁begin｜>", "```json"),
        opening="<｜tool▁calls▁begin｜>",
        between="\n",
        closing="<｜tool▁calls▁end｜>",
        before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name="\n```json\n",
        after_arguments="\n```<｜tool▁call▁end｜>",
        padding="",
    ),
    "deepseek_v31": CallFormat(
        signs=("<｜tool▁calls▁begin｜>",),
        opening="<｜tool▁calls▁begin｜>",
        between="",
        closing="<｜tool▁calls▁end｜>",
        before_name="<｜tool▁call▁begin｜>",
        after_name="<｜tool▁sep｜>",
        after_arguments="<｜tool▁call▁end｜>",
        padding="",
    ),
    "phi4_mini": CallFormat(
        signs=("<|tool|>", "<|/tool|>"),
        opening="<|tool_call|>[",
        between=", ",
        closing="]<|/tool_call|>",
        arguments_key="arguments",
        padding="",
    ),
    "granite3": CallFormat(
        signs=("<|tool_call|>", "<|start_of_role|>"),
        opening="<|tool_call|>[",
        between=", ",
        closing="]",
        arguments_key="arguments",
        padding="",
    ),
    "hermes": HERMES,
    "llama3": CallFormat(
        signs=("<|start_header_id|>", '"parameters"'),
        opening="<|python_tag|>",
        between=None,
        arguments_key="parameters",
        may_be_bare=True,
    ),
}

CHANNEL_FORMATS = {
    "gpt_oss": Channels(
        signs=("<|channel|>", "<|message|>"),
        reasoning=ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        text_header="<|channel|>final<|message|>",
        call_header="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        calls=CallFormat(signs=(), opening="", between=None),
        ends=("<|end|>", "<|call|>", "<|return|>"),
        efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
    ),
    "muse_glimmer": Channels(
        signs=("<atem:invoke", "<|message|>"),
        reasoning=ReasoningFormat(" to=self<|message|>", "<|eom|><|start|>assistant"),
        text_header=" to=user<|message|>",
        call_header=" to={name}<|message|>",
        calls=CallFormat(
            signs=(),
            opening="<atem:function_calls>\n",
            between="\n",
            closing="\n</atem:function_calls>",
            before_name='<atem:invoke name="',
            after_name='">\n',
            arguments=Tags('<atem:parameter name="', '">', "</atem:parameter>"),
            after_arguments="</atem:invoke>",
        ),
        ends=("<|eom|>", "<|eot|>"),
        efforts={"none": "low", "minimal": "low", "max": "xhigh"},
    ),
}


@dataclass(frozen=True, slots=True)
class Format:
    reasoning: ReasoningFormat
    calls: CallFormat | None = None
    channels: Channels | None = None


def format_of(template: str) -> Format:
    """Tell a model's format by its chat template. Its type would not do: Qwen3 and Qwen3-Coder share one."""
    for channels in CHANNEL_FORMATS.values():
        if all(sign in template for sign in channels.signs):
            return Format(channels.reasoning, channels.calls, channels)
    # Many models write <think> although their template does not mention it.
    reasoning = next((each for sign, each in REASONING_FORMATS.items() if sign in template), THINK)
    calls = (each for each in CALL_FORMATS.values() if all(sign in template for sign in each.signs))
    return Format(reasoning, next(calls, None))


def markers_in(part: object) -> str:
    """Return all the text of a format, in which to look for special tokens."""
    if is_dataclass(part):
        part = tuple(getattr(part, each.name) for each in fields(part) if each.name != "signs")
    return "\n".join(map(markers_in, part)) if isinstance(part, tuple) else part if isinstance(part, str) else ""
