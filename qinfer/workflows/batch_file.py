"""Reads the file of `qinfer run --batch`, by the rules that docs/cli.md states under "A file of prompts"."""

import dataclasses
import json
import logging
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..loaders import QinferError, user_path
from ..sampling_params import SamplingParams
from ..text.encoding import decode_text
from ..text.tokenizer import Message
from .answering import user_message

_log = logging.getLogger("qinfer")

_MOST_BYTES = 256 << 20
_GIVE_A_PROMPT = 'Give each line a form such as {"prompt": "Hi"} or {"messages": [{"role": "user", "content": "Hi"}]}.'
# These ask for more than one text in return.
_UNSUPPORTED_SAMPLING = {"n", "best_of", "logprobs", "prompt_logprobs"}
_SAMPLING = {each.name for each in dataclasses.fields(SamplingParams)} - _UNSUPPORTED_SAMPLING
# Fields of OpenAI's and vLLM's requests that would change the answer. They pass only if they are off.
_UNSUPPORTED = _UNSUPPORTED_SAMPLING | {
    *("tools", "functions", "response_format", "reasoning_effort", "top_logprobs", "echo"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "use_beam_search", "enable_thinking"),
    *("chat_template", "chat_template_kwargs", "continue_final_message", "documents", "suffix", "prompt_token_ids"),
    *("truncate_prompt_tokens", "add_generation_prompt", "add_special_tokens"),
}
# What these are by default depends on the template, so no value is off.
_NEVER_OFF = ("add_special_tokens", "enable_thinking")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "model")
_USUAL_LABELS = {"id", "custom_id", "metadata"}
# Files that were joined with `cat` have byte order marks between their lines.
_GAP, _GAP_IN_ARRAY = re.compile(r"[\s\ufeff]*"), re.compile(r"[\s,]*")


@dataclass(slots=True)
class Entry:
    """One prompt or conversation of the file, or the reason why a line is neither."""

    line: int
    messages: list[Message] = field(default_factory=list)
    is_raw: bool = False  # the prompt is continued as it is, with no chat template
    sampling: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, Any] = field(default_factory=dict)  # the other keys, which are copied to the answer
    error: str | None = None


def read_entries(name: str) -> list[Entry]:
    """Read a file, or stdin for "-". It is refused only if none of its lines can be answered."""
    source = "Standard input" if name == "-" else name
    entries = [_entry(line, value) for line, value in _records(decode_text(_read(name), source), source)]
    if not entries:
        raise QinferError(f"{source} holds no prompt. {_GIVE_A_PROMPT}")
    if all(entry.error for entry in entries):
        raise QinferError(f"Line {entries[0].line}: {entries[0].error}")
    if labels := sorted({key for entry in entries for key in entry.labels} - _USUAL_LABELS):
        _log.warning(f"These keys are copied to the answers, and have no other effect: {', '.join(labels):.200}.")
    return entries


def _read(name: str) -> bytes:
    try:
        with sys.stdin.buffer if name == "-" else user_path(name).open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise QinferError(f"Cannot read {name}: {error.strerror}. Give --batch a file of JSON lines.") from None
    if len(content) > _MOST_BYTES:
        raise QinferError(f"--batch takes at most {_MOST_BYTES >> 20} MiB. Split the file.")
    return content


def _records(text: str, source: str) -> list[tuple[int, Any]]:
    """Return each JSON value with its line. A line that is not JSON has the parser's error as its value."""
    try:
        records = list(_values(text, 0, len(text), _GAP))
        if len(records) == 1 and isinstance(whole := records[0][1], list) and not (whole and _is_chat(whole)):
            return list(_values(text, text.index("[") + 1, text.rindex("]"), _GAP_IN_ARRAY))
    except (ValueError, RecursionError) as error:
        # Where a value spans lines, nothing tells where the next one begins.
        if re.match(r"\s*[\[{]\s*\n|\s*\[\s*\{.*,\s*\n", text):
            raise QinferError(f"{source} is not valid JSON ({error}). Correct it.") from None
        lines = enumerate((line.lstrip("\ufeff") for line in text.split("\n")), 1)
        return [(number, _parsed(line)) for number, line in lines if line.strip()]
    return records


