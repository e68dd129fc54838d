"""Every model option, declared once. The command-line flags and the keywords of `LLM` are built from this file.

To add an option, add a field to `PlainOptions` and a row to the table in docs/cli.md. The field `max_num_seqs`, for
example, gives `--max-num-seqs`, `LLM(max_num_seqs=...)`, and `options.max_num_seqs` for the planner and the workers.

`qinfer --help` imports this file, so it must not import PyTorch.
"""

# `option` returns a `dataclasses.field`, which ruff cannot see.
# ruff: noqa: RUF009

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any

from .validation import (
    context_length,
    count_or_word,
    json_object,
    name_or_folder,
    number,
    parse_count_or_word,
    parse_length,
    whole_number,
)

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, slots=True)
class Declaration:
    """Everything about one option. A `bool` option is a switch on the command line, so its default must be False."""

    name: str  # the keyword of `LLM`
    type: Any
    default: Any
    help: str | None  # None hides the flag from --help
    metavar: str | None
    flags: tuple[str, ...]  # the first is the one that qinfer prints
    check: Callable[[str, Any], Any] | None  # takes the name and a value, and returns the value or raises
    parse: Callable[[str], Any] | None  # reads the flag's text, where `type` does not say how


def option(
    default: Any,
    help: str | None = None,
    metavar: str | None = None,
    *,
    flags: tuple[str, ...] | None = None,
    check: Callable[[str, Any], Any] | None = None,
    parse: Callable[[str], Any] | None = None,
) -> Any:
    """Declare an option as a dataclass field. Without `flags`, its flag is its name with dashes."""
    details = {"help": help, "metavar": metavar, "flags": flags, "check": check, "parse": parse}
    return field(default=default, metadata=details)


@dataclass(frozen=True, slots=True, kw_only=True)
class PlainOptions:
    """Options that are checked one by one and used as given. `Options` inherits these fields."""

    quantize_head: bool = option(False, "Store the embedding and the head in 8 bits.")
    cpu_offload_gb: float = option(
        0,
        "GiB of each rank's weights to keep in host memory.",
        "N",
        check=lambda _, value: number("--cpu-offload-gb", value, 0),
    )
    cpu_experts: int | str | None = option(
        None,
        "Keep the experts of this many layers in RAM, and compute them there; auto leaves on the cards what fits.",
        "auto|all|N",
        check=partial(count_or_word, words=("auto", "all")),
        parse=parse_count_or_word,
    )
    lora: str | None = option(None, "A LoRA adapter: a PEFT folder or a Hub name.", "ADAPTER", check=name_or_folder)
    draft: str = option(
        "auto",
        "What proposes tokens for the model to check: the text so far, its own prediction head, or a small model.",
        "auto|lookup|mtp|MODEL|none",
        check=name_or_folder,
    )
    max_model_len: int | None = option(
        None,
        "The context length, prompt and answer together, such as 4096 or 32k.  [default: the longest that fits]",
        "N",
        check=context_length,
        parse=parse_length,
    )
    gpu_memory_utilization: float = option(
        0.9,
        "The largest share of each card's free memory to use.",
        "SHARE",
        check=partial(number, low=0, high=1, above_low=True),
    )
    max_num_seqs: int = option(256, "The most sequences in a batch.", "N", check=partial(whole_number, least=1))
    max_num_batched_tokens: int | None = option(
        None,
        "The most tokens in a step.  [default: 2048 on a GPU, 512 on a CPU]",
        "N",
        check=partial(whole_number, least=1),
    )
    revision: str | None = option(None, "A branch, tag or commit on the Hub.", "NAME")
    tokenizer: str | None = option(
        None, "A Hub name or a folder with the tokenizer to use.  [default: the model's]", "NAME", check=name_or_folder
    )
    hf_overrides: Mapping[str, Any] | None = option(
        None, "Settings that replace those of config.json.", "JSON", check=json_object, parse=json.loads
    )
    rope_scaling: Mapping[str, Any] | None = option(
        None, "RoPE scaling, such as YaRN, in place of the config's.", "JSON", check=json_object, parse=json.loads
    )
    generation_config: str = option(
        "auto",
        "Where sampling defaults come from: the model, nowhere (vllm) or a folder.",
        "auto|vllm|FOLDER",
        check=name_or_folder,
    )
    override_generation_config: Mapping[str, Any] | None = option(
        None, "Settings that replace those of generation_config.json.", "JSON", check=json_object, parse=json.loads
    )
    hang_timeout: float = option(
        90,
        "Fail if a rank makes no progress for this long.",
        "SECONDS",
        check=partial(number, low=0, above_low=True),
    )
    enforce_eager: bool = option(False, "Do not capture decoding steps as graphs (CUDA graphs, on a GPU).")
    # It has no shared flag, because `run --seed` seeds the request and `serve --seed` seeds the engine.
    seed: int | None = option(None, flags=(), check=whole_number)


