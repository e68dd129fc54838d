"""Sends a reply, whole or as server-sent events, in blocks between which other requests are served."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import chain, count

from fastapi import Response
from fastapi.responses import StreamingResponse

from .errors import ApiError
from .replies import Json, Reply, Update

_BLOCK_CHARACTERS, _BLOCK_S = 1 << 16, 0.002
# Sending waits only while the client is behind. Without a pause, nothing else would run, and a client that has hung up
# would go unnoticed. asyncio logs each write to it from the fifth on.
_BLOCKS_IN_A_ROW = 4
# Agents give up on a stream that is silent for minutes, as it is while a long prompt is read.
_TICK_S = 10


class Tick:
    """Some time has passed."""


# The end of the answers is None, or the error that ended them.
Updates = asyncio.Queue[Update | Tick | ApiError | None]


def whole_response(pieces: Iterable[str]) -> Response:
    """Return the response with this JSON. A long one is streamed, so it counts as open until the client has read it."""
    blocks = _blocks(pieces)
    first, second = next(blocks), next(blocks, "")
    if not second and len(first) <= _BLOCK_CHARACTERS:
        return Response(first, media_type="application/json")
    return StreamingResponse(_taking_turns(chain([first, second], blocks)), media_type="application/json")


def stream_response(reply: Reply, updates: Updates) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_stream(reply, updates), headers=headers, media_type="text/event-stream")


async def keep_ticking(updates: Updates) -> None:
    while True:
        await asyncio.sleep(_TICK_S)
        updates.put_nowait(Tick())


async def _stream(reply: Reply, updates: Updates) -> AsyncIterator[str]:
    # The opening goes out with the first token, since clients measure time to first token by the first event.
    opening, sent, is_silent = reply.opening_events(), count(1), True

    def text_of(events: Iterable[Json]) -> Iterator[str]:
        return _blocks(chain.from_iterable(map(reply.framed, chain(opening, events))))

    while isinstance(update := await updates.get(), Update | Tick):
        if isinstance(update, Tick):
            events, is_silent = reply.waiting_events() if is_silent else [], True
        elif events := reply.events(update):
            is_silent = False
        for block in text_of(events) if events else ():
            yield block
            if not next(sent) % _BLOCKS_IN_A_ROW:
                await asyncio.sleep(0)
    yield "".join(text_of(reply.closing_events(update))) + reply.last_words


def _blocks(pieces: Iterable[str]) -> Iterator[str]:
    """Join pieces until they are many, or have taken long to make."""
    block: list[str] = []
    size, began = 0, time.monotonic()
    for piece in pieces:
        if size > _BLOCK_CHARACTERS or (len(block) > 64 and time.monotonic() - began > _BLOCK_S):
            yield "".join(block)
            block, size, began = [], 0, time.monotonic()
        block.append(piece)
        size += len(piece)
    yield "".join(block)


async def _taking_turns(blocks: Iterable[str]) -> AsyncIterator[str]:
    for block in blocks:
        yield block
        await asyncio.sleep(0)
