"""Long jobs in workers of their own. The caller starts no CUDA, and gets all the memory back afterwards."""

import queue
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from .messages import Done, Errand, Failed, Progress
from .pool import WorkerPool


def run_errands(
    errands: Sequence[Errand], on_progress: Callable[[int], None], memory_advice: str, patience_s: float | None = None
) -> list[Any]:
    """Return their results. Once all have reported progress, `patience_s` of silence is a TimeoutError."""
    replies: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()
    results, started = dict[int, object](), set[int]()
    with closing(WorkerPool(len(errands), False, lambda *reply: replies.put(reply))) as pool:
        for rank, errand in enumerate(errands):
            pool.send(rank, errand)
        while len(results) < len(errands):
            try:
                rank, reply = replies.get(timeout=patience_s if len(started) == len(errands) else None)
            except queue.Empty:
                raise TimeoutError(f"no answer in {patience_s:.0f} s") from None
            started.add(rank)
            if isinstance(reply, Failed):
                raise reply.as_error(rank, memory_advice)
            if isinstance(reply, Progress):
                on_progress(reply.amount)
            elif isinstance(reply, Done) and reply.error:
                raise reply.error
            elif isinstance(reply, Done):
                results[rank] = reply.result
    return [results[rank] for rank in range(len(errands))]
