"""The HTTP routes of the OpenAI-compatible server."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ..engine.engine import Engine
from ..loaders import QinferError
from .admission import Capacity
from .chat_protocol import ChatBody, TokenizeBody
from .errors import ApiError, json_response
from .json_text import pieces_of
from .metrics import Metrics
from .middleware import Guard
from .preprocess import Intake
from .protocol import Body, CompletionBody, DetokenizeBody
from .replies import Reply, Update
from .sending import Updates, stream_response, whole_response
from .settings import ServerSettings
from .threads import Job, Threads

AnyBody = TypeVar("AnyBody", bound=Body)
Made = TypeVar("Made")
_FAILED = "The server failed on this request."


def build_app(engine: Engine, settings: ServerSettings) -> ASGIApp:
    service = _Service(engine, settings)
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _refuse))
    for method, path, route in (
        ("POST", "/v1/chat/completions", service.chat),
        ("POST", "/v1/completions", service.complete),
        ("GET", "/v1/models", service.models),
        ("GET", "/v1/models/{name:path}", service.model),
        ("POST", "/tokenize", service.tokenize),
        ("POST", "/detokenize", service.detokenize),
        ("GET", "/health", service.health),
        ("GET", "/metrics", service.report),
    ):
        app.add_route(path, route, [method])
    return Guard(app, settings.api_keys, service.capacity, service.metrics.count_response)


class _Service:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self._engine, self._names = engine, settings.model_names
        self._intake, self.metrics = Intake(engine, settings), Metrics(engine.client)
        self.capacity, self._threads = Capacity(settings.most_sequences), Threads()
        self._started = int(time.time())

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody, self._intake.chat)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody, self._intake.completions)

    async def tokenize(self, request: Request) -> Response:
        return self._held(request, await self._take_in(request, TokenizeBody, self._intake.tokenize))

    async def detokenize(self, request: Request) -> Response:
        return self._held(request, await self._take_in(request, DetokenizeBody, self._intake.detokenize))

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self._names))})

    async def model(self, request: Request) -> Response:
        self._check_name(name := request.path_params["name"])
        return json_response(self._card(name))

    async def health(self, request: Request) -> Response:
        if self._engine.client.ending:
            raise ApiError(503, "The model has stopped.")
        return json_response({"status": "ok"})

    async def report(self, request: Request) -> Response:
        return Response(self.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "qinfer"}
        return card | {"max_model_len": self._engine.context}

    def _check_name(self, name: str) -> None:
        if name not in self._names:
            names = ", ".join(self._names)
            raise ApiError(404, f"This server has the model {names}, not {name:.200}.", "model", "model_not_found")

    def _held(self, request: Request, body: object) -> Response:
        """Return a response whose memory is counted until the client has read it."""
        text = "".join(pieces_of(body))
        request.state.share.take(2 * len(text))  # the connection's buffer holds a copy
        return whole_response([text])

    async def _take_in(self, request: Request, kind: type[AnyBody], work: Callable[[AnyBody, Job], Made]) -> Made:
        """Parse the body and work on it in one go, since a parsed body may be too large to be kept waiting."""
        content = request.state.body

        def parse_and_work(job: Job) -> Made:
            body = kind.parse(content)
            content.clear()
            self._check_name(body.model or self._names[0])
            return work(body, job)

        return await self._threads.run(parse_and_work, len(content))

    async def _answer(self, request: Request, kind: type[AnyBody], work: Callable[[AnyBody, Job], Reply]) -> Response:
        arrival = time.monotonic()
        self.capacity.check_room(1)
        reply = await self._take_in(request, kind, work)
        request.state.share.admit(reply.completions, reply.is_streamed)
        if not reply.is_streamed:
            await self._generate(request, reply, arrival, None)
            return whole_response(pieces_of(reply.whole()))
        # Answers are generated at the model's pace and not the client's, so stop strings and metrics are never late.
        updates = Updates()
        task = asyncio.create_task(self._generate_for_stream(request, reply, arrival, updates))
        request.state.cleanup.push_async_callback(_end, task)
        return stream_response(reply, updates)

    async def _generate(self, request: Request, reply: Reply, arrival: float, updates: Updates | None) -> None:
        completions, share = reply.completions, request.state.share
        latest = [arrival] * len(completions)
        try:
            async with aclosing(self._engine.generate_async(completions)) as tokens:
                async for place, piece in tokens:
                    now = time.monotonic()
                    self.metrics.count_token(completions[place], now - latest[place])
                    latest[place] = now
                    if updates:
                        updates.put_nowait(Update.of(place, piece, completions[place]))
                    share.grow(completions[place], reply.is_streamed)
        except QinferError as error:
            raise ApiError(500, str(error)) from None

    async def _generate_for_stream(self, request: Request, reply: Reply, arrival: float, updates: Updates) -> None:
        ending: ApiError | None = ApiError(500, _FAILED)
        try:
            await self._generate(request, reply, arrival, updates)
            ending = None
        except ApiError as error:
            ending = request.state.refusal = error
        finally:
            updates.put_nowait(ending)


async def _end(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}")
    refusal = request.state.refusal = error if isinstance(error, ApiError) else ApiError(500, _FAILED)
    # These hold all that the request has made, in a cycle that would last until a full garbage collection.
    refusal.__traceback__ = refusal.__context__ = None
    return refusal.response
