"""Offers every kind of the Responses API's tools as a plain function, which is all that chat templates know."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..chat_protocol import MOST_TOOLS
from ..errors import ApiError
from ..replies import Json
from ..transcript import function_tool
from .protocol import ResponsesTool, SingleTool

INPUT = "input"  # the one parameter of a custom tool


class Origin(NamedTuple):
    """What the client calls a function."""

    namespace: str
    name: str
    is_custom: bool


def flat_name(namespace: str, name: str) -> str:
    return name if namespace in ("", "functions") else f"{namespace.removesuffix('__')}__{name}"


def flatten(tools: Iterable[ResponsesTool]) -> tuple[list[Json], dict[str, Origin]]:
    """Return the functions, and the origin of each by its name."""
    functions, origins = dict[str, Json](), dict[str, Origin]()
    for namespace, introduction, tool in _singles(tools):
        if not tool.name:
            raise ApiError(400, 'A tool has no name. Give it as {"type": "function", "name": ..., ...}.', "tools")
        name, origin = flat_name(namespace, tool.name), Origin(namespace, tool.name, tool.type == "custom")
        if origins.setdefault(name, origin) != origin:
            raise ApiError(400, f"Two tools would both be shown to the model as {name}. Rename one.", "tools")
        description = "\n".join(filter(None, (introduction, tool.description)))
        parameters = _one_text(tool.format or {}) if origin.is_custom else tool.parameters
        functions[name] = function_tool(name, description, parameters, tool.strict)
    if len(functions) > MOST_TOOLS:
        raise ApiError(400, f"There are {len(functions)} tools. Send at most {MOST_TOOLS}.", "tools")
    return list(functions.values()), origins


def _singles(tools: Iterable[ResponsesTool]) -> Iterator[tuple[str, str | None, SingleTool]]:
    """Yield each tool with its namespace. A namespace's description may be long, so only its first tool gets it."""
    for tool in tools:
        if tool.type in ("function", "custom"):
            yield "", None, tool
        elif tool.type == "namespace":
            yield from ((tool.name or "", None if at else tool.description, each) for at, each in enumerate(tool.tools))


def _one_text(given_format: Json) -> Json:
    description = "The whole input of the tool."
    if grammar := given_format.get("definition"):
        description += f" It must follow this {given_format.get('syntax', '')} grammar:\n{grammar}"
    return {
        "type": "object",
        "properties": {INPUT: {"type": "string", "description": description}},
        "required": [INPUT],
    }
