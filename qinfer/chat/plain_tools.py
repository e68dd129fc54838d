"""Tools for a template that rewrites schemas in a notation of its own, and so drops some keywords or fails on them.

What such a template cannot show goes into a description, as JSON. Calls are still checked against the real schema.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from .request import Schema
from .schemas import types_of_parameter

_NOT_PLAIN = re.compile(r'"(\$ref|anyOf|oneOf|allOf|const)": |"type": \[')
_PLAIN_AT_TOP = ("type", "properties", "required", "additionalProperties", "title", "description", "$schema")
# Some templates take a parameter with such a name for the keyword.
_KEYWORDS = ("type", "description", "properties", "required", "nullable")


def plain_function(function: Mapping[str, Any], shows_any_name: bool) -> dict[str, Any]:
    root: Schema = function["parameters"]
    given = root.get("properties")
    properties = given if isinstance(given, Mapping) else {}
    unseen = {key: value for key, value in root.items() if key not in _PLAIN_AT_TOP}
    if not shows_any_name and (named := {key: properties[key] for key in _KEYWORDS if key in properties}):
        unseen["properties"] = named
    shown = {key: value for key, value in root.items() if key in _PLAIN_AT_TOP}
    shown["properties"] = {name: _plain_parameter(root, name, each) for name, each in properties.items()}
    description = _with_schema(function["description"], "More of its parameters' JSON schema", unseen)
    return {**function, "description": description, "parameters": shown}


def _plain_parameter(root: Schema, name: str, schema: object) -> Schema:
    if not isinstance(schema, Mapping):
        return {}
    # gpt-oss's template joins the default of an enum to a string.
    has_odd_default = "enum" in schema and not isinstance(schema.get("default", ""), str)
    if not (has_odd_default or _NOT_PLAIN.search(json.dumps(schema, default=str))):
        return schema
    rest = {key: value for key, value in schema.items() if key not in ("description", "title")}
    plain: dict[str, Any] = {"description": _with_schema(schema.get("description"), "JSON schema", rest)}
    if len(types := types_of_parameter(root, name) - {"null"}) == 1:
        plain["type"] = types.pop()
    return plain


def _with_schema(description: object, label: str, schema: Schema) -> str:
    note = f" {label}: {json.dumps(schema, ensure_ascii=False, default=str)}" if schema else ""
    return f"{description}{note}" if description else note.lstrip()
