"""Drafts and steps that are launched ahead, in a cache that is too small, while requests come and go.

The model is a fake. Each entry of its cache is the text that it was computed from, so any wrong read shows at once.
"""

import math
import random
import weakref
import zlib
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from qinfer.loaders import STATE
from qinfer.planning.drafts import StepCost
from qinfer.planning.paging import pages_for
from qinfer.worker.messages import Limits
from qinfer.worker.stepper import Stepper
from qkernels import NO_SLOT, PAGE_TOKENS, load_backend
from tests.steppers import job_of, run_jobs

CONTEXT, VOCABULARY, END = 112, 8, 7


def next_token(text):
    """It mostly repeats itself, so that lookup is often right, and sometimes wrong."""
    noise = zlib.crc32(text) % 100
    return END if noise == 0 else noise % END if noise < 20 or len(text) < 5 else text[-5]


class FakeRunner:
    backend, replayed_sizes = load_backend("torch"), (1, 2, 4)

    def __init__(self, switch):
        self._switch, self._entries, self._states, self.fed = switch, {}, {NO_SLOT: b""}, 0
        self._logits = torch.empty(64, VOCABULARY)  # overwritten by every step, as a graph's are

    def padded(self, rows):
        return rows

    def launch(self, chunks, as_rows=False, token_ids=None):
        self.fed += token_ids is not None
        ids = [chunk.token_ids for chunk in chunks] if token_ids is None else token_ids[:, None].tolist()
        # A card runs the chunks at once, so none may write a state that another reads.
        slots = [slot for chunk in chunks for slot in set(chunk.state_targets)]
        assert len(slots) == len(set(slots))
        assert all(each.state_source in each.state_targets or each.state_source not in slots for each in chunks)
        tokens = [token for chunk, own in zip(chunks, ids, strict=True) for token in self._run(chunk, own)]
        return self._logits[: len(tokens)].copy_(torch.eye(VOCABULARY)[tokens]) if tokens else None

    def _run(self, chunk, token_ids):
        def place(window, position):
            return window, chunk.pages[window][position // PAGE_TOKENS], position % PAGE_TOKENS

        start, stop = chunk.start, chunk.start + len(token_ids)
        before = self._entries[place(next(iter(chunk.pages)), start - 1)][0] if start else b""
        text, is_long = before + bytes(token_ids), max(chunk.rope_length, stop) > self._switch
        for window in chunk.pages:
            for position in range(start, stop):
                own = text[: position + 1], max(chunk.rope_length, position + 1) > self._switch
                self._entries[place(window, position)] = own
            for position in range(max(start + 1 - window, 0) if window else 0, stop):
                assert self._entries[place(window, position)] == (text[: position + 1], is_long)
        if chunk.state_targets:
            assert self._states[chunk.state_source] == before
            for length, slot in enumerate(chunk.state_targets, stop + 1 - len(chunk.state_targets)):
                self._states[slot] = text[:length]
        return [next_token(text[:length]) for length in range(stop + 1 - chunk.logit_rows, stop + 1)]


def stepper_of(runner, limits, switch=None):
    ropes = [SimpleNamespace(long_after=switch, long_frequencies=(1,), growth=None)]
    load = SimpleNamespace(spec=SimpleNamespace(ropes=ropes), plan=None, placement=None)
    with mock.patch.object(StepCost, "of", return_value=StepCost(0.04, 0.3, 0, 1, {}, 0, math.inf)):
        return Stepper(load, runner, limits)


def serve_at_random(seed):
    """Check every answer, and return how often each thing of interest happened."""
    draw = random.Random(seed)
    pools = draw.choice([[None], [20], [None, 5], [None, STATE], [None, STATE]])
    pages = {pool: pages_for(CONTEXT, pool) + draw.randrange(24 if pool == STATE else 12) for pool in pools}
    limits = Limits(pages, 40, draw.randint(1, 4), CONTEXT, draw.choice([0, 6, 40, 40]), overlaps=draw.random() < 0.8)
    runner = FakeRunner(switch := draw.choice([CONTEXT, 40, 48]))
    stepper, jobs, answers, counts = stepper_of(runner, limits, switch), [], {}, Counter()
    while len(jobs) < 8 or not stepper.scheduler.idle:
        if len(jobs) < 8 and (stepper.scheduler.idle or draw.random() < 0.1):
            earlier = draw.choice(jobs).sequence.tokens[: draw.randrange(90)] if jobs else []
            prompt = [*earlier, *draw.choices(range(END), k=draw.randint(1, 8))]
            # A sampler with a bias checks a draft one token at a time.
            settings = {"max_tokens": draw.randint(1, CONTEXT - len(prompt)), "logit_bias": draw.choice([{}, {0: 0.1}])}
            jobs.append(job_of(len(jobs), prompt, [END], temperature=0, **settings))
            stepper.add(jobs[-1])
            answers[jobs[-1].sequence.id] = prompt
        done = stepper.step()
        for request_id, token in done.results:
            assert token.id == next_token(bytes(answers[request_id]))
            answers[request_id].append(token.id)
        counts.update(accepted=done.accepted, rejected=done.drafted - done.accepted)
        if draw.random() < 0.05:
            stepper.remove(draw.randrange(len(jobs)))

    assert all(job.has_ended and len(job.sequence.tokens) <= job.sampling.max_length for job in jobs)
    assert stepper.scheduler.occupancy.held_pages == 0
    if states := stepper.scheduler._states:
        states.begin_step()
        assert states.slots.free == states.slots.size
    reused = sum(job.sequence.reused or 0 for job in jobs)
    return counts + Counter(ahead=runner.fed, preempted=stepper.scheduler.occupancy.preemptions, reused=reused)


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 500), marks=pytest.mark.slow)], ids=str)
def test_every_step_reads_only_its_own_text_and_no_page_or_state_leaks(seeds):
    counts = sum(map(serve_at_random, seeds), Counter())
    assert set(counts) == {"accepted", "rejected", "ahead", "preempted", "reused"}


