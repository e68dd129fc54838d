"""Getting a model ready to load, which for `--quant gptq` on a 16-bit one means calibrating it."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from .gptq.calibration import Calibration, needs_calibration
from .loaders import QinferError, StoredModel
from .options import GptqOptions, Options
from .scratch import ELSEWHERE, scratch_folder
from .setup import Setup, find_source, open_model, set_up

_log = logging.getLogger("qinfer")


@contextmanager
def prepared(options: Options, model: StoredModel | None = None) -> Iterator[Setup]:
    """Engines can load the result for as long as the block lasts."""
    model = model or open_model(find_source(options), options)
    if not needs_calibration(model, options):
        setup = set_up(model, options)
        model.warn_of_unused_weights()
        yield setup
        return
    with scratch_folder() as folder:
        calibration = Calibration(model, options, folder / "layers", resumable=False)
        setup = set_up(calibration.result, replace(options, gptq=GptqOptions()))
        model.warn_of_unused_weights()
        calibration.check_room(0, ELSEWHERE)
        _log.warning(f"Calibrating for GPTQ. To keep the result, use: {_convert_line(options)}")
        try:
            calibration.run()
        except OSError as error:
            raise QinferError(f"Cannot write in {folder}: {error.strerror}. {ELSEWHERE}") from None
        yield setup


def _convert_line(options: Options) -> str:
    flags = {"--revision": options.revision, "--tp": options.ranks if options.ranks > 1 else None}
    given = [str(word) for item in (flags | options.gptq.flags).items() if item[1] is not None for word in item]
    head = ["--quantize-head"] if options.quantize_head else []
    return shlex.join(["qinfer", "convert", options.model, "OUT", "--quant", "gptq", *given, *head])
