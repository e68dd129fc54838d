"""Rank 0's loop: take requests, schedule a step, run it on every rank, sample, report."""

import itertools
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import NoReturn

import torch
from torch import Tensor

from qkernels import NOT_FINITE

from ..loaders import ModelSpec
from ..model.batch import Chunk
from ..outputs import FinishReason
from .communicator import Communicator
from .messages import (
    Abort,
    DeadEnd,
    Limits,
    Link,
    Logits,
    Occupancy,
    Overflow,
    Request,
    Result,
    Sampling,
    Score,
    StepDone,
    Submit,
    Token,
)
from .model_runner import ModelRunner
from .penalties import RuledParams
from .sampler import Sampler, sample, score
from .scheduler import Scheduler, Sequence
from .threads import ThreadGovernor
from .vocabulary import Vocabulary

# With nothing to run but a grammar to wait for, new messages are looked for this often.
_POLL_S = 0.005


@dataclass(slots=True)
class _Job:
    request: Request
    sequence: Sequence
    sampler: Sampler | None
    prompt_scores: list[Score] = field(default_factory=list)  # until they go with the first token


class StepLoop:
    def __init__(
        self,
        parent: Link,
        runner: ModelRunner,
        communicator: Communicator,
        limits: Limits,
        spec: ModelSpec,
        governor: ThreadGovernor,
    ) -> None:
        self._parent, self._runner, self._communicator = parent, runner, communicator
        self._scheduler = Scheduler(limits, spec.ropes)
        self._governor = governor
        self._jobs: dict[int, _Job] = {}
        self._vocabulary: Vocabulary | None = None
        # Grammars are compiled beside the steps. Their jobs join the scheduler when that is done.
        self._preparer = ThreadPoolExecutor(1)
        self._preparing: dict[int, Future[None]] = {}

    def serve(self) -> NoReturn:
        while True:
            while self._parent.poll():
                self._handle(self._parent.recv())
            if self._preparing:
                self._schedule_prepared()
            self._parent.send(self._occupancy())
            if self._scheduler.idle and self._preparing:
                wait(self._preparing.values(), _POLL_S, FIRST_COMPLETED)
            elif self._scheduler.idle:
                self._handle(self._parent.recv())
            else:
                with self._governor.working():
                    self._parent.send(self._step())

    def _occupancy(self) -> Occupancy:
        occupancy = self._scheduler.occupancy
        return replace(occupancy, waiting=occupancy.waiting + len(self._preparing)) if self._preparing else occupancy

    def _handle(self, message: Submit | Abort | Vocabulary) -> None:
        if isinstance(message, Vocabulary):
            self._vocabulary = message
            return
        if isinstance(message, Abort):
            for request_id in message.request_ids:
                self._finish(request_id)
            return
        for request in message.requests:
            sampling = request.sampling
            wants_all_logits = sampling is None or sampling.params.prompt_logprobs is not None
            sequence = Sequence(request.id, list(request.prompt), wants_all_logits)
            sampler = Sampler(sampling.params, sampling.seed, request.prompt) if sampling else None
            self._jobs[request.id] = _Job(request, sequence, sampler)
            if sampler and sampling and isinstance(sampling.params, RuledParams) and sampling.params.needs_vocabulary:
                assert self._vocabulary is not None
                self._preparing[request.id] = self._preparer.submit(sampler.prepare, self._vocabulary)
            else:
                self._scheduler.add(sequence)

    def _schedule_prepared(self) -> None:
        for request_id in list(itertools.takewhile(lambda each: self._preparing[each].done(), self._preparing)):
            self._preparing.pop(request_id).result()
            self._scheduler.add(self._jobs[request_id].sequence)

    def _step(self) -> StepDone:
        began = time.perf_counter()
        step = self._scheduler.next_step()
        prefilled = any(len(c.token_ids) > 1 or c.start < len(self._jobs[s.id].request.prompt) for s, c in step)
        packed = self._runner.pack([chunk for _, chunk in step])
        self._communicator.send_batch(*packed)
        logits = self._runner.forward(*packed)
        results = {} if logits is None else self._results([each for each in step if each[1].logit_rows], logits)
        tokens = sum(len(chunk.token_ids) for _, chunk in step)
        return StepDone(tokens, prefilled, time.perf_counter() - began, results)

    def _results(self, step: list[tuple[Sequence, Chunk]], logits: Tensor) -> dict[int, Result]:
        """Sample, and return each request's result.

        One device sync reads all the tokens and whether they are finite.
        """
        samplers: list[Sampler | None] = []
        for sequence, chunk in step:
            at_end = sequence.reported == len(sequence.tokens)
            samplers += [None] * (chunk.logit_rows - 1) + [self._jobs[sequence.id].sampler if at_end else None]
        tokens = sample(logits, samplers, self._runner.backend).tolist()

        results, end = {}, 0
        for sequence, chunk in step:
            rows = slice(end, end := end + chunk.logit_rows)
            if result := self._result(self._jobs[sequence.id], logits, rows, tokens[rows]):
                results[sequence.id] = result
        return results

    def _result(self, job: _Job, logits: Tensor, rows: slice, sampled: list[int]) -> Result | None:
        """Return one request's result. `logits` are the whole step's: slicing takes microseconds, and few need it."""
        sequence, sampling = job.sequence, job.request.sampling
        at_end = sequence.reported == len(sequence.tokens)
        if overflowed := NOT_FINITE in sampled:
            self._scheduler.disown_pages(sequence)
        if sampling is None:
            if at_end:
                self._finish(sequence.id)
            # A copy, since the next step may overwrite them.
            return Logits(logits[rows].to("cpu", torch.float32, copy=True).numpy())
        if overflowed:
            self._finish(sequence.id)
            return Overflow()
        if job.sampler and job.sampler.dead_end:
            self._finish(sequence.id)
            return DeadEnd(job.sampler.dead_end)

        following = sequence.tokens[sequence.reported - len(sampled) + 1 : sequence.reported + 1]
        for row, token in enumerate(following, rows.start):
            job.prompt_scores.append(score(logits[row], token, sampling.params.prompt_logprobs or 0))
        return self._next_token(job, sampling, sampled[-1], logits, rows.stop - 1) if at_end else None

    def _next_token(self, job: _Job, sampling: Sampling, sampled: int, logits: Tensor, row: int) -> Token:
        assert job.sampler is not None
        tokens, token, own_score = job.sequence.tokens, None, None
        if len(tokens) < sampling.max_length:
            tokens.append(token := sampled)
            job.sampler.count(token)
            if sampling.params.logprobs is not None:
                own_score = score(logits[row], token, sampling.params.logprobs)
        reason: FinishReason | None = None
        if token in sampling.end_tokens or len(tokens) == sampling.max_length:
            reason = "stop" if token in sampling.end_tokens else "length"
            self._finish(job.sequence.id)
        prompt_scores, job.prompt_scores = job.prompt_scores, []
        return Token(token, reason, own_score, prompt_scores, job.sequence.reused or 0)

    def _finish(self, request_id: int) -> None:
        job = self._jobs.pop(request_id, None)
        if preparing := self._preparing.pop(request_id, None):
            preparing.cancel()
        elif job:
            self._scheduler.remove(job.sequence)
