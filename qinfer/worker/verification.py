"""Checks drafts: each position is sampled as it would be alone, for as long as the tokens equal the draft's."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from qkernels import Backend

from .jobs import Job
from .masks import rows_of
from .messages import Result
from .sampler import sample


@dataclass(slots=True)
class _Check:
    job: Job
    row: int  # of the logits of its next token
    expected: list[int | None]  # the rest of the draft. None stands for the token after it


def verify(
    logits: Tensor, jobs: Sequence[Job], drafts: Sequence[list[int]], backend: Backend
) -> list[tuple[int, Result]]:
    """Give each job its tokens, from one row of logits and one more for each token of its draft.

    One sync reads all the positions of the samplers that can look ahead. The others need one for each position.
    """
    checks, results, row = [], list[tuple[int, Result]](), 0
    for job, draft in zip(jobs, drafts, strict=True):
        checks.append(_Check(job, row, [*draft, None]))
        row += len(draft) + 1
    while checks:
        counts = [len(each.expected) if each.job.sampler and each.job.sampler.looks_ahead else 1 for each in checks]
        rows = [each.row + ahead for each, count in zip(checks, counts, strict=True) for ahead in range(count)]
        samplers = [each.job.sampler for each, count in zip(checks, counts, strict=True) for _ in range(count)]
        tokens = sample(logits if len(rows) == len(logits) else rows_of(logits, rows), samplers, backend).tolist()
        going_on, end = [], 0
        for check, count in zip(checks, counts, strict=True):
            if _take(check, logits, tokens[end : (end := end + count)], results):
                going_on.append(check)
        checks = going_on
    return results


def _take(check: _Check, logits: Tensor, tokens: list[int], results: list[tuple[int, Result]]) -> bool:
    """Take tokens up to the first that is not the draft's. Return True if all were."""
    job = check.job
    assert job.sampler is not None
    for taken, token in enumerate(tokens, 1):
        results.append((job.sequence.id, job.take_token(logits, check.row, token)))
        check.row += 1
        if job.has_ended or token != check.expected.pop(0):
            job.sampler.take_back(len(tokens) - taken)
            return False
    return True
