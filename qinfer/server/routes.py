"""Every route of the server, and the middleware around them."""

import importlib.metadata
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..engine.engine import Engine
from .chat_protocol import ChatBody, TokenizeBody
from .errors import ApiError, json_response
from .kobold.routes import kobold_routes
from .messages.routes import messages_routes
from .middleware import Guard
from .openapi import describing_routes
from .preprocess import Intake
from .protocol import CompletionBody, DetokenizeBody
from .responses.routes import responses_routes
from .service import Route, Service, refuse
from .settings import ServerSettings


def build_app(engine: Engine, settings: ServerSettings) -> ASGIApp:
    service, version = Service(engine, settings), importlib.metadata.version("qinfer")
    tokenize = "Turn a text or a chat into tokens"
    routes = [
        service.generating("/v1/chat/completions", "Answer a chat", ChatBody, Intake.chat),
        service.generating("/v1/completions", "Continue a text, or fill it in", CompletionBody, Intake.completions),
        *responses_routes(service),
        *messages_routes(service),
        *kobold_routes(service),
        service.computing("/tokenize", tokenize, TokenizeBody, Intake.tokenize),
        service.computing("/v1/tokenize", f"{tokenize}, at Aphrodite's path", TokenizeBody, Intake.tokenize),
        service.computing("/detokenize", "Turn tokens into text", DetokenizeBody, Intake.detokenize),
        service.computing(
            "/v1/detokenize", "Turn tokens into text, at Aphrodite's path", DetokenizeBody, Intake.detokenize
        ),
        *_informing_routes(service, engine, settings.model_names, version),
    ]
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), refuse))
    for route in (*routes, *describing_routes(routes, version, needs_key=bool(settings.api_keys))):
        app.add_route(route.path, route.handle, [route.method])
    origins = settings.cors.get("allow_origins", ())
    guarded = Guard(app, settings.api_keys, service.capacity, service.metrics.count_response, origins)
    # It goes outermost: a browser's preflight has no key, and a page must be able to read a refusal.
    return CORSMiddleware(guarded, **settings.cors) if settings.cors else guarded


def _informing_routes(service: Service, engine: Engine, names: tuple[str, ...], version: str) -> list[Route]:
    started = int(time.time())

    def card(name: str) -> dict[str, Any]:
        described = {"id": name, "object": "model", "created": started, "owned_by": "qinfer"}
        return described | {"max_model_len": engine.context}

    async def model(request: Request) -> Response:
        service.check_name(name := request.path_params["name"])
        return json_response(card(name))

    async def tokenizer_info(request: Request) -> Response:
        return json_response(service.intake.tokenizer_info())

    async def health(request: Request) -> Response:
        if engine.client.ending:
            raise ApiError(503, "The model has stopped.")
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    return [
        Route.telling("/v1/models", "List the model's names", {"object": "list", "data": list(map(card, names))}),
        Route("/v1/models/{name:path}", "Describe the model", model),
        Route("/tokenizer_info", "Get the special tokens and the chat template", tokenizer_info),
        Route.telling("/version", "Get qinfer's version", {"version": version}),
        Route("/health", "Ask whether the model runs", health),
        Route("/metrics", "Get the metrics, for Prometheus", metrics, media_types=("text/plain",)),
    ]
