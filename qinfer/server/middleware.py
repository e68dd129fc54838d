"""Middleware that checks the key, the origin and the body's size, logs refusals, and handles disconnects and errors."""

import asyncio
import hashlib
import hmac
import logging
import math
import os
import re
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..loaders import first_line
from .admission import Capacity, Share
from .errors import ApiError
from .origins import check_origin

_log = logging.getLogger("qinfer")

LARGEST_BODY_BYTES = 16 << 20
_BODY_SILENCE_S = 30
# A client that reads nothing would hold its share of the memory for ever.
_READER_SILENCE_S = 300
# nginx's status for a client that closed the connection.
_HUNG_UP = 499
# A message may cut a key short, so the log hides whatever begins as a key does.
_KEY_START, _LONGEST_LOG_LINE = 8, 600


class Guard:
    """ASGI middleware that reads the whole body into `request.state.body` before the route runs.

    `request.state.share` is the request's part of the capacity. Callbacks that a route adds to `request.state.cleanup`
    run when the response is sent or the client disconnects. An error in `request.state.refusal` is logged then.
    `request.state.key_digest` tells which key the request came with.
    """

    def __init__(
        self,
        app: ASGIApp,
        api_keys: Sequence[str],
        capacity: Capacity,
        on_status: Callable[[int], None],
        origins: Collection[str] = (),
    ) -> None:
        self._app, self._capacity, self._on_status, self._origins = app, capacity, on_status, origins
        self._key_digests = [_digest(os.fsencode(key)) for key in api_keys]
        starts = (*sorted(api_keys, key=len, reverse=True), *(key[:_KEY_START] for key in api_keys))
        self._key_pattern = "|".join(rf"{re.escape(each)}\S*" for each in starts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, is_complete = None, False
        state = scope.setdefault("state", {})
        state |= {"refusal": None, "sending_since": math.inf}

        async def noting_send(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            state["sending_since"] = time.monotonic()
            await send(message)
            state["sending_since"] = math.inf
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await self._serve(scope, receive, noting_send)
        except ApiError as error:
            self._log_refusal(scope, error)
            await error.response(scope["path"])(scope, receive, noting_send)
        # The app has answered it with a 500 already, if it still could.
        except Exception as error:
            cause = self._loggable(f"{type(error).__name__}: {first_line(error):.200}")
            _log.error(f"A request failed with {cause}", exc_info=bool(os.environ.get("QINFER_DEBUG")))
        if refusal := state["refusal"]:
            self._log_refusal(scope, refusal)
        self._on_status(status if status and is_complete else _HUNG_UP)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, share = Headers(scope=scope), Share(self._capacity)
        if scope["path"] != "/health":
            scope["state"]["key_digest"] = self._check_access(headers)
        async with AsyncExitStack() as cleanup:
            cleanup.callback(share.release)
            if (body := await _read_body(headers, receive, share)) is None:
                return
            scope["state"] |= {"body": body, "share": share, "cleanup": cleanup}
            # The body has been read, so the next message can only be a disconnect.
            work, hang_up = asyncio.ensure_future(self._app(scope, _never, send)), asyncio.ensure_future(receive())
            try:
                while not (work.done() or hang_up.done()):
                    if time.monotonic() - scope["state"]["sending_since"] > _READER_SILENCE_S:
                        break
                    await asyncio.wait([work, hang_up], timeout=_BODY_SILENCE_S, return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                hang_up.cancel()
                await asyncio.wait([work])
            if not work.cancelled():
                work.result()

    def _check_access(self, headers: Headers) -> bytes:
        """Return the digest of the request's key. Where one is needed, it keeps other sites' pages out too."""
        if not self._key_digests:
            check_origin(headers, self._origins)
            return b""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        # Comparing digests keeps even a key's length from leaking through timing.
        digests = [_digest(each.encode("latin-1")) for each in offered]
        if not (known := [key for each in digests for key in self._key_digests if hmac.compare_digest(each, key)]):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")
        return known[0]

    def _log_refusal(self, scope: Scope, error: ApiError) -> None:
        # A 5xx means that a worker has died, which the server reports once, as it ends.
        if error.status < 500:
            _log.warning(self._loggable(f"Refused {scope['method']} {scope['path']:.200} with {error.status}: {error}"))

    def _loggable(self, text: str) -> str:
        """Return text that a client has a part in, with no key, and with control characters escaped."""
        text = re.sub(self._key_pattern, "[key]", text) if self._key_pattern else text
        return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:_LONGEST_LOG_LINE])


async def _read_body(headers: Headers, receive: Receive, share: Share) -> bytearray | None:
    """Return the request's body, or None if the client has disconnected."""
    too_large = f"The body is larger than {LARGEST_BODY_BYTES >> 20} MiB. Send less at a time."
    if int(headers.get("content-length", 0)) > LARGEST_BODY_BYTES:
        raise ApiError(413, too_large)
    body = bytearray()
    while True:
        try:
            message = await asyncio.wait_for(receive(), _BODY_SILENCE_S)
        except TimeoutError:
            raise ApiError(408, f"The body stopped coming for {_BODY_SILENCE_S} seconds. Send it again.") from None
        if message["type"] != "http.request":
            return None
        if len(body) + len(part := message.get("body", b"")) > LARGEST_BODY_BYTES:
            raise ApiError(413, too_large)
        # A request with no body takes nothing, so /health answers however full the server is.
        if part:
            share.take_for_body(len(body), len(part))
        body += part
        if not message.get("more_body"):
            return body


async def _never() -> Message:
    """Wait forever. The app gets this as its `receive`, because only the middleware reads from the connection."""
    return await asyncio.Future[Message]()


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
