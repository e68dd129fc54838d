"""Finds what --draft names, if it has weights, and refuses one that cannot work.

A draft model and a prediction head keep their caches in the model's own pages: the same page tables serve both, so
the prefix cache and preemption need to know nothing of them.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ..config.options import Options
from ..config.speculative import DRAFT_WORDS
from ..loaders import (
    STATE,
    ModelSource,
    ModelSpec,
    Pool,
    QinferError,
    StoredModel,
    find_model,
    open_headers_only,
    read_spec,
)

# Models of one tokenizer differ in this share of their tokens at most, by padding and by special tokens.
VOCABULARY_SLACK = 0.01


def has_draft_weights(options: Options) -> bool:
    return options.draft == "mtp" or options.draft not in DRAFT_WORDS


def find_draft_source(options: Options) -> ModelSource | None:
    with refusing_draft(options):
        return None if options.draft in DRAFT_WORDS else find_model(options.draft, None, options.download_dir)


def with_draft(model: StoredModel, options: Options, downloads: bool) -> StoredModel:
    """Give the model its draft, and return it. Without `downloads`, a draft model can be planned for but not loaded."""
    source = find_draft_source(options)
    with refusing_draft(options):
        if options.draft == "mtp":
            model.draft = model.prediction_head()
        elif source:
            spec = read_spec(source.folder, gguf=source.gguf)
            _check_vocabulary(spec, model.spec)
            shared_pools(spec, model.spec)
            model.draft = _downloaded(source, spec) if downloads else open_headers_only(source, spec)
    return model


def shared_pools(draft: ModelSpec, model: ModelSpec) -> Mapping[Pool, Pool]:
    """Return, for each of a draft's pools, the smallest of the model's that holds all that it reads."""
    if STATE in draft.pools and STATE not in model.pools:
        raise QinferError("It has recurrent layers, and the model has none. Use a draft model of the same family.")
    shared: dict[Pool, Pool] = {STATE: STATE} if STATE in draft.pools else {}
    for own in draft.windows:
        if not (wide := [window for window in model.windows if (window or math.inf) >= (own or math.inf)]):
            raise QinferError("It attends further back than the model does. Use a draft model of the same family.")
        shared[own] = min(wide, key=lambda window: window or math.inf)
    return shared


@contextmanager
def refusing_draft(options: Options) -> Iterator[None]:
    """Say that an error is the draft's."""
    try:
        yield
    except QinferError as error:
        raise QinferError(f"--draft {options.draft:.200} cannot be used. {error}") from None


def _check_vocabulary(draft: ModelSpec, model: ModelSpec) -> None:
    if abs(draft.vocab_size - model.vocab_size) > VOCABULARY_SLACK * model.vocab_size:
        raise QinferError(
            f"Its vocabulary has {draft.vocab_size} tokens, and the model's has {model.vocab_size}. Use a draft model "
            "with the same tokenizer."
        )


def _downloaded(source: ModelSource, spec: ModelSpec) -> StoredModel:
    source.download_weights()
    draft = StoredModel.open(spec, source.folder)
    draft.check_layers()
    return draft
