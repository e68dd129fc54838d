"""Turns a request's format into a grammar for llguidance, and refuses one that the worker could not follow."""

import functools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.structured_outputs import StructuredOutputsParams
from ..config.validation import refuse
from ..loaders import QinferError, first_line
from ..text.tokenizer import Tokenizer
from ..worker.grammar import Grammar
from ..worker.vocabulary import Vocabulary

MOST_CHARACTERS = 256 << 10
# With no limit, a model that is unsure what to write may write whitespace until its tokens run out.
_WHITESPACE = r"[ \t\n\r]{1,40}"
# llguidance refuses these keywords even where they rule out nothing. Zod writes the first for every record.
_NO_LIMITS = {"propertyNames": {"type": "string"}, "uniqueItems": False}
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")


class Grammars:
    """Compiles formats for one model. Nothing is read or started until a request needs it."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.vocabulary: Vocabulary | None = None
        self._reading, self._trying = threading.Lock(), threading.Lock()
        self._trials: subprocess.Popen[str] | None = None
        self._try_out = functools.lru_cache(maxsize=32)(self._ask_for_trial)

    def read_vocabulary(self, tokenizer: Tokenizer) -> Vocabulary:
        with self._reading:
            self.vocabulary = self.vocabulary or _vocabulary_of(tokenizer, self._vocab_size)
            return self.vocabulary

    def compile(self, asked: StructuredOutputsParams, tokenizer: Tokenizer) -> Grammar:
        source = _source_of(asked)
        text, fault = self._try_out(self.read_vocabulary(tokenizer), *source)
        if fault:
            raise QinferError(f"structured_outputs cannot be used: {fault:.300}. Change or simplify it.")
        start, end, after_end, header = asked._reasoning
        start_ids, after_end_ids, header_ids = (
            tuple(tokenizer.encode(each, add_special_tokens=False)) for each in (start, after_end + header, header)
        )
        return Grammar(text, start_ids, end.encode(), after_end_ids, header_ids)

    def close(self) -> None:
        trials, self._trials = self._trials, None
        if trials:
            # Its trial, if one is running, ends within a second.
            with suppress(OSError), trials:
                trials.kill()

    def _ask_for_trial(self, vocabulary: Vocabulary, kind: str, text: str) -> tuple[str, str]:
        with self._trying:
            try:
                lines: list[object] = [[kind, text]]
                if not self._trials or self._trials.poll() is not None:
                    self.close()
                    self._trials, lines = _start_trials(), [vocabulary.tokenizer_arguments, *lines]
                requests, answers = self._trials.stdin, self._trials.stdout
                assert requests
                assert answers
                print(*map(json.dumps, lines), sep="\n", file=requests, flush=True)
                grammar, fault = json.loads(answers.readline())
                return grammar, fault
            except BaseException as error:
                self.close()  # or the next grammar would get this one's answer
                if isinstance(error, OSError | ValueError):
                    raise QinferError("The process that checks structured_outputs failed. Try again.") from None
                raise


def _start_trials() -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        text=True,
        start_new_session=True,  # Ctrl-C is for the caller
    )


def _vocabulary_of(tokenizer: Tokenizer, size: int) -> Vocabulary:
    inner = tokenizer.inner
    if not hasattr(inner, "backend_tokenizer"):
        raise QinferError("This request needs a tokenizer that has a tokenizer.json. Name one with --tokenizer.")
    special = frozenset(token for token, added in inner.added_tokens_decoder.items() if added.special)
    known = frozenset(inner.get_vocab().values())
    # If no token stands for the end, one past all the others does.
    end = min(tokenizer.end_tokens, default=max(size, max(known) + 1))
    padding = frozenset(range(size)) - known
    return Vocabulary(inner.backend_tokenizer.to_str(), size, max(size, max(known) + 1, end + 1), end, special, padding)


def _source_of(asked: StructuredOutputsParams) -> tuple[str, str]:
    """Return the arguments for `llguidance.grammar_from`."""
    if asked.regex is not None:
        return "regex", _within_limit(asked.regex)
    if asked.grammar is not None:
        return "grammar", _within_limit(asked.grammar)
    if asked.choice is not None:
        # One terminal, since the parser allows only so many alternatives at one place.
        choices = " | ".join(map(quoted, asked.choice))
        return "lark", _within_limit(f"start: CHOICE\nCHOICE: {choices}")
    return "json", schema_text(asked)


def quoted(text: str) -> str:
    """Return a literal of Lark. It is JSON's, except that it cannot hold a DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def schema_text(asked: StructuredOutputsParams) -> str:
    """Return a JSON format as llguidance takes it, with its options in it."""
    options: Any = {"whitespace_pattern": _WHITESPACE if asked.whitespace_pattern is None else asked.whitespace_pattern}
    if asked.disable_any_whitespace:
        options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    try:
        schema = _schema(asked)
        return _within_limit(_compact(schema | {"x-guidance": options | schema.get("x-guidance", {})}))
    except QinferError:
        raise
    # Python's JSON and pydantic raise errors of many kinds.
    except Exception as error:
        raise QinferError(f"structured_outputs has no valid JSON schema: {first_line(error):.300}.") from None


def _schema(asked: StructuredOutputsParams) -> dict[str, Any]:
    given: Any = {"type": "object"} if asked.json is None else asked.json
    given = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    schema = json.loads(
        _within_limit(given.removeprefix("\ufeff") if isinstance(given, str) else _compact(dict(given)))
    )
    if not isinstance(schema, dict):
        refuse("A JSON schema", schema, "an object")
    for each in _subschemas(schema):
        for key in [key for key, value in _NO_LIMITS.items() if each.get(key) == value]:
            del each[key]
        if asked.disable_additional_properties and each.keys() & {"properties", "patternProperties"}:
            each.setdefault("additionalProperties", False)
    return schema


def _compact(value: object) -> str:
    return json.dumps(value, allow_nan=False, separators=(",", ":"))


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        yield from _subschemas([schema[key] for key in _HOLD_SCHEMAS if key in schema])
        for named in map(schema.get, _HOLD_SCHEMAS_BY_NAME):
            yield from _subschemas(list(named.values()) if isinstance(named, dict) else None)


def _within_limit(text: str) -> str:
    if len(text) > MOST_CHARACTERS:
        raise QinferError(
            f"structured_outputs has {len(text)} characters, and the limit is {MOST_CHARACTERS}. Make it smaller."
        )
    return text
