"""Getting a model ready to load, which for `--quant gptq` on a 16-bit one means calibrating it."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from .gptq.calibration import Calibration
from .loaders import QinferError, StoredModel
from .options import Options, parse_options
from .planning.formats import needs_calibration
from .scratch import ELSEWHERE, scratch_folder
from .setup import Setup, checked_spec, find_source, open_model, set_up
from .torchrun import Cohort, started_by_torchrun

_log = logging.getLogger("qinfer")


@contextmanager
def leading(flags: dict[str, Any]) -> Iterator[tuple[Options, Cohort | None]]:
    """Under torchrun, only rank 0 enters the block. The others work for it until it ends."""
    if not started_by_torchrun():
        yield parse_options(**flags), None
        return
    with Cohort() as cohort:
        options = cohort.fitted(parse_options(**flags))
        if cohort.rank:
            with prepared(options, cohort=cohort) as setup:
                cohort.follow(setup.budget)
        yield options, cohort


@contextmanager
def prepared(options: Options, model: StoredModel | None = None, cohort: Cohort | None = None) -> Iterator[Setup]:
    """Engines can load the result for as long as the block lasts."""
    machines = cohort.machines(options) if cohort else None
    if model is None:
        source = find_source(options)
        if cohort and needs_calibration(checked_spec(source, options), options):
            raise QinferError("torchrun's ranks cannot calibrate. Run `qinfer convert --quant gptq` first.")
        model = open_model(source, options, machines)
    setup = set_up(model, options, machines)
    if cohort:
        cohort.agree_on(setup.budget)
    if options.cpu_offload_gb and not any(plan.offload.host_bytes for plan in setup.budget.plans):
        _log.warning(
            "Nothing is offloaded: --cpu-offload-gb must hold an embedding that is not the head, or two layers."
        )
    if options.quantization == "auto" and model.spec.format is None:
        _log.warning(f"--quant auto picks {setup.budget.options.quantization}, the best quality that fits.")
    if not needs_calibration(model.spec, options):
        yield setup
        return
    with scratch_folder() as folder:
        calibration = Calibration(model, options, folder / "layers", resumable=False)
        calibration.check_room(0, ELSEWHERE)
        _log.warning(f"Calibrating for GPTQ. To keep the result, use: {_convert_line(options)}")
        try:
            calibration.run()
        except OSError as error:
            raise QinferError(f"Cannot write in {folder}: {error.strerror}. {ELSEWHERE}") from None
        plans = [replace(plan, model=calibration.result) for plan in setup.budget.plans]
        yield Setup(calibration.result, replace(setup.budget, plans=plans))


def _convert_line(options: Options) -> str:
    flags = {"--revision": options.revision, "--tp": options.width if options.width > 1 else None}
    given = [str(word) for item in (flags | options.gptq.flags).items() if item[1] is not None for word in item]
    head = ["--quantize-head"] if options.quantize_head else []
    return shlex.join(["qinfer", "convert", options.model, "OUT", "--quant", "gptq", *given, *head])
