"""Rank 0's loop: take requests, schedule a step, run it on every rank, sample, report."""

import time
from dataclasses import dataclass
from typing import NoReturn

from torch import Tensor

from ..loaders import ModelSpec
from ..messages import Abort, Limits, Link, Logits, Overflow, Request, Result, StepDone, Submit, Token
from ..outputs import FinishReason
from .batch import pack_batch
from .decoder import Decoder
from .group import Group
from .sampler import Sampler
from .scheduler import Scheduler, Sequence


@dataclass(frozen=True, slots=True)
class _Job:
    request: Request
    sequence: Sequence
    sampler: Sampler | None


class Leader:
    def __init__(self, parent: Link, decoder: Decoder, group: Group, limits: Limits, spec: ModelSpec) -> None:
        self._parent, self._decoder, self._group, self._windows = parent, decoder, group, spec.windows
        self._scheduler = Scheduler(limits, spec.rope_switches)
        self._jobs: dict[int, _Job] = {}

    def serve(self) -> NoReturn:
        while True:
            while self._scheduler.idle or self._parent.poll():
                self._obey(self._parent.recv())
            self._parent.send(self._step())

    def _obey(self, message: Submit | Abort) -> None:
        if isinstance(message, Abort):
            for request_id in message.request_ids:
                self._finish(request_id)
            return
        for request in message.requests:
            sampling = request.sampling
            sequence = Sequence(request.id, list(request.prompt), wants_all_logits=sampling is None)
            sampler = Sampler(sampling.params, sampling.seed, request.prompt) if sampling else None
            self._jobs[request.id] = _Job(request, sequence, sampler)
            self._scheduler.add(sequence)

    def _step(self) -> StepDone:
        began = time.perf_counter()
        step = self._scheduler.next_step()
        prefilled = any(len(c.token_ids) > 1 or c.start < len(self._jobs[s.id].request.prompt) for s, c in step)
        packed = pack_batch([chunk for _, chunk in step], self._windows)
        self._group.send_batch(*packed)
        logits = self._decoder.forward(*packed)

        results = {}
        if logits is not None:
            rows_of_each = logits.split_with_sizes([chunk.logit_rows for _, chunk in step])
            for (sequence, _), rows in zip(step, rows_of_each, strict=True):
                if len(rows):
                    results[sequence.id] = self._result(self._jobs[sequence.id], rows)
        tokens = sum(len(chunk.token_ids) for _, chunk in step)
        return StepDone(tokens, prefilled, time.perf_counter() - began, results)

    def _result(self, job: _Job, logits: Tensor) -> Result:
        sequence, sampling = job.sequence, job.request.sampling
        if sampling is None or job.sampler is None:
            if sequence.reported == len(sequence.tokens):
                self._finish(sequence.id)
            return Logits(logits.float().cpu().numpy())
        if not logits.isfinite().all():
            self._finish(sequence.id)
            return Overflow()

        token = job.sampler.sample(logits[0])
        sequence.tokens.append(token)
        reason: FinishReason | None = None
        if token in sampling.end_tokens or len(sequence.tokens) == sampling.max_length:
            reason = "stop" if token in sampling.end_tokens else "length"
            self._finish(sequence.id)
        return Token(token, reason)

    def _finish(self, request_id: int) -> None:
        if job := self._jobs.pop(request_id, None):
            self._scheduler.remove(job.sequence)
