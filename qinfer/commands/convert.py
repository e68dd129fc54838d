"""`qinfer convert`: its flags, and what it prints."""

import logging
import shlex
import sys
from typing import Any

import click

from ..config.declarations import ALL_OPTIONS
from .shared import given_options, model_options

# These options only affect how a model runs, so the output does not record them.
_NOT_STORED = (
    *("kv_cache_dtype", "max_model_len", "dtype", "pipeline_parallel_size", "cpu_offload_gb", "cpu_experts", "draft"),
    *("generation_config", "override_generation_config"),
)


@click.command()
@click.argument("model", metavar="MODEL", required=False)
@click.argument("out", metavar="OUT", required=False)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["qinfer", "hf"], case_sensitive=False),
    default="qinfer",
    show_default=True,
    help="qinfer: one set of files for each rank. hf: an ordinary checkpoint, for other tools too.",
)
@click.option("--force", is_flag=True, help="Replace OUT if it holds a model and nothing else.")
@model_options
def convert(out: str | None, output_format: str, force: bool, **flags: Any) -> None:
    """Quantize and split a model once, so that it loads quickly.

    MODEL is a Hub name, a folder or a GGUF file, and OUT a new folder. It needs no GPU, and never holds the whole model
    in memory.
    The result runs with no flags, and at any other --tp too. An interrupted GPTQ calibration resumes when the command
    is run again.
    """
    if out is None and flags["model_option"]:
        out, flags["model"] = flags["model"], None
    if out is None:
        raise click.UsageError("Give MODEL and OUT.", click.get_current_context())

    from ..config.options import parse_options
    from ..utils.malloc import reuse_freed_memory
    from ..workflows.convert import convert

    options = parse_options(**given_options(flags))
    unused = list(_NOT_STORED)
    if output_format == "hf":
        unused += ["tensor_parallel_size", "tensor_split"]
    elif options.pp_size > 1:
        unused += ["tensor_split"]
    if ignored := [ALL_OPTIONS[name].flags[0] for name in unused if flags[name] not in (None, "auto")]:
        logging.getLogger("qinfer").warning(f"OUT does not record {' or '.join(ignored)}. Give that when you run it.")
    reuse_freed_memory()
    nbytes = convert(options, out, output_format == "hf", force)
    print(f"Wrote {nbytes / 2**20:,.1f} MiB of weights. Run them with: qinfer run {shlex.quote(out)}", file=sys.stderr)
