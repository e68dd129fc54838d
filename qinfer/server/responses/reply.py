"""Puts an answer in the shape of the Responses API."""

import itertools
import time
import uuid
from collections.abc import Iterator, Mapping

from fastapi import Response

from ...chat.events import Call, Reasoning, Text
from ...chat.history import as_object
from ...chat.parser import Parser
from ...engine.detokenizer import Completion
from ..block_reply import Block, BlockReply
from ..errors import ApiError
from ..replies import Json, server_sent_event
from .protocol import ResponsesBody
from .tools import INPUT, Origin


class ResponsesReply(BlockReply):
    def __init__(
        self, body: ResponsesBody, completion: Completion, parser: Parser, model: str, origins: Mapping[str, Origin]
    ) -> None:
        super().__init__(completion, parser, body.stream)
        params = completion.params
        self._begun = _begun(body, model) | {"temperature": params.temperature, "top_p": params.top_p}
        self._origins, self._numbers = origins, itertools.count()

    def whole(self) -> Json:
        completion, is_cut_off = self._completion, self._parser.ending == "length"
        read, written = len(completion.prompt), len(completion.output.token_ids)
        return self._begun | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": list(map(self._item, self._blocks)),
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": completion.reused_tokens, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": read + written,
            },
        }

    def opening_events(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._begun}
        yield from self.waiting_events()

    def waiting_events(self) -> list[Json]:
        """Codex does not take a comment as a sign of life."""
        return [{"type": "response.in_progress", "response": self._begun}]

    def closing_events(self, error: ApiError | None) -> list[Json]:
        if error:
            return _failure(self._begun, error)
        response = self.whole()
        return [{"type": f"response.{response['status']}", "response": response}]

    def framed(self, event: Json) -> Iterator[str]:
        return super().framed(event | {"sequence_number": next(self._numbers)})

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        parts = item.get("content", [])
        item |= {"content": []} if parts else {}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        yield from (self._event("content_part.added", block, part=part) for part in parts)

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        if isinstance(block.start, Text):
            yield self._event("output_text.delta", block, delta=text, logprobs=[])
        elif isinstance(block.start, Reasoning):
            yield self._event("reasoning_text.delta", block, delta=text)
        elif not self._origin(block.start).is_custom:  # a custom tool's input is known only once its JSON is whole
            yield self._event("function_call_arguments.delta", block, delta=text)

    def _closed(self, block: Block) -> Iterator[Json]:
        match item := self._item(block):
            case {"type": "message"}:
                yield self._event("output_text.done", block, text=block.text, logprobs=[])
            case {"type": "reasoning"}:
                yield self._event("reasoning_text.done", block, text=block.text)
            case {"type": "function_call"}:
                yield self._event("function_call_arguments.done", block, name=item["name"], arguments=block.text)
            case _:
                yield self._event("custom_tool_call_input.delta", block, delta=item["input"])
                yield self._event("custom_tool_call_input.done", block, input=item["input"])
        yield from (self._event("content_part.done", block, part=part) for part in item.get("content", ()))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _event(self, kind: str, block: Block, **fields: object) -> Json:
        event = {"type": f"response.{kind}", "item_id": self._id(block), "output_index": block.index, **fields}
        return event if isinstance(block.start, Call) else event | {"content_index": 0}

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._id(block), "status": "incomplete" if block.is_cut_off else "completed"}
        if isinstance(block.start, Reasoning):
            return item | {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": block.text}],
            }
        if isinstance(block.start, Text):
            part = {"type": "output_text", "text": block.text, "annotations": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        origin = self._origin(block.start)
        item |= {"call_id": block.start.id, "name": origin.name}
        item |= {"namespace": origin.namespace} if origin.namespace else {}
        if not origin.is_custom:
            return item | {"type": "function_call", "arguments": block.text}
        text = as_object(block.text).get(INPUT)
        return item | {"type": "custom_tool_call", "input": text if isinstance(text, str) else ""}

    def _id(self, block: Block) -> str:
        if isinstance(block.start, Call):
            return f"{'ctc' if self._origin(block.start).is_custom else 'fc'}_{block.id}"
        return f"{'msg' if isinstance(block.start, Text) else 'rs'}_{block.id}"

    def _origin(self, call: Call) -> Origin:
        return self._origins.get(call.name) or Origin("", call.name, is_custom=False)


class FailedStreamError(ApiError):
    """A refusal that is sent as a stream. Only there does Codex know a full context from other errors."""

    def __init__(self, error: ApiError, body: ResponsesBody, model: str) -> None:
        super().__init__(error.status, str(error), "input", error.code)
        self._begun = _begun(body, model)

    def response(self, path: str) -> Response:
        events = [{"type": "response.created", "response": self._begun}, *_failure(self._begun, self)]
        framed = (server_sent_event(each | {"sequence_number": at}, each["type"]) for at, each in enumerate(events))
        return Response("".join(itertools.chain.from_iterable(framed)), media_type="text/event-stream")


def _begun(body: ResponsesBody, model: str) -> Json:
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "store": False,
        "output": [],
        **dict.fromkeys(("error", "incomplete_details", "usage")),
        **body.model_dump(include={"max_output_tokens", "parallel_tool_calls", "tool_choice"}),
        # Their descriptions and schemas would be most of the stream.
        "tools": [{"type": tool.type, "name": tool.name} for tool in body.tools if tool.type == "function"],
    }


def _failure(begun: Json, error: ApiError) -> list[Json]:
    """OpenAI's client raises an exception for the first event, and Codex reads the second."""
    cause = {
        "code": "rate_limit_exceeded" if error.status == 429 else error.code or "server_error",
        "message": str(error),
    }
    return [
        {"type": "error", **cause, "param": error.param, **error.in_openais_shape()},
        {"type": "response.failed", "response": begun | {"status": "failed", "error": cause}},
    ]
