"""Puts an answer in the shape of Anthropic's API."""

import json
import uuid
from collections.abc import Iterator

from ...chat.events import Call, Reasoning, Text
from ...chat.history import as_object
from ...chat.parser import Parser
from ...engine.detokenizer import Completion
from ..block_reply import Block, BlockReply
from ..errors import ApiError
from ..replies import Json
from .protocol import MessagesBody

# Clients send back only the thinking that has a signature. It is never checked.
_SIGNATURE = "qinfer"
_DELTAS = {
    Reasoning: ("thinking_delta", "thinking"),
    Text: ("text_delta", "text"),
    Call: ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(self, body: MessagesBody, completion: Completion, parser: Parser, model: str) -> None:
        super().__init__(completion, parser, body.stream)
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._held_call: Block | None = None
        self._stops = body.stop_sequences
        self._eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming}

    def whole(self) -> Json:
        content = [_content(block, block.text, _SIGNATURE) for block in self._blocks]
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    def opening_events(self) -> Iterator[Json]:
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def waiting_events(self) -> list[Json]:
        """Anthropic's clients do not pass a ping on, so a call that is held back shows life by an empty delta."""
        return [{"type": "ping"}, *([_delta(self._held_call, "")] if self._held_call else [])]

    def closing_events(self, error: ApiError | None) -> list[Json]:
        if error:
            return [error.in_anthropics_shape()]
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def _opened(self, block: Block) -> Iterator[Json]:
        # Anthropic's client raises an exception for arguments that are not JSON, and only their end shows if they are.
        if isinstance(block.start, Call) and block.start.name not in self._eager_tools:
            self._held_call = block
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "", "")}

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        if block is not self._held_call:
            yield _delta(block, text)

    def _closed(self, block: Block) -> Iterator[Json]:
        if block is self._held_call:
            self._held_call = None
            yield _delta(block, json.dumps(as_object(block.text), ensure_ascii=False))
        if isinstance(block.start, Reasoning):
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _ending(self) -> Json:
        output, ending = self._completion.output, self._parser.ending
        if ending == "stop" and output.stop_reason in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        if output.finish_reason == "length" and len(output.token_ids) != self._completion.params.max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        reason = "end_turn" if ending == "stop" else "tool_use" if ending == "tool_calls" else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        completion = self._completion
        return {
            "input_tokens": len(completion.prompt) - completion.reused_tokens,  # clients add the cached ones
            "cache_read_input_tokens": completion.reused_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(completion.output.token_ids),
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens},
        }


def _delta(block: Block, text: str) -> Json:
    kind, key = _DELTAS[type(block.start)]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _content(block: Block, text: str, signature: str) -> Json:
    if isinstance(call := block.start, Call):
        return {
            "type": "tool_use",
            "id": call.id.replace("call_", "toolu_"),
            "name": call.name,
            "input": as_object(text),
        }
    if isinstance(block.start, Reasoning):
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}
