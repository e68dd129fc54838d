"""Puts an answer in Kobold's shape."""

from collections.abc import Iterator, Sequence

from ...engine.detokenizer import Completion
from ..errors import ApiError
from ..replies import Json, Reply, Update, server_sent_event


class StoryReply(Reply):
    def __init__(self, completions: Sequence[Completion], is_streamed: bool, key: str) -> None:
        super().__init__(completions, is_streamed)
        self.key = key

    def whole(self) -> Json:
        return {"results": map(_result, self.completions)}

    def events(self, update: Update) -> list[Json]:
        return [{"token": update.text, "finish_reason": None}] if update.text else []

    def closing_events(self, error: ApiError | None) -> list[Json]:
        return [{"token": "", **(error.in_kobolds_shape() if error else _ending(self.completions[0]))}]

    def framed(self, event: Json) -> Iterator[str]:
        return server_sent_event(event, "message")


def _result(completion: Completion) -> Json:
    counts = {"prompt_tokens": len(completion.prompt), "completion_tokens": len(completion.output.token_ids)}
    return {"text": completion.output.text, **_ending(completion), **counts}


def _ending(completion: Completion) -> Json:
    return {"finish_reason": completion.output.finish_reason or "stop"}  # an aborted answer has none