@dataclass(frozen=True, slots=True, kw_only=True)
class RawOptions:
    """Options that `parse_options` converts to another type, or combines with one another."""

    quantization: str | None = option(
        None,
        "Quantize the layers; auto fills the cards with the best quality that fits.  [default: as stored]",
        "auto|none|int2..int8|int|fp8|nf4|gptq",
        flags=("--quant", "--quantization", "-q"),
    )
    bits: float | None = option(
        None,
        "For --quant int, the average over all weights: 2.25 to 8.25. For GPTQ, 2 to 8.  [default for GPTQ: 4]",
        "N",
    )
    head_bits: int | None = option(
        None, "The width of the embedding and the head, for --quant int; 16 leaves them as they are.", "2..8|16"
    )
    group_size: int | None = option(
        None, "Make plain GPTQ, with no rotation and N weights per scale; -1 is a whole row.", "N"
    )
    calibration: str | os.PathLike[str] | None = option(
        None, "Plain text or JSON lines, for GPTQ.  [default: text that the model generates]", "FILE"
    )
    calibration_tokens: int | None = option(
        None, "Tokens to calibrate on.  [default: 10240 to 131072, by the model's width]", "N"
    )
    tensor_parallel_size: int | None = option(
        None,
        "Ranks to split the model over. Any number works.  [default: 1, or a converted folder's own]",
        "N",
        flags=("--tp", "--tensor-parallel-size", "-tp"),
    )
    pipeline_parallel_size: int = option(
        1,
        "Pipeline stages, each of --tp ranks, for cards on slow links.",
        "N",
        flags=("--pp", "--pipeline-parallel-size", "-pp"),
    )
    tensor_split: Sequence[float] | str | None = option(
        None, "Each rank's share of the model.  [default: by the cards' speed and memory]", "A,B,..."
    )
    kv_cache_dtype: str = option(
        "auto",
        "The KV cache's type; auto is the compute type. Keys and values may differ, as in int8,int4.",
        "auto|int8|int6|int4|fp8|fp8_e5m2",
        flags=("--kv-cache", "--kv-cache-dtype"),
    )
    dtype: "str | torch.dtype" = option(
        "auto", "The compute type; auto is the checkpoint's.", "auto|float16|bfloat16|float32"
    )
    backend: str = option("auto", "The kernels; auto is triton on a GPU, else cpu.", "auto|triton|cpu|torch")
    device: str = option("auto", "Where to run; auto is cuda if there is a GPU.", "auto|cuda|cpu")
    download_dir: str | os.PathLike[str] | None = option(None, "Where to cache downloads.", "FOLDER")
    # These two are for vLLM's command lines.
    load_format: str = option("auto")
    speculative_config: Mapping[str, Any] | None = option(None, parse=json.loads)


def _declarations(options: type[PlainOptions | RawOptions]) -> dict[str, Declaration]:
    declared = {}
    for each in fields(options):
        details = dict(each.metadata)
        if details["flags"] is None:
            details["flags"] = (f"--{each.name.replace('_', '-')}",)
        declared[each.name] = Declaration(each.name, each.type, each.default, **details)
    return declared


PLAIN_OPTIONS = _declarations(PlainOptions)
ALL_OPTIONS = _declarations(RawOptions) | PLAIN_OPTIONS
