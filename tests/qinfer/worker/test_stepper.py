"""Steps with drafts, and steps that are launched ahead, against plain ones."""

import functools
from dataclasses import replace
from unittest import mock

import pytest

from qinfer.worker.messages import Overflow
from qinfer.worker.stepper import Stepper
from tests.models import oracle, oracle_greedy, prompt_ids
from tests.ranks import DEVICE
from tests.steppers import KnowingDrafter, LoadedRank, cheap_rows, ids_of, job_of, run_jobs  # noqa: F401

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9},
    {"temperature": 0.8, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"temperature": 0, "dry_multiplier": 2.0, "dry_allowed_length": 1, "dry_sequence_breakers": []},
    {"temperature": 1.0, "xtc_probability": 0.5, "xtc_threshold": 0.02},
    {"temperature": 0.7, "logprobs": 2},
]
# A window with LongRoPE's switch, two pools, recurrent states, and latent attention with experts.
MODELS = ["phi3", "gemma3", "qwen3_5", "deepseek_v3"]


@pytest.fixture(scope="module")
def rank_of(tiny):
    return functools.cache(lambda name: LoadedRank(tiny(name)))


def jobs_for(folder, settings=SETTINGS, tokens=45, ends=None):
    return [
        job_of(at, prompt_ids(folder, 9 + 5 * at, at), ends[at] if ends else (), max_tokens=tokens - at, **own)
        for at, own in enumerate(settings)
    ]


def plain_answers(rank, jobs):
    return run_jobs(Stepper(rank.load, rank.runner, replace(rank.limits, verified_rows=0)), jobs)[0]


def check_the_cache_holds_only_the_answers(rank, stepper, jobs):
    """A second turn goes on from the first one's pages and snapshots."""

    def second_turns():
        return [job_of(each.sequence.id, each.sequence.tokens, temperature=0, max_tokens=4) for each in jobs[-2:]]

    assert stepper.scheduler.occupancy.held_pages == 0
    cached, _ = run_jobs(stepper, second_turns())
    assert ids_of(cached) == ids_of(plain_answers(rank, second_turns()))
    assert any(own[0].reused_tokens >= 32 for own in cached)


@pytest.mark.parametrize("name", MODELS)
def test_drafts_change_no_token_and_no_logprob(tiny, rank_of, name):
    rank, folder = rank_of(name), tiny(name)
    whole = plain_answers(rank, first := jobs_for(folder))
    # Two answers end at a token that comes in the middle of a draft.
    ends = [[own[30].id] if at in (1, 2) else [] for at, own in enumerate(whole)]
    expected = plain_answers(rank, jobs_for(folder, ends=ends))
    stepper = Stepper(rank.load, rank.runner, rank.limits, KnowingDrafter([job.sequence.tokens for job in first]))
    results, steps = run_jobs(stepper, jobs := jobs_for(folder, ends=ends))

    assert ids_of(results) == ids_of(expected)
    assert [own[-1].finish_reason for own in results] == ["length", "stop", "stop", "length", "length", "length"]
    logprobs, expected_logprobs = ([token.score.logprob for token in each[-1]] for each in (results, expected))
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    assert 30 < sum(step.accepted for step in steps) < sum(step.drafted for step in steps)
    assert all(step.tokens == len(step.results) for step in steps if not step.prefilled)
    check_the_cache_holds_only_the_answers(rank, stepper, jobs)


@pytest.mark.parametrize("name", MODELS[:3])
def test_launching_ahead_changes_no_token(tiny, rank_of, name):
    rank, folder = rank_of(name), tiny(name)
    whole = plain_answers(rank, jobs_for(folder, SETTINGS[:5]))
    ends = [[own[20 + at].id] if at in (0, 1, 2) else [] for at, own in enumerate(whole)]
    expected = plain_answers(rank, jobs_for(folder, SETTINGS[:5], ends=ends))
    stepper = Stepper(rank.load, rank.runner, replace(rank.limits, overlaps=True))
    with mock.patch.object(rank.runner, "launch", wraps=rank.runner.launch) as launch:
        results, steps = run_jobs(stepper, jobs := jobs_for(folder, SETTINGS[:5], ends=ends))
    assert ids_of(results) == ids_of(expected)
    assert sum("token_ids" in call.kwargs for call in launch.call_args_list) > len(steps) / 3
    assert launch.call_count <= len(steps) + 3
    check_the_cache_holds_only_the_answers(rank, stepper, jobs)


def test_lookup_takes_over_from_launching_ahead_when_the_text_repeats(tiny, rank_of):
    rank, prompt = rank_of("gemma3"), prompt_ids(tiny("gemma3"), 12)
    stepper = Stepper(rank.load, rank.runner, replace(rank.limits, overlaps=True))
    [answer], steps = run_jobs(stepper, [job_of(0, prompt, temperature=0, max_tokens=60, allowed_token_ids=[7])])
    assert (ids_of([answer]), len(steps) < 20) == ([[7] * 60], True)
    [answer], _ = run_jobs(stepper, [job_of(1, prompt, temperature=0, max_tokens=12)])
    assert ids_of([answer]) == [oracle_greedy(oracle(tiny("gemma3")), prompt, 12)]


@pytest.mark.parametrize("ending", ["abort", "overflow"])
def test_a_sequence_may_end_while_its_next_step_is_running(tiny, rank_of, ending):
    rank, folder = rank_of("qwen3_5"), tiny("qwen3_5")
    expected = ids_of(plain_answers(rank, jobs_for(folder, SETTINGS[:2], 20)))
    stepper = Stepper(rank.load, rank.runner, replace(rank.limits, overlaps=True, verified_rows=0))
    turns, launch = iter(range(100)), rank.runner.launch

    def interrupted(*arguments, **options):
        logits = launch(*arguments, **options)
        if next(turns) == 6:
            assert "token_ids" in options
            logits[0] = float("nan")
        return logits

    def step(real=stepper.step):
        if next(turns) == 6:
            stepper.remove(0)
        return real()

    patched = (stepper, "step", step) if ending == "abort" else (rank.runner, "launch", interrupted)
    with mock.patch.object(*patched):
        (ended, other), _ = run_jobs(stepper, jobs_for(folder, SETTINGS[:2], 20))
    assert ids_of([ended[:6], other]) == [expected[0][:6], expected[1]]
    assert ended[6:] == ([] if ending == "abort" else [Overflow()])
    assert stepper.scheduler.occupancy.held_pages == 0


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "qwen3_5"])
def test_drafts_and_steps_launched_ahead_are_replayed_with_triton(tiny, name):
    pytest.importorskip("triton")
    from tests.qinfer.worker.test_graph_runner import CountingBackend

    backend, settings, tokens = CountingBackend(), SETTINGS[:2], 40 if DEVICE.type == "cuda" else 7
    rank, reference = LoadedRank(tiny(name), "triton", backend), LoadedRank(tiny(name), "torch")
    expected = plain_answers(reference, first := jobs_for(tiny(name), settings, tokens))
    limits = rank.limits if DEVICE.type == "cuda" else replace(rank.limits, verified_rows=4)
    for stepper in (
        Stepper(rank.load, rank.runner, limits, KnowingDrafter([job.sequence.tokens for job in first])),
        Stepper(rank.load, rank.runner, replace(limits, overlaps=True, verified_rows=0)),
    ):
        backend.replays = 0
        assert ids_of(run_jobs(stepper, jobs_for(tiny(name), settings, tokens))[0]) == ids_of(expected)
        assert backend.replays
