"""How many tokens a second does one sequence get, in prefill and in decode?"""

import itertools
import statistics
import timeit
from pathlib import Path

import click

from .contenders import Contender, contenders, describe_machine, in_fresh_process
from .models import model_folder

SHORT_PROMPT_TOKENS = 8


def measure(contender: Contender, folder: Path, prefill: int, decode: int, repeats: int) -> tuple[float, float]:
    """Both speeds are taken on the caller's clock, from whole requests."""
    contender.import_libraries()
    first_tokens = itertools.count(1)
    with contender.load(folder, max(prefill + 1, SHORT_PROMPT_TOKENS + decode + 1)) as loaded:

        def seconds(prompt_tokens: int, answer_tokens: int) -> float:
            # Each begins otherwise, so that none is found in the cache.
            prompts = ([next(first_tokens), *range(prompt_tokens - 1)] for _ in range(repeats))
            times = timeit.repeat(lambda: loaded.generate(next(prompts), answer_tokens), number=1, repeat=repeats)
            return statistics.median(times)

        loaded.generate(list(range(SHORT_PROMPT_TOKENS)), 2)  # a warm-up
        decode_seconds = seconds(SHORT_PROMPT_TOKENS, decode + 1) - seconds(SHORT_PROMPT_TOKENS, 1)
        return prefill / seconds(prefill, 1), decode / decode_seconds


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.option("--tp", "ranks", default=2, help="Measure this rank count beside 1.")
@click.option("--prefill", default=512, help="Tokens in the prompt that is timed.")
@click.option("--decode", default=16, help="Decoding steps that are timed.")
@click.option("--repeats", default=3, help="Each time is the median of this many.")
def main(model: str, ranks: int, prefill: int, decode: int, repeats: int) -> None:
    print(describe_machine(), end="\n\n")
    print("| | Prefill, tokens/s | Of the peer's | Decode, tokens/s | Of the peer's |")
    print("|---" * 5 + "|")
    peer = None
    with model_folder(model) as folder:
        for contender in contenders(ranks):
            own = in_fresh_process(measure, contender, folder, prefill, decode, repeats)
            peer = peer or own
            cells = (f"{speed:.1f} | {speed / peers:.2f}" for speed, peers in zip(own, peer, strict=True))
            print(f"| {contender.label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
