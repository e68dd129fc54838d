"""A reply that is a series of blocks, each of reasoning, text or one call, as in the Responses API and Anthropic's.

A whole reply follows its tokens just as a streamed one does, so the two cannot differ.
"""

import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..chat.events import Arguments, Call, Event, Reasoning, Text
from ..chat.parser import Parser
from ..engine.detokenizer import Completion
from .replies import Json, Reply, Update, server_sent_event


@dataclass(slots=True)
class Block:
    index: int
    start: Reasoning | Text | Call
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    def __init__(self, completion: Completion, parser: Parser, is_streamed: bool) -> None:
        super().__init__([completion], is_streamed)
        self._completion, self._parser, self._blocks = completion, parser, list[Block]()
        self._reasoning_tokens = self._tokens_shown = 0

    def follow(self, place: int, text: str) -> None:
        self.events(Update.of(place, text, self._completion))

    def events(self, update: Update) -> list[Json]:
        parsed = self._parser.feed(update.text, self._completion.output.finish_reason if update.is_last else None)
        if parsed:  # tokens that showed nothing, such as a marker's, count with what follows them
            self._reasoning_tokens += (update.tokens - self._tokens_shown) * isinstance(parsed[0], Reasoning)
            self._tokens_shown = update.tokens
        events = [event for each in parsed for event in self._events_of(each)]
        if update.is_last and self._blocks:
            self._blocks[-1].is_cut_off = self._parser.ending == "length"
            events += self._closed(self._blocks[-1])
        return events

    def framed(self, event: Json) -> Iterator[str]:
        return server_sent_event(event, event["type"])

    @abstractmethod
    def _opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterable[Json]: ...

    def _events_of(self, event: Event) -> Iterator[Json]:
        blocks = self._blocks
        goes_on = blocks and not isinstance(event, Call) and isinstance(event, type(blocks[-1].start))
        if not (goes_on or isinstance(event, Arguments)):
            yield from self._closed(blocks[-1]) if blocks else ()
            blocks.append(Block(len(blocks), event))
            yield from self._opened(blocks[-1])
        if not isinstance(event, Call):
            blocks[-1].pieces.append(event.text)
            yield from self._grown(blocks[-1], event.text)
