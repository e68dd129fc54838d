"""What throughput and latency do 1, 8 and 32 clients get from qinfer's server, and from llama.cpp's?

The servers run at once and take turns, since a shared machine's speed drifts. Figures are medians of the turns.
"""

import itertools
import random
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import click

from qinfer.planning.hardware import this_machine

from .contenders import describe_machine
from .servers import Server, running

CLIENTS = (1, 8, 32)


def measure(server: Server, clients: int, turn: int, prompt_tokens: int, answer_tokens: int) -> tuple[float, ...]:
    """Return the answers' tokens a second in all, and the median seconds to a first token and between tokens."""

    def request(client: int) -> tuple[int, float, float]:
        """Time one request. No two prompts share a prefix, so neither server's prefix cache helps."""
        generator = random.Random(f"{clients}/{client}/{turn}")
        prompt = [generator.randrange(1000, 8000) for _ in range(prompt_tokens)]
        body = {"prompt": prompt, "max_tokens": answer_tokens, "temperature": 0, "ignore_eos": True}
        sent = time.perf_counter()
        events = [(time.perf_counter(), event) for event in server.stream("/v1/completions", body)]
        (first, _), (last, ending) = events[0], events[-1]
        count = ending["usage"]["completion_tokens"]
        return count, first - sent, (last - first) / (count - 1)

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        counts, firsts, betweens = zip(*threads.map(request, range(clients)), strict=True)
    return sum(counts) / (time.perf_counter() - began), statistics.median(firsts), statistics.median(betweens)


def _print_turns(commands: dict[str, list[object]], rounds: int, lengths: tuple[int, int]) -> None:
    """qinfer's command is the last. The peer of each row is the quickest of the others."""
    turns = defaultdict[tuple[str, int], list[tuple[float, ...]]](list)
    with ExitStack() as stack:
        servers = {label: stack.enter_context(running(command)) for label, command in commands.items()}
        for server in servers.values():
            measure(server, 2, 0, lengths[0], 4)  # a warm-up
        for clients, turn, label in itertools.product(CLIENTS, range(rounds), servers):
            turns[label, clients].append(measure(servers[label], clients, turn, *lengths))
    medians = {key: list(map(statistics.median, zip(*own, strict=True))) for key, own in turns.items()}
    for (label, clients), (speed, first, between) in medians.items():
        peers = [medians[peer, clients][0] for peer in list(commands)[:-1]]
        of_peer = f"{speed / max(peers):.2f}" if peers else ""
        print(f"| {label} | {clients} | {speed:.1f} | {of_peer} | {first:.2f} | {1000 * between:.0f} |", flush=True)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.option("--llama-server", type=Path, help="llama.cpp's server, built for this machine.")
@click.option(
    "--pair", "pairs", type=(str, Path), multiple=True, required=True, help="A --quant, and its like as GGUF."
)
@click.option("--flash", "flashes", multiple=True, default=("on", "off"), help="The peer's flash attention.")
@click.option("--prompt", "prompt_tokens", default=32, help="Tokens in each prompt.")
@click.option("--answer", "answer_tokens", default=128, help="Tokens in each answer.")
@click.option("--rounds", default=3, help="Turns for each server, at each number of clients.")
def main(
    model: str,
    llama_server: Path | None,
    pairs: list[tuple[str, Path]],
    flashes: tuple[str, ...],
    prompt_tokens: int,
    answer_tokens: int,
    rounds: int,
) -> None:
    slots, context = max(CLIENTS), 2 * (prompt_tokens + answer_tokens)
    # qinfer asks for huge pages itself. The peer gets them from malloc, so it must not map its file.
    peer: list[object] = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", llama_server, "--load-mode", "none"]
    peer += ["--parallel", slots, "--ctx-size", slots * context, "--threads", this_machine().cores]
    ours = [sys.executable, "-m", "qinfer", "serve", model, "--max-num-seqs", slots, "--max-model-len", context]
    print(describe_machine(), end="\n\n")
    print("| | Clients | Tokens/s | Of the best peer's | To first token, s | Between tokens, ms |\n" + "|---" * 6 + "|")
    for quant in dict.fromkeys(quant for quant, _ in pairs):
        files = [file for own, file in pairs if own == quant and llama_server]
        commands = {
            f"llama.cpp, {file.stem}, flash attention {flash}": [*peer, "--model", file, "--flash-attn", flash]
            for file, flash in itertools.product(files, flashes)
        }
        commands[f"qinfer --quant {quant}"] = [*ours, "--quant", quant, "--draft", "none"]
        _print_turns(commands, rounds, (prompt_tokens, answer_tokens))


if __name__ == "__main__":
    main()
