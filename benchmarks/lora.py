"""What does an adapter cost when it runs beside 4-bit matrices? It changes every linear layer.

The model runs with and without it. Both are loaded at once and take turns, and figures are medians of the ratios.
"""

import functools
import json
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import torch
from safetensors.torch import save_file
from torch._C._distributed_c10d import HashStore

from qinfer.config.options import parse_options
from qinfer.loaders import read_spec
from qinfer.model.batch import Chunk, page_table
from qinfer.planning.load_plan import find_source, open_model, plan_load
from qinfer.planning.paging import pages_for
from qinfer.worker.communicator import Communicator
from qinfer.worker.messages import Load
from qinfer.worker.model_runner import ModelRunner
from qinfer.worker.offload import load_rank_weights
from qkernels import load_backend
from qkernels.samples import least_seconds

from .contenders import describe_machine
from .hollow import CONFIGS
from .models import as_gptq, model_folder

_STEPS_A_ROUND = 16
# A sixteenth of its layers and of its head.
_DEFAULT_SHAPE = CONFIGS["Llama-3.1-8B"] | {"num_hidden_layers": 2, "vocab_size": 8000}


def write_adapter(base: Path, folder: Path, rank: int) -> None:
    spec, tensors = read_spec(base), {}
    for index, layer in enumerate(spec.layers):
        for module, (part, *fused) in spec.family.linears.items():
            if part in layer.shapes and not fused:
                (rows, columns), name = layer.shapes[part], spec.family.layer.format(index) + module
                tensors[f"base_model.model.{name}.lora_A.weight"] = 0.02 * torch.randn(rank, columns)
                tensors[f"base_model.model.{name}.lora_B.weight"] = 0.02 * torch.randn(rows, rank)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


@contextmanager
def _quantized(model: str | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="qinfer-benchmark-") as shape:
        Path(shape, "config.json").write_text(json.dumps(_DEFAULT_SHAPE))
        with model_folder(model or shape) as folder, as_gptq(folder) as quantized:
            yield quantized


def _load(base: Path, adapter: str | None, context: int) -> tuple[Callable[[int], float], int]:
    """Return a function that times a step of so many tokens at the end of the context, and the weights' bytes."""
    options = parse_options(base, lora=adapter, max_model_len=context)
    budget = plan_load(open_model(find_source(options), options), options).budget
    [load], backend = Load.for_each(budget.placement, budget.plans), load_backend(budget.placement.backend)
    weights = load_rank_weights(load.plan, backend, load.device, lambda done: None)
    caches = load.plan.empty_caches(dict.fromkeys(load.spec.pools, pages_for(context)), load.device)
    runner = ModelRunner(load, weights, caches, backend, Communicator(0, load.placement, HashStore(), backend))
    pages = dict.fromkeys(load.spec.windows, page_table(range(pages_for(context))))

    def seconds(tokens: int) -> float:
        chunk = Chunk(list(range(tokens)), context - tokens, pages, rope_length=0, logit_rows=1)
        step = functools.partial(runner.forward, *runner.pack([chunk]))
        if load.device.type == "cuda":
            return least_seconds(step, load.device)
        # Other programs disturb this clock less.
        return timeit.timeit(step, timer=time.process_time, number=1) / torch.get_num_threads()

    return seconds, load.plan.weight_bytes


@torch.inference_mode()
def measure(base: Path, rank: int, prefill: int, rounds: int) -> str:
    with tempfile.TemporaryDirectory(prefix="qinfer-benchmark-") as adapter:
        write_adapter(base, Path(adapter), rank)
        (plain, plain_bytes), (adapted, adapted_bytes) = (_load(base, each, prefill) for each in (None, adapter))
    ratios = []
    for tokens, turns in ((prefill, rounds), (1, _STEPS_A_ROUND * rounds)):
        # The first turn is a warm-up, and records the decoding step.
        pairs = [(plain(tokens), adapted(tokens)) for _ in range(1 + turns)][1:]
        ratios.append(statistics.median(own / other for other, own in pairs))
    step_ms = 1e3 * statistics.median(other for other, _ in pairs)
    return " | ".join([f"{step_ms:.1f}", *(f"{each - 1:+.1%}" for each in (*ratios, adapted_bytes / plain_bytes))])


@click.command(help=f"{__doc__}\nWithout MODELS, it is two random layers of Llama-3.1-8B's shape.")
@click.argument("models", nargs=-1)
@click.option("--rank", default=16, show_default=True)
@click.option("--prefill", default=128, show_default=True, help="The tokens of the prompt.")
@click.option("--rounds", default=5, show_default=True)
def main(models: tuple[str, ...], rank: int, prefill: int, rounds: int) -> None:
    print(describe_machine(), end="\n\n")
    print("| Model | Step without it, ms | Prefill | Decode | Bytes |\n" + "|---" * 5 + "|")
    for model in models or [None]:
        with _quantized(model) as base:
            print(f"| {model or '2 layers of Llama-3.1-8B'} | {measure(base, rank, prefill, rounds)} |", flush=True)


if __name__ == "__main__":
    main()
