"""Plans for imagined machines."""

from qinfer.hardware import Machine
from qinfer.loaders import Sizer, find_model, read_spec, sketch_model
from qinfer.options import parse_options
from qinfer.planning.cards import parse_gpus
from qinfer.planning.search import best_budget


def sizer_of(folder):
    return Sizer(sketch_model(find_model(str(folder)), read_spec(folder)))


def budget_on(cards, folder, **settings):
    """By default on all the cards."""
    gpus = parse_gpus(cards)
    settings = {"tensor_parallel_size": len(gpus) // settings.get("pipeline_parallel_size", 1)} | settings
    return best_budget(sizer_of(folder), parse_options(folder, **settings), [Machine(gpus)])
