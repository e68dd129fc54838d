"""The OpenAPI document and its page. They are made from the routes and bodies that serve the requests."""

import functools
from collections.abc import Sequence

from fastapi import Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from pydantic.json_schema import models_json_schema

from .errors import json_response
from .replies import Json
from .service import Route

_DESCRIPTION = (
    "A parameter that is not listed is refused, unless it is null, switched off, a label, or another server's name for "
    "one that is listed. Responses and errors have the shapes of the API that the route belongs to."
)
_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


def describing_routes(routes: Sequence[Route], version: str, needs_key: bool) -> list[Route]:
    made = functools.cache(lambda: _document(routes, version, needs_key))

    async def document(request: Request) -> Response:
        return json_response(made())

    async def page(request: Request) -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title="qinfer")

    return [Route("/openapi.json", "Describe the routes", document), Route("/docs", "Show the routes", page)]


def _document(routes: Sequence[Route], version: str, needs_key: bool) -> Json:
    bodies = dict.fromkeys(route.body for route in routes if route.body)
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths = {}
    for route in routes:
        answered = {"description": "The answer", "content": {kind: {} for kind in route.media_types}}
        refused = {"description": "An error that names its cause", "content": {"application/json": {}}}
        operation: Json = {"summary": route.summary, "responses": {"200": answered, "default": refused}}
        if route.body:
            content = {"application/json": {"schema": references[route.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        if "{name:path}" in route.path:
            operation["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
        if needs_key and route.path != "/health":
            operation["security"] = [{name: []} for name in _SCHEMES]
        paths[route.path.replace(":path", "")] = {route.method.lower(): operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "qinfer", "version": version, "description": _DESCRIPTION},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": _SCHEMES},
    }
