"""Reads a call's arguments in each family's syntax, and passes them on as JSON text while they come."""

import json

from .formats import BareKeys, CallFormat, Tags
from .request import Schema
from .scanner import Reading, Scanner, Sink
from .schemas import PYTHON_WORDS, as_json, types_of_parameter


def arguments_begin(scanner: Scanner, calls: CallFormat) -> Reading[bool]:
    if isinstance(calls.arguments, Tags):
        return (yield from scanner.sees(calls.arguments.before_key)) or (yield from scanner.sees(calls.after_arguments))
    return (yield from scanner.sees("{"))


def read_arguments(scanner: Scanner, calls: CallFormat, schema: Schema, sink: Sink) -> Reading[bool]:
    """Return whether the arguments came to their end."""
    yield from scanner.skip_spacing()
    match calls.arguments:
        case Tags() as tags:
            return (yield from _read_tags(scanner, tags, calls.after_arguments, schema, sink))
        case BareKeys(quote):
            return (yield from _read_bare_keys(scanner, quote, calls.after_arguments, sink))
    return (yield from scanner.json_value(sink))


def _read_tags(scanner: Scanner, tags: Tags, ending: str, schema: Schema, sink: Sink) -> Reading[bool]:
    separator = ""
    sink("{")
    while (yield from scanner.take(tags.before_key)):
        key, (after_key, _, before_value) = list[str](), tags.after_key.partition("\n")
        if not (yield from scanner.until((after_key,), key.append)):
            return False
        yield from scanner.take(before_value)
        yield from scanner.take_exactly(tags.padding)
        name = "".join(key).strip()
        sink(f"{separator}{_quoted(name)}: ")
        separator, types = ", ", types_of_parameter(schema, name)
        if types == {"string"}:
            sink('"')
            if not (yield from _read_value(scanner, tags, ending, _escaping(sink))):
                return False
            sink('"')
        else:
            pieces: list[str] = []
            if not (yield from _read_value(scanner, tags, ending, pieces.append)):
                return False
            sink(as_json("".join(pieces), types))
        scanner.ran_out = False
    # Without its ending, the call may lack arguments that were still to come.
    if not (yield from scanner.sees(ending)) and scanner.ran_out:
        scanner.at = len(scanner.text)
        return False
    sink("}")
    return True


def _read_value(scanner: Scanner, tags: Tags, ending: str, sink: Sink) -> Reading[bool]:
    """A value may hold its own closing tag. That ends it only if the next key, or the end of the call, follows."""
    while mark := (yield from scanner.until((tags.padding + tags.after_value, tags.after_value), sink)):
        scanner.ran_out = False
        if (yield from scanner.sees(tags.before_key)) or (yield from scanner.sees(ending)) or scanner.ran_out:
            return True
        sink(mark)
    return False


def _read_bare_keys(scanner: Scanner, quote: str, ending: str, sink: Sink) -> Reading[bool]:
    depth = 0
    while True:
        pieces: list[str] = []
        mark = yield from scanner.until((quote, ending, *"{}[],:"), pieces.append)
        word = "".join(pieces).strip()
        sink(_quoted(word.strip('"')) if word and mark == ":" else PYTHON_WORDS.get(word, word))
        if mark in ("", ending):
            scanner.at -= len(mark)
            return False
        if mark == quote:
            sink('"')
            if not (yield from scanner.until((quote,), _escaping(sink))):
                return False
            sink('"')
            continue
        sink(f"{mark} " if mark in ",:" else mark)
        depth += (mark in "{[") - (mark in "}]")
        if not depth:
            return True


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaping(sink: Sink) -> Sink:
    return lambda text: sink(_quoted(text)[1:-1])
