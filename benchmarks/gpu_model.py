"""The rows of `benchmarks.gpu` that time a whole Llama of random weights."""

import functools
import importlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
from torch._C._distributed_c10d import HashStore

from qinfer.config.options import parse_options
from qinfer.model.batch import Chunk, page_table
from qinfer.planning.load_plan import find_source, open_model, plan_load
from qinfer.planning.paging import pages_for
from qinfer.planning.ranks import RankPlan
from qinfer.worker.communicator import Communicator
from qinfer.worker.messages import Load
from qinfer.worker.model_runner import ModelRunner
from qinfer.worker.offload import load_rank_weights

from .contenders import Contender, Qinfer, Transformers, in_fresh_process
from .gpu_baseline import Llama
from .gpu_bench import Bench, Timing, tidy_card
from .models import write_gptq, write_random_weights

Format = Literal["int4", "nf4"]

_GROUP_SIZE = 128
_PROMPT_TOKENS = 8
# Of Llama-3.1-8B. A layer is stored in 16 bits and in 4. On the card it has two caches and up to two 4-bit forms,
# beside PyTorch's weights and cache. The rest is for the tables, and on the card for the steps.
_REAL_LAYERS = 32
_DISK_LAYER_BYTES, _DISK_OTHER_BYTES = 0.56e9, 2e9
_CARD_LAYER_BYTES, _CARD_OTHER_BYTES = 1.5e9, 4e9


@dataclass(frozen=True, slots=True)
class Model:
    folder: Path
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    vocabulary: int
    layers: int
    cached_tokens: int  # over all the sequences of its largest step
    longest: int

    @property
    def dense(self) -> Path:
        return self.folder / "dense"

    @property
    def gptq(self) -> Path:
        return self.folder / "gptq"


def fitting_size(most_layers: int, vocabulary: int, folder: Path, free_bytes: int) -> tuple[int, int]:
    """Return the layers that the disk and the card hold, and a vocabulary that leaves the head its real share."""
    on_disk = (shutil.disk_usage(folder).free - _DISK_OTHER_BYTES) / _DISK_LAYER_BYTES
    layers = max(int(min(most_layers, on_disk, (free_bytes - _CARD_OTHER_BYTES) / _CARD_LAYER_BYTES)), 1)
    # cuBLAS is slower on rows that are not aligned.
    return layers, vocabulary * layers // _REAL_LAYERS // 64 * 64


def write_model(model: Model, bench: Bench) -> None:
    """Write the random model in 16 bits and as GPTQ, unless it is there already."""
    if (finished := model.folder / "finished").exists():
        return
    from transformers import LlamaConfig

    config: dict[str, Any] = {
        "hidden_size": model.hidden_size,
        "intermediate_size": model.intermediate_size,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "vocab_size": model.vocabulary,
        "num_hidden_layers": model.layers,
        "max_position_embeddings": model.longest,
    }
    LlamaConfig(**config, dtype=bench.dtype_name, tie_word_embeddings=True).save_pretrained(model.dense)
    write_random_weights(model.dense, bench.device)
    model.gptq.mkdir(exist_ok=True)
    write_gptq(model.dense, model.gptq, _GROUP_SIZE)
    finished.touch()


def time_decoding(model: Model, kind: Format, sequences: int, context: int, bench: Bench) -> Timing:
    """Time a decode step, from packed batch to logits. Both sides use a CUDA graph and a 16-bit KV cache."""
    return _time_step(model, kind, sequences, context, 1, bench)


def time_prefill(model: Model, kind: Format, tokens: int, bench: Bench) -> Timing:
    """Time one prompt's prefill, with its last token's logits. Neither side uses a CUDA graph."""
    return _time_step(model, kind, 1, tokens, tokens, bench)


def time_draft(model: Model, kind: Format, tokens: int, context: int, bench: Bench) -> Timing:
    """Time a step that checks a draft, with this many tokens in all, beside a step of one token."""
    runner, plan = _ours(model, kind, bench)
    pages = dict.fromkeys(plan.model.spec.windows, page_table(range(pages_for(context))))

    def seconds(rows: int) -> float:
        chunk = Chunk(torch.randint(model.vocabulary, (rows,)).tolist(), context - rows, pages, 0, rows)
        return bench.eager_seconds(functools.partial(runner.forward, *runner.pack([chunk], as_rows=True)))

    return bench.compared(seconds(tokens), plan.read_bytes, {"our step of one token": lambda: seconds(1)})


