"""Kobold's routes."""

from collections.abc import Hashable

from fastapi import Request, Response

from ..errors import ApiError, json_response
from ..preprocess import Intake
from ..replies import Json
from ..service import Route, Service
from ..threads import Job
from .protocol import CountBody, KeyBody, StoryBody, StreamedStoryBody
from .reply import StoryReply

_DEFAULT_LENGTH = 512
# Clients switch streaming, stop strings, grammars and samplers on only for these versions of the two programs.
_KOBOLDAI, _KOBOLDCPP = {"result": "1.2.5"}, {"result": "KoboldCpp", "version": "1.74"}


def kobold_routes(service: Service) -> list[Route]:
    stories, context = _Stories(service), {"value": service.intake.context}
    return [
        Route("/api/v1/generate", "Continue a text, in Kobold's API", stories.generate, StoryBody),
        Route("/api/extra/generate/stream", "Stream a text", stories.stream, StreamedStoryBody, ("text/event-stream",)),
        Route("/api/extra/generate/check", "Get a request's text so far", stories.check, KeyBody),
        Route("/api/extra/abort", "End a request early", stories.abort, KeyBody),
        service.computing("/api/extra/tokencount", "Count a text's tokens", CountBody, _count),
        Route.telling("/api/v1/model", "Get the model's name", {"result": service.intake.model_name}),
        Route.telling("/api/v1/info/version", "Get the version of KoboldAI's API", _KOBOLDAI),
        Route.telling("/api/extra/version", "Get the version of KoboldCpp's API", _KOBOLDCPP),
        Route.telling("/api/v1/config/max_length", "Get the default max_length", {"value": _DEFAULT_LENGTH}),
        Route.telling("/api/v1/config/max_context_length", "Get the context", context),
        Route.telling("/api/extra/true_max_context_length", "Get the context", context),
    ]


class _Stories:
    """Knows the open requests by their `genkey`."""

    def __init__(self, service: Service) -> None:
        self._service, self._open = service, dict[Hashable, StoryReply]()

    async def generate(self, request: Request) -> Response:
        return await self._answer(request, StoryBody)

    async def stream(self, request: Request) -> Response:
        return await self._answer(request, StreamedStoryBody)

    async def check(self, request: Request) -> Response:
        reply = await self._named_by(request)
        return json_response({"results": [{"text": reply.completions[0].output.text if reply else ""}]})

    async def abort(self, request: Request) -> Response:
        if reply := await self._named_by(request):
            reply.aborted.set()
        return json_response({"success": "true" if reply else "false"})

    async def _named_by(self, request: Request) -> StoryReply | None:
        genkey = await self._service.take_in(request, KeyBody, lambda intake, body, job: body.genkey)
        return self._open.get(_name(request, genkey))

    async def _answer(self, request: Request, kind: type[StoryBody]) -> Response:
        def remember(reply: StoryReply) -> None:
            if not reply.key:
                return
            if self._open.setdefault(name := _name(request, reply.key), reply) is not reply:
                raise ApiError(409, "An open request has this genkey. Give each request its own.", "genkey")
            request.state.cleanup.callback(self._open.pop, name)

        return await self._service.answer(request, kind, _start, remember)


def _name(request: Request, genkey: str) -> Hashable:
    """Front ends draw a genkey from a few thousand, so it names a request only beside its sender."""
    return request.client and request.client.host, request.state.key_digest, genkey


def _start(intake: Intake, body: StoryBody, job: Job) -> StoryReply:
    context = body.max_context_length or intake.context
    completions = intake.start_story(body.memory, body.prompt, context, body, _DEFAULT_LENGTH)
    return StoryReply(completions, isinstance(body, StreamedStoryBody), body.genkey)


def _count(intake: Intake, body: CountBody, job: Job) -> Json:
    tokens = intake.encode_text(body.prompt, body.special)
    return {"value": len(tokens), "ids": tokens}
