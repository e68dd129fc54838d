"""The server's own settings, checked before anything loads."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..loaders import QinferError, first_line, user_path
from ..text.encoding import decode_text
from .chat_protocol import is_template_variable

# vLLM's and Aphrodite's variables count too, so that a server that migrates to qinfer still requires its key.
_KEY_VARIABLES = ("QINFER_API_KEY", "VLLM_API_KEY", "APHRODITE_API_KEY")
# A page that was opened from a file has the origin "null".
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^\s/*]+")


@dataclass(frozen=True, slots=True)
class ServerSettings:
    host: str
    port: int
    model_names: tuple[str, ...]  # responses give the first
    chat_template: str | None
    most_sequences: int  # running or waiting
    api_keys: tuple[str, ...] = field(repr=False)
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    cors: Mapping[str, Any] = field(default_factory=dict)  # the arguments of Starlette's middleware, if it is wanted
    leaves_reasoning_in_text: bool = False


def find_api_keys(given: Sequence[str]) -> tuple[str, ...]:
    if not given:
        return tuple(filter(None, (os.environ.get(name, "").strip() for name in _KEY_VARIABLES)))[:1]
    if not all(keys := tuple(key.strip() for key in given)):
        raise QinferError("--api-key has an empty key. Give a key, or leave the flag out.")
    return keys


def read_cors(origins: str | None, methods: str, headers: str, allows_credentials: bool) -> dict[str, Any]:
    """Read vLLM's four flags. With no origins, no other site's page may use the server."""
    listed = [each.lower().removesuffix("/") for each in _read_list("--allowed-origins", origins or "")]
    if wrong := [each for each in listed if not _ORIGIN.fullmatch(each)]:
        raise QinferError(
            f"--allowed-origins has {wrong[0]:.80}, which is no origin. Give * or one such as http://localhost:3000."
        )
    cors = {
        "allow_origins": listed,
        "allow_methods": _read_list("--allowed-methods", methods.upper()),
        "allow_headers": _read_list("--allowed-headers", headers),
        "allow_credentials": allows_credentials,
    }
    return cors if listed else {}


def _read_list(flag: str, given: str) -> list[str]:
    """Read a JSON list, as vLLM takes it, or words with commas between them."""
    if not given.lstrip().startswith("["):
        return given.replace(",", " ").split()
    with suppress(ValueError, RecursionError):
        if all(isinstance(each, str) for each in json.loads(given)):
            return list(json.loads(given))
    raise QinferError(f"""{flag} is not a JSON list of strings. An example is '["*"]', with both kinds of quotes.""")


def read_template_variables(given: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(given), dict) and all(map(is_template_variable, found, found.values())):
            return found
    raise QinferError(
        "--default-chat-template-kwargs must be a JSON object of the template's variables, with plain values. "
        """An example is '{"enable_thinking": false}'."""
    )


def read_chat_template(given: str) -> str:
    """Return the template that --chat-template gives: a file's name or, as in vLLM, the template itself."""
    try:
        template = decode_text(user_path(given).read_bytes(), given)
    except OSError as error:
        if "{{" not in given and "{%" not in given:
            raise QinferError(f"Cannot read --chat-template {given}: {error.strerror}. Give a Jinja file.") from None
        template, given = given, "--chat-template"
    if re.search(r'"chat_template"\s*:', template):
        template = _template_in_json(template, given)
    if not isinstance(template, str) or "messages" not in template:
        raise QinferError(f"{given} is no chat template: it makes no use of `messages`. Give a Jinja template.")
    _check_syntax(template, given)
    return template


def _template_in_json(text: str, source: str) -> Any:
    """Return the template in a tokenizer_config.json or a chat_template.json, which may list several by name."""
    try:
        found = json.loads(text)["chat_template"]
        return {each["name"]: each["template"] for each in found}["default"] if isinstance(found, list) else found
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise QinferError(
            f"Cannot take the default chat_template from the JSON in {source} ({error}). Correct it."
        ) from None


def _check_syntax(template: str, source: str) -> None:
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)
    # Compiling a template may fail in any way.
    except Exception as error:
        line = f" in line {number}" if (number := getattr(error, "lineno", None)) else ""
        raise QinferError(f"{source} is not valid Jinja{line} ({first_line(error)}). Correct it.") from None
