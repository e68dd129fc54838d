"""Answers a file of prompts, for `qinfer run --batch`. Each gets a line of JSON on stdout, in the file's order."""

import json
import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from ..engine.detokenizer import Completion
from ..loaders import QinferError
from ..sampling_params import SamplingParams
from ..utils.progress import progress_bar
from .answering import Encoded, Prompter
from .batch_file import Entry

_log = logging.getLogger("qinfer")

# It bounds the memory of waiting requests, and is large enough that the batch is full nearly all the time.
_SUBMITTED_AT_ONCE = 4096
_MOST_NAMED = 10


@dataclass(slots=True)
class _Job:
    entry: Entry
    params: SamplingParams
    prompt: Encoded = field(default_factory=lambda: Encoded([], None))
    completion: Completion | None = None

    @property
    def is_done(self) -> bool:
        return bool(self.entry.error or (self.completion and self.completion.output.finish_reason))


def answer_entries(prompter: Prompter, entries: Sequence[Entry]) -> None:
    """Answer every entry that can be answered. Then raise if there was one that could not."""
    unwritten = deque(_encode(prompter, entry) for entry in entries)
    failed = [entry for entry in entries if entry.error]
    if len(failed) == len(entries):
        raise QinferError(_described(failed[0]))
    for entry in failed[:_MOST_NAMED]:
        _log.warning(_described(entry))
    lengths = [prompter.most_tokens(job.prompt.tokens, job.params) for job in unwritten if not job.entry.error]
    prompter.engine.start(lengths)

    with progress_bar("Answering", len(entries), logged=True, counted=True, among_prints=True) as advance:
        while unwritten:
            _answer_some(
                prompter, [unwritten.popleft() for _ in range(min(len(unwritten), _SUBMITTED_AT_ONCE))], advance
            )
    if failed := [entry for entry in entries if entry.error]:
        count = f"{len(failed)} of {len(entries)} prompts got no answer, and the output says why for each"
        raise QinferError(f"{count}. {_described(failed[0])}")


def _encode(prompter: Prompter, entry: Entry) -> _Job:
    job = _Job(entry, prompter.params)
    try:
        if not entry.error:
            job.params = prompter.params_with(entry.sampling) if entry.sampling else prompter.params
            job.prompt = prompter.encode(entry.messages, entry.is_raw)
            prompter.engine.check_prompt(job.prompt.tokens)
    except QinferError as error:
        entry.error = str(error)
    return job


def _answer_some(prompter: Prompter, jobs: Sequence[_Job], advance: Callable[[int], None]) -> None:
    for job in jobs:
        try:
            # The context is final only now that the cache has been allocated.
            job.completion = None if job.entry.error else job.prompt.prepare(prompter.engine, job.params)
        except QinferError as error:
            job.entry.error = str(error)
    completions, unwritten = [job.completion for job in jobs if job.completion], deque(jobs)
    advance(len(jobs) - len(completions))
    try:
        with closing(prompter.engine.generate(completions)) as updates:
            for place, _ in updates:
                if completions[place].output.finish_reason:
                    advance(1)
                    while unwritten and unwritten[0].is_done:
                        _write(unwritten.popleft())
    except QinferError as error:
        line = next(job.entry.line for job in unwritten if not job.is_done)
        raise QinferError(f"{error} Line {line} is the first that was not finished.") from None
    finally:
        # After a failure or Ctrl-C, answers may be waiting for an earlier one that will never come.
        for job in unwritten:
            if job.is_done:
                _write(job)


def _write(job: _Job) -> None:
    result = job.prompt.report(job.completion) if job.completion else {"error": job.entry.error}
    # A label never takes the place of a key of the answer.
    own = {"line", "error", "text", "token_ids", "finish_reason", *result}
    labels = {f"input_{key}" if key in own else key: value for key, value in job.entry.labels.items()}
    print(json.dumps({"line": job.entry.line, **labels, **result}), flush=True)


def _described(entry: Entry) -> str:
    return f"Line {entry.line}: {entry.error}"
