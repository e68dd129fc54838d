"""Prepares a model for loading: finds it, plans its memory, and calibrates it if `--quant gptq` needs that."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from ..config.options import Options, as_flags, parse_options
from ..executor.torchrun import Rendezvous, started_by_torchrun
from ..gptq.calibration import Calibration
from ..loaders import ModelSource, QinferError, StoredModel
from ..planning.draft_models import VOCABULARY_SLACK, find_draft_source, refusing_draft
from ..planning.formats import format_flags, needs_calibration
from ..planning.load_plan import LoadPlan, checked_spec, find_source, open_model, plan_load
from ..probe.probe import probed
from ..text.tokenizer import Tokenizer
from ..utils.scratch import ELSEWHERE, scratch_folder

_log = logging.getLogger("qinfer")


@contextmanager
def on_rank_zero(flags: dict[str, Any]) -> Iterator[tuple[Options, Rendezvous | None]]:
    """Yield the parsed options. Under torchrun only rank 0 enters the block, and the other ranks run as its workers."""
    if not started_by_torchrun():
        yield parse_options(**flags), None
        return
    with Rendezvous() as rendezvous:
        options = rendezvous.fitted(parse_options(**flags))
        if rendezvous.rank:
            with prepare_model(options, rendezvous=rendezvous) as load_plan:
                rendezvous.follow(load_plan.budget)
        yield options, rendezvous


@contextmanager
def prepare_model(
    options: Options, model: StoredModel | None = None, rendezvous: Rendezvous | None = None
) -> Iterator[LoadPlan]:
    """Yield the model's load plan. It is valid only inside the block, since calibrated weights are temporary files."""
    machines = rendezvous.machines(options) if rendezvous else None
    if model is None:
        source = find_source(options)
        if rendezvous and needs_calibration(checked_spec(source, options), options):
            raise QinferError("torchrun's ranks cannot calibrate. Run `qinfer convert --quant gptq` first.")
        _check_draft_tokenizer(source, options)
        model = open_model(source, options, machines)
    load_plan = plan_load(model, options, machines)
    if rendezvous:
        rendezvous.agree_on(load_plan.budget)
    if options.cpu_offload_gb and not any(plan.offload.host_bytes for plan in load_plan.budget.plans):
        _log.warning(
            "Nothing is offloaded: --cpu-offload-gb must hold an embedding that is not the head, or two layers."
        )
    if options.quantization == "auto" and model.spec.format is None:
        _log.warning(f"--quant auto picks {format_flags(load_plan.budget.options)}, the best quality that fits.")
    if options.cpu_experts == "auto" and (layers := load_plan.budget.options.cpu_experts):
        _log.warning(f"--cpu-experts auto keeps the experts of {layers} layer(s) in RAM.")
    if not needs_calibration(model.spec, options):
        yield _with_model(load_plan, probed(model, load_plan.budget.plans[0].types, rendezvous))
        return
    with scratch_folder() as folder:
        calibration = Calibration(model, options, folder / "layers", resumable=False)
        calibration.check_room(0, ELSEWHERE)
        _log.warning(f"Calibrating for GPTQ. To keep the result, use: {_convert_line(options)}")
        try:
            calibration.run()
        except OSError as error:
            raise QinferError(f"Cannot write in {folder}: {error.strerror}. {ELSEWHERE}") from None
        yield _with_model(load_plan, calibration.result)


def _check_draft_tokenizer(source: ModelSource, options: Options) -> None:
    """A draft model with other tokens would never be right. Without tokenizers, only the sizes can be compared."""
    draft = find_draft_source(options)
    if not (draft and (own := Tokenizer.of(source.download_tokenizer(options.tokenizer)))):
        return
    with refusing_draft(options):
        theirs, pieces = Tokenizer.of(draft.download_tokenizer()), own.inner.get_vocab().items()
        if theirs and len(pieces - theirs.inner.get_vocab().items()) > VOCABULARY_SLACK * len(pieces):
            raise QinferError(f"It has another tokenizer than {options.model}. Use a draft model with the same one.")


def _with_model(load_plan: LoadPlan, model: StoredModel) -> LoadPlan:
    plans = [replace(plan, model=model) for plan in load_plan.budget.plans]
    return LoadPlan(model, replace(load_plan.budget, plans=plans))


def _convert_line(options: Options) -> str:
    flags = as_flags(
        quantization="gptq",
        revision=options.revision,
        lora=options.lora,
        tokenizer=options.tokenizer,
        hf_overrides=options.hf_overrides,
        rope_scaling=options.rope_scaling,
        tensor_parallel_size=options.tp_size if options.tp_size > 1 else None,
        **asdict(options.gptq),
        quantize_head=options.quantize_head,
    )
    return shlex.join(["qinfer", "convert", options.model, "OUT", *flags])
