"""Kobold's routes."""

from fastapi import Request, Response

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
        service.computing("/api/extra/generate/check", "Get a request's text so far", KeyBody, stories.check),
        service.computing("/api/extra/abort", "End a request early", KeyBody, stories.abort),
        service.computing("/api/extra/tokencount", "Count a text's tokens", CountBody, _count),
        Route.telling("/api/v1/model", "Get the model's name", {"result": service.intake.model_name}),
        Route.telling("/api/v1/info/version", "Get the version of KoboldAI's API", _KOBOLDAI),
        Route.telling("/api/extra/version", "Get the version of KoboldCpp's API", _KOBOLDCPP),
        Route.telling("/api/v1/config/max_length", "Get the default max_length", {"value": _DEFAULT_LENGTH}),
        Route.telling("/api/v1/config/max_context_length", "Get the context", context),
        Route.telling("/api/extra/true_max_context_length", "Get the context", context),
    ]


class _Stories:
    """Knows the open requests by their `genkey`. Without one, no client can read or end another's answer."""

    def __init__(self, service: Service) -> None:
        self._service, self._open = service, dict[str, StoryReply]()

    async def generate(self, request: Request) -> Response:
        return await self._answer(request, StoryBody)

    async def stream(self, request: Request) -> Response:
        return await self._answer(request, StreamedStoryBody)

    def check(self, intake: Intake, body: KeyBody, job: Job) -> Json:
        reply = self._open.get(body.genkey)
        return {"results": [{"text": reply.completions[0].output.text if reply else ""}]}

    def abort(self, intake: Intake, body: KeyBody, job: Job) -> Json:
        if reply := self._open.get(body.genkey):
            reply.is_aborted = True
        return {"success": "true" if reply else "false"}

    async def _answer(self, request: Request, kind: type[StoryBody]) -> Response:
        def remember(reply: StoryReply) -> None:
            if reply.key and self._open.setdefault(reply.key, reply) is reply:
                request.state.cleanup.callback(self._open.pop, reply.key)

        return await self._service.answer(request, kind, _start, remember)


def _start(intake: Intake, body: StoryBody, job: Job) -> StoryReply:
    context = body.max_context_length or intake.context
    completions = intake.start_story(body.memory, body.prompt, context, body, _DEFAULT_LENGTH)
    return StoryReply(completions, isinstance(body, StreamedStoryBody), body.genkey)


def _count(intake: Intake, body: CountBody, job: Job) -> Json:
    tokens = intake.encode_text(body.prompt, body.special)
    return {"value": len(tokens), "ids": tokens}
