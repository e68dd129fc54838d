"""The ranks as the caller's process sees them: it sends requests, and their results come back to whoever waits."""

import copy
import itertools
import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from .loaders import QinferError
from .messages import Abort, Failed, Limits, Progress, Request, Result, Sampling, StepDone, Submit
from .planning.placement import Placement
from .pool import WorkerPool
from .torchrun import Cohort, JoinedPool

Reply = TypeVar("Reply")
# None in a mailbox means that the cluster has ended.
_Mailbox = queue.SimpleQueue[tuple[int, object] | None]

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


class Cluster:
    def __init__(self, placement: Placement, cohort: Cohort | None) -> None:
        self.prefill, self.decode = Speed(), Speed()
        self._ranks = len(placement.seats)
        self._request_ids = itertools.count()
        self._replies = _Mailbox()
        self._mailboxes: dict[int, _Mailbox] = {}
        self._ending: QinferError | None = None
        self._has_cache = False
        self._pool: WorkerPool | JoinedPool
        try:
            self._pool = (
                JoinedPool(cohort, self._route)
                if cohort
                else WorkerPool(self._ranks, placement.interpreted, self._route)
            )
        except OSError as error:
            raise QinferError(f"Cannot start {self._ranks} worker(s): {error}. Try a lower --tp.") from None

    def tell_each(self, messages: Sequence[object]) -> None:
        for rank, message in enumerate(messages):
            self._has_cache |= isinstance(message, Limits)
            self._pool.send(rank, message)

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
    def submit(self, jobs: Sequence[tuple[list[int], Sampling | None]]) -> Iterator["Submission"]:
        """Start the jobs together. Those that still run on leaving are aborted."""
        requests = [Request(next(self._request_ids), *job) for job in jobs]
        ids, mailbox = [request.id for request in requests], _Mailbox()
        try:
            self._mailboxes.update(dict.fromkeys(ids, mailbox))
            self._pool.send(0, Submit(requests))
            yield Submission(self, ids, mailbox)
        finally:
            self.abort(ids)

    def abort(self, request_ids: list[int]) -> None:
        self._pool.send(0, Abort([each for each in request_ids if self._mailboxes.pop(each, None)]))

    def close(self) -> None:
        self._end(QinferError("This LLM is closed. Make a new one."))
        self._pool.close()

    def _take(self, mailbox: _Mailbox) -> tuple[int, object]:
        if self._pool.was_inherited:
            raise QinferError("An LLM cannot be used in a fork of the process that made it. Make it after the fork.")
        letter = None if self._ending else mailbox.get()
        if letter is None:
            assert self._ending is not None
            # A copy: the one that is kept would keep its traceback, and so the LLM, alive.
            raise copy.copy(self._ending)
        return letter

    def _route(self, rank: int, message: object) -> None:
        if isinstance(message, Failed):
            self._end(message.as_error(rank, _FOR_STEPS if self._has_cache else _FOR_WEIGHTS))
        elif isinstance(message, StepDone):
            speed = self.prefill if message.prefilled else self.decode
            speed.tokens += message.tokens
            speed.seconds += message.seconds
            for request_id, result in message.results.items():
                if mailbox := self._mailboxes.get(request_id):
                    mailbox.put((request_id, result))
        else:
            self._replies.put((rank, message))

    def _end(self, reason: QinferError) -> None:
        self._ending = self._ending or reason
        for mailbox in {self._replies, *self._mailboxes.copy().values()}:
            mailbox.put(None)


class Submission:
    """Jobs that were submitted together, known by their place in the list."""

    def __init__(self, cluster: Cluster, request_ids: list[int], mailbox: _Mailbox) -> None:
        self._cluster = cluster
        self._request_ids = request_ids
        self._places = {request_id: place for place, request_id in enumerate(request_ids)}
        self._mailbox = mailbox

    def next_result(self) -> tuple[int, Result]:
        request_id, result = self._cluster._take(self._mailbox)
        assert isinstance(result, Result)
        return self._places[request_id], result

    def abort(self, place: int) -> None:
        self._cluster.abort([self._request_ids[place]])
