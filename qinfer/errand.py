"""One long job in a worker of its own. The caller starts no CUDA, and gets all the memory back afterwards."""

import queue
from collections.abc import Callable
from contextlib import closing

from .messages import Done, Errand, Failed, Progress
from .pool import WorkerPool


def run_errand(errand: Errand, on_progress: Callable[[int], None], memory_advice: str) -> None:
    replies: queue.SimpleQueue[object] = queue.SimpleQueue()
    with closing(WorkerPool(1, False, lambda rank, message: replies.put(message))) as pool:
        pool.send(0, errand)
        while not isinstance(reply := replies.get(), Done):
            if isinstance(reply, Failed):
                raise reply.as_error(0, memory_advice)
            assert isinstance(reply, Progress)
            on_progress(reply.amount)
        if reply.error:
            raise reply.error
