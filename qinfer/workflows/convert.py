"""Quantizes and shards a model into a new folder, for `qinfer convert`."""

from dataclasses import replace

from ..config.options import GptqOptions, Options
from ..gptq.calibration import Calibration
from ..loaders import (
    HfWriter,
    QinferError,
    ShardedWriter,
    Sizer,
    StoredModel,
    Writer,
    check_no_adapter_beside,
    open_headers_only,
    read_spec,
)
from ..planning.formats import format_name, gptq_scheme, needs_calibration, weight_types
from ..planning.load_plan import checked_spec, find_source, open_model
from ..planning.ranks import plan_ranks
from ..planning.sharding import SplitRatios
from ..probe.probe import probed
from ..utils.progress import progress_bar
from ..utils.scratch import check_room
from .output_dir import Destination

_MAKE_ROOM = "Make room, or choose another OUT."
_EXPORTED_GROUP_SIZE = 64


def convert(options: Options, out: str, as_hf: bool = False, force: bool = False) -> int:
    """Write the converted model to `out`, and return the size of its weight files in bytes."""
    destination, source = Destination(out, force), find_source(options)
    other_inputs = [options.gptq.calibration] if options.gptq.calibration else []
    other_inputs += [source.adapter.folder] if source.adapter else []
    destination.check(source.folder, other_inputs)
    if options.quantization == "auto" and read_spec(source.folder, gguf=source.gguf).format is None:
        raise QinferError(
            "--quant auto picks by the cards, which convert does not know. `qinfer plan` says which format fits them."
        )
    if as_hf and (options.quantization or "").startswith("int"):
        raise QinferError(
            f"Other tools do not read --quant {options.quantization}. Leave out --format hf, or use --quant gptq."
        )
    if as_hf:
        HfWriter.check_family(spec := checked_spec(source, options))
        if needs_calibration(spec, options):
            HfWriter.check_calibration(spec, gptq_scheme(_unrotated(options).gptq).kind)
    if source.adapter and source.lacks_weights():
        check_no_adapter_beside(open_headers_only(source, checked_spec(source, options)))
    model = open_model(source, options, must_fit=False)
    destination.check(source.folder, [*other_inputs, model.tokenizer_folder])  # now with the files that were downloaded

    calibration = None
    if needs_calibration(model.spec, options):
        options = _unrotated(options) if as_hf else options
        calibration = Calibration(model, options, destination.calibration, resumable=True)
        model, options = calibration.result, replace(options, gptq=GptqOptions())
    writer = _writer(model, options, destination, as_hf)
    with destination.building():
        if calibration:
            calibration.check_room(writer.nbytes, _MAKE_ROOM)
            calibration.run()
        check_room(destination.result, writer.nbytes, _MAKE_ROOM)
        if (with_factors := probed(model, weight_types(model, options, model.dtype))) is not model:
            writer = _writer(with_factors, options, destination, as_hf)
        with progress_bar("Writing", writer.nbytes, logged=True) as advance:
            writer.write(advance)
    return writer.nbytes


def _unrotated(options: Options) -> Options:
    """Return the options with a group size, which asks for the plain GPTQ that other tools read."""
    return replace(options, gptq=replace(options.gptq, group_size=options.gptq.group_size or _EXPORTED_GROUP_SIZE))


def _writer(model: StoredModel, options: Options, destination: Destination, as_hf: bool) -> Writer:
    tp_size = 1 if as_hf else options.tp_size if options.tp_size_given else len(model.shards) or 1
    ratios = SplitRatios(options.tensor_split) if options.tensor_split and options.pp_size == 1 and not as_hf else None
    plans = plan_ranks(Sizer(model), replace(options.on_ranks(tp_size), cpu_offload_gb=0), model.dtype, ratios)
    plans[0].slices.check_idle_biases()
    if as_hf:
        return HfWriter(model, plans[0].types, destination.result)
    quantization = format_name(model.spec, options)
    return ShardedWriter(model, quantization, [p.shard for p in plans], [p.slices for p in plans], destination.result)
