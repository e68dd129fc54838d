"""Finds a model, plans its shards and checks that it fits. No weight is loaded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ..config.options import Options
from ..loaders import (
    ChoiceError,
    ModelSource,
    ModelSpec,
    QinferError,
    Sizer,
    StoredModel,
    find_adapted_model,
    find_model,
    open_headers_only,
    read_generation_defaults,
    read_spec,
    warn_of_misplaced_overrides,
    warn_of_requantizing,
)
from .advice import refusal
from .budget import Budget
from .draft_models import has_draft_weights, with_draft
from .formats import layer_kind
from .hardware import Machine, this_machine
from .host_experts import announce_idle_auto
from .placement import announce_gpu_faults
from .search import best_budget, check_worker_count


@dataclass(frozen=True, slots=True)
class LoadPlan:
    model: StoredModel
    budget: Budget


def find_source(options: Options, machine: Machine | None = None) -> ModelSource:
    """Find the model. If the user must choose a GGUF file, say which fit `machine`, which defaults to this one."""
    try:
        return find_adapted_model(options.model, options.lora, options.revision, options.download_dir)
    except ChoiceError as error:
        with suppress(QinferError):
            error.args = (_which_fit(error, options, machine),)
        raise


def checked_spec(source: ModelSource, options: Options) -> ModelSpec:
    """Read the model's config with the options' overrides, and check the context against it."""
    overrides = dict(options.hf_overrides or {})
    if options.rope_scaling:
        overrides["rope_scaling"] = options.rope_scaling
    try:
        spec = read_spec(source.folder, overrides, source.gguf)
    except QinferError as error:
        if not overrides:
            raise
        flags = ["--hf-overrides"] * bool(options.hf_overrides) + ["--rope-scaling"] * bool(options.rope_scaling)
        raise QinferError(f"{error} That is with {' and '.join(flags)} applied.") from None
    if (options.max_model_len or 0) > spec.max_context:
        raise QinferError(
            f"{options.model} has a context of {spec.max_context} tokens, not {options.max_model_len}. "
            "Lower --max-model-len, or leave it out."
        )
    return spec


def open_model(
    source: ModelSource, options: Options, machines: Sequence[Machine] | None = None, must_fit: bool = True
) -> StoredModel:
    """Download and open the model. Every check that needs no weights runs before they are downloaded.

    Without `must_fit` it is not going to be served, and so gets no draft.
    """
    spec = checked_spec(source, options)
    warn_of_requantizing(spec.gguf)
    if source.lacks_weights() or has_draft_weights(options):
        sketch = open_headers_only(source, spec)
        layer_kind(sketch.spec, options)
        if must_fit:
            plan_load(with_draft(sketch, options, downloads=False), options, machines)
    tokenizer_folder = source.download_tokenizer(options.tokenizer)
    if source.adapter and source.adapter.download() and options.tokenizer is None:
        tokenizer_folder = source.adapter.folder
    read_generation_defaults(source.folder, options.generation_config, options.override_generation_config, spec.config)
    warn_of_misplaced_overrides(source.folder, options.hf_overrides or {})
    source.download_weights()
    model = StoredModel.open(spec, source.folder)
    model.tokenizer_folder = tokenizer_folder
    layer_kind(model.spec, options)
    model.check_layers()
    model = source.adapter.applied_to(model) if source.adapter else model
    return with_draft(model, options, downloads=True) if must_fit else model


def plan_load(model: StoredModel, options: Options, machines: Sequence[Machine] | None = None) -> LoadPlan:
    """Plan the load, or raise if the model does not fit. `machines` defaults to this one, as it is now."""
    sizer = Sizer(model)
    budget = budget_for(sizer, options, machines or [this_machine(with_gpus=options.device != "cpu")])
    if not budget.fits:
        raise refusal(sizer, budget)
    return LoadPlan(model, budget)


def _which_fit(error: ChoiceError, options: Options, machine: Machine | None) -> str:
    """Each header is a long download, so one file is planned, and the room that it leaves decides for all."""
    where, machine = "these cards" if machine else "this machine", machine or this_machine(options.device != "cpu")
    if len(machine.gpus) > options.pp_size and not options.tp_size_given:
        options = replace(options, tp_size=len(machine.gpus) // options.pp_size, tp_size_given=True)
        where += f" with --tp {options.tp_size}"
    sample = min(error.choices, key=lambda each: (each.grows, each.nbytes))
    source = find_model(f"{error.place}:{sample.tag}", options.revision, options.download_dir)
    assert source.gguf
    budget = budget_for(Sizer(open_headers_only(source, checked_spec(source, options))), options, [machine])
    sharers, weight_bytes = budget.placement.sharers, sum(plan.weight_bytes for plan in budget.plans)
    spare = sum(budget.allowed_bytes(own[0]) - budget.needed_bytes(own, budget.least_context) for own in sharers)
    most = sample.held_bytes(source.gguf) * (1 + spare / weight_bytes)
    fitting = [each for each in error.choices if each.held_bytes(source.gguf) <= most]
    named = "all" if fitting == error.choices else ", ".join(each.tag for each in fitting) or "none"
    return error.message(f"By their sizes, {named} would fit {where}. ", fitting)


def budget_for(sizer: Sizer, options: Options, machines: Sequence[Machine]) -> Budget:
    if (converted_tp_size := len(sizer.model.shards)) and not options.tp_size_given:
        cards_a_stage = max(len(machines[0].gpus) // options.pp_size, 1) if machines[0].gpus else converted_tp_size
        options = replace(options, tp_size=min(converted_tp_size, cards_a_stage))
    for machine in machines:
        check_worker_count(options, machine)
    budget = best_budget(sizer, options, machines)
    announce_gpu_faults(options, machines)
    announce_idle_auto(budget.spec, options, machines, budget.placement)
    return budget
