"""The fields by which a request asks for JSON, a regex, choices or a grammar, in each server's spelling."""

from collections.abc import Mapping
from typing import Any

from .errors import ApiError

# For each of the plain ones, its key in `structured_outputs`. The last two are llama.cpp's.
_KEYS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "grammar": "grammar",
}
# The Responses API and Anthropic's have a format like `response_format`, in the first two or as the third.
_HOLDERS = ("text", "output_config")
FORMAT_FIELDS = (*_HOLDERS, "output_format", "response_format", "structured_outputs", *_KEYS)


def asked_format(fields: Mapping[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """Return the field that asks for a format, and the `structured_outputs` that it stands for."""
    asked = [(name, found) for name in FORMAT_FIELDS if (found := _read(name, fields.get(name)))]
    if not asked:
        return None
    name, outputs = asked[0]
    if others := [other for other, found in asked if found != outputs]:
        raise ApiError(400, f"{name} and {others[0]} ask for different formats. Leave one out.", others[0])
    spacing = fields.get("guided_whitespace_pattern")
    return name, outputs | {"whitespace_pattern": spacing} if spacing else outputs


def _read(name: str, value: Any) -> dict[str, Any] | None:
    if name in _HOLDERS and value:
        value = value.format
    if value in (None, "", []):
        return None
    if name in _KEYS:
        return {_KEYS[name]: value}
    if name == "structured_outputs":  # clients send it with every key null or false
        return {key: each for key, each in value.items() if each not in (None, False)}
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
    place = f"{name}.format" if name in _HOLDERS else name
    inner = '"json_schema": {"name": ..., "schema": {...}}' if name == "response_format" else '"schema": {...}'
    message = f'{place} must be {{"type": "text"}}, {{"type": "json_object"}}, or {{"type": "json_schema", {inner}}}.'
    raise ApiError(400, message, name)
