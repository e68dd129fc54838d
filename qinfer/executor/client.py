"""The engine client, in the caller's process: sends requests to the ranks, and routes each result to its waiter."""

import asyncio
import copy
import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from ..loaders import QinferError
from ..planning.placement import Placement
from ..worker.messages import Abort, Failed, Limits, Occupancy, Progress, Request, Result, Sampling, StepDone, Submit
from ..worker.vocabulary import Vocabulary
from .hangs import DEFAULT_TIMEOUT_S
from .local import LocalExecutor
from .torchrun import Rendezvous, TorchrunExecutor

Reply = TypeVar("Reply")
# None in an inbox means that the client has ended.
_Item = tuple[int, object] | None
_Inbox = queue.SimpleQueue[_Item]

# For when memory runs out in spite of the plan. Smaller weights would not help a step: the cache takes what they free.
_FOR_WEIGHTS = "Try closing other programs, or a smaller format such as --quant nf4."
_FOR_STEPS = (
    "Try closing other programs, or a lower --max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization."
)


@dataclass(slots=True)
class Speed:
    tokens: int = 0
    seconds: float = 0.0

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


@dataclass(slots=True)
class Acceptance:
    """The tokens that drafts have proposed, and how many of them the model chose too."""

    drafted: int = 0
    accepted: int = 0

    @property
    def rate(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None


class _LoopInbox:
    """An inbox that a coroutine can await. The executor's thread fills it."""

    def __init__(self) -> None:
        self._loop, self.items = asyncio.get_running_loop(), asyncio.Queue[_Item]()

    def put(self, item: _Item) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.items.put_nowait, item)


class EngineClient:
    def __init__(
        self,
        placement: Placement,
        rendezvous: Rendezvous | None,
        extra_environment: Mapping[str, str] | None = None,
        hang_timeout: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        self.prefill, self.decode = Speed(), Speed()
        self.occupancy, self.acceptance = Occupancy(), Acceptance()
        self._ranks = len(placement.rank_devices)
        self._request_ids = itertools.count()
        self._replies = _Inbox()
        self._inboxes: dict[int, _Inbox | _LoopInbox] = {}
        self.ending: QinferError | None = None
        self._has_cache = self._has_vocabulary = False
        self._sharing = threading.Lock()
        self._executor: LocalExecutor | TorchrunExecutor
        try:
            self._executor = (
                TorchrunExecutor(rendezvous, self._route)
                if rendezvous
                else LocalExecutor(self._ranks, placement.interpreted, self._route, extra_environment, hang_timeout)
            )
        except OSError as error:
            raise QinferError(f"Cannot start {self._ranks} worker(s): {error}. Try a lower --tp.") from None

    def tell_each(self, messages: Sequence[object]) -> None:
        for rank, message in enumerate(messages):
            self._has_cache |= isinstance(message, Limits)
            self._executor.send(rank, message)

    def share_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Send it to rank 0, unless that has been done. Requests that are submitted after this may need it."""
        with self._sharing:
            if not self._has_vocabulary:
                self._executor.send(0, vocabulary)
                self._has_vocabulary = True

    def replies(self, kind: type[Reply], on_progress: Callable[[int], None] | None = None) -> list[Reply]:
        """Wait for one reply from every rank."""
        replies: dict[int, Reply] = {}
        while len(replies) < self._ranks:
            rank, message = self._take(self._replies)
            if isinstance(message, kind):
                replies[rank] = message
            elif isinstance(message, Progress) and on_progress:
                on_progress(message.amount)
        return [replies[rank] for rank in range(self._ranks)]

    @contextmanager
    def submit(
        self, prompts: Sequence[tuple[Sequence[int], Sampling | None]], awaited: bool = False
    ) -> Iterator["Submission"]:
        """Submit requests together. Any that still run when the `with` block ends are aborted."""
        requests = [Request(next(self._request_ids), *each) for each in prompts]
        ids, inbox = [request.id for request in requests], _LoopInbox() if awaited else _Inbox()
        try:
            self._inboxes.update(dict.fromkeys(ids, inbox))
            self._executor.send(0, Submit(requests))
            yield Submission(self, ids, inbox)
        finally:
            self.abort(ids)

    def abort(self, request_ids: list[int]) -> None:
        if running := [each for each in request_ids if self._inboxes.pop(each, None)]:
            self._executor.send(0, Abort(running))

    def close(self) -> None:
        self._end(QinferError("This LLM is closed. Make a new one."))
        self._executor.close()

    def _take(self, inbox: _Inbox) -> tuple[int, object]:
        if self._executor.was_inherited:
            raise QinferError("An LLM cannot be used in a fork of the process that made it. Make it after the fork.")
        return self._open(None if self.ending else inbox.get())

    def _open(self, item: _Item) -> tuple[int, object]:
        if item is None:
            assert self.ending is not None
            # A copy: the one that is kept would keep its traceback, and so the LLM, alive.
            raise copy.copy(self.ending)
        return item

    def _route(self, rank: int, message: object) -> None:
        if isinstance(message, Failed):
            self._end(message.as_error(rank, _FOR_STEPS if self._has_cache else _FOR_WEIGHTS))
        elif isinstance(message, Occupancy):
            self.occupancy = message
        elif isinstance(message, StepDone):
            speed = self.prefill if message.prefilled else self.decode
            speed.tokens += message.tokens
            speed.seconds += message.seconds
            self.acceptance.drafted += message.drafted
            self.acceptance.accepted += message.accepted
            for request_id, result in message.results:
                if inbox := self._inboxes.get(request_id):
                    inbox.put((request_id, result))
        else:
            self._replies.put((rank, message))

    def _end(self, reason: QinferError) -> None:
        self.ending = self.ending or reason
        for inbox in {self._replies, *self._inboxes.copy().values()}:
            inbox.put(None)


class Submission:
    """Requests that were submitted together, identified by their index in the list."""

    def __init__(self, client: EngineClient, request_ids: list[int], inbox: _Inbox | _LoopInbox) -> None:
        self._client = client
        self._request_ids = request_ids
        self._places = {request_id: place for place, request_id in enumerate(request_ids)}
        self._inbox = inbox
        self.unfinished = len(request_ids)

    def next_result(self) -> tuple[int, Result]:
        assert not isinstance(self._inbox, _LoopInbox)
        return self._placed(*self._client._take(self._inbox))

    async def await_result(self) -> tuple[int, Result]:
        assert isinstance(self._inbox, _LoopInbox)
        return self._placed(*self._client._open(None if self._client.ending else await self._inbox.items.get()))

    def finish(self, place: int) -> None:
        self.unfinished -= 1
        self._client.abort([self._request_ids[place]])

    def _placed(self, request_id: int, result: object) -> tuple[int, Result]:
        assert isinstance(result, Result)
        return self._places[request_id], result
