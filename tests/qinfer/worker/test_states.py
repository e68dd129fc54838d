"""The scheduler with recurrent states. Here a state is simply the tokens that it has seen."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qinfer.loaders import STATE
from qinfer.planning.paging import pages_for
from qinfer.worker.messages import Limits
from qinfer.worker.scheduler import Scheduler, Sequence
from qkernels import NO_SLOT


def run_step(scheduler, states):
    """Run one step on `states`, by slot, and check that each chunk starts from its own sequence's state."""
    step = scheduler.next_step()
    for sequence, chunk in step:
        others = {
            slot for other, own in step if other is not sequence for slot in (own.state_source, *own.state_targets)
        }
        assert others.isdisjoint(chunk.state_targets)
        seen = [] if chunk.state_source == NO_SLOT else states[chunk.state_source]
        assert seen == sequence.tokens[: chunk.start]
        [target] = chunk.state_targets
        states[target] = [*seen, *chunk.token_ids]
    return step


def answer(scheduler, states, prompts, length):
    """Return the sequences, each with an answer of this length, and how many tokens of each prompt were computed."""
    sequences, computed = [Sequence(index, list(prompt)) for index, prompt in enumerate(prompts)], [0] * len(prompts)
    for sequence in sequences:
        scheduler.add(sequence)
    while not scheduler.idle:
        for sequence, chunk in run_step(scheduler, states):
            prompt = prompts[sequence.id]
            computed[sequence.id] += len(chunk.token_ids) * (chunk.start < len(prompt))
            if sequence.cached == len(sequence.tokens):
                sequence.tokens.append(7000 + sequence.cached)
                if len(sequence.tokens) == len(prompt) + length:
                    scheduler.remove(sequence)
    return sequences, computed


@settings(max_examples=60)
@given(
    waves=st.lists(st.lists(st.tuples(st.integers(1, 150), st.integers(0, 150)), min_size=1, max_size=5), max_size=3),
    length=st.integers(1, 42),
    spare_pages=st.integers(0, 20),
    slots=st.integers(pages_for(1, STATE), 8),
    step_tokens=st.integers(1, 200),
)
def test_every_chunk_starts_from_its_own_state_and_no_slot_is_lost(waves, length, spare_pages, slots, step_tokens):
    """A prompt has a length and a part that it shares. With few spare pages, sequences are preempted."""
    scheduler, states = Scheduler(Limits({None: pages_for(192) + spare_pages, STATE: slots}, step_tokens, 4), []), {}
    for wave in waves:
        prompts = [([0] * shared + [index + 1] * size)[:size] for index, (size, shared) in enumerate(wave)]
        answer(scheduler, states, prompts, length)
    assert states.keys() <= set(range(slots))
    scheduler._states.begin_step()
    assert (scheduler._states.slots.free, scheduler.occupancy.held_pages) == (slots, 0)


@pytest.mark.parametrize("seed", range(8))
def test_aborts_and_prompt_logprobs_leave_the_other_sequences_their_states(seed):
    """Prompts arrive at any step and share their beginnings. The pages hold only two of them."""
    draw, live, states = random.Random(seed), [], {}
    scheduler = Scheduler(Limits({None: 20, STATE: draw.randint(3, 9)}, draw.choice([24, 200]), 4), [])
    for number in range(300):
        if len(live) < 5 and draw.random() < 0.3:
            prompt = [0] * draw.choice([0, 90]) + [draw.randint(1, 2)] * draw.randint(1, 50)
            live.append(Sequence(number, prompt, wants_all_logits=draw.random() < 0.3))
            scheduler.add(live[-1])
        step = run_step(scheduler, states)
        assert step or not live
        for sequence in (each for each, _ in step if each.cached == len(each.tokens)):
            sequence.tokens.append(3)
        for sequence in [each for each in live if len(each.tokens) > 160 or draw.random() < 0.03]:
            scheduler.remove(sequence)
            live.remove(sequence)
    for sequence in live:
        scheduler.remove(sequence)
    scheduler._states.begin_step()
    assert (scheduler._states.slots.free, scheduler.occupancy.held_pages) == (scheduler._states.slots.size, 0)


def test_the_next_turn_of_a_chat_computes_little_again_even_with_the_fewest_slots():
    scheduler, states = Scheduler(Limits({None: 100, STATE: pages_for(1, STATE)}, 64, 4), []), {}
    [first], _ = answer(scheduler, states, [range(200)], 70)
    # The history holds the answer as it was.
    [second], computed = answer(scheduler, states, [prompt := [*first.tokens, *range(30)]], 70)
    assert (second.reused, computed) == (256, [300 - 256])
    # The history leaves out the answer's reasoning, and the tokens that opened it.
    [third], _ = answer(scheduler, states, [[*prompt[:-4], *range(50)]], 5)
    assert third.reused == 288


def test_a_shared_system_prompt_is_computed_twice_and_then_no_more():
    scheduler, states = Scheduler(Limits({None: 200, STATE: 12}, 512, 8), []), {}
    prompts = [[*range(160), *[1000 + user] * 40] for user in range(5)]
    assert answer(scheduler, states, prompts, 3)[1] == [200, 200, 40, 40, 40]


def test_several_answers_to_one_prompt_share_its_snapshot():
    scheduler = Scheduler(Limits({None: 200, STATE: 12}, 512, 8), [])
    assert answer(scheduler, {}, [range(100)] * 4, 3)[1] == [100, 20, 20, 20]
