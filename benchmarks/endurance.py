"""Does the server come through thousands of requests in all its APIs, with a small cache, bad requests and hang-ups?

It exits with 1 unless every good request is answered as it is alone, every bad one is refused, and no page stays held.
"""

import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import click
import psutil
from prometheus_client.parser import text_string_to_metric_families

from qinfer.commands import main as qinfer_main
from qinfer.planning import budget

from .contenders import describe_machine
from .mixed_requests import BAD, TEMPLATE, Job, as_stream, good_job, is_valid, said_in
from .servers import Server, running

_CONTEXT, _CLIENTS, _DISTINCT, _PARTS = 256, 24, 120, 5


def serve_with_a_small_cache() -> None:
    """Run the server with a KV cache that holds just one full-length sequence."""
    budget.CPU_CACHE_CAP_BYTES = 0
    qinfer_main()


def said(server: Server, job: Job, stream: bool) -> dict[tuple[int, str], object]:
    return said_in(server.events(*as_stream(*job)) if stream else [json.loads(server.ask(*job)[1])])


def metric(server: Server, name: str) -> float:
    samples = (each for family in text_string_to_metric_families(server.ask("/metrics")[1]) for each in family.samples)
    return sum(each.value for each in samples if each.name == f"qinfer_{name}")


def resident_mib(server: Server) -> float:
    parent = psutil.Process(server.pid)
    return sum(int(each.memory_info().rss) for each in (parent, *parent.children())) / 2**20


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.option("--requests", default=2000)
@click.option("--tp", "ranks", default=1)
def main(model: str, requests: int, ranks: int) -> None:
    def one(index: int) -> str:
        generator = random.Random(index)
        kind, seed = generator.random(), generator.randrange(len(alone))
        path, body = good_job(seed)
        if kind < 0.15:
            return "refused" if server.ask(*generator.choice(BAD))[0] == 400 else "WRONG"
        if kind < 0.3:
            endless = path, body | {"max_tokens": 200, "ignore_eos": True}
            with closing(server.send(*(as_stream(*endless) if kind < 0.22 else endless))):
                time.sleep(generator.random())
            return "hung up"
        return "answered" if said(server, (path, body), generator.random() < 0.5) == alone[seed] else "WRONG"

    print(describe_machine(), end="\n\n")
    start = "from benchmarks.endurance import serve_with_a_small_cache as main; main()"
    flags = f"--device cpu --dtype float32 --max-model-len {_CONTEXT} --max-num-batched-tokens 64 --tp {ranks}"
    with (
        running([sys.executable, "-c", start, "serve", model, *flags.split(), "--chat-template", TEMPLATE]) as server,
        ThreadPoolExecutor(_CLIENTS) as threads,
    ):
        alone = [said(server, good_job(seed), stream=False) for seed in range(min(_DISTINCT, requests))]
        outcomes = Counter(["WRONG" for seed, each in enumerate(alone) if not is_valid(good_job(seed), each)])
        calls = sum(bool(each.get((0, "arguments"))) for each in alone)
        print(f"Of {len(alone)} kinds of request, {calls} are answered with a whole tool call.\n")
        print("| Requests | Answered | Refused | Hung up | Wrong | Preemptions | Resident, MiB |\n" + "|---" * 7 + "|")
        for part in range(_PARTS):
            outcomes.update(threads.map(one, range(part * requests // _PARTS, (part + 1) * requests // _PARTS)))
            counts = " | ".join(str(outcomes[name]) for name in ("answered", "refused", "hung up", "WRONG"))
            preemptions = metric(server, "preemptions_total")
            print(f"| {outcomes.total()} | {counts} | {preemptions:.0f} | {resident_mib(server):.0f} |", flush=True)
        time.sleep(2)
        held, pages = metric(server, "kv_cache_pages_held"), metric(server, "kv_cache_pages")
    print(f"\n{held:.0f} of {pages:.0f} pages are held at the end.")
    sys.exit(bool(held or outcomes["WRONG"]))


if __name__ == "__main__":
    main()
