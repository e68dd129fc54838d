"""The routes of Anthropic's API."""

from ..preprocess import Intake
from ..replies import Json
from ..service import Route, Service
from ..threads import Job
from .protocol import MessagesBody
from .reply import MessagesReply
from .request import chat_request


def messages_routes(service: Service) -> list[Route]:
    return [
        service.generating("/v1/messages", "Answer a chat, in Anthropic's API", MessagesBody, _start),
        service.computing(
            "/v1/messages/count_tokens", "Count a chat's tokens, in Anthropic's API", MessagesBody, _count
        ),
    ]


def _start(intake: Intake, body: MessagesBody, job: Job) -> MessagesReply:
    return MessagesReply(body, *intake.start_one_answer(chat_request(body), body, job), intake.model_name)


def _count(intake: Intake, body: MessagesBody, job: Job) -> Json:
    return {"input_tokens": len(intake.encode_chat(chat_request(body), job))}
