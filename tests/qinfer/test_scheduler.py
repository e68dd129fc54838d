from hypothesis import given
from hypothesis import strategies as st

from qinfer.messages import Limits
from qinfer.paging import pages_for
from qinfer.planning.activations import LOGIT_ROWS
from qinfer.worker.scheduler import Scheduler, Sequence
from qkernels import PAGE_TOKENS


@given(
    jobs=st.lists(st.tuples(st.integers(1, 150), st.integers(0, 42)), min_size=1, max_size=8),
    spare_pages=st.dictionaries(st.none() | st.integers(1, 70), st.integers(0, 18), min_size=1, max_size=2),
    step_tokens=st.integers(7, 300),
    sequences=st.integers(1, 6),
)
def test_every_sequence_finishes_and_always_finds_its_own_history(jobs, spare_pages, step_tokens, sequences):
    """A job is a prompt length and an answer length; one with no answer wants all its logits."""
    limits = Limits({w: pages_for(192, w) + spare for w, spare in spare_pages.items()}, step_tokens, sequences)
    scheduler = Scheduler(limits, rope_switches=[60])
    for index, (prompt_length, answer_length) in enumerate(jobs):
        scheduler.add(Sequence(index, [0] * prompt_length, wants_all_logits=not answer_length))

    cache, logit_positions = {}, [[] for _ in jobs]
    for _ in range(5000):
        step = [] if scheduler.idle else scheduler.next_step()
        assert len(step) <= limits.sequences
        assert sum(len(chunk.token_ids) for _, chunk in step) <= limits.step_tokens
        assert sum(chunk.logit_rows for _, chunk in step) <= limits.sequences + LOGIT_ROWS
        for sequence, chunk in step:
            stop = chunk.start + len(chunk.token_ids)
            for window, pages in chunk.pages.items():
                slots = [(window, pages[at // PAGE_TOKENS % len(pages)], at % PAGE_TOKENS) for at in range(stop)]
                for at in range(chunk.start, stop):
                    cache[slots[at]] = (sequence.id, at, max(chunk.rope_length, at + 1) > 60)
                for at in range(max(chunk.start + 1 - (window or stop), 0), stop):
                    assert cache[slots[at]] == (sequence.id, at, len(sequence.tokens) > 60)

            logit_positions[sequence.id] += range(stop - chunk.logit_rows, stop)
            if chunk.logit_rows and not sequence.wants_all_logits:
                sequence.tokens.append(0)
            if len(logit_positions[sequence.id]) == (jobs[sequence.id][1] or jobs[sequence.id][0]):
                scheduler.remove(sequence)

    assert scheduler.idle
    assert scheduler.free_pages == limits.pages
    for (prompt, answer), positions in zip(jobs, logit_positions, strict=True):
        assert positions == list(range(prompt - 1, prompt - 1 + answer) if answer else range(prompt))
