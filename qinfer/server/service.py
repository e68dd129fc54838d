"""What every API's requests go through: the threads that read them, admission, generation and the metrics."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self, TypeVar

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from ..engine.engine import Engine
from ..loaders import QinferError
from .admission import Capacity
from .errors import ApiError, json_response
from .json_text import pieces_of
from .metrics import Metrics
from .preprocess import Intake
from .protocol import Body
from .replies import Reply, Update
from .sending import Updates, keep_ticking, stream_response, whole_response
from .settings import ServerSettings
from .threads import Job, Threads

AnyBody = TypeVar("AnyBody", bound=Body)
AnyReply = TypeVar("AnyReply", bound=Reply)
Made = TypeVar("Made")
Work = Callable[[Intake, AnyBody, Job], Made]
_FAILED = "The server failed on this request."


@dataclass(frozen=True, slots=True)
class Route:
    """A route with a body is a POST, and any other is a GET."""

    path: str
    summary: str
    handle: Callable[[Request], Awaitable[Response]]
    body: type[Body] | None = None
    media_types: tuple[str, ...] = ("application/json",)

    @classmethod
    def telling(cls, path: str, summary: str, answer: object) -> Self:
        """Return a route whose answer never changes."""

        async def handle(request: Request) -> Response:
            return json_response(answer)

        return cls(path, summary, handle)

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"


class Service:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self._engine, self._names = engine, settings.model_names
        self.intake, self.metrics = Intake(engine, settings), Metrics(engine.client)
        self.capacity, self._threads = Capacity(settings.most_sequences), Threads()

    def generating(self, path: str, summary: str, kind: type[AnyBody], work: Work[AnyBody, Reply]) -> Route:
        """Return a route that runs the model."""

        async def handle(request: Request) -> Response:
            return await self.answer(request, kind, work)

        return Route(path, summary, handle, kind, ("application/json", "text/event-stream"))

    def computing(self, path: str, summary: str, kind: type[AnyBody], work: Work[AnyBody, object]) -> Route:
        """Return a route that needs only a thread. Its response's memory is counted until the client has read it."""

        async def handle(request: Request) -> Response:
            text = "".join(pieces_of(await self.take_in(request, kind, work)))
            request.state.share.take(2 * len(text))  # the connection's buffer holds a copy
            return whole_response([text])

        return Route(path, summary, handle, kind)

    def check_name(self, name: str) -> None:
        if name not in self._names:
            names = ", ".join(self._names)
            raise ApiError(404, f"This server has the model {names}, not {name:.200}.", "model", "model_not_found")

    async def answer(
        self,
        request: Request,
        kind: type[AnyBody],
        work: Work[AnyBody, AnyReply],
        on_start: Callable[[AnyReply], None] = lambda reply: None,
    ) -> Response:
        arrival = time.monotonic()
        self.capacity.check_room(1)
        reply = await self.take_in(request, kind, work)
        request.state.share.admit(reply.completions, reply.is_streamed)
        on_start(reply)
        if not reply.is_streamed:
            await self._generate(request, reply, arrival, None)
            return whole_response(pieces_of(reply.whole()))
        # Answers are generated at the model's pace and not the client's, so stop strings and metrics are never late.
        updates = Updates()
        for task in (self._generate_for_stream(request, reply, arrival, updates), keep_ticking(updates)):
            request.state.cleanup.push_async_callback(_end, asyncio.create_task(task))
        return stream_response(reply, updates)

    async def take_in(self, request: Request, kind: type[AnyBody], work: Work[AnyBody, Made]) -> Made:
        """Parse the body and work on it in one go, since a parsed body may be too large to be kept waiting."""
        content = request.state.body

        def parse_and_work(job: Job) -> Made:
            body = kind.parse(content)
            content.clear()
            self.check_name(body.model or self._names[0])
            return work(self.intake, body, job)

        return await self._threads.run(parse_and_work, len(content))

    async def _generate(self, request: Request, reply: Reply, arrival: float, updates: Updates | None) -> None:
        work = asyncio.create_task(self._fill_in(request, reply, arrival, updates))
        abort = asyncio.create_task(reply.aborted.wait())
        try:
            await asyncio.wait([work, abort], return_when=asyncio.FIRST_COMPLETED)
        finally:
            abort.cancel()
            await _end(work)

    async def _fill_in(self, request: Request, reply: Reply, arrival: float, updates: Updates | None) -> None:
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
                    else:
                        reply.follow(place, piece)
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


async def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}")
    refusal = request.state.refusal = error if isinstance(error, ApiError) else ApiError(500, _FAILED)
    # These hold all that the request has made, in a cycle that would last until a full garbage collection.
    refusal.__traceback__ = refusal.__context__ = None
    return refusal.response(request.scope["path"])
