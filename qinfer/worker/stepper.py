"""One step on rank 0: schedule it, add drafts, run it on every rank, and sample."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.batch import Chunk
from ..planning.drafts import StepCost
from .draft_lengths import DraftLengths
from .drafters import Drafter, LookupDrafter
from .jobs import Job
from .masks import rows_of
from .messages import Limits, Load, Result, StepDone
from .model_runner import ModelRunner
from .sampler import Sampler, sample
from .scheduler import Scheduler, Step
from .verification import verify

# No lookup is this sure, so where a row costs more, the host does not spend its time on drafts.
_SUREST = 0.95


@dataclass(slots=True)
class _Launched:
    """A step whose forward pass has been launched."""

    step: Step
    jobs: list[Job]
    drafts: list[list[int]]
    logits: Tensor | None
    decodes: bool  # every chunk is the last token of an answer, and perhaps a draft
    began_s: float

    def chunks(self) -> Iterator[tuple[Chunk, Job]]:
        return zip([chunk for _, chunk in self.step], self.jobs, strict=True)


class Stepper:
    """With `limits.overlaps`, the next forward pass is launched before this step's tokens are read.

    It is sampled only in its own turn, when they are known. So penalties, DRY and grammars need no exception.
    """

    def __init__(self, load: Load, runner: ModelRunner, limits: Limits, drafter: Drafter | None = None) -> None:
        self.scheduler = Scheduler(limits, load.spec.ropes)
        self._runner, self._jobs = runner, dict[int, Job]()
        self._drafter, self._longest = drafter or LookupDrafter(), limits.longest_draft
        # Without graphs, a launch takes about as long as its step, and would hold back the tokens of the last one.
        self._overlaps = limits.overlaps and bool(runner.replayed_sizes) and not self._drafter.follows_steps
        self._lengths = DraftLengths(StepCost.of(load.plan, load.placement), runner.padded, self._drafter.pass_cost)
        self._ahead: _Launched | None = None

    def add(self, job: Job) -> None:
        self._jobs[job.sequence.id] = job
        self.scheduler.add(job.sequence)

    def remove(self, request_id: int) -> None:
        if job := self._jobs.pop(request_id, None):
            job.has_ended = True
            self.scheduler.remove(job.sequence)
            self._drafter.forget(job.sequence)
            if self._ahead and all(each.has_ended for each in self._ahead.jobs):
                self._ahead = None  # the plan has no room for its logits beside those of the next step

    def step(self) -> StepDone:
        now, self._ahead = self._ahead or self._launch(), None
        tokens = sum(len(chunk.token_ids) for chunk, job in now.chunks() if not job.has_ended)
        lengths, before = list(map(len, now.drafts)), [len(job.sequence.tokens) for job in now.jobs]
        if now.logits is None:
            results = []
        elif any(lengths):
            results = verify(now.logits, now.jobs, now.drafts, self._runner.backend)
        else:
            results = self._sample(now, now.logits)
        accepted = [max(len(job.sequence.tokens) - old - 1, 0) for job, old in zip(now.jobs, before, strict=True)]
        now.logits = None  # which makes room for those of a draft
        self._drafter.observe(now.step, now.drafts, accepted)
        self._settle(now, before)

        ended_s = time.perf_counter()
        if now.decodes:
            self._lengths.measure(lengths, sum(before) // len(before), ended_s - now.began_s)
        if self._ahead:
            self._ahead.began_s = ended_s
        drafted, kept = sum(lengths), sum(accepted)
        return StepDone(tokens - drafted + kept, not now.decodes, ended_s - now.began_s, results, drafted, kept)

    def _launch(self) -> _Launched:
        began_s, step = time.perf_counter(), self.scheduler.next_step()
        jobs = [self._jobs[sequence.id] for sequence, _ in step]
        decodes = all(
            len(chunk.token_ids) == chunk.logit_rows == 1 and chunk.start >= job.prompt_length
            for (_, chunk), job in zip(step, jobs, strict=True)
        )
        lengths = self._draft_lengths(jobs) if decodes else [0] * len(step)
        lengths = [most and self.scheduler.reserve_draft(*each, most) for each, most in zip(step, lengths, strict=True)]
        drafts = self._drafter.propose(step, lengths)
        for (_, chunk), draft in zip(step, drafts, strict=True):
            if draft:
                chunk.token_ids, chunk.logit_rows = [*chunk.token_ids, *draft], 1 + len(draft)
        logits = self._runner.launch([chunk for _, chunk in step], as_rows=any(lengths))
        return _Launched(step, jobs, drafts, logits, decodes, began_s)

    def _draft_lengths(self, jobs: list[Job], unread: int = 0) -> list[int]:
        """Return the best lengths, or a guess at them while each job has a token that is still `unread`."""
        if (spare := self.scheduler.spare_draft_tokens) <= 0:
            return [0] * len(jobs)
        context = sum(len(job.sequence.tokens) for job in jobs) // len(jobs)
        is_repeatable = any(job.sampling and job.sampling.is_repeatable for job in jobs)
        if self._lengths.least_chance(len(jobs), context, is_repeatable) > _SUREST:
            return [0] * len(jobs)
        chances = [
            self._drafter.chances(job.sequence, min(self._longest + unread, job.room - 1))[unread:] for job in jobs
        ]
        return self._lengths.choose(chances, spare, context, is_repeatable)

    def _sample(self, now: _Launched, logits: Tensor) -> list[tuple[int, Result]]:
        """Sample a step without drafts. One sync reads all the tokens, and whether they are finite."""
        samplers: list[Sampler | None] = []
        for chunk, job in now.chunks():
            if chunk.logit_rows:
                samplers += [None] * (chunk.logit_rows - 1)
                samplers.append(job.sampler if job.is_at_end and not job.has_ended else None)
        sampled = sample(logits, samplers, self._runner.backend)
        read = _start_reading(sampled)
        if self._overlaps and now.decodes:
            self._ahead = self._launch_ahead(now, sampled)

        tokens, results, end = read(), [], 0
        for chunk, job in now.chunks():
            rows = slice(end, end := end + chunk.logit_rows)
            if job.has_ended or not chunk.logit_rows:
                continue
            if now.decodes:
                results.append((job.sequence.id, job.take_token(logits, rows.start, tokens[rows.start])))
            elif result := job.take_prompt_rows(logits, rows, tokens[rows]):
                results.append((job.sequence.id, result))
        return results

    def _launch_ahead(self, now: _Launched, sampled: Tensor) -> _Launched | None:
        """Launch the next step on tokens that are still on the device, unless the host must see them first."""
        rows = [row for row, job in enumerate(now.jobs) if not job.has_ended]
        jobs = [now.jobs[row] for row in rows]
        # Logprobs need this step's logits, which the next one overwrites.
        if any(job.room < 2 or (job.sampling and job.sampling.params.logprobs is not None) for job in jobs):
            return None
        if any(self._draft_lengths(jobs, unread=1)):
            return None
        if not (step := self.scheduler.step_ahead([job.sequence for job in jobs])):
            return None
        if len(rows) < len(sampled):
            sampled = rows_of(sampled, rows)
        logits = self._runner.launch([chunk for _, chunk in step], token_ids=sampled)
        return _Launched(step, jobs, [[]] * len(jobs), logits, True, 0.0)

    def _settle(self, now: _Launched, lengths_before: list[int]) -> None:
        """Tell the scheduler what became of each sequence."""
        for job, draft, length in zip(now.jobs, now.drafts, lengths_before, strict=True):
            if job.has_overflowed:
                self.scheduler.disown_pages(job.sequence)
            elif draft and len(job.sequence.tokens) > length:
                self.scheduler.accept(job.sequence)
            if job.has_ended:
                self.remove(job.sequence.id)
            elif self._ahead:
                self.scheduler.confirm(job.sequence)


def _start_reading(tokens: Tensor) -> Callable[[], list[int]]:
    """Return a function that waits for the tokens, but not for the work that is launched after this call."""
    if not tokens.is_cuda:
        return tokens.tolist
    on_host, arrival = tokens.to("cpu", non_blocking=True), torch.cuda.Event()
    arrival.record()

    def read() -> list[int]:
        arrival.synchronize()
        return on_host.tolist()

    return read
