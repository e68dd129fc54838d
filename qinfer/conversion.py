"""`qinfer convert`: its work."""

from dataclasses import replace

from .checks import refuse
from .destination import Destination
from .gptq.calibration import Calibration, needs_calibration
from .loaders import HfWriter, ShardedWriter, StoredModel, Writer
from .options import GptqOptions, Options
from .plan import make_plan, weight_types
from .progress import progress_bar
from .scratch import check_room
from .setup import find_source, open_model

_MOST_RANKS = 1024
_MAKE_ROOM = "Make room, or choose another OUT."


def convert(options: Options, out: str, as_hf: bool = False, force: bool = False) -> int:
    """Return the bytes of the weight files."""
    if options.ranks > _MOST_RANKS:
        refuse("--tp", options.ranks, f"at most {_MOST_RANKS}")
    destination, source = Destination(out, force), find_source(options)
    other_inputs = [options.gptq.calibration] if options.gptq.calibration else []
    destination.check(source.folder, other_inputs)
    model = open_model(source, options)
    destination.check(source.folder, other_inputs)  # now with the files that were downloaded

    calibration = None
    if needs_calibration(model, options):
        calibration = Calibration(model, options, destination.calibration, resumable=True)
        model, options = calibration.result, replace(options, gptq=GptqOptions())
    writer = _writer(model, options, destination, as_hf)
    with destination.building():
        if calibration:
            calibration.check_room(writer.nbytes, _MAKE_ROOM)
            calibration.run()
        check_room(destination.result, writer.nbytes, _MAKE_ROOM)
        with progress_bar("Writing", writer.nbytes, logged=True) as advance:
            writer.write(advance)
    return writer.nbytes


def _writer(model: StoredModel, options: Options, destination: Destination, as_hf: bool) -> Writer:
    ranks = 1 if as_hf else options.ranks if options.chose_ranks else len(model.shards) or 1
    plans = make_plan(model, replace(options, ranks=ranks), model.dtype)
    plans[0].cuts.check_idle_biases()
    model.warn_of_unused_weights()
    types = weight_types(model.spec, options, model.dtype)
    if as_hf:
        return HfWriter(model, types, destination.result)
    quantization: str = "none" if types.layers == "dense" else types.layers
    if model.spec.format:
        quantization = model.spec.format.names[0]
    return ShardedWriter(model, quantization, [p.shard for p in plans], [p.cuts for p in plans], destination.result)
