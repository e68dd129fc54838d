"""`qinfer run`: loads the model, and answers prompts, a file of them or a chat."""

import dataclasses
import json
import logging
import signal
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ..config.options import Options
from ..engine.engine import Engine
from ..executor.torchrun import Rendezvous
from ..loaders import QinferError
from ..planning.load_plan import checked_spec, find_source
from ..sampling_params import SamplingParams
from ..text.encoding import decode_text
from .answering import PrintedAnswer, Prompter, stream_in_order, user_message
from .batch import answer_entries
from .batch_file import read_entries
from .chat import chat
from .load import on_rank_zero, prepare_model

_log = logging.getLogger("qinfer")

DEMO_QUESTION = "In two sentences, why is the sky blue?"
# Standard input may always have the first size, and the second for each token of the context: 16 characters of UTF-32.
_STDIN_BYTES, _STDIN_BYTES_PER_TOKEN = 4 << 20, 64


@dataclass(frozen=True, slots=True)
class RunSettings:
    """The flags of `qinfer run` that do not concern the model."""

    prompts: Sequence[str]
    batch: str | None
    system: str | None
    raw: bool
    as_json: bool
    sampling: dict[str, Any]


def answer(flags: dict[str, Any], settings: RunSettings) -> None:
    with on_rank_zero(flags) as (options, rendezvous):
        _answer(options, rendezvous, settings)


def _answer(options: Options, rendezvous: Rendezvous | None, settings: RunSettings) -> None:
    SamplingParams(**settings.sampling)  # a bad flag is refused before anything is downloaded
    prompts, entries = list(settings.prompts), []
    chatting = not prompts and settings.batch is None and sys.stdin is not None and sys.stdin.isatty()
    if chatting:
        if settings.as_json:
            raise QinferError("--json needs a prompt. Give one with -p, or on stdin.")
        if not rendezvous:  # torchrun's ranks must all plan with the same options
            options = dataclasses.replace(options, max_num_seqs=1)
    elif settings.batch is not None:
        entries = read_entries(settings.batch)
        if not rendezvous:  # an orderly exit prints the answers that are finished
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    elif not prompts and sys.stdin:
        prompts = _as_prompts(_read_stdin(options))

    with prepare_model(options, rendezvous=rendezvous) as load_plan, closing(Engine(load_plan, rendezvous)) as engine:
        prompter = Prompter(engine, settings.sampling, settings.raw, settings.system)
        if chatting:
            engine.start()
            chat(prompter)
        elif entries:
            answer_entries(prompter, entries)
        else:
            _answer_prompts(prompter, prompts, settings.as_json)
        print(_summary(engine), file=sys.stderr)


def _read_stdin(options: Options) -> bytes:
    """Return all of the input, which may have no end, or refuse it before any weights are downloaded."""
    if len(start := sys.stdin.buffer.read(_STDIN_BYTES + 1)) <= _STDIN_BYTES:
        return start
    context = options.max_model_len or checked_spec(find_source(options), options).max_context
    most = max(_STDIN_BYTES, _STDIN_BYTES_PER_TOKEN * context)
    if len(whole := start + sys.stdin.buffer.read(most + 1 - len(start))) > most:
        raise QinferError(
            f"Standard input has over {most:,} bytes, far more than the context of {context} tokens holds. Shorten it, "
            "or use --batch for a file of prompts."
        )
    return whole


def _as_prompts(piped: bytes) -> list[str]:
    text = decode_text(piped, "Standard input")
    return [text.rstrip("\n")] if text.strip() else []


def _answer_prompts(prompter: Prompter, texts: Sequence[str], as_json: bool) -> None:
    if not texts:
        _log.warning(f"No prompt was given, so the question is: {DEMO_QUESTION}")
    engine, prompts = prompter.engine, [prompter.encode([user_message(text)]) for text in texts or [DEMO_QUESTION]]
    for prompt in prompts:
        engine.check_prompt(prompt.tokens)
    engine.start([prompter.most_tokens(prompt.tokens, prompter.params) for prompt in prompts])
    if not as_json:
        stream_in_order(engine, [PrintedAnswer(engine, prompt, prompter.params) for prompt in prompts])
        return
    completions = [prompt.prepare(engine, prompter.params) for prompt in prompts]
    for _ in engine.generate(completions):
        pass
    outputs = [prompt.report(completion) for prompt, completion in zip(prompts, completions, strict=True)]
    print(json.dumps(_report(engine, outputs)), flush=True)


def _report(engine: Engine, outputs: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "outputs": outputs,
        "ranks": [dataclasses.asdict(rank) for rank in engine.ranks],
        "context": engine.context,
        "backend": engine.placement.backend,
        "prefill_tokens_per_s": engine.client.prefill.tokens_per_s,
        "decode_tokens_per_s": engine.client.decode.tokens_per_s,
        "drafted_tokens": engine.client.acceptance.drafted,
        "draft_acceptance_rate": engine.client.acceptance.rate,
    }


def _summary(engine: Engine) -> str:
    def mebibytes(sizes: list[int]) -> str:
        return ", ".join(f"{size / (1 << 20):.1f}" for size in sizes) + " MiB"

    placement, client, drafts = engine.placement, engine.client, engine.client.acceptance
    where = "interpreted" if placement.interpreted else placement.rank_devices[0].device.type
    offloaded = [rank.offloaded_bytes for rank in engine.ranks]
    speeds = (("prefill", client.prefill), ("decode", client.decode))
    return " | ".join(
        [
            f"per rank: weights {mebibytes([rank.weight_bytes for rank in engine.ranks])}",
            f"cache {mebibytes([rank.kv_bytes for rank in engine.ranks])}",
            *([f"offloaded {mebibytes(offloaded)}"] if any(offloaded) else []),
            f"context {engine.context}",
            f"backend {placement.backend} ({where}, {str(placement.dtype).removeprefix('torch.')})",
            *(f"{name} {_rounded(speed.tokens_per_s)} tokens/s" for name, speed in speeds if speed.tokens),
            *([f"drafts {drafts.accepted} of {drafts.drafted} accepted"] if drafts.drafted else []),
        ]
    )


def _rounded(value: float) -> str:
    return f"{value:.1f}" if value >= 1 else f"{value:.2g}"
