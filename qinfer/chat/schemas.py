"""The little that has to be read from a tool's JSON schema, for formats that write values without their types."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .request import Schema

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
# Some templates print Python's spellings, and so their models write them.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MOST_VISITED = 256


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def referred_to(root: Schema, reference: str) -> Any:
    """Return the part of the schema that a `$ref` names, or None."""
    found: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
    return found


def types_of_parameter(root: Schema, name: str) -> set[str]:
    """Return the types that a parameter may have. It is empty if the schema does not say, or is malformed."""
    properties, types = root.get("properties"), set[str]()
    waiting = [properties.get(name)] if isinstance(properties, Mapping) else []
    for _ in range(_MOST_VISITED):  # references may form a cycle
        if not waiting:
            break
        if not isinstance(schema := waiting.pop(), Mapping):
            continue
        types.update(str(each).replace("integer", "number") for each in _listed(schema.get("type")))
        types.update(map(type_of, [schema["const"]] if "const" in schema else _listed(schema.get("enum"))))
        types.update(["null"] if schema.get("nullable") else [])
        waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema.get(key))]
        waiting += [referred_to(root, str(schema["$ref"]))] if "$ref" in schema else []
    return types


def as_json(raw: str, types: set[str]) -> str:
    """Return the JSON of a value that was written without quotes, if it is a string."""
    with suppress(ValueError, RecursionError):
        value = json.loads(PYTHON_WORDS.get(raw.strip(), raw), strict=False)
        if type_of(value) != "string" and ("string" not in types or type_of(value) in types):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return json.dumps(raw, ensure_ascii=False)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
