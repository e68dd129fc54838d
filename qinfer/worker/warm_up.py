"""Warm-up before the first request: compile the kernels, capture the graphs, and reach peak memory."""

from torch import Tensor

from qkernels import Backend

from ..loaders import STATE
from ..model.batch import Chunk, page_table
from ..planning.activations import LOGIT_ROWS
from ..planning.paging import pages_for
from ..sampling_params import SamplingParams
from .communicator import Communicator
from .messages import Limits, Load
from .model_runner import ModelRunner
from .sampler import Sampler, sample, score


def warm_up(load: Load, runner: ModelRunner | None, communicator: Communicator, limits: Limits) -> None:
    """Run the warm-up steps. Rank 0 chooses them, since the stages may differ in what they capture.

    Every rank must call this, with no runner if it has no part in the model.
    """
    steps = _steps(load, runner, limits) if runner and not load.rank else []
    count = communicator.wait_for_all(len(steps))
    if runner is None:
        return
    for step in range(count):
        if load.rank:
            runner.forward(*communicator.receive_batch())
        else:
            _sample_in_every_way(runner.launch(*steps[step]), runner.backend)


def _steps(load: Load, runner: ModelRunner, limits: Limits) -> list[tuple[list[Chunk], bool]]:
    """Return each step's chunks, and whether they are packed as rows."""

    def chunk(tokens: int, start: int = 0, room: int = 0) -> Chunk:
        """Return a dummy chunk. It overwrites page 0, which every cache has and nothing uses yet."""
        pages = dict.fromkeys(load.spec.windows, page_table([0] * pages_for(max(start + tokens, room))))
        return Chunk([0] * tokens, start, pages, rope_length=0, logit_rows=min(tokens, 1 + LOGIT_ROWS))

    most_decoding, on_gpu = min(limits.sequences, limits.step_tokens), load.placement.on_gpu
    # A decode batch is padded to the next captured size.
    decode_sizes = {min(size, limits.decoded_rows) for size in runner.replayed_sizes}
    decode_sizes |= {limits.decoded_rows} if on_gpu else set()
    # Only with recurrent states does a step with drafts have graphs of its own.
    draft_sizes = {min(size, limits.verified_rows) for size in decode_sizes if STATE in load.spec.pools} - {0, 1}
    prompts = {min(tokens, limits.step_tokens) for tokens in runner.backend.warm_up_tokens}
    # The largest is captured first, so that the others reuse its memory.
    steps = [([chunk(1)] * size, False) for size in sorted(decode_sizes, reverse=True)]
    steps += [([chunk(1)] * (size - 2) + [chunk(2)], True) for size in sorted(draft_sizes, reverse=True)]
    steps += [([chunk(each)], False) for each in sorted(prompts)]
    if on_gpu:
        # The largest step, so that a lack of memory shows now. Only the torch backend needs more for a long context.
        tokens = limits.step_tokens - (most_decoding - 1)
        start = max(limits.context - tokens, 0) if load.placement.backend == "torch" else 0
        decoding = [chunk(1, room=limits.context)] * (most_decoding - 1)
        steps.append(([*decoding, chunk(tokens, start, limits.context)], False))
    return steps


def _sample_in_every_way(logits: Tensor | None, backend: Backend) -> None:
    """Warm up sampling with and without a penalty, whose float32 copy takes more memory and another kernel."""
    assert logits is not None
    for penalty in (1.0, 1.1):
        sampler = Sampler(SamplingParams(top_k=2, top_p=0.5, min_p=0.1, repetition_penalty=penalty), "", [0])
        sample(logits, [sampler] * len(logits), backend)
    score(logits[0], 0, 1)
