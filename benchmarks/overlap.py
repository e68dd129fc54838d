"""How much does launching a step before the last one's tokens are read save? It needs no GPU.

The host's work is real: the scheduler, lookup, packing and the sampler's launches, over benchmarks/host.py's driver.
The card is a simulation, which takes a given time for each step and starts it once it is launched and the last is done.
"""

import pickle
import random
import statistics
import time
from collections.abc import Callable
from unittest import mock

import click
import torch

from qinfer import SamplingParams
from qinfer.planning.drafts import verified_rows
from qinfer.planning.paging import pages_for
from qinfer.worker.jobs import Job
from qinfer.worker.messages import Limits, Request, Sampling
from qinfer.worker.model_runner import ModelRunner
from qinfer.worker.stepper import Stepper

from .hollow import CONFIGS
from .host import hollow_runner, without_a_card

_ARCH, _CONTEXT, _STEPS, _ROUNDS = 86, 1024, 48, 5
_CONFIG = CONFIGS["Llama-3.1-8B"]


class _Card:
    """Its clock is this thread's processor time, plus the time that the thread would have waited."""

    def __init__(self) -> None:
        self.step_s = self._waited_s = self._free_at_s = 0.0

    @property
    def now_s(self) -> float:
        return time.thread_time() + self._waited_s

    def replay(self) -> None:
        self._free_at_s = max(self._free_at_s, self.now_s) + self.step_s

    def start_reading(self, tokens: torch.Tensor) -> Callable[[], list[int]]:
        due_s = self._free_at_s

        def read() -> list[int]:
            self._waited_s += max(due_s - self.now_s, 0)
            return _random_tokens(len(tokens))

        return read


def _random_tokens(count: int) -> list[int]:
    return random.choices(range(_CONFIG["vocab_size"]), k=count)


def _step_seconds(runner: ModelRunner, card: _Card, sequences: int, overlaps: bool) -> float:
    pages, tokens = sequences * pages_for(2 * _CONTEXT), sequences * _CONTEXT
    limits = Limits({None: pages}, tokens, sequences, 0, verified_rows(sequences, tokens), overlaps)
    stepper, params = Stepper(runner.load, runner, limits), SamplingParams(temperature=0.8, top_p=0.9)
    for index in range(sequences):
        stepper.add(Job(Request(index, _random_tokens(_CONTEXT), Sampling(params, "", frozenset(), 2 * _CONTEXT))))
    logits = torch.empty(sequences, _CONFIG["vocab_size"], dtype=torch.bfloat16)
    with mock.patch.object(runner, "launch", return_value=logits):
        stepper.step()  # the prompts
    for _ in range(3):
        stepper.step()
    began_s = card.now_s
    for _ in range(_STEPS):
        pickle.dumps((stepper.step(), stepper.scheduler.occupancy))
    return (card.now_s - began_s) / _STEPS


@click.command(help=__doc__)
def main() -> None:
    card = _Card()
    print("| Sequences | The card's step, ms | In turn, ms | Overlapped, ms | Ratio |\n" + "|---" * 5 + "|")
    with (
        without_a_card(_ARCH, quick=True) as (_, backend),
        mock.patch.object(backend, "capture", return_value=card.replay),
        mock.patch("qinfer.worker.stepper._start_reading", card.start_reading),
    ):
        runner = hollow_runner(_CONFIG, _ARCH, "nf4", backend)
        for sequences, step_ms in ((1, 2), (1, 7), (32, 12), (128, 30)):
            card.step_s = step_ms / 1e3
            turns = [[_step_seconds(runner, card, sequences, each) for each in (False, True)] for _ in range(_ROUNDS)]
            plain, overlapped = (1e3 * statistics.median(each) for each in zip(*turns, strict=True))
            print(
                f"| {sequences} | {step_ms} | {plain:.2f} | {overlapped:.2f} | {plain / overlapped:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
