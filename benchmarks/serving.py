"""What throughput and latency do 1, 8 and 32 clients get from qinfer's server, and from llama.cpp's?"""

import itertools
import random
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from qinfer.planning.hardware import this_machine

from .contenders import describe_machine
from .servers import Server, running

CLIENTS = (1, 8, 32)
_FEWEST_REQUESTS = 4


def measure(server: Server, clients: int, prompt_tokens: int, answer_tokens: int) -> tuple[float, float, float]:
    """Return the answers' tokens a second in all, and the median seconds to a first token and between tokens."""

    def client(index: int) -> list[tuple[int, float, float]]:
        return [
            request(random.Random(f"{clients}/{index}/{turn}")) for turn in range(max(_FEWEST_REQUESTS // clients, 1))
        ]

    def request(generator: random.Random) -> tuple[int, float, float]:
        """Time one request. No two prompts share a prefix, so neither server's prefix cache helps."""
        prompt = [generator.randrange(1000, 8000) for _ in range(prompt_tokens)]
        body = {"prompt": prompt, "max_tokens": answer_tokens, "temperature": 0, "ignore_eos": True}
        sent = time.perf_counter()
        events = [(time.perf_counter(), event) for event in server.stream("/v1/completions", body)]
        (first, _), (last, ending) = events[0], events[-1]
        count = ending["usage"]["completion_tokens"]
        return count, first - sent, (last - first) / (count - 1)

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        counts, firsts, betweens = zip(*itertools.chain(*threads.map(client, range(clients))), strict=True)
    return sum(counts) / (time.perf_counter() - began), statistics.median(firsts), statistics.median(betweens)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.option("--llama-server", type=Path, help="llama.cpp's server, built for this machine.")
@click.option(
    "--pair", "pairs", type=(str, Path), multiple=True, required=True, help="A --quant, and its like as GGUF."
)
@click.option("--prompt", "prompt_tokens", default=32, help="Tokens in each prompt.")
@click.option("--answer", "answer_tokens", default=128, help="Tokens in each answer.")
def main(
    model: str, llama_server: Path | None, pairs: list[tuple[str, Path]], prompt_tokens: int, answer_tokens: int
) -> None:
    def commands(quant: str, gguf: Path) -> Iterator[tuple[str, list[object]]]:
        slots, context = max(CLIENTS), 2 * (prompt_tokens + answer_tokens)
        if llama_server:
            sizes = ["--parallel", slots, "--ctx-size", slots * context, "--threads", this_machine().cores]
            yield f"llama.cpp, {gguf.stem}", [llama_server, "--model", gguf, *sizes]
        sizes = ["--max-num-seqs", slots, "--max-model-len", context]
        flags = "--quant", quant, "--draft", "none", *sizes
        yield f"qinfer --quant {quant}", [sys.executable, "-m", "qinfer", "serve", model, *flags]

    print(describe_machine(), end="\n\n")
    print("| | Clients | Tokens/s | Of one client's | Of the peer's | To first token, s | Between tokens, ms |")
    print("|---" * 7 + "|")
    for pair in pairs:
        peers: dict[int, float] = {}
        for label, command in commands(*pair):
            with running(command) as server:
                measure(server, 2, prompt_tokens, 4)  # a warm-up
                results = {clients: measure(server, clients, prompt_tokens, answer_tokens) for clients in CLIENTS}
            for clients, (speed, first, between) in results.items():
                of_peer = f"{speed / peers.setdefault(clients, speed):.2f}" if llama_server else ""
                ratios = f"{speed / results[1][0]:.2f} | {of_peer}"
                print(
                    f"| {label} | {clients} | {speed:.1f} | {ratios} | {first:.2f} | {1000 * between:.0f} |", flush=True
                )


if __name__ == "__main__":
    main()
