from hypothesis import given
from hypothesis import strategies as st

from qinfer.budget import LOGIT_ROWS
from qinfer.messages import Limits
from qinfer.worker.scheduler import Scheduler, Sequence
from qkernels import PAGE_TOKENS


@given(
    jobs=st.lists(st.tuples(st.integers(1, 150), st.integers(0, 42)), min_size=1, max_size=8),
    limits=st.builds(Limits, pages=st.integers(12, 30), step_tokens=st.integers(7, 300), sequences=st.integers(1, 6)),
)
def test_every_sequence_finishes_and_always_finds_its_own_history(jobs, limits):
    """A job is a prompt length and an answer length; one with no answer wants all its logits."""
    scheduler = Scheduler(limits, rope_regime=lambda length: int(length > 60))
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
            slots = [(chunk.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(stop)]
            history = [(sequence.id, at, len(sequence.tokens) > 60) for at in range(stop)]
            cache.update((slots[at], (sequence.id, at, chunk.rope_regime)) for at in range(chunk.start, stop))
            assert [cache[slot] for slot in slots] == history

            logit_positions[sequence.id] += range(stop - chunk.logit_rows, stop)
            if chunk.logit_rows and not sequence.wants_all_logits:
                sequence.tokens.append(0)
            if len(logit_positions[sequence.id]) == (jobs[sequence.id][1] or jobs[sequence.id][0]):
                scheduler.remove(sequence)

    assert scheduler.idle
    assert scheduler.free_pages == limits.pages
    for (prompt, answer), positions in zip(jobs, logit_positions, strict=True):
        assert positions == list(range(prompt - 1, prompt - 1 + answer) if answer else range(prompt))
