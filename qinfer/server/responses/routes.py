"""The route of the Responses API."""

from ..errors import ApiError, PromptTooLongError
from ..preprocess import Intake
from ..service import Route, Service
from ..threads import Job
from .protocol import ResponsesBody, ToolsItem
from .reply import FailedStreamError, ResponsesReply
from .request import chat_request
from .tools import flatten


def responses_routes(service: Service) -> list[Route]:
    return [service.generating("/v1/responses", "Answer a chat, in the Responses API", ResponsesBody, _start)]


def _start(intake: Intake, body: ResponsesBody, job: Job) -> ResponsesReply:
    added = (tool for item in body.input if isinstance(item, ToolsItem) for tool in item.tools)
    functions, origins = flatten([*body.tools, *added])
    try:
        completion, parser = intake.start_one_answer(chat_request(body, functions), body, job)
    except ApiError as error:
        error.param = "input" if error.param == "messages" else error.param
        if body.stream and isinstance(error, PromptTooLongError):
            raise FailedStreamError(error, body, intake.model_name) from None
        raise
    return ResponsesReply(body, completion, parser, intake.model_name, origins)