def time_answer(model: Model, tokens: int, bench: Bench) -> Timing:
    """Time an NF4 token end to end, including the scheduler, the sampler and the pipe from the worker."""

    def theirs() -> float:
        importlib.import_module("bitsandbytes")  # if it is missing, no process is started
        return in_fresh_process(_answer, Transformers(nf4=True), model.dense, tokens)[0]

    def in_turn() -> float:
        with mock.patch("qinfer.engine.engine.overlaps_steps", return_value=False):
            return _answer(ours, model.dense, tokens)[0]

    write_model(model, bench)
    _ours.cache_clear()
    _baseline.cache_clear()
    tidy_card()
    seconds, nbytes = _answer(ours := Qinfer("nf4", backend="triton"), model.dense, tokens)
    on_a_card = {"ours without overlap": in_turn} if bench.device.type == "cuda" else {}
    return bench.compared(seconds, nbytes, {"transformers with bitsandbytes": theirs, **on_a_card})


def _time_step(model: Model, kind: Format, sequences: int, context: int, new_tokens: int, bench: Bench) -> Timing:
    runner, plan = _ours(model, kind, bench)
    windows, start, pages = plan.model.spec.windows, context - new_tokens, pages_for(context)
    token_ids = torch.randint(model.vocabulary, (sequences, new_tokens))
    tables = torch.randperm(sequences * pages).view(sequences, pages).tolist()
    chunks = [
        Chunk(ids, start, dict.fromkeys(windows, page_table(table)), rope_length=0, logit_rows=1)
        for ids, table in zip(token_ids.tolist(), tables, strict=True)
    ]
    step = functools.partial(runner.forward, *runner.pack(chunks))
    # The first call records a decoding step, and the others replay it.
    seconds = bench.eager_seconds(step)
    if (logits := step()) is None or not logits.isfinite().all():
        raise ArithmeticError("the logits are not finite")

    def theirs() -> float:
        llama = _baseline(model, bench)
        cache = llama.random_cache(sequences, context)
        their_step = functools.partial(llama.last_logits, token_ids.to(bench.device), cache, start)
        return bench.graph_seconds([their_step]) if new_tokens == 1 else bench.eager_seconds(their_step)

    nbytes = plan.read_bytes + plan.cache_bytes(dict.fromkeys(windows, sequences * pages))
    return bench.compared(seconds, nbytes, {"PyTorch": theirs})


@functools.lru_cache(maxsize=1)
def _ours(model: Model, kind: Format, bench: Bench) -> tuple[ModelRunner, RankPlan]:
    """Load the model as a worker does, but in this process, where CUDA events can time its steps."""
    write_model(model, bench)
    folder, quantization = (model.gptq, None) if kind == "int4" else (model.dense, kind)
    options = parse_options(folder, quantization=quantization, backend="triton", dtype=bench.dtype_name)
    budget = plan_load(open_model(find_source(options), options), options).budget
    [load] = Load.for_each(budget.placement, budget.plans)
    loaded_weights = load_rank_weights(load.plan, bench.backend, load.device, lambda done: None)
    caches = load.plan.empty_caches(dict.fromkeys(load.spec.pools, pages_for(model.cached_tokens)), load.device)
    for tensor in (tensor for cache in caches.values() for tensor in cache.tensors):
        tensor.normal_()
    communicator = Communicator(0, load.placement, HashStore(), bench.backend)
    return ModelRunner(load, loaded_weights, caches, bench.backend, communicator), load.plan


@functools.lru_cache(maxsize=1)
def _baseline(model: Model, bench: Bench) -> Llama:
    return Llama(model.dense, bench.device)


def _answer(contender: Contender, folder: Path, tokens: int) -> tuple[float, int]:
    """Return the seconds for a token, and the bytes of the weights."""
    contender.import_libraries()
    with contender.load(folder, _PROMPT_TOKENS + tokens + 1) as loaded:
        loaded.generate(list(range(_PROMPT_TOKENS)), 2)  # a warm-up
        times = loaded.generate(list(range(_PROMPT_TOKENS)), tokens + 1)
        return (times[-1] - times[0]) / tokens, sum(loaded.weight_bytes)
