"""What the server needs of a reply in any API: the answers to generate, and their JSON, whole or as events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from ..engine.detokenizer import Completion
from .errors import ApiError
from .json_text import pieces_of

Json = dict[str, Any]


class Update(NamedTuple):
    """An answer's new text, and how far the answer had come then. A slow client reads it much later."""

    place: int
    text: str
    tokens: int
    is_last: bool

    @classmethod
    def of(cls, place: int, text: str, completion: Completion) -> Self:
        return cls(place, text, len(completion.output.token_ids), completion.output.finished())


class Reply(ABC):
    last_words = ""  # of a stream

    def __init__(self, completions: Sequence[Completion], is_streamed: bool) -> None:
        self.completions, self.is_streamed = completions, is_streamed
        self.aborted = asyncio.Event()  # setting this ends the answers, even those that wait for their first token

    def follow(self, place: int, text: str) -> None:  # noqa: B027  # most replies need only the finished answers
        """Called for each token of a reply that is not streamed."""

    @abstractmethod
    def whole(self) -> Json: ...

    def opening_events(self) -> Iterator[Json]:
        """These go out just before the first other event."""
        yield from ()

    @abstractmethod
    def events(self, update: Update) -> list[Json]: ...

    def waiting_events(self) -> list[Json]:
        """Return what tells a client, after a silence, that its request is still being worked on."""
        return []

    @abstractmethod
    def closing_events(self, error: ApiError | None) -> Iterable[Json]: ...

    def framed(self, event: Json) -> Iterator[str]:
        return server_sent_event(event)


def server_sent_event(event: Json, name: str | None = None) -> Iterator[str]:
    yield f"event: {name}\ndata: " if name else "data: "
    yield from pieces_of(event)
    yield "\n\n"
