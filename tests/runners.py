"""One rank's decoder in this thread, and chunks to feed it without a scheduler."""

from dataclasses import replace

from qinfer.model.batch import Chunk, page_table
from qinfer.worker.communicator import Communicator
from qinfer.worker.messages import Load
from qinfer.worker.model_runner import ModelRunner
from qinfer.worker.offload import load_rank_weights
from tests.ranks import placement_on, plans_of

PAGES_EACH = 4


def runner_of(folder, backend_name, backend, device, dtype, sequences, replays=True, **options):
    """Its cache has PAGES_EACH pages for each of the sequences."""
    spec, [plan] = plans_of(folder, dtype, **options)
    placement = replace(placement_on(device, 1, backend_name, dtype), replays=replays)
    loaded_weights = load_rank_weights(plan, backend, device, lambda done: None)
    caches = plan.empty_caches(dict.fromkeys(spec.pools, sequences * PAGES_EACH), device)
    [load] = Load.for_each(placement, [plan])
    return ModelRunner(load, loaded_weights, caches, backend, Communicator(0, placement, None, backend))


def chunk_of(spec, sequence, token_ids, start):
    """It asks for the logits of its last token."""
    pages = page_table(range(sequence * PAGES_EACH, (sequence + 1) * PAGES_EACH))
    return Chunk(token_ids, start, dict.fromkeys(spec.windows, pages), rope_length=0, logit_rows=1)
