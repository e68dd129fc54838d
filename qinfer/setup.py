"""From options to a model that is found, planned and known to fit. No weight is loaded."""

from dataclasses import dataclass, replace

from .budget import Budget, check_worker_count
from .hardware import free_host_bytes, this_machine
from .loaders import ModelSource, ModelSpec, QinferError, StoredModel, find_model, read_generation_defaults, read_spec
from .options import Options
from .placement import place
from .plan import layer_kind, make_plan


@dataclass(frozen=True, slots=True)
class Setup:
    model: StoredModel
    budget: Budget


def find_source(options: Options) -> ModelSource:
    return find_model(options.model, options.revision, options.download_dir)


def open_model(source: ModelSource, options: Options) -> StoredModel:
    """Whatever can be refused before the weights are downloaded is refused first."""
    spec = read_spec(source.folder)
    _check_context(spec, options)
    if source.hub_files:
        layer_kind(spec, options)
    source.download_tokenizer()
    read_generation_defaults(source.folder)
    source.download_weights()
    model = StoredModel(spec, source.folder)
    layer_kind(model.spec, options)
    return model


def set_up(model: StoredModel, options: Options) -> Setup:
    machine = this_machine(with_gpus=options.device != "cpu")
    if model.shards and not options.chose_ranks:
        options = replace(options, ranks=min(len(model.shards), len(machine.gpus) or len(model.shards)))
    check_worker_count(options.ranks, free_host_bytes())
    placement = place(options, machine, model.dtype)
    budget = Budget(model.spec, options, machine, placement, make_plan(model, options, placement.dtype))
    budget.check_weights(free_host_bytes())
    return Setup(model, budget)


def _check_context(spec: ModelSpec, options: Options) -> None:
    if (options.max_model_len or 0) > spec.max_context:
        raise QinferError(
            f"{options.model} has a context of {spec.max_context} tokens, not {options.max_model_len}. "
            "Lower --max-model-len, or leave it out."
        )
