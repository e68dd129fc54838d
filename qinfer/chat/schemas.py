"""The little that has to be read from a tool's JSON schema, for formats that write values without their types."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from .request import Schema

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
# Some templates print Python's spellings, and so their models write them.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MOST_VISITED = 256


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def key_of(step: str) -> str:
    """Return the key that a step of a `$ref` names."""
    return unquote(step).replace("~1", "/").replace("~0", "~")


def referred_to(root: Schema, reference: str) -> Any:
    """Return the part of the schema that a `$ref` names, or None."""
    found: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        found = found.get(key_of(step)) if isinstance(found, Mapping) else None
    return found


def types_of_parameter(root: Schema, name: str) -> set[str]:
    """Return the types that a parameter may have. It is empty if the schema does not say, or is malformed."""
    objects, types = list(_alternatives(root, [root])), set[str]()
    listed = (each.get("properties") for each in objects)
    own = [properties[name] for properties in listed if isinstance(properties, Mapping) and name in properties]
    for schema in _alternatives(root, own or [each.get("additionalProperties") for each in objects]):
        types.update(map(str, _listed(schema.get("type"))))
        types.update(map(type_of, [schema["const"]] if "const" in schema else _listed(schema.get("enum"))))
        types.update(["null"] if schema.get("nullable") else [])
    return types - {"integer"} if "number" in types else types


def _alternatives(root: Schema, waiting: list[Any]) -> Iterator[Schema]:
    """Yield these schemas, and those that they refer to or combine."""
    for _ in range(_MOST_VISITED):  # references may form a cycle
        if not waiting:
            return
        if isinstance(schema := waiting.pop(), Mapping):
            yield schema
            waiting += [
                each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema.get(key))[:_MOST_VISITED]
            ]
            waiting += [referred_to(root, str(schema["$ref"]))] if "$ref" in schema else []


def as_json(raw: str, types: set[str]) -> str:
    """Return the JSON of a value that was written without quotes, if it is a string."""
    with suppress(ValueError, RecursionError):
        value = json.loads(PYTHON_WORDS.get(raw.strip(), raw), strict=False)
        is_listed = type_of(value) in types or (type(value) is int and "integer" in types)
        if type_of(value) != "string" and ("string" not in types or is_listed):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return json.dumps(raw, ensure_ascii=False)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
