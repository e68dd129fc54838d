"""`qinfer run`: its flags."""

from typing import Any

import click

from .shared import given_options, model_options


@click.command()
@click.argument("model", required=False)
@click.option("-p", "--prompt", "prompts", multiple=True, metavar="TEXT", help="Repeat it for several prompts.")
@click.option("--batch", metavar="FILE.jsonl", help="Answer a file of prompts or conversations, in JSON lines.")
@click.option("--system", metavar="TEXT", help="A system message to put before each prompt or chat.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@click.option("--max-tokens", type=int, metavar="N", help="The longest answer.  [default: the model's, or 512]")
@click.option("--temperature", type=float, metavar="T", help="0 is greedy.")
@click.option("--top-p", type=float, metavar="P", help="Sample from the likeliest tokens that add up to P.")
@click.option("--top-k", type=int, metavar="K", help="Sample from the K likeliest tokens.")
@click.option("--repetition-penalty", type=float, metavar="R", help="Above 1, tokens already seen are less likely.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End the answer before this text. May be repeated.")
@click.option("--seed", type=int, metavar="S", help="Make sampling repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print the answers, memory and speeds as one JSON object.")
@model_options
def run(
    prompts: tuple[str, ...], batch: str | None, system: str | None, raw: bool, as_json: bool, **flags: Any
) -> None:
    """Answer prompts, or chat.

    MODEL is a Hub name, a folder, a GGUF file or owner/model:Q4_K_M; the default is
    HuggingFaceTB/SmolLM2-135M-Instruct. The prompt comes from -p or from stdin. With neither, a terminal gets a chat,
    and a script a demo question. Sampling follows the model's generation_config.json unless a flag says otherwise.
    """
    if batch is not None and (prompts or as_json):
        other = "-p" if prompts else "--json"
        raise click.UsageError(f"--batch reads and writes JSON lines. Leave out {other}.", click.get_current_context())
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template. Leave out --raw.", click.get_current_context())

    from ..workflows.run import RunSettings, answer

    names = ("max_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "stop", "seed")
    sampling = {name: value for name in names if (value := flags.pop(name)) is not None}
    answer(given_options(flags), RunSettings(prompts, batch, system, raw, as_json, sampling))
