"""Fits a CPU rank's threads to the cores that other programs leave free.

A step has hundreds of parallel regions, and each waits for all its threads. A thread that shares its core is away for
milliseconds at a time, which makes the step tens of times slower than on one thread.
"""

import math
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil
import torch

from ..planning.placement import Placement

# The system counts CPU time in hundredths of a second.
_PERIOD_S = 0.2
# The part of a core that others may take, such as our own server, before a thread gives way.
_TOLERATED_CORES = 0.4


class _Usage(NamedTuple):
    time_s: float
    others_s: float  # the CPU time of other processes, on the cores that this one may use
    cores: int


class ThreadGovernor:
    def __init__(self, most: int) -> None:
        self._most = self._threads = most
        self._usage, self._worked_s = _usage(), 0.0

    @contextmanager
    def working(self) -> Iterator[None]:
        """Run a step on as many threads as there were free cores of late."""
        if self._most > 1 and time.monotonic() > self._usage.time_s + _PERIOD_S:
            self._adjust()
        began = time.monotonic()
        yield
        self._worked_s += time.monotonic() - began

    def _adjust(self) -> None:
        before, self._usage = self._usage, _usage()
        seconds = self._usage.time_s - before.time_s
        free_cores = self._usage.cores - (self._usage.others_s - before.others_s) / seconds
        threads = min(threads_for(free_cores, self._threads), self._most)
        # What ran while this rank was idle was probably its caller, which now waits for it.
        if threads > self._threads or (threads < self._threads and self._worked_s > seconds / 2):
            self._threads = threads
            torch.set_num_threads(threads)
        self._worked_s = 0.0


def threads_for(free_cores: float, threads: int) -> int:
    """Return how many threads to use, if others left `free_cores` while `threads` were running."""
    if free_cores > threads - _TOLERATED_CORES:
        return math.floor(free_cores + _TOLERATED_CORES)
    # A program that shares a core with a thread gets only half of it, so it wants twice what it took.
    return max(threads - round(2 * (threads - free_cores)), 1)


def expert_threads(placement: Placement, rank: int) -> int:
    """Return how many threads compute a rank's experts in RAM.

    Pipeline stages take turns, so only the ranks of one stage divide the cores. Each rank's main thread spins while it
    waits for its card, and is left a logical core.
    """
    own, stage = placement.rank_devices[rank], rank // placement.tp_size
    neighbours = [other for other, each in enumerate(placement.rank_devices) if each.node == own.node]
    threads = min(own.threads * len(neighbours), len(_allowed_cores()) - len(neighbours) * placement.on_gpu)
    return max(threads // sum(other // placement.tp_size == stage for other in neighbours), 1)


def _allowed_cores() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def _usage() -> _Usage:
    cores, busy_s = _allowed_cores(), 0.0
    with suppress(OSError):  # a sandbox may hide the figures, and then all cores look free
        times = enumerate(psutil.cpu_times(percpu=True))
        busy_s = sum(each.user + each.nice + each.system for core, each in times if core in cores)
    return _Usage(time.monotonic(), busy_s - time.process_time(), len(cores))
