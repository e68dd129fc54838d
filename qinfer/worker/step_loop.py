"""Rank 0's loop: take requests, run a step, report."""

import itertools
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NoReturn

from .jobs import Job
from .messages import Abort, Link, Occupancy, Submit
from .penalties import RuledParams
from .stepper import Stepper
from .threads import ThreadGovernor
from .vocabulary import Vocabulary

# With nothing to run but a grammar to wait for, new messages are looked for this often.
_POLL_S = 0.005


class StepLoop:
    def __init__(self, parent: Link, stepper: Stepper, governor: ThreadGovernor) -> None:
        self._parent, self._stepper, self._scheduler, self._governor = parent, stepper, stepper.scheduler, governor
        self._vocabulary: Vocabulary | None = None
        # Grammars are compiled beside the steps. Their jobs join the scheduler when that is done.
        self._preparer = ThreadPoolExecutor(1)
        self._preparing: dict[int, tuple[Job, Future[None]]] = {}

    def serve(self) -> NoReturn:
        while True:
            while self._parent.poll():
                self._handle(self._parent.recv())
            if self._preparing:
                self._schedule_prepared()
            self._parent.send(self._occupancy())
            if self._scheduler.idle and self._preparing:
                wait([future for _, future in self._preparing.values()], _POLL_S, FIRST_COMPLETED)
            elif self._scheduler.idle:
                self._handle(self._parent.recv())
            else:
                with self._governor.working():
                    self._parent.send(self._stepper.step())

    def _occupancy(self) -> Occupancy:
        occupancy = self._scheduler.occupancy
        return replace(occupancy, waiting=occupancy.waiting + len(self._preparing)) if self._preparing else occupancy

    def _handle(self, message: Submit | Abort | Vocabulary) -> None:
        if isinstance(message, Vocabulary):
            self._vocabulary = message
            return
        if isinstance(message, Abort):
            for request_id in message.request_ids:
                if request_id in self._preparing:
                    self._preparing.pop(request_id)[1].cancel()
                self._stepper.remove(request_id)
            return
        for request in message.requests:
            job, params = Job(request), request.sampling and request.sampling.params
            if job.sampler and isinstance(params, RuledParams) and params.needs_vocabulary:
                assert self._vocabulary is not None
                self._preparing[request.id] = job, self._preparer.submit(job.sampler.prepare, self._vocabulary)
            else:
                self._stepper.add(job)

    def _schedule_prepared(self) -> None:
        for request_id in list(itertools.takewhile(lambda each: self._preparing[each][1].done(), self._preparing)):
            job, future = self._preparing.pop(request_id)
            future.result()
            self._stepper.add(job)