def test_drafts_leave_another_chats_snapshots_in_the_prefix_cache():
    stepper = stepper_of(FakeRunner(CONTEXT), Limits({None: 40, STATE: 8}, 40, 1, CONTEXT, 16), CONTEXT)
    run_jobs(stepper, [first := job_of(0, [1, 2, 3] * 10, temperature=0, max_tokens=5)])
    _, steps = run_jobs(stepper, [job_of(1, [4] * 60, temperature=0, max_tokens=40, allowed_token_ids=[4])])
    [[token]], _ = run_jobs(stepper, [job_of(2, first.sequence.tokens, temperature=0, max_tokens=1)])
    assert (max(step.drafted for step in steps) > 3, token.reused_tokens) == (True, 32)


@pytest.mark.parametrize("sizes", [(1, 2, 4), ()])
def test_only_a_graph_is_launched_ahead(sizes):
    runner = FakeRunner(CONTEXT)
    runner.replayed_sizes = sizes
    stepper = stepper_of(runner, Limits({None: 8}, 40, 1, CONTEXT, overlaps=True), CONTEXT)
    run_jobs(stepper, [job_of(0, [1, 2, 3], temperature=0, max_tokens=6)])
    assert bool(runner.fed) == bool(sizes)


def test_the_logits_of_a_step_that_nobody_awaits_are_freed():
    stepper = stepper_of(FakeRunner(CONTEXT), Limits({None: 8}, 40, 1, CONTEXT, overlaps=True), CONTEXT)
    stepper.add(job_of(0, [1, 2, 3], temperature=0, max_tokens=6))
    for _ in range(2):
        stepper.step()
    logits = weakref.ref(stepper._ahead.logits)
    stepper.remove(0)
    assert logits() is None