def _values(text: str, start: int, stop: int, gap: re.Pattern[str]) -> Iterator[tuple[int, Any]]:
    decoder, counted, line = json.JSONDecoder(strict=False), 0, 1
    while (found := gap.match(text, start)) and found.end() < stop:
        line, counted = line + text.count("\n", counted, found.end()), found.end()
        value, start = decoder.raw_decode(text, counted)
        yield line, value


def _parsed(line: str) -> Any:
    try:
        return json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        return error


def _entry(line: int, value: Any) -> Entry:
    entry = Entry(line)
    try:
        _fill(entry, value)
    except QinferError as error:
        entry.error = str(error)
    return entry


def _fill(entry: Entry, value: Any) -> None:
    if isinstance(value, Exception):
        cause = f"{value.msg} at column {value.colno}" if isinstance(value, json.JSONDecodeError) else value
        raise QinferError(f"It is not valid JSON ({cause}). {_GIVE_A_PROMPT}".replace(" at at ", " at "))
    fields = _fields(value)
    content = {key: fields.pop(key) for key in ("prompt", "messages") if key in fields}
    if not content and "text" in fields:
        content = {"prompt": fields.pop("text")}
    system = fields.pop("system", None)
    entry.sampling = {key: _whole_if_possible(fields.pop(key)) for key in list(fields) if key in _SAMPLING}
    unsupported = [key for key in list(fields) if key in _UNSUPPORTED and not _is_off(key, fields.pop(key))]
    entry.labels = fields

    if unsupported:
        raise QinferError(f'--batch does not support "{unsupported[0]}". Leave it out, or use `qinfer serve`.')
    SamplingParams(**entry.sampling)
    match list(content.values()):
        case [str(prompt)] if "prompt" in content:
            if not prompt.strip():
                raise QinferError("The prompt is empty. Give it some text.")
            entry.messages, entry.is_raw = [user_message(prompt)], _asks_for_a_completion(value)
        case [[_, *_] as messages] if _is_chat(messages):
            entry.messages = list(map(_checked_message, messages))
        case [_, _]:
            raise QinferError('It has both "prompt" and "messages". Leave one out.')
        case _:
            raise QinferError(f"It holds neither a prompt nor a conversation. {_GIVE_A_PROMPT}")
    if system:
        entry.messages.insert(0, {"role": "system", "content": system})


def _fields(value: Any) -> dict[str, Any]:
    """Return a record as an object without nulls. The keys that qinfer reads may be in any case."""
    if not isinstance(value, dict):
        return {"prompt": value}
    if isinstance(value.get("body"), dict):  # OpenAI's batch format
        value = {key: each for key, each in value.items() if key not in ("method", "url", "body")} | value["body"]
    known = {name: name for name in (*_SAMPLING, *_UNSUPPORTED, "prompt", "messages", "text", "system")}
    known["max_completion_tokens"] = "max_tokens"
    return {known.get(key.strip().lower(), key): each for key, each in value.items() if each is not None}


def _asks_for_a_completion(value: Any) -> bool:
    return isinstance(value, dict) and "body" in value and value.get("url") == "/v1/completions"


def _checked_message(message: Message) -> Message:
    """Most templates print any role as it is, or drop its message, so a misspelt one would pass unnoticed."""
    if (role := str(message["role"]).strip().lower()) not in _ROLES:
        raise QinferError(f'A message has the role {message["role"]!r:.40}. Use "system", "user" or "assistant".')
    if media := [key for key in ("images", "audio", "videos") if message.get(key)]:
        raise QinferError(f'A message has "{media[0]}", but only text is supported. Leave it out.')
    return {**message, "role": "system" if role == "developer" else role}


def _whole_if_possible(value: Any) -> Any:
    """pandas writes 5.0 for 5 in a column with gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_off(key: str, value: Any) -> bool:
    usual = {"n": 1, "best_of": 1, "response_format": {"type": "text"}, "add_generation_prompt": True}
    return bool(value == usual[key]) if key in usual else not value and key not in _NEVER_OFF


def _is_chat(values: list[Any]) -> bool:
    return all(isinstance(each, dict) and "role" in each for each in values)
